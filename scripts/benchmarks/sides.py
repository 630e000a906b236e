"""How every benchmark compares: sides take turns, and a figure is the median of its runs."""

import statistics
from collections.abc import Callable, Iterable
from typing import TypeVar

Side = TypeVar("Side")


class Runs(tuple[float, ...]):
    """One figure's measurements. It is formatted as its median, then its range."""

    @property
    def median(self) -> float:
        return statistics.median(self)

    def over(self, other: "Runs") -> "Runs":
        """The ratio in each round."""
        return Runs(ours / theirs for ours, theirs in zip(self, other, strict=True))

    def __format__(self, spec: str) -> str:
        spec = spec or (".3g" if max(self) < 999 else ",.0f")
        return f"{self.median:{spec}} ({min(self):{spec}}–{max(self):{spec}})"


def turns(sides: Iterable[Side], rounds: int) -> list[Side]:
    """A B, B A, A B: a machine that drifts favours neither."""
    order = list(sides)
    return [side for index in range(rounds) for side in order[:: -1 if index % 2 else 1]]


def alternate(
    sides: Iterable[Side], rounds: int, measure: Callable[[Side], Iterable[float]]
) -> dict[Side, list[Runs]]:
    """For each side, the runs of each figure that `measure` gives."""
    found: dict[Side, list[Iterable[float]]] = {side: [] for side in sides}
    for side in turns(found, rounds):
        found[side].append(measure(side))
    return {side: [*map(Runs, zip(*runs, strict=True))] for side, runs in found.items()}


def heading(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |\n{'|---' * len(cells)}|")


def row(*cells: object) -> None:
    print(f"| {' | '.join(map(format, cells))} |", flush=True)
