"""Gemma 4. Its full layers have heads of their own shape, and its last may share earlier KV caches."""

from collections.abc import Iterator
from dataclasses import replace

from ....kernels.interface import Routing
from ...checkpoint.config import Config
from ...errors import NotNative
from ..rope import context_limit, proportional
from ..spec import MLP, Attention, LayerInputs, ModelSpec, MoE
from .common import FULL, SLIDING, biased_attention, dense, layer_types, read_moe, with_mixers
from .gemma3 import DEFAULTS, gemma

_DEFAULTS = DEFAULTS | {
    "vocab_size": 262_144,
    "num_hidden_layers": 30,
    "sliding_window": 512,
    "rope_parameters": {
        SLIDING: {"rope_theta": 1e4},
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    },
}
_PATTERN = 6


def _layer_configs(config: Config, kinds: list[str]) -> Iterator[Config]:
    """Newer files list what differs by layer, under numbers that are padded with zeros."""
    if config.has("per_layer_config"):
        listed = config.section("per_layer_config")
        keys = {key.lstrip("0") or "0": key for key in listed.values}
        for layer in map(str, range(len(kinds))):
            own = listed.section(keys.get(layer, layer))
            yield replace(own, values={**config.values, **own.values}) if own.values else config
        return
    full = config.aliased("head_dim", "global_head_dim", 512)
    if config.boolean("attention_k_eq_v") and config.has("num_global_key_value_heads"):
        full = full.aliased("num_key_value_heads", "num_global_key_value_heads")
    yield from (full if kind == FULL else config for kind in kinds)


def _attention(config: Config, kind: str) -> Attention:
    heads = biased_attention(config.overridden(rope_parameters=None, rope_scaling=None))
    window = config.integer("sliding_window", most=1 << 30)
    return replace(
        heads,
        scale=1.0,
        rope=proportional(config, heads.head_dim, kind),
        sliding_window=window if kind == SLIDING and window < context_limit(config) else None,
        qk_norm=True,
        value_norm=True,
        keys_as_values=kind == FULL and config.boolean("attention_k_eq_v"),
    )


def _attentions(config: Config, kinds: list[str], first_shared: int) -> Iterator[Attention]:
    owners = {kind: layer for layer, kind in enumerate(kinds[:first_shared])}  # the last of each kind
    if len(owners) < len(set(kinds)):
        raise config.complaint(
            "num_kv_shared_layers", "few enough to leave a KV cache for each of layer_types"
        )
    for layer, (kind, own) in enumerate(zip(kinds, _layer_configs(config, kinds), strict=True)):
        yield replace(_attention(own, kind), kv_shared_with=owners[kind] if layer >= first_shared else None)


def _moe(config: Config, shared: MLP) -> MoE:
    config = config.aliased("num_experts_per_tok", "top_k_experts")
    moe = read_moe(config, "num_experts", "moe_intermediate_size", Routing(renormalise=True))
    return replace(moe, shared=shared, own_norms=True, stored_as=("router.proj", "experts", "mlp"))


def gemma4(config: Config) -> ModelSpec:
    config = config.with_defaults(**_DEFAULTS)
    if config.values.get("use_bidirectional_attention") == "all":  # otherwise it concerns only pictures
        raise NotNative("use_bidirectional_attention")
    kinds = [*layer_types(config, SLIDING, lambda layer: (layer + 1) % _PATTERN > 0)[:-1], FULL]
    first_shared = len(kinds) - config.integer("num_kv_shared_layers", 0, least=0, most=len(kinds))

    def feed_forward(layer: int) -> MLP | MoE:
        doubled = layer >= first_shared and config.boolean("use_double_wide_mlp")
        mlp = MLP(dense(config).intermediate_size * (1 + doubled))
        return _moe(config, mlp) if config.boolean("enable_moe_block") else mlp

    mixers = list(_attentions(config, kinds, first_shared))
    spec = gemma(config.overridden(sliding_window=None), mixers[0], _PATTERN, feed_forward)
    inputs = LayerInputs(
        config.integer("vocab_size_per_layer_input", 262_144, least=0),
        config.integer("hidden_size_per_layer_input", 256, least=0, most=1 << 14),
        len(kinds),
    )
    if inputs.hidden_size and inputs.vocab_size < spec.vocab_size:
        raise config.complaint("vocab_size_per_layer_input", f"at least the vocab_size, {spec.vocab_size:,}")
    return replace(
        with_mixers(spec, mixers), layer_inputs=inputs if inputs.hidden_size else None, layer_scales=True
    )


def gemma4_unified(config: Config) -> ModelSpec:
    """The models without encoders. Their text model has neither experts nor per-layer embeddings."""
    config = config.with_defaults(sliding_window=1024, max_position_embeddings=262_144)
    return gemma4(config.overridden(enable_moe_block=False, hidden_size_per_layer_input=0))
