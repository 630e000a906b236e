"""Checks the CPU, RAM, cgroup and ulimit limits, and disks."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ...checkpoint.sources.hub_cache import cache_root
from ...hardware import cgroups
from ...hardware.device import find_host
from ...home import cache_folder, data_folder
from ...units import GIB, MIB, format_size
from .checks import Check

_SMALL_MODEL_BYTES = GIB
_DEFAULT_MODEL_BYTES = 4 * GIB
_OWN_FILES_BYTES = 100 * MIB


def processor_checks() -> Iterator[Check]:
    host = find_host()
    yield Check("cpu", "CPU", "ok", f"{host.name}, {_cores(host.cores)}")
    memory = f"{format_size(host.free_bytes)} free of {format_size(host.total_bytes)}"
    if host.limited_by != "RAM":
        memory += f", under {host.limited_by}"
    if host.reserved_bytes:
        memory += f", once {format_size(host.reserved_bytes)} is left for other snugllm processes' plans"
    if host.spare_bytes >= _SMALL_MODEL_BYTES:
        yield Check("memory", "Memory", "ok", memory)
    else:
        fix = "Close other programs." if host.limited_by == "RAM" else f"Raise {host.limited_by}."
        yield Check("low_memory", "Memory", "warning", f"{memory}: few models will fit.", fix)


def limit_checks() -> Iterator[Check]:
    # cgroup v1 writes "no limit" as a number near 2 ** 63.
    totals = [total for total, _ in cgroups.memory_limits() if total < 1 << 62]
    limits = [f"{format_size(min(totals))} (cgroup)"] if totals else []
    if quotas := [*cgroups.core_quotas()]:
        limits.append(f"{_cores(min(quotas))} (cgroup)")
    with suppress(ImportError):  # Windows
        import resource

        for name, kind in (("ulimit -v", resource.RLIMIT_AS), ("ulimit -d", resource.RLIMIT_DATA)):
            if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                limits.append(f"{format_size(limit)} ({name})")
    if limits:
        yield Check("limits", "Limits", "info", ", ".join(limits))
    else:
        yield Check("limits", "Limits", "ok", "None from cgroups or ulimit")


def _cores(count: float) -> str:
    return f"{count:g} core" + "s" * (count != 1)


def disk_checks() -> Iterator[Check]:
    # huggingface_hub raises this for a malformed HF_ENDPOINT, and may quote it. `hub_checks` reports that.
    with suppress(ValueError):
        yield _disk(cache_root(), "models", _DEFAULT_MODEL_BYTES, "HF_HUB_CACHE")
    folders = {"kernels": cache_folder(), "chats": data_folder()}
    ours = [_disk(folder, use, _OWN_FILES_BYTES, "SNUGLLM_HOME") for use, folder in folders.items()]
    yield from [check for check in ours if check.state != "ok"] or ours[:1]


def _disk(folder: Path, use: str, wanted_bytes: int, variable: str) -> Check:
    shown = _from_home(folder)
    try:
        # A link that leads nowhere, as to a drive that is not mounted, is in the way too.
        nearest = next(p for p in (folder, *folder.absolute().parents) if p.is_symlink() or p.exists())
        free_bytes = shutil.disk_usage(nearest).free
        if free_bytes:
            tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        fix = f"Set {variable} to a folder that you can write."
        cause = f"Cannot write {use} to {shown}: {error.strerror}."
        return Check("unwritable", "Disk", "warning", cause, fix)
    room = f"{format_size(free_bytes)} free for {use} in {shown}"
    if free_bytes < wanted_bytes:
        fix = f"Free some space, or set {variable} to a folder on another disk."
        return Check("low_disk", "Disk", "warning", f"Only {room}.", fix)
    return Check("disk", "Disk", "ok", room)


def _from_home(path: Path) -> Path:
    with suppress(ValueError, RuntimeError):
        return "~" / path.relative_to(Path.home())
    return path
