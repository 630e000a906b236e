"""A model as the rest of the engine sees it. Nothing here or beyond knows a family's name."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from ...kernels.interface import Activation, Routing


@dataclass(frozen=True)
class Rope:
    """Of the channels that turn, j and j + half turn together, by `frequencies[j]` radians a position."""

    frequencies: tuple[float, ...]
    attention_factor: float = 1.0
    # A sequence of up to so many tokens uses these instead, and is computed again when it grows past that.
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
    query_heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope: Rope
    sliding_window: int | None = None  # the current token and those before it
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: bool = False
    stored_fused: bool = False
    rope_interleaved: bool = False  # as stored, channels 2j and 2j + 1 turn together
    gated: bool = False  # each head's query is followed by as many gates, whose sigmoid scales its result
    sinks: bool = False  # each head's softmax has one more logit, which is learned and has no value
    score_softcap: float = 0.0  # a score becomes cap * tanh(score / cap)
    value_norm: bool = False  # with no weight
    keys_as_values: bool = False  # one matrix makes both; they are normalised apart, so both are cached
    kv_shared_with: int | None = (
        None  # the earlier layer whose keys and values it reads, having none of its own
    )

    @property
    def query_width(self) -> int:
        return self.query_heads * self.head_dim

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_dim

    @property
    def kv_cache_width(self) -> int:
        return 2 * self.kv_width if self.kv_shared_with is None else 0

    @property
    def widths(self) -> tuple[int, int]:
        """For each token, the most numbers in the wide buffer and in the narrow one."""
        return self.query_width * (1 + self.gated) + 2 * self.kv_width, self.query_width


@dataclass(frozen=True)
class MLA:
    """Every head's key and value are made from one latent, which is all that is cached but a turning key.

    They are never made: the keys' matrix is applied to the queries, and the values' to the result.
    """

    query_heads: int
    kv_lora_rank: int
    qk_nope_head_dim: int  # of a head's key, before its turning channels
    v_head_dim: int
    scale: float
    rope: Rope
    q_lora_rank: int | None
    bias: bool

    kv_heads = 1
    sliding_window = None

    @property
    def head_dim(self) -> int:
        return self.kv_lora_rank + self.rope.rotary_dim

    kv_width = kv_cache_width = head_dim

    @property
    def qk_head_dim(self) -> int:
        return self.qk_nope_head_dim + self.rope.rotary_dim

    @property
    def widths(self) -> tuple[int, int]:
        heads = self.query_heads
        wide = max((heads + 1) * self.head_dim, heads * self.v_head_dim, self.q_lora_rank or 0)
        return wide, heads * max(self.kv_lora_rank, self.qk_head_dim)


@dataclass(frozen=True)
class GatedDeltaNet:
    """A gated delta rule. For a sequence of any length it holds a matrix a head, and its last few inputs.

    Queries, keys and values go through a convolution over so many `conv_kernel_size`, each channel by itself.
    """

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_kernel_size: int
    stored_fused: bool = False  # in two matrices whose rows go by key head, rather than in four

    sliding_window = None
    kv_cache_width = 0

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def conv_dim(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_width

    @property
    def widths(self) -> tuple[int, int]:
        """Besides the channels, a token has a gate for each value, and a rate and a decay for each head."""
        return self.conv_dim + self.value_width + 2 * self.value_heads, self.value_width


Mixer = Attention | MLA | GatedDeltaNet


@dataclass(frozen=True)
class MLP:
    intermediate_size: int
    bias: bool = False
    stored_fused: bool = False


@dataclass(frozen=True)
class MoE:
    num_experts: int
    experts_per_token: int
    intermediate_size: int
    routing: Routing
    shared: MLP | None = None  # which every token goes through
    shared_gate: bool = False  # whose result is scaled by the sigmoid of one more logit
    own_norms: bool = False  # the router, the experts and the shared part are each normalised apart
    sigmoid_scores: bool = False  # instead of a softmax, and with an offset that only affects the choice
    bias: bool = False  # in the router and in each expert
    stored_as: tuple[str, str, str] = ("mlp.gate", "mlp.experts", "mlp.shared_experts")  # the router first


@dataclass(frozen=True)
class Layer:
    mixer: Mixer
    feed_forward: MLP | MoE

    @property
    def dense(self) -> MLP | None:
        return self.feed_forward.shared if isinstance(self.feed_forward, MoE) else self.feed_forward


@dataclass(frozen=True)
class LayerInputs:
    """A second embedding, of which each layer mixes its own part into the residual."""

    vocab_size: int
    hidden_size: int  # for one layer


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
    output_norms: bool = False  # each block's result is normalised before it joins the residual
    overflows_float16: bool = False  # in its activations
    logit_softcap: float = 0.0  # as an attention's `score_softcap`
    layer_inputs: LayerInputs | None = None
    layer_scales: bool = False  # the residual is multiplied by a stored number after each layer

    @cached_property
    def mixers(self) -> Counter[Mixer]:
        """The distinct ones, and how many layers have each."""
        return Counter(layer.mixer for layer in self.layers)

    @cached_property
    def attentions(self) -> list[Attention | MLA]:
        """The distinct ones."""
        return [mixer for mixer in self.mixers if not isinstance(mixer, GatedDeltaNet)]

    @cached_property
    def ropes(self) -> list[Rope]:
        """The distinct ones. Layers that turn alike share a table."""
        return list(dict.fromkeys(mixer.rope for mixer in self.attentions))

    @cached_property
    def delta_nets(self) -> list[GatedDeltaNet]:
        """The distinct ones."""
        return [mixer for mixer in self.mixers if isinstance(mixer, GatedDeltaNet)]

    @property
    def layer_inputs_width(self) -> int:
        return len(self.layers) * self.layer_inputs.hidden_size if self.layer_inputs else 0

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

    @cached_property
    def moes(self) -> list[MoE]:
        """The distinct ones."""
        kinds = (layer.feed_forward for layer in self.layers)
        return list(dict.fromkeys(kind for kind in kinds if isinstance(kind, MoE)))
