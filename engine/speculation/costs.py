"""What rows and rounds of drafting cost. The plan's estimates are corrected by the steps that have run."""

import statistics
from collections import deque
from itertools import chain

from ..planning.plan import StepCost

_SAMPLES = 9  # for each number of rows
_STALE_STEPS = 300  # so that a size that was slow once, as on a busy machine, is tried again


class Costs:
    """All are in the unit of `StepCost`. Until it is told of any time, it gives that estimate."""

    def __init__(self, estimate: StepCost) -> None:
        self._estimate, self._steps = estimate, 0
        # Seconds for each unit of the estimate, by a step's rows, with the step that last added to them.
        self._paces: dict[int, tuple[deque[float], int]] = {}
        self._corrections: dict[int, float] = {}
        self._unit_seconds, self._round_seconds = 0.0, deque[float](maxlen=_SAMPLES)

    @property
    def of_round(self) -> float:
        """A reply's first round also reads its prompt, so a few rounds must not condemn the drafter."""
        if len(self._round_seconds) < _SAMPLES or not self._unit_seconds:
            return self._estimate.draft_round
        return statistics.median(self._round_seconds) / self._unit_seconds

    def of_step(self, contexts: list[int], drafts: int) -> float:
        """To decode sequences of these lengths, with that many draft tokens among them."""
        rows = len(contexts) + drafts
        nearest = min(self._corrections, key=lambda known: abs(known - rows), default=None)
        correction = 1.0 if nearest is None else self._corrections[nearest]
        return self._estimated(contexts, drafts) * correction + self._estimate.drafting * bool(drafts)

    def time_round(self, seconds: float) -> None:
        self._round_seconds.append(seconds)

    def time_step(self, contexts: list[int], drafts: int, seconds: float) -> None:
        self._steps, rows = self._steps + 1, len(contexts) + drafts
        paces = self._paces[rows][0] if rows in self._paces else deque[float](maxlen=_SAMPLES)
        paces.append(seconds / self._estimated(contexts, drafts))
        self._paces[rows] = paces, self._steps
        self._paces = {
            size: each for size, each in self._paces.items() if self._steps - each[1] < _STALE_STEPS
        }
        self._unit_seconds = statistics.median(chain.from_iterable(each for each, _ in self._paces.values()))
        self._corrections = {
            size: statistics.median_low(each) / self._unit_seconds
            for size, (each, _) in self._paces.items()
            if len(each) > 2
        }
        if self._steps % _STALE_STEPS == 0:
            self._round_seconds.clear()

    def _estimated(self, contexts: list[int], drafts: int) -> float:
        return self._estimate.of_step(contexts) + drafts * self._estimate.of_row(
            sum(contexts) // len(contexts)
        )
