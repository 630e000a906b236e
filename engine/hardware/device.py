"""The memory and cores that this process may use now, on the host or on a GPU."""

import math
import os
import platform
import re
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from ...kernels.layouts import Memory
from ..units import GIB, MIB
from . import cgroups
from .nvml import PCIE_4_BYTES_A_SECOND, GpuInfo, Survey, survey, under_windows
from .reservations import untouched_bytes
from .torch_build import torch_build

_GPU_RESERVE_BYTES = 3 * GIB // 10
_DESKTOP_BYTES = GIB  # of a GPU that drives a display
_DISK_RESERVE_BYTES = GIB
# What is assumed of another machine's host.
_ABSENT_CORES, _ABSENT_USED_BYTES, _ABSENT_BYTES_A_SECOND = 8, 2 * GIB, 50 * 10**9


@dataclass(frozen=True)
class Device:
    kind: str
    name: str
    total_bytes: int
    free_bytes: int
    spare_bytes: int  # the free memory, less what is left for the machine's owner
    limited_by: str
    cores: int
    index: int | None = None
    reserved_bytes: int = 0  # RAM that other engines have planned for and not yet touched; it is not free
    absent: bool = False  # it is in another machine
    bytes_a_second: int | None = None  # of its memory, as rated
    can_pin: bool = True  # of RAM. Windows and WSL2 let a GPU pin little of it
    # The rest are a GPU's.
    uuid: str = ""
    driver: str = ""
    capability: tuple[int, int] | None = None
    unified: bool = False  # its memory is the host's
    one_of_several: bool = False
    link_bytes_a_second: int = PCIE_4_BYTES_A_SECOND

    @property
    def in_ram(self) -> bool:
        return self.kind == "cpu" or self.unified

    @property
    def label(self) -> str:
        """As --device would name it."""
        return self.kind if self.index is None else f"{self.kind}:{self.index}"


@dataclass(frozen=True)
class _Limit:
    name: str
    total_bytes: int
    free_bytes: int
    reserve_bytes: int


def find_host(threads: int | None = None, *, needs_torch: bool = False) -> Device:
    cores = _usable_cores()
    reserved_bytes = sum(untouched_bytes().values())
    ram = psutil.virtual_memory()
    shared = [_Limit("RAM", ram.total, ram.available - reserved_bytes, _ram_reserve_bytes(ram.total))]
    # A container's limit is all ours, so it needs only a margin.
    shared += [
        _Limit("the cgroup limit", total, free, min(GIB, total // 10))
        for total, free in cgroups.memory_limits()
    ]
    limits = [*shared, *_resource_limits(threads or cores, needs_torch)]
    tightest = min(limits, key=lambda limit: limit.free_bytes)
    return Device(
        kind="cpu",
        name=_processor_name(),
        total_bytes=min(limit.total_bytes for limit in shared),
        free_bytes=max(0, tightest.free_bytes),
        spare_bytes=max(0, min(limit.free_bytes - limit.reserve_bytes for limit in limits)),
        limited_by=tightest.name,
        cores=cores,
        reserved_bytes=reserved_bytes if tightest in shared else 0,
        can_pin=not under_windows(),
    )


def _ram_reserve_bytes(total_bytes: int) -> int:
    return min(max(2 * GIB, total_bytes * 15 // 100), total_bytes // 4)


def absent_host(total_bytes: int) -> Device:
    free_bytes = total_bytes - min(_ABSENT_USED_BYTES, total_bytes // 4)
    sizes = (total_bytes, free_bytes, free_bytes - _ram_reserve_bytes(total_bytes))
    return Device(
        "cpu", "a CPU", *sizes, "RAM", _ABSENT_CORES, absent=True, bytes_a_second=_ABSENT_BYTES_A_SECOND
    )


def find_disk(folder: Path) -> Device:
    """The disk of a folder whose files may all be replaced, and which need not exist yet."""
    total_bytes, _, free_bytes = shutil.disk_usage(next(filter(Path.exists, (folder, *folder.parents))))
    free_bytes += sum(path.stat().st_size for path in folder.glob("*"))
    spare_bytes = max(0, free_bytes - _DISK_RESERVE_BYTES)
    return Device("disk", str(folder), total_bytes, free_bytes, spare_bytes, "the cache folder's disk", 0)


def gpu_device(gpu: GpuInfo, found: Survey) -> Device:
    device = replace(
        find_host(needs_torch=True),
        kind="cuda",
        name=gpu.name,
        index=gpu.index,
        uuid=gpu.uuid,
        driver=found.driver,
        capability=gpu.capability,
        one_of_several=len(found.gpus) > 1,
        bytes_a_second=gpu.bytes_a_second,
        link_bytes_a_second=gpu.link_bytes_a_second,
    )
    if gpu.total_bytes is None or gpu.free_bytes is None:
        return replace(device, unified=True)
    reserve_bytes = GIB if gpu.drives_display else _GPU_RESERVE_BYTES
    return _with_own_memory(device, gpu.total_bytes, gpu.free_bytes, reserve_bytes)


def absent_gpu(
    name: str, total_bytes: int, capability: tuple[int, int] | None = None, bytes_a_second: int | None = None
) -> Device:
    """Idle, and with no display."""
    device = Device(
        "cuda", name, 0, 0, 0, "", 1, capability=capability, absent=True, bytes_a_second=bytes_a_second
    )
    return _with_own_memory(device, total_bytes, total_bytes, _GPU_RESERVE_BYTES)


def with_desktop(gpu: Device) -> Device:
    """An absent GPU, as it is while it drives a display."""
    return _with_own_memory(gpu, gpu.total_bytes, gpu.total_bytes - _DESKTOP_BYTES, _GPU_RESERVE_BYTES)


def without_desktop(gpu: Device) -> Device:
    return _with_own_memory(gpu, gpu.total_bytes, gpu.total_bytes, _GPU_RESERVE_BYTES)


def plug_in_device(kind: str, index: int, memory: Memory) -> Device:
    device = replace(find_host(), kind=kind, name=memory.name, index=index)
    return _with_own_memory(device, memory.total_bytes, memory.free_bytes, _GPU_RESERVE_BYTES)


def _with_own_memory(device: Device, total_bytes: int, free_bytes: int, reserve_bytes: int) -> Device:
    spare_bytes = max(0, free_bytes - reserve_bytes)
    device = replace(device, limited_by="the GPU" if device.absent else device.label, reserved_bytes=0)
    return replace(device, total_bytes=total_bytes, free_bytes=free_bytes, spare_bytes=spare_bytes)


def free_now(device: Device) -> Device:
    """A GPU as it is now, if NVML answers. Otherwise, and for any other device, the same object."""
    if device.kind != "cuda" or device.unified:
        return device
    found = survey()
    return next((gpu_device(gpu, found) for gpu in found.gpus if gpu.uuid == device.uuid), device)


def _resource_limits(threads: int, needs_torch: bool) -> Iterator[_Limit]:
    """These count address space, of which a good deal is reserved but never resident."""
    if sys.platform != "linux":
        return
    import resource

    used = psutil.Process().memory_info()
    # A thread has an 8 MiB stack, and may get a 64 MiB heap of its own. Besides the kernels' threads,
    # the engine and the server have a few, and torch has a set of its own.
    count = threads * (1 + needs_torch) + 6
    libraries = 256 * MIB + (torch_build().mapped_bytes if needs_torch and "torch" not in sys.modules else 0)
    for name, kind, taken, unused in (
        # The floors make the doctor, which has imported less by now, agree with the other commands.
        ("ulimit -v", resource.RLIMIT_AS, max(used.vms, 320 * MIB), libraries + count * 72 * MIB),
        ("ulimit -d", resource.RLIMIT_DATA, max(used.data, 96 * MIB), libraries // 4 + count * 8 * MIB),
    ):
        limit = resource.getrlimit(kind)[0]
        if limit != resource.RLIM_INFINITY:
            yield _Limit(name, limit, limit - taken - unused, 64 * MIB)


def _usable_cores() -> int:
    counts = [psutil.cpu_count(logical=False) or os.cpu_count() or 1, *map(math.ceil, cgroups.core_quotas())]
    if sys.platform == "linux":
        counts.append(len(os.sched_getaffinity(0)))
    return max(1, min(counts))


def _processor_name() -> str:
    try:
        match = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    except OSError:
        match = None
    return match[1].strip() if match else platform.machine()
