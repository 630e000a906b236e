"""Whether this is an installed package or the single file that `scripts/build-binary` makes."""

import hashlib
import sys
from functools import cache
from pathlib import Path

ANOTHER_BINARY = "Use a newer build of this file, or install snugllm as a Python package."


def binary_flavour() -> str | None:
    """`cpu` or `cuda`."""
    try:
        return Path(sys.prefix, "snugllm-flavour").read_text().strip()
    except OSError:
        return None


@cache
def source_digest(*packages: str) -> str:
    """Of the code in these folders of snugllm, for what holds only until that changes."""
    digest = hashlib.sha256()
    for package in packages:
        for path in sorted(Path(__file__).parents[1].joinpath(package).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def package_fix(fix: str, in_binary: str = ANOTHER_BINARY) -> str:
    """For a fix that changes the installed packages, which a binary's user cannot do."""
    return in_binary if binary_flavour() else fix


def reinstall(package: str) -> str:
    """For one that is missing or damaged."""
    return package_fix(
        f"Run `pip install --force-reinstall {package}`.",
        f"Delete {sys.prefix}, which the next start unpacks again.",
    )
