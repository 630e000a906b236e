"""How often a model's guesses turn out right, by how sure of them it was."""

import math
from collections.abc import Iterable

from ..events import SampledToken
from ..scheduling.sequence import Sequence
from .drafter import Guess

_LEVELS = 10
_LEARNING_RATE = 0.04
_USUAL_CHANCE = 0.7
_FORGETTING = 0.002  # for each step without a guess, so that a drafter that was given up is tried again


class Acceptance:
    def __init__(self) -> None:
        self.usual = _USUAL_CHANCE  # of a guess that has not been made yet
        # For sampled replies and for greedy ones. At first a guess is about as good as it says.
        self._chances = [[0.15 + 0.8 * (level + 0.5) / _LEVELS for level in range(_LEVELS)] for _ in range(2)]
        self._unjudged: dict[Sequence, list[tuple[int, int, bool, int]]] = {}

    def guess(self, sequence: Sequence, ahead: int, sampled: SampledToken, *, greedy: bool) -> Guess:
        """`sampled` is to come so many tokens after the sequence's next."""
        level = int(_LEVELS * min(0.999, math.exp(sampled.logprob))) if sampled.logprob <= 0 else 0
        noted = (len(sequence.tokens) + ahead, sampled.token, greedy, level)
        self._unjudged[sequence] = [*self._unjudged.get(sequence, ())[:ahead], noted]
        return Guess(sampled.token, self._chances[greedy][level])

    def judge(self, sequences: Iterable[Sequence]) -> None:
        """By the tokens that came, whether or not a guess had a row."""
        if not self._unjudged:
            self.usual += _FORGETTING * (_USUAL_CHANCE - self.usual)
        for sequence in sequences:
            for position, token, greedy, level in self._unjudged.pop(sequence, ()):
                if position >= len(sequence.tokens):
                    break
                hit, chances = sequence.tokens[position] == token, self._chances[greedy]
                chances[level] += _LEARNING_RATE * (hit - chances[level])
                self.usual += _LEARNING_RATE / 2 * (hit - self.usual)
                if not hit:
                    break

    def forget(self, sequence: Sequence) -> None:
        self._unjudged.pop(sequence, None)
