"""Which draft tokens are worth a row of the next step."""

from collections.abc import Mapping
from typing import NamedTuple

from ..planning.plan import Capacity, StepCost
from ..scheduling.sequence import Sequence
from .ngram import NgramIndex

# A row must promise this many times what it costs, since both figures are estimates.
_MARGIN = 1.25


class _Draft(NamedTuple):
    chance: float  # that it is accepted
    sequence: Sequence
    token: int


class Proposer:
    """It reads no clock, so the same requests in the same order always give the same steps."""

    def __init__(self, capacity: Capacity, cost: StepCost) -> None:
        self._capacity, self._cost = capacity, cost
        self._indexes: dict[Sequence, NgramIndex] = {}

    def forget(self, sequence: Sequence) -> None:
        self._indexes.pop(sequence, None)

    def propose(self, limits: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        """For a step that decodes these sequences, each of which may grow to so many tokens.

        Rows are added, likeliest first, for as long as they raise the tokens expected for the step's cost.
        """
        spare_rows = self._capacity.speculating_rows - len(limits)
        if spare_rows <= 0:
            return {}
        self._indexes = {sequence: index for sequence, index in self._indexes.items() if sequence in limits}
        drafts = [draft for sequence, most in limits.items() for draft in self._drafts(sequence, most)]
        drafts.sort(key=lambda draft: -draft.chance)  # stable, so each sequence's stay in order

        expected, cost = float(len(limits)), self._cost.of_step([len(each.tokens) for each in limits])
        chosen: dict[Sequence, list[int]] = {}
        for chance, sequence, token in drafts[:spare_rows]:
            more = self._cost.of_row(len(sequence.tokens)) + self._cost.drafting * (not chosen)
            if chance * cost < _MARGIN * more * expected:
                break
            expected, cost = expected + chance, cost + more
            chosen.setdefault(sequence, []).append(token)
        return chosen

    def _drafts(self, sequence: Sequence, limit: int) -> list[_Draft]:
        if sequence not in self._indexes:
            self._indexes[sequence] = NgramIndex(limit)
        # The step gives one more token than it accepts.
        most = min(self._capacity.draft_tokens, limit - len(sequence.tokens) - 1)
        drafts, so_far = [], 1.0
        for token, chance in self._indexes[sequence].drafts(sequence.tokens, most):
            so_far *= chance
            drafts.append(_Draft(so_far, sequence, token))
        return drafts
