"""How much of each arena is really held."""

import ctypes
import mmap
import sys

from ...kernels.interface import Array
from ..planning.plan import Arena, Part


def _host_spans(part: Part, buffers: dict[str, Array]) -> dict[Arena, int]:
    """Where each arena starts. Empty unless they are all in this process's address space."""
    starts: dict[Arena, int] = {}
    for buffer in part.buffers if part.device == "cpu" and sys.platform != "win32" else ():
        array = buffers[buffer.name]
        if buffer.arena not in starts and buffer.size_bytes:
            address = array.data_ptr() if hasattr(array, "data_ptr") else array.ctypes.data
            starts[buffer.arena] = address - part.offsets[buffer.name].start
    return starts


def fill_caches(part: Part, buffers: dict[str, Array]) -> None:
    """In RAM a page is held only once it has been written. What the KV cache and the slots held is lost."""
    starts = _host_spans(part, buffers)
    if "cache" in starts:
        ctypes.memset(starts["cache"], 0, part.arena_bytes["cache"])
    if "experts" in starts:
        buffers["expert_slots"][...] = 0


def held_bytes(part: Part, buffers: dict[str, Array]) -> dict[Arena, int]:
    """In RAM, the pages that the system says are resident. Elsewhere, the sizes that the backend reports."""
    held = dict.fromkeys(part.arena_bytes, 0)
    if starts := _host_spans(part, buffers):
        return held | {arena: _resident(start, part.arena_bytes[arena]) for arena, start in starts.items()}
    for buffer in part.buffers:
        held[buffer.arena] += buffers[buffer.name].nbytes
    return held


def _resident(start: int, size_bytes: int) -> int:
    flags = ctypes.create_string_buffer(-(-size_bytes // mmap.PAGESIZE))
    if ctypes.CDLL(None, use_errno=True).mincore(ctypes.c_void_p(start), ctypes.c_size_t(size_bytes), flags):
        raise OSError(ctypes.get_errno(), "The system does not say which pages are resident")
    return min(size_bytes, (len(flags) - flags.raw.count(0)) * mmap.PAGESIZE)
