"""A model as the rest of the engine sees it. Nothing here or beyond knows a family's name."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from ...kernels.interface import Activation, Routing


@dataclass(frozen=True)
class Rotary:
    """Of the channels that turn, j and j + half turn together, by `frequencies[j]` radians a position."""

    frequencies: tuple[float, ...]
    magnitude: float = 1.0
    # A sequence of up to so many tokens uses these instead, and is computed again when it grows past that.
    short_tokens: int = 0
    short_frequencies: tuple[float, ...] = ()
    # The query at position p is multiplied by 1 + query_gain * ln(1 + p // gain_tokens).
    query_gain: float = 0.0
    gain_tokens: int = 1

    @property
    def channels(self) -> int:
        return 2 * len(self.frequencies)


@dataclass(frozen=True)
class Attention:
    query_heads: int
    kv_heads: int
    head_size: int
    scale: float
    rotary: Rotary
    window: int | None = None  # the current token and those before it
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: bool = False
    stored_fused: bool = False
    stored_neighbours: bool = False  # as stored, channels 2j and 2j + 1 turn together
    gated: bool = False  # each head's query is followed by as many gates, whose sigmoid scales its result
    sinks: bool = False  # each head's softmax has one more logit, which is learned and has no value
    score_cap: float = 0.0  # a score becomes cap * tanh(score / cap)
    value_norm: bool = False  # with no weight
    keys_as_values: bool = False  # one matrix makes both; they are normalised apart, so both are cached
    cache_of: int | None = None  # the earlier layer whose keys and values it reads, having none of its own

    @property
    def query_width(self) -> int:
        return self.query_heads * self.head_size

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_size

    @property
    def cached_width(self) -> int:
        return 2 * self.kv_width if self.cache_of is None else 0

    @property
    def widths(self) -> tuple[int, int]:
        """For each token, the most numbers in the wide buffer and in the narrow one."""
        return self.query_width * (1 + self.gated) + 2 * self.kv_width, self.query_width


@dataclass(frozen=True)
class LatentAttention:
    """Every head's key and value are made from one latent, which is all that is cached but a turning key.

    They are never made: the keys' matrix is applied to the queries, and the values' to the result.
    """

    query_heads: int
    rank: int
    still_size: int  # of a head's key, before its turning channels
    value_size: int
    scale: float
    rotary: Rotary
    query_rank: int | None
    bias: bool

    kv_heads = 1
    window = None

    @property
    def head_size(self) -> int:
        return self.rank + self.rotary.channels

    kv_width = cached_width = head_size

    @property
    def query_size(self) -> int:
        return self.still_size + self.rotary.channels

    @property
    def widths(self) -> tuple[int, int]:
        heads = self.query_heads
        wide = max((heads + 1) * self.head_size, heads * self.value_size, self.query_rank or 0)
        return wide, heads * max(self.rank, self.query_size)


@dataclass(frozen=True)
class Recurrent:
    """A gated delta rule. For a sequence of any length it holds a matrix a head, and its last few inputs.

    Queries, keys and values go through a convolution over so many `taps`, each channel by itself.
    """

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int
    stored_fused: bool = False  # in two matrices whose rows go by key head, rather than in four

    window = None
    cached_width = 0

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_size

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.value_width

    @property
    def widths(self) -> tuple[int, int]:
        """Besides the channels, a token has a gate for each value, and a rate and a decay for each head."""
        return self.channels + self.value_width + 2 * self.value_heads, self.value_width


Mixer = Attention | LatentAttention | Recurrent


@dataclass(frozen=True)
class FeedForward:
    width: int
    bias: bool = False
    stored_fused: bool = False


@dataclass(frozen=True)
class Experts:
    count: int
    chosen: int
    width: int
    routing: Routing
    shared: FeedForward | None = None  # which every token goes through
    shared_gate: bool = False  # whose result is scaled by the sigmoid of one more logit
    own_norms: bool = False  # the router, the experts and the shared part are each normalised apart
    sigmoid_scores: bool = False  # instead of a softmax, and with an offset that only affects the choice
    bias: bool = False  # in the router and in each expert
    stored_as: tuple[str, str, str] = ("mlp.gate", "mlp.experts", "mlp.shared_experts")  # the router first


@dataclass(frozen=True)
class Layer:
    mixer: Mixer
    feed_forward: FeedForward | Experts

    @property
    def dense(self) -> FeedForward | None:
        return self.feed_forward.shared if isinstance(self.feed_forward, Experts) else self.feed_forward


@dataclass(frozen=True)
class LayerInputs:
    """A second embedding, of which each layer mixes its own part into the residual."""

    vocabulary: int
    width: int  # for one layer


@dataclass(frozen=True)
class ModelSpec:
    architecture: str
    vocabulary: int
    width: int
    layers: tuple[Layer, ...]
    norm_epsilon: float
    tied_embeddings: bool
    max_model_len: int
    activation: Activation = "silu"
    embedding_scale: float = 1.0
    norm_offset: float = 0.0  # added to every norm's stored weight
    output_norms: bool = False  # each block's result is normalised before it joins the residual
    overflows_float16: bool = False  # in its activations
    logit_cap: float = 0.0  # as an attention's `score_cap`
    layer_inputs: LayerInputs | None = None
    layer_scales: bool = False  # the residual is multiplied by a stored number after each layer

    @cached_property
    def mixers(self) -> Counter[Mixer]:
        """The distinct ones, and how many layers have each."""
        return Counter(layer.mixer for layer in self.layers)

    @cached_property
    def attentions(self) -> list[Attention | LatentAttention]:
        """The distinct ones."""
        return [mixer for mixer in self.mixers if not isinstance(mixer, Recurrent)]

    @cached_property
    def rotaries(self) -> list[Rotary]:
        """The distinct ones. Layers that turn alike share a table."""
        return list(dict.fromkeys(mixer.rotary for mixer in self.attentions))

    @cached_property
    def rules(self) -> list[Recurrent]:
        """The distinct ones."""
        return [mixer for mixer in self.mixers if isinstance(mixer, Recurrent)]

    @property
    def layer_inputs_width(self) -> int:
        return len(self.layers) * self.layer_inputs.width if self.layer_inputs else 0

    @property
    def float32_norms(self) -> bool:
        """16 bits would lose most of a small weight once 1 is added to it, and some of one that is scaled."""
        return bool(self.norm_offset or self.layer_inputs or any(kind.own_norms for kind in self.experts))

    @property
    def short_tokens(self) -> int:
        return max((rotary.short_tokens for rotary in self.rotaries), default=0)

    @property
    def window(self) -> int:
        """The longest of any layer that has one, or 0."""
        return max(mixer.window or 0 for mixer in self.mixers)

    @cached_property
    def experts(self) -> list[Experts]:
        """The distinct ones."""
        kinds = (layer.feed_forward for layer in self.layers)
        return list(dict.fromkeys(kind for kind in kinds if isinstance(kind, Experts)))
