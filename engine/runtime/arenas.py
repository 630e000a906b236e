"""A part's buffers, as views of a few arenas."""

from typing import Any

from ...kernels.interface import Array, Backend, HostMirror
from ..errors import DoesNotFit
from ..planning.plan import Arena, Part
from ..units import format_size


def allocate(part: Part, backend: Backend[Any]) -> tuple[dict[Arena, Array], dict[str, Array]]:
    """The arenas and the buffers, by name."""
    arenas = {}
    for arena in dict.fromkeys(buffer.arena for buffer in part.buffers):
        size_bytes = part.arena_bytes[arena]
        try:
            arenas[arena] = backend.allocate(size_bytes, sparse=arena == "cache")
        except MemoryError as error:
            raise DoesNotFit(
                f"The system refused {format_size(size_bytes)} for the {arena} ({error}).",
                "Free some memory, or set a lower --memory-limit.",
            ) from None
    return arenas, {
        buffer.name: backend.view(arenas[buffer.arena][part.offsets[buffer.name]], buffer.dtype, buffer.shape)
        for buffer in part.buffers
    }


def open_mirror(backend: Backend[Any], raw: Array) -> HostMirror:
    try:
        return backend.mirror(raw)
    except MemoryError as error:
        raise DoesNotFit(
            f"The system refused {format_size(raw.shape[0])} of RAM ({error}).",
            "Free some RAM, not the GPU's memory. WSL2 and containers may also limit how much is pinned.",
        ) from None
