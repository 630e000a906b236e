"""One prompt and its reply so far."""

import hashlib
from array import array
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field
from typing import Any

from ...kernels.layouts import PAGE_TOKENS

Pixels = Any  # numpy's [height, width, 3] of uint8, which scheduling never imports


@dataclass(frozen=True)
class Picture:
    """A picture's place in a prompt. Each of its tiles stands for a run of tokens."""

    digest: bytes  # of its file
    starts: tuple[int, ...]  # of its tiles
    grid: tuple[int, int]  # a tile's rows and columns of tokens
    tiles: Callable[[], list[Pixels]] = field(compare=False, repr=False)  # which may have to decode it
    size_bytes: int = 0  # that it holds while it waits

    @property
    def tile_tokens(self) -> int:
        return self.grid[0] * self.grid[1]

    @property
    def end(self) -> int:
        return self.starts[-1] + self.tile_tokens


class Sequence:
    def __init__(
        self,
        prompt: Iterable[int],
        turn_ends: Container[int] = (),
        group: object = None,
        pictures: tuple[Picture, ...] = (),
    ) -> None:
        """The sequences of one request have the same `group`, and together get one request's share."""
        self.group = object() if group is None else group
        self.arrival = 0  # how many came to the scheduler before it
        self.paused = False  # its last token is not to run, since no token can be sampled for it yet
        self.tokens = array("i", prompt)
        self.prompt_length = len(self.tokens)
        self.pictures = pictures
        self.picture_rows: dict[bytes, int] = {}  # by digest, the first row of embeddings that are ready
        self.pages = array("i")
        self.window_pages = array("i")  # as `pages`, but it holds only those from `window_start` on
        self.window_start = 0
        self.turn_ends = turn_ends  # the tokens that end a message
        self.slots = (-1, -1)  # as in `Batch`; they differ only during a step
        self.snapshots: list[int] = []  # after how many tokens its linear-attention state is kept
        self.turn_start = 0  # the position of the snapshot to which the user's next message may go back
        self.short = False  # whether it uses LongRoPE's frequencies for short sequences
        self.computed = 0  # how many of the tokens are in the KV cache
        self.cached_tokens: int | None = None  # how many were there already when it first ran
        self.unscored = range(0)  # the positions whose logits are yet to give a prompt logprob
        self.likeliest = 0  # how many of the likeliest tokens go with each score
        self.draft_tokens = self.accepted_tokens = 0
        self._keys: list[bytes] = []

    def score_prompt(self, likeliest: int) -> None:
        self.unscored, self.likeliest = range(self.prompt_length - 1), likeliest

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def next_picture(self) -> Picture | None:
        """The first that has tokens still to compute."""
        return next((each for each in self.pictures if each.end > self.computed), None)

    def set_short(self, short: bool) -> None:
        if short != self.short:
            self.short, self._keys = short, []

    def key(self, page: int) -> bytes:
        """The block hash for prefix caching: of a full page's tokens and pictures, and all before them."""
        for index in range(len(self._keys), page + 1):
            tokens = self.tokens[index * PAGE_TOKENS : (index + 1) * PAGE_TOKENS].tobytes()
            shown = (p for p in self.pictures if p.starts[0] // PAGE_TOKENS == index)
            tokens += b"".join(each.digest + bytes([each.starts[0] % PAGE_TOKENS]) for each in shown)
            earlier = self._keys[-1] if index else bytes([self.short])
            self._keys.append(hashlib.blake2b(earlier + tokens, digest_size=16).digest())
        return self._keys[page]

    def has_page(self, page: int, key: bytes) -> bool:
        return page < len(self.tokens) // PAGE_TOKENS and self.key(page) == key


@dataclass(frozen=True)
class Chunk:
    """The tokens of one sequence in one step. Decoding is a chunk of one."""

    sequence: Sequence
    start: int
    end: int
    # Draft tokens after `end`, which run too. They are no part of the sequence, so no key covers them.
    drafts: tuple[int, ...] = ()

    @property
    def size(self) -> int:
        return self.end - self.start + len(self.drafts)

    @property
    def ids(self) -> "array[int]":
        return self.sequence.tokens[self.start : self.end] + array("i", self.drafts)

    @property
    def slots(self) -> tuple[int, int]:
        """As in `Batch`. Draft tokens leave no state, since it could not be taken back."""
        read, written = self.sequence.slots  # a profile's sequences have none, and share the first
        return read, -1 if self.drafts else max(0, written)

    @property
    def filled_pages(self) -> range:
        return range(self.start // PAGE_TOKENS, self.end // PAGE_TOKENS)

    @property
    def scored(self) -> range:
        """The positions that it scores, until it is committed. None is scored twice, even if recomputed."""
        unscored = self.sequence.unscored
        return range(unscored.start, min(self.end, unscored.stop))

    @property
    def samples(self) -> bool:
        return self.end == len(self.sequence.tokens)

    @property
    def rows(self) -> int:
        """How many tokens are sampled for it: one after its own, and one after each draft token."""
        return self.samples + len(self.drafts)

    @property
    def decodes(self) -> bool:
        return self.samples and self.end - self.start == 1 and self.sequence.generated > 0


@dataclass(frozen=True)
class GivenChunk(Chunk):
    """Other tokens than the sequence's own, at these positions of it. Drafters run them."""

    given: tuple[int, ...] = ()
    sampled_rows: int = 0
    given_slots: tuple[int, int] = (-1, 0)

    @property
    def ids(self) -> "array[int]":
        return array("i", self.given)

    @property
    def slots(self) -> tuple[int, int]:
        return self.given_slots

    @property
    def scored(self) -> range:
        return range(0)

    @property
    def rows(self) -> int:
        return self.sampled_rows
