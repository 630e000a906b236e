"""Run by `scripts/build-binary`, with the Python that goes into the file.

The file has two parts. The runtime, which is Python and every dependency, is kept compressed between
builds. snugllm itself is packed anew each time.
"""

import hashlib
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from . import archive
from .start import GLIBC

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
TOOLS = Path(sys.prefix)
PYTHON = "python{}.{}".format(*sys.version_info)
PACKAGES = f"lib/{PYTHON}/site-packages"

_LIBRARIES = "bz2 crypto expat ffi gcc_s lzma sqlite3 ssl stdc++ uuid z"
_LEFT_OUT = (
    *(f"lib/{PYTHON}/{name}" for name in ("config-*", "ensurepip", "idlelib", "test", "tkinter", "turtle*")),
    # Their libraries are not carried.
    *(f"lib/{PYTHON}/lib-dynload/{name}*" for name in ("_crypt", "_curses", "_tkinter", "nis", "readline")),
    # What only builds or tests other programs.
    *(f"{PACKAGES}/{name}" for name in ("bin", "**/*.a", "nvidia/*/include", "torch/include", "torch/test")),
    f"{PACKAGES}/torch/bin/[!t]*",
    f"{PACKAGES}/torch/bin/t[!o]*",  # all but torch_shm_manager, which torch looks for
    f"{PACKAGES}/*.dist-info/direct_url.json",
)


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def fail(cause: str, fix: str) -> None:
    say(f"Error: {cause}\n{fix}")
    sys.exit(2)


def pip_install(stage: Path, *arguments: str | Path) -> bool:
    options = ["--quiet", "--no-compile", "--no-warn-conflicts", "--root-user-action=ignore"]
    command = [sys.executable, "-I", "-m", "pip", "install", *options, "--target", stage / PACKAGES]
    return not subprocess.run([*command, *arguments], stdin=subprocess.DEVNULL).returncode


def pins() -> dict[str, str]:
    found = re.findall(r"^([\w.-]+)==(\S+)", (ROOT / "constraints.txt").read_text(), re.MULTILINE)
    return {canonicalize_name(name): version for name, version in found}


def requirements(flavour: str) -> list[str]:
    stated = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    torch = pins()["torch"]
    if flavour == "cuda":
        return [*stated, f"torch==={torch}"]  # with no suffix, which on Linux is a CUDA build
    return [*(each for each in stated if not each.startswith("triton")), f"torch=={torch}+cpu"]


def add_python(stage: Path, flavour: str) -> None:
    ignored = shutil.ignore_patterns("site-packages", "__pycache__")
    for folder in (f"lib/{PYTHON}", *[f"include/{PYTHON}"] * (flavour == "cuda")):  # headers, for Triton
        shutil.copytree(TOOLS / folder, stage / folder, ignore=ignored)
    libraries = (path for name in _LIBRARIES.split() for path in TOOLS.glob(f"lib/lib{name}.so.*"))
    for path in (TOOLS / "bin" / PYTHON, TOOLS / "ssl/cacert.pem", *libraries):
        copy = stage / path.relative_to(TOOLS)
        copy.parent.mkdir(exist_ok=True)
        shutil.copy(path, copy, follow_symlinks=False)
    for name in ("python", "llm"):
        (stage / "bin" / name).symlink_to(PYTHON)
    for record in TOOLS.glob("conda-meta/*.json"):  # wheels bring their own licences
        licences = Path(json.loads(record.read_text())["extracted_package_dir"], "info/licenses")
        if licences.is_dir():
            shutil.copytree(licences, stage / "licences" / record.stem)
    (stage / "snugllm-flavour").write_text(f"{flavour}\n")


def add_dependencies(stage: Path, flavour: str) -> None:
    # Whatever this machine's glibc, only wheels that run on the oldest that we promise.
    tags = ("manylinux2014", *(f"manylinux_2_{minor}" for minor in range(5, GLIBC[1] + 1)))
    platforms = [f"--platform={tag}_{platform.machine()}" for tag in tags]
    exact = ["--only-binary=:all:", "--constraint", ROOT / "constraints.txt"]
    if not pip_install(stage, *platforms, *exact, *requirements(flavour)):
        fix = (
            "If it found no torch that ends in +cpu, set PIP_EXTRA_INDEX_URL to the index of CPU builds, "
            "which pytorch.org/get-started names."
        )
        fail("pip could not install the dependencies.", fix if flavour == "cpu" else "Its message is above.")


def add_snugllm(stage: Path) -> None:
    # From a copy, since setuptools would add whatever an earlier build had left in the checkout.
    ignored = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "__pycache__")
    source = shutil.copytree(ROOT, stage / "source", ignore=ignored)
    if not pip_install(stage, "--no-deps", "--no-build-isolation", source):
        fail("pip could not build snugllm.", "Its message is above.")
    shutil.rmtree(source)
    shutil.copy(HERE / "start.py", stage)
    shutil.copy(HERE / "sitecustomize.py", stage / PACKAGES)


@contextmanager
def staging(work: Path) -> Iterator[Path]:
    stage = work / "stage"
    shutil.rmtree(stage, ignore_errors=True)
    stage.mkdir()
    try:
        yield stage
    finally:
        shutil.rmtree(stage)


def pack(stage: Path, target: Path, ending: bytes = b"") -> int:
    for path in [path for pattern in _LEFT_OUT for path in stage.glob(pattern)]:
        (shutil.rmtree if path.is_dir() else os.unlink)(path)
    # Unpacking gives the sources new times, so the bytecode must not depend on them. Some packages hold a
    # file for a later Python, which is no failure.
    options = ["-qq", "-f", "-j0", "--invalidation-mode=unchecked-hash", "-s", stage]
    subprocess.run([sys.executable, "-I", "-Wignore", "-m", "compileall", *options, stage / "lib"])
    command = [TOOLS / "bin/zstd", "-q", "-f", "-T0", "-6", "--long=27", "-o", target]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as zstd:
        unpacked_bytes = archive.write_entries(stage, zstd.stdin)
        zstd.stdin.write(ending)
    if zstd.returncode:
        fail(f"zstd could not write {target}.", "Its message is above.")
    return unpacked_bytes


def installed(stage: Path) -> dict[str, str]:
    found = metadata.distributions(path=[str(stage / PACKAGES)])
    return {canonicalize_name(each.name): each.version for each in found}


def recipe(flavour: str) -> str:
    """All that makes a runtime but its packages' versions."""
    extras = sorted(each for each in requirements(flavour) if Requirement(each).extras)
    tools = sorted(path.name for path in TOOLS.glob("conda-meta/*.json"))
    sources = [(HERE / name).read_text() for name in ("build.py", "archive.py")]
    return hashlib.sha256(repr((extras, tools, sources, GLIBC)).encode()).hexdigest()


def suffices(versions: dict[str, str], flavour: str) -> bool:
    """So that naming a package that is already there, or pinning a test tool, costs no new runtime."""
    needs = [*requirements(flavour), *(f"{name}=={pin}" for name, pin in pins().items() if name in versions)]
    return all(
        (version := versions.get(canonicalize_name(need.name))) and version in need.specifier
        for need in map(Requirement, needs)
        if not need.marker or need.marker.evaluate()
    )


def runtime(flavour: str, work: Path) -> tuple[Path, int]:
    part, note = work / f"runtime-{flavour}.zst", work / f"runtime-{flavour}.json"
    kept = json.loads(note.read_text()) if part.exists() and note.exists() else {}
    if kept.get("recipe") != recipe(flavour) or not suffices(kept["versions"], flavour):
        note.unlink(missing_ok=True)
        with staging(work) as stage:
            say("Installing the dependencies. This is done again only when they change.")
            add_python(stage, flavour)
            add_dependencies(stage, flavour)
            say("Compiling and compressing them")
            kept = {"recipe": recipe(flavour), "versions": installed(stage), "bytes": pack(stage, part)}
        note.write_text(json.dumps(kept))
    return part, kept["bytes"]


def launcher(work: Path) -> Path:
    program, sources = work / "launcher", sorted(HERE.glob("*.c"))
    options = ["-O2", "-Wall", "-static", "-s", "-idirafter", TOOLS / "include", "-o", program]
    if subprocess.run([os.environ.get("CC") or "cc", *options, *sources, TOOLS / "lib/libzstd.a"]).returncode:
        fail("The launcher did not compile.", "It needs a static libc: libc6-dev, or glibc-static.")
    return program


def main(flavour: str, work: Path) -> None:
    head, target, ours = launcher(work), ROOT / "dist/llm", work / "snugllm.zst"
    part, unpacked_bytes = runtime(flavour, work)
    with staging(work) as stage:
        add_snugllm(stage)
        unpacked_bytes += pack(stage, ours, archive.END)
    target.parent.mkdir(exist_ok=True)
    archive.assemble(target, head, (part, ours), flavour, unpacked_bytes)
    print(f"{target}: {target.stat().st_size >> 20} MiB, and {unpacked_bytes >> 20} MiB unpacked")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
