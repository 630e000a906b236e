"""Arenas in the host's memory."""

import contextlib
import mmap
import sys


def map_arena(size_bytes: int, *, sparse: bool) -> mmap.mmap:
    """Zeroed, resident only once written, and returned to the system when the last view of it goes."""
    try:
        if sys.platform == "win32":
            memory = mmap.mmap(-1, size_bytes)
        else:
            memory = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(error.strerror) from None
    if sys.platform == "linux":
        # Huge pages spare the TLB while weights stream, but would make an unused KV cache resident.
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_NOHUGEPAGE if sparse else mmap.MADV_HUGEPAGE)
    return memory
