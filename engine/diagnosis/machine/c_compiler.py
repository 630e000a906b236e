"""Checks for the C compiler and Python headers with which Triton builds a module at its first launch."""

import os
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from ....kernels.interface import first_line
from ...errors import brief
from ...events import Notice
from .checks import Check

_MOST_SECONDS = 20


def compiler_notice() -> Notice | None:
    """What Triton would miss, as far as can be told without running anything."""
    lacks = {}
    if not _compiler():
        if "CC" in os.environ:
            cause = f"Triton needs a C compiler, but CC is {brief(os.environ['CC'])}, which is no program."
            return _notice(cause, "Unset CC, or set it to one program, with no options.")
        lacks["a C compiler"] = "gcc"
    if not (_headers() / "Python.h").is_file():
        lacks["Python's headers"] = f"python3.{sys.version_info.minor}-dev"
    if not lacks:
        return None
    return _notice(
        f"Triton needs {' and '.join(lacks)}, or the GPU runs slowly.",
        f"On Debian and Ubuntu, run `sudo apt install {' '.join(lacks.values())}`.",
    )


def compiler_checks() -> Iterator[Check]:
    if notice := compiler_notice():
        yield Check.of("Compiler", notice)
    elif trouble := _trouble(compiler := str(_compiler())):
        fix = "On Debian and Ubuntu, run `sudo apt install build-essential`; or set CC to another."
        yield Check.of("Compiler", _notice(f"{compiler} cannot build Triton's module ({trouble}).", fix))
    else:
        yield Check("compiler", "Compiler", "ok", f"{compiler} builds against Python's headers")


def _notice(message: str, fix: str) -> Notice:
    return Notice("no_compiler", "warning", message, fix)


def _compiler() -> str | None:
    """Looks for a compiler in the order that Triton does."""
    names = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    return next(filter(None, map(shutil.which, names)), None)


def _headers() -> Path:
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")  # Debian's
    return Path(sysconfig.get_path("include", scheme))


def _trouble(compiler: str) -> str | None:
    try:
        done = subprocess.run(
            [compiler, "-shared", "-fPIC", f"-I{_headers()}", "-x", "c", "-", "-o", os.devnull],
            input="#include <Python.h>\n",
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_MOST_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return f"it had not ended after {_MOST_SECONDS} seconds"
    except OSError as error:
        return error.strerror
    if not done.returncode:
        return None
    return first_line(Exception(done.stderr.partition("error: ")[2] or done.stderr or "no message"))
