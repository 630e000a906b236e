"""Which models to evict to make room for another. A pure function of sizes and times."""

from collections.abc import Sequence
from typing import Protocol, TypeVar

from ..planning.joint import Footprint, Sizes, combined


class Resident(Protocol):
    footprint: Footprint
    holders: int  # requests that are using it
    used_at: float


_Resident = TypeVar("_Resident", bound=Resident)


def victims(loaded: Sequence[_Resident], needed: Footprint, budgets: Sizes) -> list[_Resident]:
    """The least recently used, and busy ones only if the idle are not enough. The caller waits for those.

    One that the newcomer fits beside after all is spared, so a small model survives a large one's eviction.
    """

    def is_enough(gone: Sequence[_Resident]) -> bool:
        kept = (each.footprint for each in loaded if each not in gone)
        return combined([needed, *kept]).within({device: budgets[device] for device in needed.own})

    chosen: list[_Resident] = []
    for each in sorted(loaded, key=lambda each: (each.holders > 0, each.used_at)):
        if not is_enough(chosen):
            chosen.append(each)
    for each in chosen[::-1]:
        if is_enough(fewer := [other for other in chosen if other is not each]):
            chosen = fewer
    return chosen
