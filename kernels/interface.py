"""The backend interface: the operations that a step of a model is made of.

Each writes into buffers that the caller owns, and what it launches depends on shapes alone, never on
a buffer's contents. So a step can be recorded once and replayed with other inputs.
Arrays are contiguous. The residual stream and all logits are float32, and other activations have the
type that the backend's layout asks for.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Generic, Literal, TypeAlias, TypeVar

from .former_names import FormerMembers, add_former_fields
from .layouts import QuantFormat

# The backend's own kind of array, numpy's or torch's. Others only take its `shape`, slice its first
# axis and `reshape` it.
Array: TypeAlias = Any
Activation: TypeAlias = Literal["silu", "gelu_tanh", "clamped_swiglu"]
Gating: TypeAlias = Activation | Literal["sigmoid"]
Ungated: TypeAlias = Literal["gelu", "gelu_tanh", "tanh"]
# gpt-oss's clamped_swiglu is `(clamp(up, -LIMIT, LIMIT) + 1) * g * sigmoid(ALPHA * g)`, where g is
# `min(gate, LIMIT)`.
SWIGLU_LIMIT, SWIGLU_ALPHA = 7.0, 1.702
LEAST_TOTAL = 1e-20  # is added to a sum of sigmoids that renormalises them, since all may be 0
Recording = TypeVar("Recording")
MATRIX_PARTS = ("data", "bias", "scales", "zeros", "order", "mins", "scale_codes", "min_codes")


class Unavailable(Exception):
    """Something cannot run here. `part` says how much must be given up, and so what to fall back on."""

    def __init__(
        self, cause: str, fix: str, part: Literal["graphs", "pinning", "backend", "device"] = "backend"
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
    tuning: Mapping[str, object] = field(
        default_factory=dict
    )  # what the backend's tuner found on this device
    byte_inputs: bool = False  # an int8 matmul may round them to 8 bits, which a decoder's outliers forbid


@dataclass(frozen=True)
class Matrix:
    """A `[rows, columns]` weight, in the buffers that the layout asked for and in the backend's own order.

    A stack of matrices, one per expert or head, has one more axis at the front of each buffer.
    """

    data: Array
    rows: int
    columns: int
    bias: Array | None = None
    quant: QuantFormat | None = None
    scales: Array | None = None
    zeros: Array | None = None
    order: Array | None = None  # [columns] int32: stored column j multiplies input `order[j]` (act-order)
    first_output: int = 0  # where in a row of `out` its results begin; the rest of the row is left alone
    mins: Array | None = None
    scale_codes: Array | None = None
    min_codes: Array | None = None

    def halves(self, width: int) -> Literal["", "both", "up"]:
        """Which it gives of a row of gates and then ups, each that wide, if it gives all of the ups."""
        if self.first_output + self.rows != 2 * width:
            return ""
        return "both" if self.first_output == 0 else "up" if self.first_output == width else ""

    def at(self, index: int) -> "Matrix":
        """One matrix of a stack."""
        parts = {name: getattr(self, name) for name in MATRIX_PARTS}
        return replace(self, **{name: part[index] for name, part in parts.items() if part is not None})


@dataclass(frozen=True)
class Norm:
    weight: Array  # of any real type
    epsilon: float


@dataclass(frozen=True)
class LayerNorm:
    weight: Array  # float32, as is the bias
    bias: Array
    epsilon: float


@dataclass(frozen=True)
class HeadRotation:
    """RoPE for an encoder's `qkv`, after any RMSNorm of each head.

    A head is cut into runs of `2 * gap` channels, in each of which channel j pairs with j + gap.
    """

    heads: int
    gap: int
    rope: Array  # [tokens, head_dim] float32: a cosine for each pair, and then the sines
    query_norm: Norm | None = None  # with these two, values are normalised too, with no weight
    key_norm: Norm | None = None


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
    rope: Array  # [positions, rotary_dim]: the cosines, then the sines. Channel j pairs with j + half
    keys: Array  # the KV cache: [kv_heads, pages, PAGE_TOKENS, head_dim], in the backend's order in a page
    values: Array | None
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    query_gains: Array | None = None  # [positions] float32: multiplies each query, after RoPE
    kv_lora_rank: int = 0
    value_epsilon: float | None = None  # if values are normalised too, with no weight
    shares_kv: bool = False  # KV sharing: another layer fills the KV cache, so only queries are read
    # Attention sinks, [query_heads] float32: one more logit in each head's softmax, with no scale or value.
    sinks: Array | None = None

    @property
    def value_dim(self) -> int:
        return self.kv_lora_rank or self.head_dim


@dataclass(frozen=True)
class Batch:
    """Consecutive tokens of several sequences, laid end to end. All int32.

    With 16-token pages and the table row [7, 2], position 19 lives in slot 3 of page 2.

    A captured step may end in padding: tokens at position -1, which belong to no sequence. They must not
    be written to the KV cache, and their outputs are never read.
    """

    positions: Array  # [tokens]
    sequence_ids: Array  # [tokens]: which sequence of the batch each token belongs to
    query_starts: Array  # [sequences + 1]: FlashAttention's cu_seqlens_q. Unused sequences are empty
    page_table: Array  # [sequences, most pages]: the block table. Pages outside the window may be anyone's
    rope_positions: Array  # [tokens]: each token's row of the RoPE table, which is usually its position
    # [sequences, 2], for linear attention: the slot that each sequence reads its state from (-1 for zeros),
    # and the slot for its new state. Several may read a slot, but only if none writes it.
    # With the feature "state rollback", a new state may go to -1, nowhere. A sequence with two -1 is skipped.
    slots: Array | None = None
    # [tokens], with the feature "vision": the last position that each token sees, where that is not its own.
    # Gemma's tokens see the whole of their picture, which is then in the same step. They never decrease.
    horizons: Array | None = None

    def most_sequences(self, tokens: int) -> int:
        """How many sequences a step of that many tokens can have, judging by shapes alone."""
        return min(tokens, len(self.query_starts) - 1)


@dataclass(frozen=True)
class DeltaNetLayer:
    """One Gated DeltaNet (linear attention) layer. A token's channels are its queries, keys and values.

    They are rounded to the type of `conv_state`, convolved with those of the last few tokens, and put through
    SiLU. Queries and keys are then scaled to unit length, and queries divided by the root of their size.
    Each serves an equal run of value heads, or if they are `tiled`, value head h takes key head
    `h % key_heads`. With a token's rates `b` and `a`, a head does this:

        state *= exp(-exp(log_decay) * softplus(a + decay_bias))
        state += outer(key, sigmoid(b) * (value - key @ state))
        result = query @ state
    """

    key_heads: int
    conv_weight: Array  # [conv_kernel_size, channels] float32, the oldest token's first
    log_decay: Array  # [value heads] float32
    decay_bias: Array
    conv_state: Array  # [slots, conv_kernel_size, channels]: the latest tokens' channels
    state: Array  # [slots, value heads, key_dim, value_dim] float32: the recurrent state
    tiled: bool = False


@dataclass(frozen=True)
class Routing:
    """MoE routing: each token takes the top-k experts by the softmax of its logits. Ties go to the first.

    With `groups`, the experts form that many equal groups, and only the `kept_groups` with the highest
    maxima may be chosen from.

    With `sigmoid`, as in DeepSeek-V3, a weight is the sigmoid of its logit instead. Experts are then ranked
    by that plus their offset, and groups by the sum of their best two.
    """

    renormalise: bool  # so that the chosen weights sum to 1
    scale: float = 1.0  # then multiplies the weights
    groups: int = 1
    kept_groups: int = 1
    sigmoid: bool = False


@dataclass(frozen=True)
class Routes:
    """Each token's k experts. Choice j of token t is (token, expert) pair `t * k + j`. Padding has none."""

    experts: Array  # [tokens, k] int32, likeliest first: valid and distinct even for NaN; -1 for padding
    weights: Array  # [tokens, k] float32
    pairs: Array  # [tokens * k] int32: the pairs, sorted by expert and then by number
    starts: Array  # [experts + 1] int32: where each expert's pairs begin
    # With an expert cache, each expert's slot. The stack's first axis is then of slots, with gaps between
    # them, except in its `bias` and `order`.
    slots: Array | None = None


@dataclass(frozen=True)
class SamplingBatch:
    """The sampling parameters of each row of logits.

    Penalties and logit bias (`edits`) come first: a listed logit is divided by its penalty if positive, or
    else multiplied, and its offset is added. A grammar's mask then rules out each token whose bit is 0.
    It must leave one. Temperature, top-k, top-p and min-p follow in that order, and ties at a cut are kept.
    The sampled token is where `uniform` falls among the survivors, in order of id.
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
    """Column 0 is the sampled token, and the top logprobs follow. All are of the raw logits."""

    ids: Array  # [rows, 1 + MAX_TOP_LOGPROBS] int32
    logprobs: Array


class HostMirror:
    """The host's copy of an arena. This base class is for arenas in host memory, which need no transfer."""

    def __init__(self, host: "memoryview[int]") -> None:
        self.host = host  # bytes, read and written without giving up the GIL

    def send(self, size_bytes: int) -> None:
        """Start moving the first bytes of `host` to the arena. Leave them alone until the next wait."""

    def receive(self) -> None:
        """Copy the whole arena to `host`, and wait for it."""

    def receive_first(self, size_bytes: int) -> None:
        """As `receive`, where only so many bytes are wanted."""
        self.receive()

    def receive_later(self) -> Callable[[], None]:
        """Start `receive`. The result waits for that, and not for work that is queued after it."""
        self.receive()
        return lambda: None

    def wait(self) -> None:
        """Block until all of the backend's queued work is done."""


class Backend(FormerMembers, ABC, Generic[Recording]):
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
        self, matrix: Matrix, first_row: int, codes: Array, scales: Array, zeros: Array | None, **parts: Array
    ) -> None:
        """Store rows that are quantised already, with their columns in the stored order.

        `codes` has the quantised values, as `[rows, columns]` uint8. `scales` (float32) and the zero points
        `zeros` (uint8) are `[rows, groups]`. `parts` has a block format's other `row_parts`, likewise.
        """

    @abstractmethod
    def record(self, operations: Callable[[], None]) -> Recording:
        """The calls that `operations` makes to the methods below, without running them."""

    def capture(self, operations: Callable[[], None]) -> Recording:
        """Like `record`, but may spend memory on faster replays: a CUDA graph. `operations` has run once."""
        return self.record(operations)

    @abstractmethod
    def replay(self, *recordings: Recording) -> None: ...

    @abstractmethod
    def close(self) -> None:
        """No array or recording is used after this."""

    @abstractmethod
    def embed(self, ids: Array, table: Matrix, scale: float = 1.0, *, out: Array) -> None:
        """A quantised table is not fp8, and has no zeros or order."""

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
        """MLA's batched matmul: each head of a row of `x` by its own matrix, which is never quantised.

        The results lie side by side in a row of `out`, which may be wider than they are.
        """

    @abstractmethod
    def route(
        self,
        logits: Array,
        positions: Array,
        routing: Routing,
        gains: Array | None = None,
        *,
        out: Routes,
        offsets: Array | None = None,
    ) -> None:
        """The MoE router's top-k. `gains` is float32, one per expert, and multiplies the weights last.

        `offsets`, DeepSeek's selection bias, is likewise. It is passed with `routing.sigmoid`, and only then.
        """

    @abstractmethod
    def linear_by_expert(
        self, x: Array, stack: Matrix, routes: Routes, *, scratch: Array, out: Array
    ) -> None:
        """MoE's grouped matmul. `out` has a row for each pair, and `x` one for each pair or each token."""

    @abstractmethod
    def combine(self, x: Array, routes: Routes, shared: Array | None, *, out: Array) -> None:
        """The weighted sum of each token's experts, plus the shared expert's `shared`, which may be `out`."""

    @abstractmethod
    def rope_and_cache(self, qkv: Array, layer: AttentionLayer, batch: Batch) -> None:
        """Apply QK norm and RoPE in place, then write keys and values to the KV cache."""

    @abstractmethod
    def attend(self, qkv: Array, layer: AttentionLayer, batch: Batch, *, scratch: Array, out: Array) -> None:
        """Causal paged attention. A row of `out` has `value_dim` channels for each query head."""

    def rope_and_attend(
        self, qkv: Array, layer: AttentionLayer, batch: Batch, *, scratch: Array, out: Array
    ) -> None:
        """`rope_and_cache` and then `attend`, which a backend may fuse. It need not update `qkv`."""
        self.rope_and_cache(qkv, layer, batch)
        self.attend(qkv, layer, batch, scratch=scratch, out=out)

    @abstractmethod
    def gate(self, x: Array, activation: Activation = "silu", *, out: Array) -> None:
        """SwiGLU or GeGLU: the activation of the first half of each row, times the second half."""

    def linear_and_gate(
        self,
        x: Array,
        weights: Sequence[Matrix],
        routes: Routes | None,
        activation: Activation,
        *,
        scratch: Array,
        gate_up: Array,
        out: Array,
    ) -> None:
        """Fill `gate_up` by `linear`, or with `routes` by `linear_by_expert`, and `gate` it. May be fused."""
        for weight in weights:
            if routes is None:
                self.linear(x, weight, scratch=scratch, out=gate_up)
            else:
                self.linear_by_expert(x, weight, routes, scratch=scratch, out=gate_up)
        self.gate(gate_up, activation, out=out)

    @abstractmethod
    def modulate(self, x: Array, gates: Array, activation: Gating, first: int = 0, *, out: Array) -> None:
        """The columns of `x` from `first` on, times the activation of `gates`: one each, or one for a row.

        `out` may be `x` or `gates`, where it has their shape.
        """

    @abstractmethod
    def add(self, x: Array, update: Array | None, gain: Array | None = None, *, out: Array) -> None:
        """`x + update`, times the one float32 in `gain`. `out` may be `x` or `update`."""

    @abstractmethod
    def cap(self, logits: Array, limit: float) -> None:
        """Logit softcapping: each becomes `limit * tanh(logit / limit)`."""

    @abstractmethod
    def convolve(self, x: Array, layer: DeltaNetLayer, batch: Batch, *, out: Array) -> None:
        """The causal conv1d and SiLU of a `DeltaNetLayer`. Also updates its `conv_state`."""

    @abstractmethod
    def recur(self, x: Array, rates: Array, layer: DeltaNetLayer, batch: Batch, *, out: Array) -> None:
        """The gated delta rule of a `DeltaNetLayer`. A row of `rates` has `b` for each head, and then `a`."""

    @abstractmethod
    def select(self, x: Array, rows: Array, *, out: Array) -> None: ...

    @abstractmethod
    def sample(self, logits: Array, batch: SamplingBatch, *, scratch: Array, out: SamplerOutput) -> None:
        """`scratch` has the shape of `logits`, which is left as it was."""

    # The rest are the "encoders" of `FEATURES`, which a backend need not have.

    def add_layer_norm(
        self, residual: Array, update: Array | None, norm: LayerNorm, *, post: bool, out: Array
    ) -> None:
        """As `add_norm`. With `post`, as in BERT, the normalised sum also replaces the residual."""
        raise NotImplementedError

    def activate(self, x: Array, activation: Ungated) -> None:
        """In place."""
        raise NotImplementedError

    def attend_both_ways(
        self, qkv: Array, heads: int, scale: float, sequence_ids: Array, starts: Array, *, out: Array
    ) -> None:
        """Bidirectional attention within each sequence, with no KV cache. The arrays are as in `Batch`."""
        raise NotImplementedError

    def pool(self, x: Array, spans: Array, *, out: Array) -> None:
        """Row i is the mean of the rows of `x` from `spans[i, 0]` up to `spans[i, 1]`."""
        raise NotImplementedError

    # And these are its "vision".

    def rotate(self, qkv: Array, rotation: HeadRotation) -> None:
        """In place."""
        raise NotImplementedError

    def clamp(self, x: Array, low: Array, high: Array, first: int, count: int, *, out: Array) -> None:
        """So many columns from `first` on, between two float32. `out` may be `x`, whose shape it has."""
        raise NotImplementedError

    def standardise(self, x: Array, gain: float, shift: Array, scale: Array) -> None:
        """In place, `(x * gain - shift) * scale`. All are float32, and the last two have one for a column."""
        raise NotImplementedError

    def splice(self, x: Array, rows: Array, *, out: Array) -> None:
        """As `select`, but a row of `out` whose number is -1 is left alone."""
        raise NotImplementedError


# For plug-ins: see `former_names.py`.
Heads, Rule, Draws, Picks, Exchange = AttentionLayer, DeltaNetLayer, SamplingBatch, SamplerOutput, HostMirror
add_former_fields(Matrix, Batch, AttentionLayer, DeltaNetLayer)
