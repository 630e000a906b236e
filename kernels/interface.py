"""The operations that make a back end.

Each writes into buffers that the caller owns, and what it launches depends on shapes alone, never on
a buffer's contents. So a step can be recorded once and replayed with other inputs.
Arrays are contiguous. The residual stream and the logits are float32, and other activations have the
type that the back end's layout asks for.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Literal, TypeAlias, TypeVar

# The back end's own kind of array, numpy's or torch's. Others only take its `shape`, slice its first
# axis and `reshape` it.
Array: TypeAlias = Any
Recording = TypeVar("Recording")


class Unavailable(Exception):
    """Something cannot run here. `part` says how much must be given up, and so what to fall back on."""

    def __init__(
        self, cause: str, fix: str, part: Literal["graphs", "backend", "device"] = "backend"
    ) -> None:
        super().__init__(cause, fix, part)
        self.cause, self.fix, self.part = cause, fix, part


def first_line(error: BaseException) -> str:
    """Enough of a library's error to quote in a cause."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:200].rstrip(". ")


@dataclass(frozen=True)
class Resources:
    threads: int
    cache_folder: Path
    on_compile: Callable[[str], None]
    device: str = "cpu"  # or a kind and a number, as in cuda:0
    uuid: str = ""


@dataclass(frozen=True)
class Matrix:
    """A `[rows, columns]` weight. The order of `data` is the back end's own business."""

    data: Array
    rows: int
    columns: int
    bias: Array | None = None


@dataclass(frozen=True)
class Norm:
    weight: Array
    epsilon: float


@dataclass(frozen=True)
class Heads:
    """One attention layer. A row of `qkv` holds its query heads, then key heads, then value heads."""

    queries: int
    kv: int
    size: int
    scale: float
    window: int | None
    rotary: Array  # [positions, size]: the cosines, then the sines
    keys: Array  # [kv, pages, PAGE_TOKENS, size]; the back end chooses the order inside a page
    values: Array
    query_norm: Norm | None = None
    key_norm: Norm | None = None


@dataclass(frozen=True)
class Batch:
    """Consecutive tokens of several sequences, laid end to end. All int32.

    With 16-token pages and the table row [7, 2], position 19 lives in slot 3 of page 2.

    A captured step may end in padding: tokens at position -1, which belong to no sequence. Nothing may be
    cached for them, and their outputs are never read.
    """

    positions: Array  # [tokens]
    owners: Array  # [tokens]: which sequence of the batch each token belongs to
    starts: Array  # [sequences + 1]: where each sequence's tokens begin; unused ones are empty
    page_table: Array  # [sequences, pages of the longest context]


@dataclass(frozen=True)
class Draws:
    """How to choose a token from each row of logits.

    Edits come first: a listed logit is divided by its penalty if positive, multiplied by it otherwise,
    and then its offset is added. Temperature, top-k, top-p and min-p follow in that order, and ties at
    a cut are kept. The token is where `uniform` falls among the survivors, in order of id.
    """

    temperature: Array  # [rows]; 0 is greedy
    top_k: Array  # [rows] int32; 0 is off
    top_p: Array
    min_p: Array
    uniform: Array  # [rows], in [0, 1)
    top_count: Array  # [rows] int32: how many of the likeliest tokens to report
    edit_starts: Array  # [rows + 1] int32: where each row's edits begin
    edits: Array  # [edits, 3]: an id (exact as a float, and distinct within a row), a penalty, an offset


@dataclass(frozen=True)
class Picks:
    """Column 0 is the chosen token and the likeliest follow. Logprobs are the model's, before any edit."""

    ids: Array  # [rows, 1 + MAX_TOP_LOGPROBS] int32
    logprobs: Array


class Exchange:
    """An arena as Python sees it. This one is in the host's memory, so there is nothing to move."""

    def __init__(self, host: "memoryview[int]") -> None:
        self.host = host  # bytes, read and written without giving up the GIL

    def send(self, size_bytes: int) -> None:
        """Start moving the first bytes of `host` to the arena. Leave them alone until the next wait."""

    def receive(self) -> None:
        """Wait, with the whole arena moved to `host`."""

    def wait(self) -> None:
        """Until all that the back end was asked to do is done."""


class Backend(ABC, Generic[Recording]):
    """Made with one argument, its `Resources`. Calls take effect in order, but perhaps after they return."""

    @abstractmethod
    def allocate(self, size_bytes: int, *, sparse: bool) -> Array:
        """Zeroed bytes, or a MemoryError. `sparse` says that most of them may never be used."""

    @abstractmethod
    def view(self, raw: Array, dtype: str, shape: tuple[int, ...]) -> Array:
        """The same bytes as another type."""

    @abstractmethod
    def exchange(self, raw: Array) -> Exchange:
        """For an arena that Python reads or writes."""

    def free_bytes(self) -> int | None:
        """What the device says is free, if it has memory of its own and can tell."""
        return None

    @abstractmethod
    def copy(self, source: Array, *, out: Array) -> None:
        """Convert from one real type to another."""

    @abstractmethod
    def store(self, matrix: Matrix, first_row: int, rows: Array) -> None:
        """Convert some rows of a weight into its buffer."""

    @abstractmethod
    def record(self, operations: Callable[[], None]) -> Recording:
        """The calls that `operations` makes to the methods below, without running them."""

    def capture(self, operations: Callable[[], None]) -> Recording:
        """As `record`, where it is worth time and memory to make replays faster. They have run once."""
        return self.record(operations)

    @abstractmethod
    def replay(self, *recordings: Recording) -> None: ...

    @abstractmethod
    def close(self) -> None:
        """No array or recording is used after this."""

    @abstractmethod
    def embed(self, ids: Array, table: Matrix, *, out: Array) -> None: ...

    @abstractmethod
    def add_norm(self, residual: Array, update: Array | None, norm: Norm, *, out: Array) -> None:
        """Add `update` to `residual` in place, and write the sum's RMSNorm. `out` may be `update`."""

    @abstractmethod
    def linear(self, x: Array, weight: Matrix, *, scratch: Array, out: Array) -> None:
        """`scratch` is bytes, as many as the back end's layout asked for."""

    @abstractmethod
    def rotate_and_cache(self, qkv: Array, heads: Heads, batch: Batch) -> None:
        """Normalise and rotate queries and keys in place, then write keys and values to their pages."""

    @abstractmethod
    def attend(self, qkv: Array, heads: Heads, batch: Batch, *, scratch: Array, out: Array) -> None: ...

    @abstractmethod
    def gate(self, x: Array, *, out: Array) -> None:
        """SiLU of the first half of each row, times the second half."""

    @abstractmethod
    def select(self, x: Array, rows: Array, *, out: Array) -> None: ...

    @abstractmethod
    def sample(self, logits: Array, draws: Draws, *, scratch: Array, out: Picks) -> None:
        """`scratch` has the shape of `logits`, which is left as it was."""
