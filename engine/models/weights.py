"""The weights that a spec implies, and the stored modules that each is made of."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Literal

from ...kernels.layouts import Coding
from ..checkpoint.schemes import Scheme
from .spec import Attention, Experts, FeedForward, LatentAttention, Layer, ModelSpec, Recurrent

# Only a `linear` stays quantised. A `plain` weight is small, and held transposed in float32. So is a
# `constant`, which is no parameter. The last two are cut, head by head, from latent attention's one matrix.
Role = Literal["linear", "table", "router", "norm", "plain", "constant", "latent_keys", "latent_values"]
# A layer's input is the sum of an embedding and a projection, each multiplied by this.
LAYER_INPUT_GAIN = 0.5**0.5


@dataclass(frozen=True)
class Source:
    """A stored module: a matrix, or with no columns a vector."""

    module: str  # for an expert, with {} for its number
    rows: int
    columns: int | None
    # In each run of so many rows, those from so far on turn as neighbours, and are to be put half apart.
    neighbours: tuple[int, int] | None = None
    scheme: Scheme | None = None
    suffix: str = ".weight"  # from the module's name to its tensor's, unless that is quantised
    # Its rows are in runs of so many, and only every second run is held: the even ones (0) or the odd (1).
    alternate: tuple[int, int] | None = None
    gain: float = 1.0  # by which a vector is multiplied

    def held(self, rows: int) -> int:
        """Of so many stored rows."""
        return rows // 2 if self.alternate else rows


@dataclass(frozen=True)
class Weight:
    """Its sources, one above the other."""

    name: str
    role: Role
    sources: tuple[Source, ...]
    rows: int
    columns: int | None
    bias: bool = False
    stack: int = 0  # how many there are, one an expert or a head
    first_output: int = 0
    coding: Coding | None = None
    chosen: int = 0  # of a stack of experts, how many one token uses

    @property
    def operation(self) -> str:
        """Sources that cannot share a matrix become `name`, `name#1` and so on, which run in turn."""
        return self.name.partition("#")[0]

    @property
    def copies(self) -> int:
        """How many stored modules each source stands for."""
        return self.stack if self.chosen else 1

    def modules(self, source: Source) -> list[str]:
        return [source.module.format(index) for index in range(self.copies)]

    def share_read(self, spec: ModelSpec) -> Fraction:
        """To decode one token. Of a table only a row is read, unless it is also the output matrix."""
        if self.role == "table":
            return Fraction(self.name == "embedding" and spec.tied_embeddings)
        return Fraction(self.chosen or 1, self.copies)


def _norm(name: str, module: str, width: int, gain: float = 1.0) -> Weight:
    return Weight(name, "norm", (Source(module, width, None, gain=gain),), width, None)


def _vector(name: str, tensor: str, size: int, role: Role = "plain", gain: float = 1.0) -> Weight:
    return Weight(name, role, (Source(tensor, size, None, suffix="", gain=gain),), size, None)


def _matrix(name: str, *sources: Source, bias: bool = False, role: Role = "linear") -> Weight:
    return Weight(name, role, sources, sum(s.held(s.rows) for s in sources), sources[0].columns, bias)


def _attention(heads: Attention, width: int) -> Iterator[Weight]:
    neighbours = (heads.head_size, 0) if heads.stored_neighbours else None
    parts = [
        Source("self_attn.q_proj", heads.query_width * (1 + heads.gated), width, neighbours),
        Source("self_attn.k_proj", heads.kv_width, width, neighbours),
        Source("self_attn.v_proj", heads.kv_width, width),
    ]
    if heads.gated:
        parts[0], gates = [replace(parts[0], alternate=(heads.head_size, half)) for half in (0, 1)]
        yield _matrix("mixer.gate", gates, bias=heads.qkv_bias)
    if heads.keys_as_values and heads.cached_width:
        yield replace(_matrix("mixer.key", parts[1], bias=heads.qkv_bias), first_output=heads.query_width)
    if heads.keys_as_values or not heads.cached_width:
        del parts[1:]
    if heads.stored_fused:
        parts = [Source("self_attn.qkv_proj", sum(part.rows for part in parts), width)]
    yield _matrix("mixer.in", *parts, bias=heads.qkv_bias)
    if heads.qk_norm:
        yield _norm("mixer.query_norm", "self_attn.q_norm", heads.head_size)
    if heads.qk_norm and heads.cached_width:
        yield _norm("mixer.key_norm", "self_attn.k_norm", heads.head_size)
    if heads.sinks:
        yield _vector("mixer.sinks", "self_attn.sinks", heads.query_heads)
    yield _matrix("mixer.out", Source("self_attn.o_proj", width, heads.query_width), bias=heads.out_bias)


def _latent_attention(heads: LatentAttention, width: int) -> Iterator[Weight]:
    count, rank = heads.query_heads, heads.query_rank
    if rank:
        yield _matrix("mixer.query_latent", Source("self_attn.q_a_proj", rank, width), bias=heads.bias)
        yield _norm("mixer.query_norm", "self_attn.q_a_layernorm", rank)
    module = "self_attn.q_b_proj" if rank else "self_attn.q_proj"
    neighbours = (heads.query_size, heads.still_size)
    yield _matrix("mixer.query", Source(module, count * heads.query_size, rank or width, neighbours))
    key = Source("self_attn.kv_a_proj_with_mqa", heads.head_size, width, (heads.head_size, heads.rank))
    yield replace(_matrix("mixer.key", key, bias=heads.bias), first_output=count * heads.head_size)
    yield _norm("mixer.key_norm", "self_attn.kv_a_layernorm", heads.rank)
    both = (Source("self_attn.kv_b_proj", count * (heads.still_size + heads.value_size), heads.rank),)
    yield Weight("mixer.absorb", "latent_keys", both, heads.head_size, heads.query_size, stack=count)
    yield Weight("mixer.expand", "latent_values", both, heads.value_size, heads.rank, stack=count)
    yield _matrix("mixer.out", Source("self_attn.o_proj", width, count * heads.value_size), bias=heads.bias)


def _recurrent(rule: Recurrent, width: int) -> Iterator[Weight]:
    heads = rule.value_heads
    parts = {"in": {"qkv": rule.channels}, "gate": {"z": rule.value_width}, "rates": {"b": heads, "a": heads}}
    if rule.stored_fused:
        parts = {"in": {"qkvz": rule.channels + rule.value_width}, "rates": {"ba": 2 * heads}}
    for name, stored in parts.items():
        yield _matrix(
            f"mixer.{name}", *(Source(f"linear_attn.in_proj_{k}", n, width) for k, n in stored.items())
        )
    yield _matrix("mixer.taps", Source("linear_attn.conv1d", rule.channels, rule.taps), role="plain")
    yield _vector("mixer.log_decay", "linear_attn.A_log", heads)
    yield _vector("mixer.decay_bias", "linear_attn.dt_bias", heads)
    yield _vector("mixer.value_norm", "linear_attn.norm.weight", rule.value_size)  # it takes no `norm_offset`
    yield _matrix("mixer.out", Source("linear_attn.out_proj", width, rule.value_width))


def _feed_forward(name: str, module: str, mlp: FeedForward, width: int) -> Iterator[Weight]:
    parts = (
        {"gate_up_proj": 2 * mlp.width}
        if mlp.stored_fused
        else dict.fromkeys(("gate_proj", "up_proj"), mlp.width)
    )
    sources = (Source(f"{module}.{part}", rows, width) for part, rows in parts.items())
    yield _matrix(f"{name}.in", *sources, bias=mlp.bias)
    yield _matrix(f"{name}.out", Source(f"{module}.down_proj", width, mlp.width), bias=mlp.bias)


def _experts(mixture: Experts, width: int) -> Iterator[Weight]:
    (router, experts, shared), count = mixture.stored_as, mixture.count
    yield _matrix("router", Source(router, count, width), bias=mixture.bias, role="router")
    if mixture.sigmoid_scores:
        yield _vector("router.offsets", f"{router}.e_score_correction_bias", count, "constant")
    if mixture.own_norms:
        yield _vector("router.norm", "router.scale", width, gain=width**-0.5)
        yield _vector("router.gains", "router.per_expert_scale", count)
        yield _norm("experts.norm", "pre_feedforward_layernorm_2", width)
        yield _norm("experts.output_norm", "post_feedforward_layernorm_2", width)
        yield _norm("shared.output_norm", "post_feedforward_layernorm_1", width)
    for weight in _feed_forward("experts", experts + ".{}", FeedForward(mixture.width, mixture.bias), width):
        yield replace(weight, stack=count, chosen=mixture.chosen)
    if mixture.shared:
        yield from _feed_forward("mlp", shared, mixture.shared, width)
    if mixture.shared_gate:
        yield _matrix("shared.gate", Source(f"{shared}_gate", 1, width), role="router")


def _layer(layer: Layer, spec: ModelSpec) -> Iterator[Weight]:
    mixer, mlp, width = layer.mixer, layer.feed_forward, spec.width
    norms = {"mixer.norm": "input", "mlp.norm": "post_attention"}
    if spec.output_norms:
        norms |= {
            "mixer.output_norm": "post_attention",
            "mlp.norm": "pre_feedforward",
            "mlp.output_norm": "post_feedforward",
        }
    yield from (_norm(name, f"{module}_layernorm", width) for name, module in norms.items())
    match mixer:
        case Attention():
            yield from _attention(mixer, width)
        case LatentAttention():
            yield from _latent_attention(mixer, width)
        case Recurrent():
            yield from _recurrent(mixer, width)
    yield from _experts(mlp, width) if isinstance(mlp, Experts) else _feed_forward("mlp", "mlp", mlp, width)
    if inputs := spec.layer_inputs:
        yield _matrix("input.in", Source("per_layer_input_gate", inputs.width, width))
        yield _matrix("input.out", Source("per_layer_projection", width, inputs.width))
        yield _norm("input.output_norm", "post_per_layer_input_norm", width)
    if spec.layer_scales:
        yield _vector("scale", "layer_scalar", 1, "constant")


def weights(spec: ModelSpec) -> Iterator[Weight]:
    """As if nothing were quantised."""
    yield _matrix("embedding", Source("model.embed_tokens", spec.vocabulary, spec.width), role="table")
    if inputs := spec.layer_inputs:
        width = len(spec.layers) * inputs.width
        yield _matrix(
            "inputs", Source("model.embed_tokens_per_layer", inputs.vocabulary, width), role="table"
        )
        yield _matrix("inputs.in", Source("model.per_layer_model_projection", width, spec.width))
        yield _norm("inputs.norm", "model.per_layer_projection_norm", inputs.width, LAYER_INPUT_GAIN)
    for index, layer in enumerate(spec.layers):
        for weight in _layer(layer, spec):
            sources = tuple(replace(s, module=f"model.layers.{index}.{s.module}") for s in weight.sources)
            yield replace(weight, name=f"{index}.{weight.name}", sources=sources)
    yield _norm("norm", "model.norm", spec.width)
    if not spec.tied_embeddings:
        yield _matrix("head", Source("lm_head", spec.vocabulary, spec.width))


def stored_sources(listed: Iterable[Weight]) -> Iterable[tuple[Weight, Source]]:
    """Each once, though two weights may be cut from it."""
    return {source.module: (weight, source) for weight in listed for source in weight.sources}.values()


def parameter_count(listed: Iterable[Weight]) -> int:
    return sum(
        source.rows * ((source.columns or 1) + weight.bias) * weight.copies
        for weight, source in stored_sources(listed)
        if weight.role != "constant"
    )
