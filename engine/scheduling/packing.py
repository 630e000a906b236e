"""Packs whole texts into steps, for a model that embeds or scores."""

from bisect import bisect_right
from collections import deque
from collections.abc import Sequence
from typing import Generic, TypeVar

_Owner = TypeVar("_Owner")


class Packer(Generic[_Owner]):
    """Requests take turns to choose first, so a query never waits behind a thousand documents.

    Each gives its longest texts that still fit, which fills nearly every step exactly. A text that is longer
    than `step_tokens` has a step to itself.
    """

    def __init__(self, step_tokens: int, step_texts: int) -> None:
        self._step_tokens, self._step_texts = step_tokens, step_texts
        self._waiting: deque[tuple[_Owner, list[tuple[int, int]]]] = deque()

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, owner: _Owner, lengths: Sequence[int]) -> None:
        self._waiting.append((owner, sorted((length, index) for index, length in enumerate(lengths))))

    def remove(self, owner: _Owner) -> None:
        self._waiting = deque(each for each in self._waiting if each[0] != owner)

    def next_step(self) -> list[tuple[_Owner, int]]:
        """Each text as its owner and its index there."""
        step, room = list[tuple[_Owner, int]](), self._step_tokens
        for owner, left in self._waiting:
            while left and len(step) < self._step_texts:
                fitting = bisect_right(left, (room + 1,)) if step else len(left)
                if not fitting:
                    break
                length, index = left.pop(fitting - 1)
                step.append((owner, index))
                room -= length
        self._waiting.rotate(-1)
        self._waiting = deque(each for each in self._waiting if each[1])
        return step
