"""The weights that a spec implies, and the stored modules that each is made of."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Literal

from ...kernels.layouts import QuantFormat
from ..checkpoint.schemes import Scheme
from .spec import MLA, MLP, Attention, GatedDeltaNet, Layer, ModelSpec, MoE

# Only a `linear` stays quantised. A `plain` weight is small, and held transposed in float32. So is a
# `constant`, which is no parameter. The last two are cut, head by head, from latent attention's one matrix.
Role = Literal["linear", "table", "router", "norm", "plain", "constant", "latent_keys", "latent_values"]
# A layer's input is the sum of an embedding and a projection, each multiplied by this.
LAYER_INPUT_GAIN = 0.5**0.5


@dataclass(frozen=True)
class StoredModule:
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
    sources: tuple[StoredModule, ...]
    rows: int
    columns: int | None
    bias: bool = False
    stack: int = 0  # how many there are, one an expert or a head
    first_output: int = 0
    quant: QuantFormat | None = None
    experts_per_token: int = 0  # of a stack of experts, how many one token uses

    @property
    def operation(self) -> str:
        """Sources that cannot share a matrix become `name`, `name#1` and so on, which run in turn."""
        return self.name.partition("#")[0]

    @property
    def copies(self) -> int:
        """How many stored modules each source stands for."""
        return self.stack if self.experts_per_token else 1

    def modules(self, source: StoredModule) -> list[str]:
        return [source.module.format(index) for index in range(self.copies)]

    def share_read(self, spec: ModelSpec) -> Fraction:
        """To decode one token. Of a table only a row is read, unless it is also the output matrix."""
        if self.role == "table":
            return Fraction(self.name == "embedding" and spec.tied_embeddings)
        return Fraction(self.experts_per_token or 1, self.copies)


def _norm(name: str, module: str, width: int, gain: float = 1.0) -> Weight:
    return Weight(name, "norm", (StoredModule(module, width, None, gain=gain),), width, None)


def _vector(name: str, tensor: str, size: int, role: Role = "plain", gain: float = 1.0) -> Weight:
    return Weight(name, role, (StoredModule(tensor, size, None, suffix="", gain=gain),), size, None)


def _matrix(name: str, *sources: StoredModule, bias: bool = False, role: Role = "linear") -> Weight:
    return Weight(name, role, sources, sum(s.held(s.rows) for s in sources), sources[0].columns, bias)


def _attention(heads: Attention, width: int) -> Iterator[Weight]:
    neighbours = (heads.head_dim, 0) if heads.rope_interleaved else None
    parts = [
        StoredModule("self_attn.q_proj", heads.query_width * (1 + heads.gated), width, neighbours),
        StoredModule("self_attn.k_proj", heads.kv_width, width, neighbours),
        StoredModule("self_attn.v_proj", heads.kv_width, width),
    ]
    if heads.gated:
        parts[0], gates = [replace(parts[0], alternate=(heads.head_dim, half)) for half in (0, 1)]
        yield _matrix("mixer.gate", gates, bias=heads.qkv_bias)
    if heads.keys_as_values and heads.kv_cache_width:
        yield replace(_matrix("mixer.key", parts[1], bias=heads.qkv_bias), first_output=heads.query_width)
    if heads.keys_as_values or not heads.kv_cache_width:
        del parts[1:]
    if heads.stored_fused:
        parts = [StoredModule("self_attn.qkv_proj", sum(part.rows for part in parts), width)]
    yield _matrix("mixer.in", *parts, bias=heads.qkv_bias)
    if heads.qk_norm:
        yield _norm("mixer.query_norm", "self_attn.q_norm", heads.head_dim)
    if heads.qk_norm and heads.kv_cache_width:
        yield _norm("mixer.key_norm", "self_attn.k_norm", heads.head_dim)
    if heads.sinks:
        yield _vector("mixer.sinks", "self_attn.sinks", heads.query_heads)
    yield _matrix(
        "mixer.out", StoredModule("self_attn.o_proj", width, heads.query_width), bias=heads.out_bias
    )


def _latent_attention(heads: MLA, width: int) -> Iterator[Weight]:
    count, rank = heads.query_heads, heads.q_lora_rank
    if rank:
        yield _matrix("mixer.query_latent", StoredModule("self_attn.q_a_proj", rank, width), bias=heads.bias)
        yield _norm("mixer.query_norm", "self_attn.q_a_layernorm", rank)
    module = "self_attn.q_b_proj" if rank else "self_attn.q_proj"
    neighbours = (heads.qk_head_dim, heads.qk_nope_head_dim)
    yield _matrix("mixer.query", StoredModule(module, count * heads.qk_head_dim, rank or width, neighbours))
    key = StoredModule(
        "self_attn.kv_a_proj_with_mqa", heads.head_dim, width, (heads.head_dim, heads.kv_lora_rank)
    )
    yield replace(_matrix("mixer.key", key, bias=heads.bias), first_output=count * heads.head_dim)
    yield _norm("mixer.key_norm", "self_attn.kv_a_layernorm", heads.kv_lora_rank)
    both = (
        StoredModule(
            "self_attn.kv_b_proj", count * (heads.qk_nope_head_dim + heads.v_head_dim), heads.kv_lora_rank
        ),
    )
    yield Weight("mixer.absorb", "latent_keys", both, heads.head_dim, heads.qk_head_dim, stack=count)
    yield Weight("mixer.expand", "latent_values", both, heads.v_head_dim, heads.kv_lora_rank, stack=count)
    yield _matrix(
        "mixer.out", StoredModule("self_attn.o_proj", width, count * heads.v_head_dim), bias=heads.bias
    )


def _recurrent(rule: GatedDeltaNet, width: int) -> Iterator[Weight]:
    heads = rule.value_heads
    parts = {"in": {"qkv": rule.conv_dim}, "gate": {"z": rule.value_width}, "rates": {"b": heads, "a": heads}}
    if rule.stored_fused:
        parts = {"in": {"qkvz": rule.conv_dim + rule.value_width}, "rates": {"ba": 2 * heads}}
    for name, stored in parts.items():
        yield _matrix(
            f"mixer.{name}", *(StoredModule(f"linear_attn.in_proj_{k}", n, width) for k, n in stored.items())
        )
    yield _matrix(
        "mixer.conv_weight",
        StoredModule("linear_attn.conv1d", rule.conv_dim, rule.conv_kernel_size),
        role="plain",
    )
    yield _vector("mixer.log_decay", "linear_attn.A_log", heads)
    yield _vector("mixer.decay_bias", "linear_attn.dt_bias", heads)
    yield _vector("mixer.value_norm", "linear_attn.norm.weight", rule.value_dim)  # it takes no `norm_offset`
    yield _matrix("mixer.out", StoredModule("linear_attn.out_proj", width, rule.value_width))


def _feed_forward(name: str, module: str, mlp: MLP, width: int) -> Iterator[Weight]:
    parts = (
        {"gate_up_proj": 2 * mlp.intermediate_size}
        if mlp.stored_fused
        else dict.fromkeys(("gate_proj", "up_proj"), mlp.intermediate_size)
    )
    sources = (StoredModule(f"{module}.{part}", rows, width) for part, rows in parts.items())
    yield _matrix(f"{name}.in", *sources, bias=mlp.bias)
    yield _matrix(
        f"{name}.out", StoredModule(f"{module}.down_proj", width, mlp.intermediate_size), bias=mlp.bias
    )


def _experts(mixture: MoE, width: int) -> Iterator[Weight]:
    (router, experts, shared), count = mixture.stored_as, mixture.num_experts
    yield _matrix("router", StoredModule(router, count, width), bias=mixture.bias, role="router")
    if mixture.sigmoid_scores:
        yield _vector("router.offsets", f"{router}.e_score_correction_bias", count, "constant")
    if mixture.own_norms:
        yield _vector("router.norm", "router.scale", width, gain=width**-0.5)
        yield _vector("router.gains", "router.per_expert_scale", count)
        yield _norm("experts.norm", "pre_feedforward_layernorm_2", width)
        yield _norm("experts.output_norm", "post_feedforward_layernorm_2", width)
        yield _norm("shared.output_norm", "post_feedforward_layernorm_1", width)
    for weight in _feed_forward(
        "experts", experts + ".{}", MLP(mixture.intermediate_size, mixture.bias), width
    ):
        yield replace(weight, stack=count, experts_per_token=mixture.experts_per_token)
    if mixture.shared:
        yield from _feed_forward("mlp", shared, mixture.shared, width)
    if mixture.shared_gate:
        yield _matrix("shared.gate", StoredModule(f"{shared}_gate", 1, width), role="router")


def _layer(layer: Layer, spec: ModelSpec) -> Iterator[Weight]:
    mixer, mlp, width = layer.mixer, layer.feed_forward, spec.hidden_size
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
        case MLA():
            yield from _latent_attention(mixer, width)
        case GatedDeltaNet():
            yield from _recurrent(mixer, width)
    yield from _experts(mlp, width) if isinstance(mlp, MoE) else _feed_forward("mlp", "mlp", mlp, width)
    if inputs := spec.layer_inputs:
        yield _matrix("input.in", StoredModule("per_layer_input_gate", inputs.hidden_size, width))
        yield _matrix("input.out", StoredModule("per_layer_projection", width, inputs.hidden_size))
        yield _norm("input.output_norm", "post_per_layer_input_norm", width)
    if spec.layer_scales:
        yield _vector("scale", "layer_scalar", 1, "constant")


def weights(spec: ModelSpec) -> Iterator[Weight]:
    """As if nothing were quantised."""
    yield _matrix(
        "embedding", StoredModule("model.embed_tokens", spec.vocab_size, spec.hidden_size), role="table"
    )
    if inputs := spec.layer_inputs:
        width = inputs.width
        yield _matrix(
            "inputs", StoredModule("model.embed_tokens_per_layer", inputs.vocab_size, width), role="table"
        )
        yield _matrix("inputs.in", StoredModule("model.per_layer_model_projection", width, spec.hidden_size))
        yield _norm("inputs.norm", "model.per_layer_projection_norm", inputs.hidden_size, LAYER_INPUT_GAIN)
    for index, layer in enumerate(spec.layers):
        for weight in _layer(layer, spec):
            sources = tuple(replace(s, module=f"model.layers.{index}.{s.module}") for s in weight.sources)
            yield replace(weight, name=f"{index}.{weight.name}", sources=sources)
    yield _norm("norm", "model.norm", spec.hidden_size)
    if not spec.tied_embeddings:
        yield _matrix("lm_head", StoredModule("lm_head", spec.vocab_size, spec.hidden_size))


def stored_sources(listed: Iterable[Weight]) -> Iterable[tuple[Weight, StoredModule]]:
    """Each once, though two weights may be cut from it."""
    return {source.module: (weight, source) for weight in listed for source in weight.sources}.values()


def parameter_count(listed: Iterable[Weight]) -> int:
    return sum(
        source.rows * ((source.columns or 1) + weight.bias) * weight.copies
        for weight, source in stored_sources(listed)
        if weight.role != "constant"
    )
