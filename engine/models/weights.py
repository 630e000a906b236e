"""The weights that a spec implies, and the stored modules that each is made of."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import accumulate, pairwise
from typing import Literal

from ...kernels.layouts import QuantFormat
from ..checkpoint.schemes import Scheme
from .spec import MLA, MLP, Attention, Encoder, GatedDeltaNet, Layer, ModelSpec, MoE, Pooling

# Only a `linear` stays quantised. A `plain` weight is small, and held transposed in float32. So is a
# `constant`, which is no parameter. The last two are cut, head by head, from MLA's kv_b_proj.
Role = Literal["linear", "table", "router", "norm", "plain", "constant", "latent_keys", "latent_values"]
_Shape = tuple[int, int]  # rows and columns
# A layer's input is the sum of an embedding and a projection, each multiplied by this.
LAYER_INPUT_GAIN = 0.5**0.5


@dataclass(frozen=True)
class StoredModule:
    """A stored module: a matrix, or with no columns a vector."""

    module: str  # for an expert, with {} for its number
    rows: int
    columns: int | None
    # In each run of so many rows, those from so far on are stored for interleaved RoPE, and held half-split.
    interleaved: tuple[int, int] | None = None
    scheme: Scheme | None = None
    suffix: str = ".weight"  # from the module's name to its tensor's, unless that is quantised
    # In each run of so many rows, only those from the second number to the third are held.
    kept: tuple[int, int, int] | None = None
    transposed: bool = False  # head by head: MLA's k_b_proj
    gain: float = 1.0  # by which a vector is multiplied

    def held(self, rows: int) -> int:
        """Of so many stored rows."""
        period, first, end = self.kept or (1, 0, 1)
        return rows // period * (end - first)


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
    def layer(self) -> int | None:
        """None for what comes before or after the layers."""
        first = self.name.partition(".")[0]
        return int(first) if first.isdecimal() else None

    @property
    def copies(self) -> int:
        """How many stored modules each source stands for."""
        return self.stack if self.experts_per_token else 1

    def modules(self, source: StoredModule) -> list[str]:
        return [source.module.format(index) for index in range(self.copies)]

    def share_read(self, spec: ModelSpec) -> Fraction:
        """To decode one token. Of a table only a row is read, unless it is also lm_head."""
        if self.role == "table":
            return Fraction(self.name == "embedding" and spec.tied_embeddings)
        return Fraction(self.experts_per_token or 1, self.copies)


def _norm(name: str, module: str, size: int, gain: float = 1.0) -> Weight:
    return Weight(name, "norm", (StoredModule(module, size, None, gain=gain),), size, None)


def _vector(name: str, tensor: str, size: int, role: Role = "plain", gain: float = 1.0) -> Weight:
    return Weight(name, role, (StoredModule(tensor, size, None, suffix="", gain=gain),), size, None)


def _fused(name: str, *sources: StoredModule, bias: bool = False, role: Role = "linear") -> Weight:
    return Weight(name, role, sources, sum(s.held(s.rows) for s in sources), sources[0].columns, bias)


def _matrix(name: str, module: str, shape: _Shape, bias: bool = False, role: Role = "linear") -> Weight:
    return _fused(name, StoredModule(module, *shape), bias=bias, role=role)


def _by_head(source: StoredModule, *sizes: int) -> list[StoredModule]:
    """The matrices that a module interleaves, with so many rows of each for every head."""
    return [replace(source, kept=(sum(sizes), *ends)) for ends in pairwise(accumulate(sizes, initial=0))]


def _attention(kind: Attention, hidden_size: int) -> Iterator[Weight]:
    interleaved = (kind.head_dim, 0) if kind.rope_interleaved else None
    parts = [
        StoredModule("self_attn.q_proj", kind.query_width * (1 + kind.gated), hidden_size, interleaved),
        StoredModule("self_attn.k_proj", kind.kv_width, hidden_size, interleaved),
        StoredModule("self_attn.v_proj", kind.kv_width, hidden_size),
    ]
    if kind.gated:
        parts[0], gates = _by_head(parts[0], kind.head_dim, kind.head_dim)
        yield _fused("mixer.gate", gates, bias=kind.qkv_bias)
    if kind.keys_as_values and kind.kv_cache_width:
        yield replace(_fused("mixer.key", parts[1], bias=kind.qkv_bias), first_output=kind.query_width)
    if kind.keys_as_values or not kind.kv_cache_width:
        del parts[1:]
    if kind.stored_fused:
        parts = [StoredModule("self_attn.qkv_proj", sum(part.rows for part in parts), hidden_size)]
    yield _fused("mixer.in", *parts, bias=kind.qkv_bias)
    if kind.qk_norm:
        yield _norm("mixer.query_norm", "self_attn.q_norm", kind.head_dim)
    if kind.qk_norm and kind.kv_cache_width:
        yield _norm("mixer.key_norm", "self_attn.k_norm", kind.head_dim)
    if kind.sinks:
        yield _vector("mixer.sinks", "self_attn.sinks", kind.query_heads)
    yield _matrix("mixer.out", "self_attn.o_proj", (hidden_size, kind.query_width), kind.out_bias)


def _mla(kind: MLA, hidden_size: int) -> Iterator[Weight]:
    heads, q_rank, kv_rank = kind.query_heads, kind.q_lora_rank, kind.kv_lora_rank
    if q_rank:
        yield _matrix("mixer.query_latent", "self_attn.q_a_proj", (q_rank, hidden_size), kind.bias)
        yield _norm("mixer.query_norm", "self_attn.q_a_layernorm", q_rank)
    module = "self_attn.q_b_proj" if q_rank else "self_attn.q_proj"
    interleaved = (kind.qk_head_dim, kind.qk_nope_head_dim) if kind.rope_interleaved else None
    query = StoredModule(module, heads * kind.qk_head_dim, q_rank or hidden_size, interleaved)
    interleaved = (kind.head_dim, kv_rank) if kind.rope_interleaved else None
    key = StoredModule("self_attn.kv_a_proj_with_mqa", kind.head_dim, hidden_size, interleaved)
    nope_dim, value_dim = kind.qk_nope_head_dim, kind.v_head_dim
    keys = values = StoredModule("self_attn.kv_b_proj", heads * (nope_dim + value_dim), kv_rank)
    if kind.stored_split:
        keys = StoredModule("self_attn.k_b_proj", heads * kv_rank, nope_dim, transposed=True)
        values = StoredModule("self_attn.v_b_proj", heads * value_dim, kv_rank)
    yield _fused("mixer.query", query)
    yield replace(_fused("mixer.key", key, bias=kind.bias), first_output=heads * kind.head_dim)
    yield _norm("mixer.key_norm", "self_attn.kv_a_layernorm", kv_rank)
    yield Weight("mixer.absorb", "latent_keys", (keys,), kind.head_dim, kind.qk_head_dim, stack=heads)
    yield Weight("mixer.expand", "latent_values", (values,), value_dim, kv_rank, stack=heads)
    yield _matrix("mixer.out", "self_attn.o_proj", (hidden_size, heads * kind.v_head_dim), kind.bias)


def _gated_delta(kind: GatedDeltaNet, hidden_size: int) -> Iterator[Weight]:
    def stored(name: str, rows: int) -> StoredModule:
        return StoredModule(f"linear_attn.in_proj_{name}", rows, hidden_size)

    heads, channels, ratio = kind.value_heads, kind.conv_dim, kind.value_heads // kind.key_heads
    qkv, gate = [stored("qkv", channels)], stored("z", kind.value_width)
    rates = [stored("b", heads), stored("a", heads)]
    if kind.qkvz_fused:
        sizes = (kind.key_dim, kind.key_dim, ratio * kind.value_dim, ratio * kind.value_dim)
        *qkv, gate = _by_head(stored("qkvz", channels + kind.value_width), *sizes)
    if kind.ba_fused:
        rates = _by_head(stored("ba", 2 * heads), ratio, ratio)
    yield _fused("mixer.in", *qkv)
    yield _fused("mixer.gate", gate)
    yield _fused("mixer.rates", *rates)
    yield _matrix("mixer.conv_weight", "linear_attn.conv1d", (channels, kind.conv_kernel_size), role="plain")
    yield _vector("mixer.log_decay", "linear_attn.A_log", heads)
    yield _vector("mixer.decay_bias", "linear_attn.dt_bias", heads)
    yield _vector("mixer.value_norm", "linear_attn.norm.weight", kind.value_dim)  # it takes no `norm_offset`
    yield _matrix("mixer.out", "linear_attn.out_proj", (hidden_size, kind.value_width))


def _mlp(name: str, module: str, mlp: MLP, hidden_size: int) -> Iterator[Weight]:
    size = mlp.intermediate_size
    parts = {"gate_up_proj": 2 * size} if mlp.stored_fused else {"gate_proj": size, "up_proj": size}
    sources = (StoredModule(f"{module}.{part}", rows, hidden_size) for part, rows in parts.items())
    yield _fused(f"{name}.in", *sources, bias=mlp.bias)
    yield _matrix(f"{name}.out", f"{module}.down_proj", (hidden_size, size), mlp.bias)


def _moe(moe: MoE, hidden_size: int) -> Iterator[Weight]:
    (router, experts, shared), count = moe.stored_as, moe.num_experts
    yield _matrix("router", router, (count, hidden_size), moe.bias, "router")
    if moe.routing.sigmoid:
        yield _vector("router.offsets", f"{router}.e_score_correction_bias", count, "constant")
    if moe.own_norms:
        yield _vector("router.norm", "router.scale", hidden_size, gain=hidden_size**-0.5)
        yield _vector("router.gains", "router.per_expert_scale", count)
        yield _norm("experts.norm", "pre_feedforward_layernorm_2", hidden_size)
        yield _norm("experts.output_norm", "post_feedforward_layernorm_2", hidden_size)
        yield _norm("shared.output_norm", "post_feedforward_layernorm_1", hidden_size)
    for weight in _mlp("experts", experts + ".{}", MLP(moe.intermediate_size, moe.bias), hidden_size):
        yield replace(weight, stack=count, experts_per_token=moe.experts_per_token)
    if moe.shared:
        yield from _mlp("mlp", shared, moe.shared, hidden_size)
    if moe.shared_gate:
        yield _matrix("shared.gate", f"{shared}_gate", (1, hidden_size), role="router")


def _layer(layer: Layer, spec: ModelSpec) -> Iterator[Weight]:
    mixer, mlp, hidden_size = layer.mixer, layer.feed_forward, spec.hidden_size
    norms = {"mixer.norm": "input", "mlp.norm": "post_attention"}
    if spec.output_norms:
        norms |= {
            "mixer.output_norm": "post_attention",
            "mlp.norm": "pre_feedforward",
            "mlp.output_norm": "post_feedforward",
        }
    yield from (_norm(name, f"{module}_layernorm", hidden_size) for name, module in norms.items())
    match mixer:
        case Attention():
            yield from _attention(mixer, hidden_size)
        case MLA():
            yield from _mla(mixer, hidden_size)
        case GatedDeltaNet():
            yield from _gated_delta(mixer, hidden_size)
    yield from _moe(mlp, hidden_size) if isinstance(mlp, MoE) else _mlp("mlp", "mlp", mlp, hidden_size)
    if inputs := spec.layer_inputs:
        yield _matrix("input.in", "per_layer_input_gate", (inputs.hidden_size, hidden_size))
        yield _matrix("input.out", "per_layer_projection", (hidden_size, inputs.hidden_size))
        yield _norm("input.output_norm", "post_per_layer_input_norm", hidden_size)
    if spec.layer_scales:
        yield _vector("scale", "layer_scalar", 1, "constant")


def _layer_norm(name: str, module: str, size: int) -> Iterator[Weight]:
    yield _vector(name, f"{module}.weight", size)
    yield _vector(f"{name}.bias", f"{module}.bias", size)


def _encoder(spec: ModelSpec, encoder: Encoder) -> Iterator[Weight]:
    size = spec.hidden_size
    tables = {
        "embedding": ("word", spec.vocab_size),
        "positions": ("position", encoder.positions),
        "token_types": ("token_type", encoder.token_types),
    }
    for name, (kind, rows) in tables.items():
        yield _matrix(name, f"embeddings.{kind}_embeddings", (rows, size), role="table")
    yield from _layer_norm("norm", "embeddings.LayerNorm", size)
    for index, layer in enumerate(spec.layers):
        stored, inner = f"encoder.layer.{index}", layer.feed_forward.intermediate_size
        parts = (
            StoredModule(f"{stored}.attention.self.{part}", size, size) for part in ("query", "key", "value")
        )
        yield _fused(f"{index}.mixer.in", *parts, bias=True)
        yield _matrix(f"{index}.mixer.out", f"{stored}.attention.output.dense", (size, size), True)
        yield from _layer_norm(f"{index}.mixer.norm", f"{stored}.attention.output.LayerNorm", size)
        yield _matrix(f"{index}.mlp.in", f"{stored}.intermediate.dense", (inner, size), True)
        yield _matrix(f"{index}.mlp.out", f"{stored}.output.dense", (size, inner), True)
        yield from _layer_norm(f"{index}.mlp.norm", f"{stored}.output.LayerNorm", size)


def _score_head(spec: ModelSpec, pooling: Pooling) -> Iterator[Weight]:
    """Like a router, it is small and decides much, so it is never quantised."""
    size = spec.hidden_size
    if spec.encoder:
        dense, classifier = spec.encoder.head_modules
        yield _matrix("head.dense", dense, (size, size), True, "router")
        yield _matrix("head.out", classifier, (pooling.labels, size), True, "router")
    elif pooling.answers:  # only their rows of lm_head. A word's id is known once the tokenizer is open
        whole = StoredModule(
            "model.embed_tokens" if spec.tied_embeddings else "lm_head", spec.vocab_size, size
        )
        ids = (answer if isinstance(answer, int) else 0 for answer in pooling.answers)
        yield _fused(
            "head.out", *(replace(whole, kept=(whole.rows, at, at + 1)) for at in ids), role="router"
        )
    else:
        yield _matrix("head.out", "score", (pooling.labels, size), role="router")


def weights(spec: ModelSpec) -> Iterator[Weight]:
    """As if nothing were quantised."""
    yield from _encoder(spec, spec.encoder) if spec.encoder else _decoder(spec)
    if spec.pooling and spec.pooling.labels:
        yield from _score_head(spec, spec.pooling)
    if not (spec.pooling or spec.encoder or spec.tied_embeddings):
        yield _matrix("lm_head", "lm_head", (spec.vocab_size, spec.hidden_size))


def _decoder(spec: ModelSpec) -> Iterator[Weight]:
    yield _matrix("embedding", "model.embed_tokens", (spec.vocab_size, spec.hidden_size), role="table")
    if inputs := spec.layer_inputs:
        shape = (inputs.vocab_size, inputs.width)
        yield _matrix("inputs", "model.embed_tokens_per_layer", shape, role="table")
        yield _matrix("inputs.in", "model.per_layer_model_projection", (inputs.width, spec.hidden_size))
        yield _norm("inputs.norm", "model.per_layer_projection_norm", inputs.hidden_size, LAYER_INPUT_GAIN)
    for index, layer in enumerate(spec.layers):
        for weight in _layer(layer, spec):
            sources = tuple(replace(s, module=f"model.layers.{index}.{s.module}") for s in weight.sources)
            yield replace(weight, name=f"{index}.{weight.name}", sources=sources)
    yield _norm("norm", "model.norm", spec.hidden_size)


def mtp_weights(spec: ModelSpec) -> Iterator[Weight]:
    """The head shares the model's embedding and lm_head."""
    assert spec.mtp_layer
    size = spec.hidden_size
    yield _norm("mtp.embedding_norm", "mtp.pre_fc_norm_embedding", size)
    yield _norm("mtp.hidden_norm", "mtp.pre_fc_norm_hidden", size)
    yield _matrix("mtp.join", "mtp.fc", (size, 2 * size))
    for weight in _layer(spec.mtp_layer, spec):
        sources = tuple(replace(s, module=f"mtp.layers.0.{s.module}") for s in weight.sources)
        yield replace(weight, name=f"mtp.{weight.name}", sources=sources)
    yield _norm("mtp.norm", "mtp.norm", size)


def stored_sources(listed: Iterable[Weight]) -> Iterable[tuple[Weight, StoredModule]]:
    """Each once, though two weights may be cut from it."""
    return {source.module: (weight, source) for weight in listed for source in weight.sources}.values()


def parameter_count(listed: Iterable[Weight]) -> int:
    return sum(
        source.rows * ((source.columns or 1) + weight.bias) * weight.copies
        for weight, source in stored_sources(listed)
        if weight.role != "constant"
    )
