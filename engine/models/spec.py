"""A model as the rest of the engine sees it. Nothing here or beyond knows an architecture's name.

Each kind of layer declares its activations, once. The planner sizes the workspace from those declarations,
and the runtime binds the same names to it.
"""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from ...kernels.interface import Activation, Routing, Ungated


class View(NamedTuple):
    """An activation: `rows` rows of `width` numbers for each token, at the start of a workspace buffer.

    Layers share two large buffers. A layer's first matmul writes into `wide`, and attention or the gate
    reduces that into `narrow`.
    """

    buffer: str
    width: int
    rows: int = 1
    dtype: str = ""  # by default, the backend's type for activations


Views = dict[str, View]


@dataclass(frozen=True)
class Rope:
    """Channels j and j + rotary_dim / 2 rotate together, by `frequencies[j]` radians a position."""

    frequencies: tuple[float, ...]
    attention_factor: float = 1.0
    # LongRoPE: a sequence of up to so many tokens uses these instead, and is recomputed when it grows longer.
    short_tokens: int = 0
    short_frequencies: tuple[float, ...] = ()
    # The query at position p is multiplied by 1 + query_gain * ln(1 + p // gain_tokens).
    query_gain: float = 0.0
    gain_tokens: int = 1

    @property
    def rotary_dim(self) -> int:
        return 2 * len(self.frequencies)


@dataclass(frozen=True)
class Attention:
    """Grouped-query attention (GQA), of which multi-head and multi-query attention are cases."""

    query_heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope: Rope
    sliding_window: int | None = None  # counts the current token
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: bool = False
    stored_fused: bool = False
    rope_interleaved: bool = False  # as stored, channels 2j and 2j + 1 rotate together
    gated: bool = False  # each head's query is followed by as many gates, whose sigmoid scales its output
    sinks: bool = False  # each head's softmax has one more logit, which is learned and has no value
    score_softcap: float = 0.0  # a score becomes cap * tanh(score / cap)
    value_norm: bool = False  # with no weight
    keys_as_values: bool = False  # one matrix makes both; they are normalised apart, so both are cached
    kv_shared_with: int | None = None  # the earlier layer whose KV cache it reads, having none of its own

    @property
    def query_width(self) -> int:
        return self.query_heads * self.head_dim

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_dim

    @property
    def kv_cache_width(self) -> int:
        """How many numbers it caches for each token."""
        return 2 * self.kv_width if self.kv_shared_with is None else 0

    def activations(self, hidden_size: int) -> Views:
        gates = {"gates": View("wide", self.query_width)} if self.gated else {}
        qkv = View("wide", self.query_width + 2 * self.kv_width)
        return {"qkv": qkv, "attended": View("narrow", self.query_width), **gates}


@dataclass(frozen=True)
class MLA:
    """Multi-head latent attention. The KV cache holds one latent and one RoPE key for each token.

    Keys and values are never expanded. The key matrix is absorbed into the queries, and the value matrix is
    applied to the attention's output.
    """

    query_heads: int
    kv_lora_rank: int
    qk_nope_head_dim: int
    v_head_dim: int
    scale: float
    rope: Rope
    q_lora_rank: int | None
    bias: bool
    rope_interleaved: bool = True  # as in `Attention`
    stored_split: bool = False  # kv_b_proj is k_b_proj, which is transposed in each head, and v_b_proj

    kv_heads = 1
    sliding_window = None

    @property
    def head_dim(self) -> int:
        return self.kv_lora_rank + self.rope.rotary_dim

    kv_width = kv_cache_width = head_dim

    @property
    def qk_head_dim(self) -> int:
        return self.qk_nope_head_dim + self.rope.rotary_dim

    def activations(self, hidden_size: int) -> Views:
        heads = self.query_heads
        return {
            **({"query_latent": View("wide", self.q_lora_rank)} if self.q_lora_rank else {}),
            "queries": View("narrow", heads * self.qk_head_dim),
            "qkv": View("wide", (heads + 1) * self.head_dim),
            "attended": View("narrow", heads * self.kv_lora_rank),
            "values": View("wide", heads * self.v_head_dim),
        }


@dataclass(frozen=True)
class GatedDeltaNet:
    """Linear attention. For a sequence of any length it holds a matrix for each head, and its last inputs.

    Queries, keys and values first go through a causal convolution, each channel by itself.
    """

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_kernel_size: int
    qkvz_fused: bool = False  # stored as one matrix, whose rows go by key head
    ba_fused: bool = False  # likewise, the two rates
    tiled: bool = False  # value head h takes key head h % key_heads, as llama.cpp's converter orders them

    sliding_window = None
    kv_cache_width = 0

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def conv_dim(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_width

    def activations(self, hidden_size: int) -> Views:
        return {
            "qkv": View("wide", self.conv_dim),
            "rates": View("rates", 2 * self.value_heads),
            "convolved": View("narrow", self.conv_dim),
            "results": View("wide", self.value_width),
            "heads": View("wide", self.value_dim, self.value_heads),  # the results again, a head to a row
            "gates": View("narrow", self.value_width),
        }


Mixer = Attention | MLA | GatedDeltaNet


@dataclass(frozen=True)
class MLP:
    intermediate_size: int
    bias: bool = False
    stored_fused: bool = False
    gated: bool = True

    def activations(self, hidden_size: int) -> Views:
        size = self.intermediate_size
        if not self.gated:
            return {"up": View("wide", size)}
        return {"gate_up": View("wide", 2 * size), "gated": View("narrow", size)}


@dataclass(frozen=True)
class MoE:
    """A mixture of experts."""

    num_experts: int
    experts_per_token: int
    intermediate_size: int
    routing: Routing
    shared: MLP | None = None  # the shared expert, which every token goes through
    shared_gate: bool = False  # whose output is scaled by the sigmoid of one more logit
    own_norms: bool = False  # the router, the experts and the shared expert are each normalised apart
    bias: bool = False  # in the router and in each expert
    stored_as: tuple[str, str, str] = ("mlp.gate", "mlp.experts", "mlp.shared_experts")  # the router first

    def activations(self, hidden_size: int) -> Views:
        size, chosen = self.intermediate_size, self.experts_per_token
        return {
            **({"shared": View("shared", hidden_size)} if self.shared else {}),
            **({"shared_gate": View("router_logits", 1, dtype="float32")} if self.shared_gate else {}),
            "router_logits": View("router_logits", self.num_experts, dtype="float32"),
            "route_weights": View("route_weights", chosen, dtype="float32"),
            "route_experts": View("route_experts", chosen, dtype="int32"),
            "route_pairs": View("route_pairs", chosen, dtype="int32"),
            "gate_up": View("wide", 2 * size, chosen),
            "gated": View("narrow", size, chosen),
            "results": View("wide", hidden_size, chosen),
        }


@dataclass(frozen=True)
class Layer:
    mixer: Mixer  # what mixes the tokens: attention of some kind
    feed_forward: MLP | MoE

    @property
    def dense(self) -> MLP | None:
        return self.feed_forward.shared if isinstance(self.feed_forward, MoE) else self.feed_forward


@dataclass(frozen=True)
class LayerInputs:
    """Per-layer embeddings: a second table, of which each layer mixes its own part into the residual."""

    vocab_size: int
    hidden_size: int  # for one layer
    layers: int

    @property
    def width(self) -> int:
        return self.layers * self.hidden_size

    def activations(self, hidden_size: int) -> Views:
        return {
            "inputs": View("layer_inputs", self.width),
            "by_layer": View("layer_inputs", self.hidden_size, self.layers),
            "looked_up": View("wide", self.width),
            "gates": View("narrow", self.hidden_size),
        }


@dataclass(frozen=True)
class Encoder:
    """What makes a model a BERT. Attention is bidirectional, and its MLPs have no gate.

    Positions are learned, and a LayerNorm follows each addition to the residual.
    """

    positions: int
    first_position: int  # RoBERTa's begin after its padding token's
    token_types: int
    activation: Ungated
    head_modules: tuple[str, str]  # of a cross-encoder: the dense layer, and the classifier after it


@dataclass(frozen=True)
class Pooling:
    """How a text's final hidden states become an embedding, or a score."""

    mode: Literal["first", "mean", "last"]
    normalises: bool = False
    labels: int = 0  # logits for a score: one, or two of which the first is subtracted. 0 for an embedding
    answers: tuple[int | str, ...] = ()  # if the labels are tokens of a language model, such as no and yes
    sigmoid: bool = False  # of the score


@dataclass(frozen=True)
class ModelSpec:
    architecture: str
    vocab_size: int
    hidden_size: int
    layers: tuple[Layer, ...]
    norm_epsilon: float
    tied_embeddings: bool
    max_model_len: int
    activation: Activation = "silu"
    embedding_scale: float = 1.0
    norm_offset: float = 0.0  # added to every norm's stored weight
    output_norms: bool = False  # each block's output is normalised before it joins the residual
    overflows_float16: bool = False  # in its activations
    logit_softcap: float = 0.0  # as an attention's `score_softcap`
    layer_inputs: LayerInputs | None = None
    layer_scales: bool = False  # the residual is multiplied by a stored number after each layer
    encoder: Encoder | None = None
    pooling: Pooling | None = None  # if it has this, it does not generate
    mtp_layer: Layer | None = None  # what its MTP head would have, where a checkpoint includes one

    @cached_property
    def mixers(self) -> Counter[Mixer]:
        """The distinct ones, and how many layers have each. The lists below are of distinct ones too."""
        return Counter(layer.mixer for layer in self.layers)

    @cached_property
    def mixer_kinds(self) -> list[int]:
        """For each layer, its mixer's index among `mixers`."""
        return [[*self.mixers].index(layer.mixer) for layer in self.layers]

    @cached_property
    def attentions(self) -> list[Attention | MLA]:
        return [mixer for mixer in self.mixers if not isinstance(mixer, GatedDeltaNet)]

    @cached_property
    def ropes(self) -> list[Rope]:
        return list(dict.fromkeys(mixer.rope for mixer in self.attentions if not self.encoder))

    @cached_property
    def delta_nets(self) -> list[GatedDeltaNet]:
        return [mixer for mixer in self.mixers if isinstance(mixer, GatedDeltaNet)]

    @cached_property
    def moes(self) -> list[MoE]:
        kinds = (layer.feed_forward for layer in self.layers)
        return list(dict.fromkeys(kind for kind in kinds if isinstance(kind, MoE)))

    @cached_property
    def views(self) -> list[View]:
        """Every activation of every layer."""
        kinds = (*self.mixers, *self.moes, *{layer.dense for layer in self.layers}, self.layer_inputs)
        return sorted(
            {view for kind in kinds if kind for view in kind.activations(self.hidden_size).values()}
        )

    @cached_property
    def numbers_per_token(self) -> dict[tuple[str, str], int]:
        """What each workspace buffer must hold for one token, by its name and type."""
        numbers: dict[tuple[str, str], int] = {}
        for buffer, width, rows, dtype in self.views:
            numbers[buffer, dtype] = max(numbers.get((buffer, dtype), 0), rows * width)
        return numbers

    @cached_property
    def cuts(self) -> list[int]:
        """The layers at which another device may take over. Layers that share a KV cache stay together."""
        cuts, owner = [], len(self.layers)
        for index, layer in reversed([*enumerate(self.layers)]):
            if isinstance(layer.mixer, Attention) and layer.mixer.kv_shared_with is not None:
                owner = min(owner, layer.mixer.kv_shared_with)
            if index <= owner:
                cuts.append(index)
        return cuts[::-1]

    @property
    def features(self) -> set[str]:
        """Those of `FEATURES` that a backend must have."""
        needs = {
            "attention sinks": any(isinstance(mixer, Attention) and mixer.sinks for mixer in self.mixers),
            "clamped SwiGLU": self.activation == "clamped_swiglu",
            "expert biases": any(kind.bias for kind in self.moes),
            "tiled value heads": any(kind.tiled for kind in self.delta_nets),
            "encoders": bool(self.encoder or self.pooling),
            "sigmoid routing": any(kind.routing.sigmoid for kind in self.moes),
        }
        return {feature for feature, needed in needs.items() if needed}

    @property
    def float32_norms(self) -> bool:
        """16 bits would lose most of a small weight once 1 is added to it, and some of one that is scaled."""
        return bool(self.norm_offset or self.layer_inputs or any(kind.own_norms for kind in self.moes))

    @property
    def short_tokens(self) -> int:
        return max((rope.short_tokens for rope in self.ropes), default=0)

    @property
    def sliding_window(self) -> int:
        """The longest of any layer that has one, or 0."""
        return max(mixer.sliding_window or 0 for mixer in self.mixers)
