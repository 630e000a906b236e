"""The weights that a spec implies, and the stored modules that each is made of."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from ...kernels.layouts import Coding
from ..checkpoint.schemes import Scheme
from .spec import Attention, Experts, FeedForward, LatentAttention, Layer, ModelSpec

# Only a `linear` stays quantised. The last two are cut, head by head, from latent attention's one matrix.
Role = Literal["linear", "table", "router", "norm", "latent_keys", "latent_values"]


@dataclass(frozen=True)
class Source:
    """A stored module: a matrix, or with no columns a vector."""

    module: str  # for an expert, with {} for its number
    rows: int
    columns: int | None
    # In each run of so many rows, those from so far on turn as neighbours, and are to be put half apart.
    neighbours: tuple[int, int] | None = None
    scheme: Scheme | None = None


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

    @property
    def operation(self) -> str:
        """Sources that cannot share a matrix become `name`, `name#1` and so on, which run in turn."""
        return self.name.partition("#")[0]

    def modules(self, source: Source) -> list[str]:
        return [source.module.format(index) for index in range(self.stack if "{}" in source.module else 1)]


def _norm(name: str, module: str, width: int) -> Weight:
    return Weight(name, "norm", (Source(module, width, None),), width, None)


def _matrix(name: str, *sources: Source, bias: bool = False, role: Role = "linear") -> Weight:
    return Weight(name, role, sources, sum(source.rows for source in sources), sources[0].columns, bias)


def _attention(heads: Attention, width: int) -> Iterator[Weight]:
    neighbours = (heads.head_size, 0) if heads.stored_neighbours else None
    parts = [
        Source("self_attn.q_proj", heads.query_width, width, neighbours),
        Source("self_attn.k_proj", heads.kv_width, width, neighbours),
        Source("self_attn.v_proj", heads.kv_width, width),
    ]
    if heads.stored_fused:
        parts = [Source("self_attn.qkv_proj", sum(part.rows for part in parts), width)]
    yield _matrix("mixer.in", *parts, bias=heads.qkv_bias)
    if heads.qk_norm:
        yield _norm("mixer.query_norm", "self_attn.q_norm", heads.head_size)
        yield _norm("mixer.key_norm", "self_attn.k_norm", heads.head_size)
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


def _feed_forward(name: str, module: str, mlp: FeedForward, width: int) -> Iterator[Weight]:
    parts = (
        {"gate_up_proj": 2 * mlp.width}
        if mlp.stored_fused
        else dict.fromkeys(("gate_proj", "up_proj"), mlp.width)
    )
    sources = (Source(f"{module}.{part}", rows, width) for part, rows in parts.items())
    yield _matrix(f"{name}.in", *sources, bias=mlp.bias)
    yield _matrix(f"{name}.out", Source(f"{module}.down_proj", width, mlp.width), bias=mlp.bias)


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
    yield from _attention(mixer, width) if isinstance(mixer, Attention) else _latent_attention(mixer, width)
    if isinstance(mlp, Experts):
        yield _matrix("router", Source("mlp.gate", mlp.count, width), role="router")
        for weight in _feed_forward("experts", "mlp.experts.{}", FeedForward(mlp.width), width):
            yield replace(weight, stack=mlp.count)
    if layer.dense:
        yield from _feed_forward(
            "mlp", "mlp" if layer.dense is mlp else "mlp.shared_experts", layer.dense, width
        )


def weights(spec: ModelSpec) -> Iterator[Weight]:
    """As if nothing were quantised."""
    yield _matrix("embedding", Source("model.embed_tokens", spec.vocabulary, spec.width), role="table")
    for index, layer in enumerate(spec.layers):
        for weight in _layer(layer, spec):
            sources = tuple(replace(s, module=f"model.layers.{index}.{s.module}") for s in weight.sources)
            yield replace(weight, name=f"{index}.{weight.name}", sources=sources)
    yield _norm("norm", "model.norm", spec.width)
    if not spec.tied_embeddings:
        yield _matrix("head", Source("lm_head", spec.vocabulary, spec.width))


def parameter_count(spec: ModelSpec) -> int:
    sizes = {
        source.module: source.rows
        * ((source.columns or 1) + weight.bias)
        * (weight.stack if "{}" in source.module else 1)
        for weight in weights(spec)
        for source in weight.sources
    }
    return sum(sizes.values())
