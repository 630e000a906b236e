"""Which guesses are worth a row of the next step."""

from collections.abc import Mapping
from typing import NamedTuple

from ..planning.plan import Capacity, StepCost
from ..scheduling.sequence import Sequence
from .ngram import Lookup

# A row must promise this many times what it costs, since both figures are estimates.
_MARGIN = 1.25


class _Guess(NamedTuple):
    chance: float  # that it is accepted
    sequence: Sequence
    token: int


class Proposer:
    """It reads no clock, so the same requests in the same order always give the same steps."""

    def __init__(self, capacity: Capacity, cost: StepCost) -> None:
        self._capacity, self._cost = capacity, cost
        self._lookups: dict[Sequence, Lookup] = {}

    def forget(self, sequence: Sequence) -> None:
        self._lookups.pop(sequence, None)

    def propose(self, limits: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        """For a step that decodes these sequences, each of which may grow to so many tokens.

        Rows are added, likeliest first, for as long as they raise the tokens expected for the step's cost.
        """
        spare_rows = self._capacity.speculating_rows - len(limits)
        if spare_rows <= 0:
            return {}
        self._lookups = {sequence: lookup for sequence, lookup in self._lookups.items() if sequence in limits}
        guesses = [guess for sequence, most in limits.items() for guess in self._guesses(sequence, most)]
        guesses.sort(key=lambda guess: -guess.chance)  # stable, so each sequence's stay in order

        expected, cost = float(len(limits)), self._cost.of_step([len(each.tokens) for each in limits])
        proposals: dict[Sequence, list[int]] = {}
        for chance, sequence, token in guesses[:spare_rows]:
            more = self._cost.of_row(len(sequence.tokens))
            if chance * cost < _MARGIN * more * expected:
                break
            expected, cost = expected + chance, cost + more
            proposals.setdefault(sequence, []).append(token)
        return proposals

    def _guesses(self, sequence: Sequence, limit: int) -> list[_Guess]:
        if sequence not in self._lookups:
            self._lookups[sequence] = Lookup(limit)
        # The step gives one more token than it accepts.
        most = min(self._capacity.proposed_tokens, limit - len(sequence.tokens) - 1)
        guesses, so_far = [], 1.0
        for token, chance in self._lookups[sequence].guesses(sequence.tokens, most):
            so_far *= chance
            guesses.append(_Guess(so_far, sequence, token))
        return guesses
