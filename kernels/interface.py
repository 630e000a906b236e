"""The operations that make a back end.

Each writes into buffers that the caller owns, and what it launches depends on shapes alone, never on
a buffer's contents. So a step can be recorded once and replayed with other inputs.
Activations are contiguous float32; weights and the cache have their own types.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from torch import Tensor

Recording = TypeVar("Recording")


@dataclass(frozen=True)
class Resources:
    threads: int
    scratch: Tensor
    cache_folder: Path
    on_compile: Callable[[str], None]


@dataclass(frozen=True)
class Matrix:
    """A `[rows, columns]` weight. The order of `data` is the back end's own business."""

    data: Tensor
    rows: int
    columns: int
    bias: Tensor | None = None


@dataclass(frozen=True)
class Norm:
    weight: Tensor
    epsilon: float


@dataclass(frozen=True)
class Heads:
    """One attention layer. A row of `qkv` holds its query heads, then key heads, then value heads."""

    queries: int
    kv: int
    size: int
    scale: float
    window: int | None
    rotary: Tensor  # [positions, size]: the cosines, then the sines
    keys: Tensor  # [kv, pages, PAGE_TOKENS, size]; the back end chooses the order inside a page
    values: Tensor
    query_norm: Norm | None = None
    key_norm: Norm | None = None


@dataclass(frozen=True)
class Batch:
    """Consecutive tokens of several sequences, laid end to end. All int32.

    With 16-token pages and the table row [7, 2], position 19 lives in slot 3 of page 2.
    """

    positions: Tensor  # [tokens]
    owners: Tensor  # [tokens]: which sequence of the batch each token belongs to
    starts: Tensor  # [sequences + 1]: where each sequence's tokens begin
    page_table: Tensor  # [sequences, pages of the longest context]


@dataclass(frozen=True)
class Draws:
    """How to choose a token from each row of logits.

    Edits come first: a listed logit is divided by its penalty if positive, multiplied by it otherwise,
    and then its offset is added. Temperature, top-k, top-p and min-p follow in that order, and ties at
    a cut are kept. The token is where `uniform` falls among the survivors, in order of id.
    """

    temperature: Tensor  # [rows]; 0 is greedy
    top_k: Tensor  # [rows] int32; 0 is off
    top_p: Tensor
    min_p: Tensor
    uniform: Tensor  # [rows], in [0, 1)
    top_count: Tensor  # [rows] int32: how many of the likeliest tokens to report
    edit_count: Tensor  # [rows] int32
    edit_ids: Tensor  # [rows, edits] int32, distinct within a row
    edit_penalties: Tensor  # [rows, edits]
    edit_offsets: Tensor  # [rows, edits]


@dataclass(frozen=True)
class Picks:
    """Column 0 is the chosen token and the likeliest follow. Logprobs are the model's, before any edit."""

    ids: Tensor  # [rows, 1 + MAX_TOP_LOGPROBS] int32
    logprobs: Tensor


class Backend(ABC, Generic[Recording]):
    @abstractmethod
    def store(self, matrix: Matrix, first_row: int, rows: Tensor) -> None:
        """Convert some rows of a weight into its zeroed buffer, allocating nothing. Never recorded."""

    @abstractmethod
    def record(self, operations: Callable[[], None]) -> Recording:
        """Capture the calls that `operations` makes to the methods below, without running them."""

    @abstractmethod
    def replay(self, *recordings: Recording) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def embed(self, ids: Tensor, table: Matrix, *, out: Tensor) -> None: ...

    @abstractmethod
    def add_norm(self, residual: Tensor, update: Tensor | None, norm: Norm, *, out: Tensor) -> None:
        """Add `update` to `residual` in place, and write the sum's RMSNorm. `out` may be `update`."""

    @abstractmethod
    def linear(self, x: Tensor, weight: Matrix, *, out: Tensor) -> None: ...

    @abstractmethod
    def rotate_and_cache(self, qkv: Tensor, heads: Heads, batch: Batch) -> None:
        """Normalise and rotate queries and keys in place, then write keys and values to their pages."""

    @abstractmethod
    def attend(self, qkv: Tensor, heads: Heads, batch: Batch, *, out: Tensor) -> None: ...

    @abstractmethod
    def gate(self, x: Tensor, *, out: Tensor) -> None:
        """SiLU of the first half of each row, times the second half."""

    @abstractmethod
    def select(self, x: Tensor, rows: Tensor, *, out: Tensor) -> None: ...

    @abstractmethod
    def sample(self, logits: Tensor, draws: Draws, *, scratch: Tensor, out: Picks) -> None:
        """`scratch` has the shape of `logits`, which is left as it was."""
