"""The expert cache: slots on a device for the MoE experts in use, whose home is pinned RAM or a file.

A miss is copied into a slot before the matmuls run, so no answer depends on what is cached. The backend does
all of this inside a recorded step. It takes the slot that was used longest ago, the first among equals, but
never one of the layer that is running.

A prompt needs nearly every expert once, and must not flush those of the replies. So its hits do not count as
uses, and its misses rank just above empty slots.
"""

from dataclasses import dataclass
from typing import Protocol

from .interface import Array

# The entries of `counters`. Lookups and misses are those of decoding, and wrap around.
CLOCK, LOOKUPS, MISSES, FAILURES = range(4)
PROMPT_USE, LAST_CLOCK = 1, (1 << 31) - 4  # the clock counts steps, and a use is one more than it
SLOT_ALIGNMENT = 256  # of a slot, and of each array in it


def prefetches(pairs: int, experts: int, slots: int) -> bool:
    """Whether a GPU's step copies each layer's experts while the layer before runs: it uses nearly all."""
    return pairs >= 32 * experts and slots >= 2 * experts


@dataclass(frozen=True)
class ExpertCache:
    """All but `slots` is int32, and zeros are an empty cache. Layers are numbered among its own."""

    slots: Array  # [slots, bytes] uint8: at least as many as a layer has experts
    owners: Array  # [slots]: 1 + the index of its expert in the flattened `table`, or 0
    last_used: Array  # [slots]
    table: Array  # [layers, at least the experts]: each expert's slot, if that slot's owner agrees
    misses: Array  # [1 + experts]: how many experts are to be copied, and which
    counters: Array


@dataclass(frozen=True)
class StoredExperts:
    """One layer's experts, end to end in a file. One that cannot be read as it was written is a failure."""

    descriptor: Array  # [1] int32
    offset: int
    expert_bytes: int
    checksums: Array  # [experts] int32


class CachesExperts(Protocol):
    """A backend whose layout has `expert_home`. `home` is `[experts, bytes]` in RAM, or `StoredExperts`."""

    def fetch_experts(self, cache: ExpertCache, layer: int, home: Array, starts: Array, prompt: bool) -> None:
        """Bring in the experts that have pairs, by the `starts` of their `Routes`."""
