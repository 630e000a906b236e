"""The operations that make a backend.

Each writes into buffers that the caller owns, and what it launches depends on shapes alone, never on
a buffer's contents. So a step can be recorded once and replayed with other inputs.
Arrays are contiguous. The residual stream and all logits are float32, and other activations have the
type that the backend's layout asks for.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic, Literal, TypeAlias, TypeVar

from .layouts import QuantFormat

# The backend's own kind of array, numpy's or torch's. Others only take its `shape`, slice its first
# axis and `reshape` it.
Array: TypeAlias = Any
Activation: TypeAlias = Literal["silu", "gelu_tanh"]
Gating: TypeAlias = Activation | Literal["sigmoid"]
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
    exact: bool = True  # if not, a quantised matmul may round its inputs too


@dataclass(frozen=True)
class Matrix:
    """A `[rows, columns]` weight, in the buffers that the layout asked for and in the backend's own order.

    A stack of matrices, one an expert or a head, has one more axis at the front of each, and no bias.
    """

    data: Array
    rows: int
    columns: int
    bias: Array | None = None
    quant: QuantFormat | None = None
    scales: Array | None = None
    zeros: Array | None = None
    order: Array | None = None  # [columns] int32: column j as held multiplies input `order[j]`
    first_output: int = 0  # where in a row of `out` its results begin; the rest of the row is left alone

    def at(self, index: int) -> "Matrix":
        """One of a stack."""
        parts = {name: getattr(self, name) for name in ("data", "scales", "zeros", "order")}
        return replace(self, **{name: part[index] for name, part in parts.items() if part is not None})


@dataclass(frozen=True)
class Norm:
    weight: Array  # of any real type
    epsilon: float


@dataclass(frozen=True)
class AttentionLayer:
    """A row of `qkv` holds the layer's query heads, then its key heads, then its value heads.

    Queries and keys are normalised, then RoPE rotates their first channels: as many as a row of `rope` has.
    MLA has one key head, and no value heads or `values`. The key's first `kv_lora_rank` channels are also its
    value, and `key_norm` covers those alone. RoPE rotates all the others.
    An fp8 KV cache is e4m3 with no scale, rounded to the nearest and saturating at 448.
    """

    query_heads: int
    kv_heads: int
    head_dim: int
    scale: float
    sliding_window: int | None
    rope: Array  # [turns, turning channels]: the cosines, then the sines. Channel j pairs with j + half
    keys: Array  # [kv, pages, PAGE_TOKENS, size]; the backend chooses the order inside a page
    values: Array | None
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    query_gains: Array | None = None  # [turns] float32: what each query is multiplied by, once turned
    kv_lora_rank: int = 0
    value_epsilon: float | None = None  # if values are normalised too, with no weight
    shares_kv: bool = False  # another layer fills the cache, so a row's keys and values mean nothing

    @property
    def value_dim(self) -> int:
        return self.kv_lora_rank or self.head_dim


@dataclass(frozen=True)
class Batch:
    """Consecutive tokens of several sequences, laid end to end. All int32.

    With 16-token pages and the table row [7, 2], position 19 lives in slot 3 of page 2.

    A captured step may end in padding: tokens at position -1, which belong to no sequence. Nothing may be
    cached for them, and their outputs are never read.
    """

    positions: Array  # [tokens]
    sequence_ids: Array  # [tokens]: which sequence of the batch each token belongs to
    query_starts: Array  # [sequences + 1]: where each sequence's tokens begin; unused ones are empty
    page_table: Array  # [sequences, most pages]: the block table. Pages outside the window may be anyone's
    rope_positions: Array  # [tokens]: each token's row of a rotary table, which is usually its position
    # [sequences, 2]: the slot that has each one's recurrent state, or -1 for zeros, and the one for its new
    # state. Several may read a slot, but only if none writes it.
    slots: Array | None = None

    def most_sequences(self, tokens: int) -> int:
        """In a step of that size, by shapes alone."""
        return min(tokens, len(self.query_starts) - 1)


@dataclass(frozen=True)
class DeltaNetLayer:
    """One recurrent layer: a gated delta rule. A token's channels are its queries, keys and values.

    They are rounded to the type of `conv_state`, convolved with those of the last few tokens, and put through
    SiLU. Queries and keys are then scaled to unit length, and queries divided by the root of their size.
    Each serves an equal run of value heads. With a token's rates `b` and `a`, a head does this:

        state *= exp(-exp(log_decay) * softplus(a + decay_bias))
        state += outer(key, sigmoid(b) * (value - key @ state))
        result = query @ state
    """

    key_heads: int
    conv_weight: Array  # [taps, channels] float32, the oldest first
    log_decay: Array  # [value heads] float32
    decay_bias: Array
    conv_state: Array  # [slots, taps, channels]: the latest tokens' channels
    state: Array  # [slots, value heads, key size, value size] float32


@dataclass(frozen=True)
class Routing:
    """Each token takes the experts with the highest softmax of its logits; ties go to the lower index.

    With `groups`, the experts are in that many equal runs, and only the `kept_groups` runs with the highest
    maxima may be chosen from.
    """

    renormalise: bool  # so that the chosen weights sum to 1
    scale: float = 1.0  # and then by this
    groups: int = 1
    kept_groups: int = 1


@dataclass(frozen=True)
class Routes:
    """Which experts the tokens go to. Choice j of token t is pair `t * chosen + j`. Padding is in no pair."""

    experts: Array  # [tokens, chosen] int32, likeliest first: valid and distinct even for NaN; -1 for padding
    weights: Array  # [tokens, chosen] float32
    pairs: Array  # [tokens * chosen] int32: the pairs, by expert and then by number
    starts: Array  # [experts + 1] int32: where each expert's pairs begin


@dataclass(frozen=True)
class SamplingBatch:
    """How to choose a token from each row of logits.

    Edits come first: a listed logit is divided by its penalty if positive, multiplied by it otherwise,
    and then its offset is added. A mask then rules out each token whose bit is 0; it must leave one.
    Temperature, top-k, top-p and min-p follow in that order, and ties at a cut are kept. The token is where
    `uniform` falls among the survivors, in order of id.
    """

    temperature: Array  # [rows]; 0 is greedy
    top_k: Array  # [rows] int32; 0 is off
    top_p: Array
    min_p: Array
    uniform: Array  # [rows], in [0, 1)
    top_count: Array  # [rows] int32: how many of the likeliest tokens to report
    edit_starts: Array  # [rows + 1] int32: where each row's edits begin
    edits: Array  # [edits, 3]: an id (exact as a float, and distinct within a row), a penalty, an offset
    mask_starts: Array  # [rows] int32: where each row's mask begins, or -1 if it has none
    masks: Array  # int32: token t is bit t % 32 of a mask's word t // 32. Bits past the last mean nothing


@dataclass(frozen=True)
class SamplerOutput:
    """Column 0 is the chosen token and the likeliest follow. Logprobs are the model's own, unedited."""

    ids: Array  # [rows, 1 + MAX_TOP_LOGPROBS] int32
    logprobs: Array


class HostMirror:
    """An arena as Python sees it. This one is in the host's memory, so there is nothing to move."""

    def __init__(self, host: "memoryview[int]") -> None:
        self.host = host  # bytes, read and written without giving up the GIL

    def send(self, size_bytes: int) -> None:
        """Start moving the first bytes of `host` to the arena. Leave them alone until the next wait."""

    def receive(self) -> None:
        """Wait, with the whole arena moved to `host`."""

    def wait(self) -> None:
        """Until all that the backend was asked to do is done."""


class Backend(ABC, Generic[Recording]):
    """Made with one argument, its `Resources`. Calls take effect in order, but perhaps after they return."""

    @abstractmethod
    def allocate(self, size_bytes: int, *, sparse: bool) -> Array:
        """Zeroed bytes, or a MemoryError. `sparse` says that most of them may never be used."""

    @abstractmethod
    def view(self, raw: Array, dtype: str, shape: tuple[int, ...]) -> Array:
        """The same bytes as another type."""

    @abstractmethod
    def mirror(self, raw: Array) -> HostMirror:
        """For an arena that Python reads or writes. A MemoryError is about the host's memory."""

    def free_bytes(self) -> int | None:
        """What a plug-in's device says is free, if it has memory of its own and can tell."""
        return None

    def trim(self) -> None:
        """Wait for queued work, and give back to the device whatever memory is only cached."""
        return

    @abstractmethod
    def copy(self, source: Array, *, out: Array) -> None:
        """Convert from one real type to another, or copy int32."""

    @abstractmethod
    def store(self, matrix: Matrix, first_row: int, rows: Array) -> None:
        """Convert some rows of a weight into its buffers, rounding as `quantising.py` does."""

    @abstractmethod
    def store_codes(
        self, matrix: Matrix, first_row: int, codes: Array, scales: Array, zeros: Array | None
    ) -> None:
        """Some rows that are quantised already, with their columns in the order in which they are held.

        `codes` is `[rows, columns]` uint8, one a byte. `scales` (float32) and `zeros` (uint8) are
        `[rows, groups]`.
        """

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
    def embed(self, ids: Array, table: Matrix, scale: float = 1.0, *, out: Array) -> None:
        """A quantised table is int8, with no zeros or order."""

    @abstractmethod
    def add_norm(self, residual: Array, update: Array | None, norm: Norm, *, out: Array) -> None:
        """Add `update` to `residual` in place, and write the sum's RMSNorm. `out` may be `update`.

        With no update, `residual` may also be an activation, and `out` may be `residual`.
        """

    @abstractmethod
    def linear(self, x: Array, weight: Matrix, *, scratch: Array, out: Array) -> None:
        """`scratch` is bytes, as many as the backend's layout asked for."""

    @abstractmethod
    def linear_by_head(self, x: Array, stack: Matrix, *, scratch: Array, out: Array) -> None:
        """Each equal part of a row of `x` by its own matrix, with results side by side. Never quantised.

        A row of `out` may be wider than they are.
        """

    @abstractmethod
    def route(
        self, logits: Array, positions: Array, routing: Routing, gains: Array | None = None, *, out: Routes
    ) -> None:
        """`gains` is float32, one an expert, and multiplies the weights last."""

    @abstractmethod
    def linear_by_expert(
        self, x: Array, stack: Matrix, routes: Routes, *, scratch: Array, out: Array
    ) -> None:
        """`out` has a row for each pair. So has `x`, or else one for each token."""

    @abstractmethod
    def combine(self, x: Array, routes: Routes, shared: Array | None, *, out: Array) -> None:
        """The weighted sum of each token's pairs, plus its row of `shared`, which may be `out`."""

    @abstractmethod
    def rope_and_cache(self, qkv: Array, heads: AttentionLayer, batch: Batch) -> None:
        """Normalise and rotate queries and keys in place, then write keys and values to their pages."""

    @abstractmethod
    def attend(self, qkv: Array, heads: AttentionLayer, batch: Batch, *, scratch: Array, out: Array) -> None:
        """A row of `out` has `value_size` channels for each query head."""

    @abstractmethod
    def gate(self, x: Array, activation: Activation = "silu", *, out: Array) -> None:
        """The activation of the first half of each row, times the second half."""

    @abstractmethod
    def modulate(self, x: Array, gates: Array, activation: Gating, first: int = 0, *, out: Array) -> None:
        """The columns of `x` from `first` on, times the activation of `gates`: one each, or one for a row.

        `out` may be `x` or `gates`, where it has their shape.
        """

    @abstractmethod
    def add(self, x: Array, update: Array | None, gain: Array | None = None, *, out: Array) -> None:
        """Their sum, times the one float32 in `gain`. `out` may be either."""

    @abstractmethod
    def cap(self, logits: Array, limit: float) -> None:
        """Each becomes `limit * tanh(logit / limit)`."""

    @abstractmethod
    def convolve(self, x: Array, layer: DeltaNetLayer, batch: Batch, *, out: Array) -> None:
        """The first part of `DeltaNetLayer`, which also brings `recent` up to date."""

    @abstractmethod
    def recur(self, x: Array, rates: Array, layer: DeltaNetLayer, batch: Batch, *, out: Array) -> None:
        """The rest. A row of `rates` has `b` for each head, and then `a`."""

    @abstractmethod
    def select(self, x: Array, rows: Array, *, out: Array) -> None: ...

    @abstractmethod
    def sample(self, logits: Array, batch: SamplingBatch, *, scratch: Array, out: SamplerOutput) -> None:
        """`scratch` has the shape of `logits`, which is left as it was."""


# For plug-ins: see `former_names.py`.
Heads, Rule, Draws, Picks, Exchange = AttentionLayer, DeltaNetLayer, SamplingBatch, SamplerOutput, HostMirror
