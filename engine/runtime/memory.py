"""The plan's buffers, as views of a few arenas."""

from typing import Any

from ...kernels.interface import Array, Backend
from ...kernels.layouts import round_up
from ..errors import DoesNotFit
from ..planning.plan import ARENA_ALIGNMENT, ARENAS, Plan
from ..units import format_size


def allocate(plan: Plan, backend: Backend[Any]) -> dict[str, Array]:
    arrays = {}
    for arena in ARENAS:
        buffers = [buffer for buffer in plan.buffers if buffer.arena == arena]
        size_bytes = round_up(sum(buffer.span_bytes for buffer in buffers), ARENA_ALIGNMENT)
        try:
            rest = backend.allocate(size_bytes, sparse=arena == "cache")
        except MemoryError as error:
            raise DoesNotFit(
                f"The system refused {format_size(size_bytes)} for the {arena} ({error}).",
                "Free some memory, or set a lower --memory-limit.",
            ) from None
        for buffer in buffers:
            arrays[buffer.name] = backend.view(rest[: buffer.size_bytes], buffer.dtype, buffer.shape)
            rest = rest[buffer.span_bytes :]
    return arrays
