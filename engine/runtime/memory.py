"""The plan's buffers, as views of a few arenas."""

import contextlib
import mmap
import sys

import torch
from torch import Tensor

from ...kernels.layouts import round_up
from ..errors import DoesNotFit
from ..planning.plan import ARENA_ALIGNMENT, ARENAS, Arena, Plan
from ..units import format_size


def allocate(plan: Plan) -> dict[str, Tensor]:
    """Zeroed, and resident only once written. An arena goes back to the system with its last view."""
    tensors = {}
    for arena in ARENAS:
        buffers = [buffer for buffer in plan.buffers if buffer.arena == arena]
        memory = _map(arena, round_up(sum(buffer.span_bytes for buffer in buffers), ARENA_ALIGNMENT))
        for buffer in buffers:
            tensors[buffer.name] = (
                memory[: buffer.size_bytes].view(getattr(torch, buffer.dtype)).view(buffer.shape)
            )
            memory = memory[buffer.span_bytes :]
    return tensors


def _map(arena: Arena, size_bytes: int) -> Tensor:
    try:
        if sys.platform == "win32":
            memory = mmap.mmap(-1, size_bytes)
        else:
            memory = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise DoesNotFit(
            f"The system refused {format_size(size_bytes)} for the {arena} ({error.strerror}).",
            "Free some memory, or set a lower --memory-limit.",
        ) from None
    if sys.platform == "linux":
        # Huge pages make weights quicker to load and to stream, but would make an unused cache resident.
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_NOHUGEPAGE if arena == "cache" else mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)
