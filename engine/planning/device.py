"""The memory and cores that this process may use now."""

import math
import os
import platform
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from ..units import GIB, MIB
from . import cgroups
from .torch_build import torch_build


@dataclass(frozen=True)
class Device:
    kind: str
    name: str
    total_bytes: int
    free_bytes: int
    spare_bytes: int  # the free memory, less what is left for the machine's owner
    limited_by: str
    cores: int


@dataclass(frozen=True)
class _Limit:
    name: str
    total_bytes: int
    free_bytes: int
    reserve_bytes: int


def find_device(threads: int | None = None, *, needs_torch: bool = False) -> Device:
    cores = _usable_cores()
    ram = psutil.virtual_memory()
    reserve = min(max(2 * GIB, ram.total * 15 // 100), ram.total // 4)
    shared = [_Limit("RAM", ram.total, ram.available, reserve)]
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
    )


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
