"""The plan's buffers, as views of a few arenas."""

from typing import Any

from ...kernels.interface import Array, Backend
from ..errors import DoesNotFit
from ..planning.plan import Plan
from ..units import format_size


def allocate(plan: Plan, backend: Backend[Any]) -> dict[str, Array]:
    arrays = {}
    for arena, size_bytes in plan.arena_bytes.items():
        try:
            rest = backend.allocate(size_bytes, sparse=arena == "cache")
        except MemoryError as error:
            raise DoesNotFit(
                f"The system refused {format_size(size_bytes)} for the {arena} ({error}).",
                "Free some memory, or set a lower --memory-limit.",
            ) from None
        for buffer in (buffer for buffer in plan.buffers if buffer.arena == arena):
            arrays[buffer.name] = backend.view(rest[: buffer.size_bytes], buffer.dtype, buffer.shape)
            rest = rest[buffer.span_bytes :]
    return arrays
