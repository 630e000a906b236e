"""The interface of whatever proposes draft tokens: n-grams, an MTP head or a draft model."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Mapping
from typing import NamedTuple

from ..runtime.sampler import Sampler
from ..scheduling.sequence import Chunk, Sequence


class Wish(NamedTuple):
    """What a decoding sequence could use."""

    most_tokens: int  # in the end, with its prompt
    sampler: Sampler


class Guess(NamedTuple):
    token: int
    chance: float  # that it is right, if those before it are


Rounds = Generator[dict[Sequence, Guess], None, None]


class Drafter(ABC):
    @abstractmethod
    def rounds(self, wishes: Mapping[Sequence, Wish], most: int) -> Rounds:
        """Up to `most` rounds, each with one more token for some of those that the round before had."""

    def observe(self, chunks: list[Chunk]) -> None:
        """After every step, once its tokens are accepted and before its draft tokens lose their pages."""
        return

    def observe_ahead(self, chunks: list[Chunk]) -> None:
        """In place of `observe`, for a step that has only been queued by `NativeRunner.start`."""
        return

    @abstractmethod
    def forget(self, sequence: Sequence) -> None: ...
