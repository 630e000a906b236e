"""Whether this is an installed package or the single file that `scripts/build-binary` makes."""

import sys
from pathlib import Path

ANOTHER_BINARY = "Use a newer build of this file, or install snugllm as a Python package."


def binary_flavour() -> str | None:
    """`cpu` or `cuda`."""
    try:
        return Path(sys.prefix, "snugllm-flavour").read_text().strip()
    except OSError:
        return None


def package_fix(fix: str, in_binary: str = ANOTHER_BINARY) -> str:
    """For a fix that changes the installed packages, which a binary's user cannot do."""
    return in_binary if binary_flavour() else fix


def reinstall(package: str) -> str:
    """For one that is missing or damaged."""
    return package_fix(
        f"Run `pip install --force-reinstall {package}`.",
        f"Delete {sys.prefix}, which the next start unpacks again.",
    )
