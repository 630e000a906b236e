"""How fast a device reads its memory, which is what limits decoding."""

import ctypes
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ...kernels.host_memory import map_arena
from ..home import note_path, recall, remember
from ..units import MIB
from .device import Device
from .gpu_catalog import matches

_PIECE_BYTES = 4 * MIB
_QUICK_SECONDS, _THOROUGH_SECONDS = 0.06, 2.0  # for getting the pages, which a virtual machine makes slow


def known_bytes_a_second(device: Device) -> int | None:
    """The maker's figure for a GPU. For RAM, the best that was ever measured here."""
    if device.bytes_a_second or device.absent:
        return device.bytes_a_second
    if device.kind == "cuda":
        return next((gpu.gigabytes_a_second * 10**9 for gpu in matches(device.name)), None)
    return _remembered(device) or None


def bytes_a_second(device: Device) -> int | None:
    """As `known_bytes_a_second`, but RAM is measured if it has no good figure yet."""
    if device.kind != "cpu" or device.absent:
        return known_bytes_a_second(device)
    known = _remembered(device)
    if known and (_is_busy() or not measured_under_load(device)):
        return known
    return measure_host(device, _QUICK_SECONDS) or known or None


def measured_under_load(device: Device) -> bool:
    """Then other programs had the cores for part of the time, and the figure is too low."""
    return device.kind == "cpu" and recall(_note(device)).get("under_load") is True


def _is_busy() -> bool:
    return hasattr(os, "getloadavg") and os.getloadavg()[0] > 0.75 * (os.cpu_count() or 1)


def _note(device: Device) -> Path:
    return note_path("bandwidth", device.name, device.cores)


def _remembered(device: Device) -> int:
    rate = recall(_note(device)).get("bytes_a_second")
    return rate if isinstance(rate, int) and 10**8 < rate < 10**13 else 0


def measure_host(device: Device, seconds: float = _THOROUGH_SECONDS) -> int | None:
    """Every core has the C library compare the halves of its part of a block larger than the caches.

    That is two streams a core, which are read faster than one.
    """
    cache_bytes = _last_cache_bytes()
    each_bytes = (
        -(-max(4 * cache_bytes, 32 * MIB * device.cores) // device.cores // _PIECE_BYTES) * _PIECE_BYTES
    )
    if sys.platform == "win32" or each_bytes * device.cores > device.spare_bytes // 2:
        return None
    compare = ctypes.CDLL(None).memcmp
    compare.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t
    filled, deadline = [0] * device.cores, time.monotonic() + seconds

    def fill(core: int) -> None:
        while filled[core] < each_bytes and time.monotonic() < deadline:
            ctypes.memset(start + core * each_bytes + filled[core], 1, _PIECE_BYTES)
            filled[core] += _PIECE_BYTES

    def read(core: int) -> None:
        first, half = start + core * each_bytes, filled[core] // 2
        compare(first, first + half, half)

    try:
        arena = map_arena(each_bytes * device.cores, sparse=False)
        start = ctypes.addressof(ctypes.c_char.from_buffer(arena))
        _on_each_core(device.cores, fill)
        if sum(filled) < 2 * cache_bytes:
            return None
        rounds = (_on_each_core(device.cores, read) for _ in range(3 if seconds == _QUICK_SECONDS else 15))
        rate = max(_remembered(device), int(sum(filled) / min(rounds)))
    except (MemoryError, RuntimeError):  # a ulimit allows no such block, or no more threads
        return None
    ever_idle = not _is_busy() or (_remembered(device) and not measured_under_load(device))
    remember(_note(device), {"bytes_a_second": rate, "under_load": not ever_idle})
    return rate


def _on_each_core(cores: int, work: Callable[[int], object]) -> float:
    """Seconds from the first thread's start to the last one's end."""
    times: list[float] = []

    def timed(core: int) -> None:
        times.append(time.perf_counter())
        work(core)
        times.append(time.perf_counter())

    threads: list[threading.Thread] = []
    try:
        for core in range(cores):
            (thread := threading.Thread(target=timed, args=(core,))).start()
            threads.append(thread)
    finally:  # the block must outlive them
        for thread in threads:
            thread.join()
    return max(times) - min(times)


def _last_cache_bytes() -> int:
    sizes = {}
    for folder in Path("/sys/devices/system/cpu").glob("cpu[0-9]*/cache/index3"):
        with suppress(OSError, ValueError):
            kib = int((folder / "size").read_text().strip().removesuffix("K"))
            sizes[(folder / "shared_cpu_list").read_text()] = kib << 10
    return sum(sizes.values()) or 32 * MIB
