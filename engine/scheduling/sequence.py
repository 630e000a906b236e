"""One prompt and its reply so far."""

import hashlib
from array import array
from collections.abc import Iterable
from dataclasses import dataclass

from ...kernels.layouts import PAGE_TOKENS


class Sequence:
    def __init__(self, prompt: Iterable[int]) -> None:
        self.tokens = array("i", prompt)
        self.prompt_length = len(self.tokens)
        self.pages = array("i")
        self.computed = 0  # how many of the tokens are in the cache
        self.cached_tokens: int | None = None  # how many were there already when it first ran
        self._keys: list[bytes] = []

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    def key(self, page: int) -> bytes:
        """Names a full page by its tokens and all those before it."""
        for index in range(len(self._keys), page + 1):
            tokens = self.tokens[index * PAGE_TOKENS : (index + 1) * PAGE_TOKENS].tobytes()
            self._keys.append(hashlib.blake2b(b"".join((*self._keys[-1:], tokens)), digest_size=16).digest())
        return self._keys[page]


@dataclass(frozen=True)
class Chunk:
    """The tokens of one sequence in one step. Decoding is a chunk of one."""

    sequence: Sequence
    start: int
    end: int

    @property
    def samples(self) -> bool:
        return self.end == len(self.sequence.tokens)
