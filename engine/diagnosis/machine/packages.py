"""Checks the installed packages against the required versions, from their metadata alone."""

import platform
from collections.abc import Iterator
from importlib import metadata

from packaging.requirements import Requirement

from ...installation import binary_flavour, package_fix, reinstall
from .checks import Check


def package_checks(*, with_triton: bool) -> Iterator[Check]:
    ours = _version("snugllm")
    if not ours:
        yield Check("packages", "Packages", "info", "Not checked, since snugllm itself is not installed.")
        return
    needs = [("snugllm", need) for need in _requirements("snugllm") if need.name != "triton" or with_triton]
    if with_triton and _version("torch"):
        needs += [("torch", need) for need in _requirements("torch") if need.name == "triton"]
    faults = [fault for asker, need in needs if (fault := _fault(asker, need))]
    yield from faults
    if not faults:
        kind = f" ({flavour.upper()} binary)" if (flavour := binary_flavour()) else ""
        summary = f"snugllm {ours}{kind}, Python {platform.python_version()}, all in range"
        yield Check("packages", "Packages", "ok", summary)


def _requirements(package: str) -> list[Requirement]:
    stated = map(Requirement, metadata.requires(package) or ())
    return [need for need in stated if not need.marker or need.marker.evaluate({"extra": ""})]


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _fault(asker: str, need: Requirement) -> Check | None:
    version, need.marker = _version(need.name), None
    fix = package_fix(f"Run `pip install '{need}'`.", reinstall(need.name))
    if not version and need.name != "torch":  # torch has a check of its own
        return Check("missing_package", "Packages", "error", f"{need.name} is not installed.", fix)
    if version and not need.specifier.contains(version, prereleases=True):
        cause = f"{need.name} is {version}, but {asker} needs {need.specifier}."
        return Check("package_version", "Packages", "warning", cause, fix)
    return None
