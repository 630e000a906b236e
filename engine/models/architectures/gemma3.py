from collections.abc import Callable
from dataclasses import replace

from ...checkpoint.config import Config
from ...errors import NotNative
from ..spec import MLP, Attention, ModelSpec, MoE
from .common import FULL, SLIDING, biased_attention, decoder

# Its configs leave out whatever equals these.
DEFAULTS = {
    "vocab_size": 262_208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131_072,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}


def _rope_by_layer_type(config: Config) -> Config:
    """In older files the usual keys are the full layers' alone."""
    by_type = config.section("rope_parameters")
    full = {"rope_theta": config.number("rope_theta", 1e6), **by_type.section(FULL).values}
    local = {"rope_theta": config.number("rope_local_base_freq", 1e4), **by_type.section(SLIDING).values}
    parameters = {FULL: {**full, **config.section("rope_scaling").values}, SLIDING: local}
    return config.overridden(rope_scaling=None, rope_parameters=parameters)


def gemma(
    config: Config,
    attention: Attention,
    pattern: int,
    feed_forward: Callable[[int], MLP | MoE] | None = None,
) -> ModelSpec:
    """What all its generations share. Every `pattern`th layer sees the whole context."""
    spec = decoder(
        config,
        attention,
        feed_forward,
        slides=lambda layer: (layer + 1) % pattern > 0,
        activation_key="hidden_activation",
    )
    cap = config.number("final_logit_softcapping", 0, above=-1)
    return replace(spec, embedding_scale=spec.hidden_size**0.5, output_norms=True, logit_softcap=cap)


def gemma3(config: Config) -> ModelSpec:
    config = _rope_by_layer_type(config.with_defaults(**DEFAULTS))
    for key in ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention"):
        if config.values.get(key):
            raise NotNative(key)
    scale = config.number("query_pre_attn_scalar") ** -0.5
    attention = replace(biased_attention(config), scale=scale, qk_norm=True)
    pattern = config.integer("sliding_window_pattern", 6)
    return replace(gemma(config, attention, pattern), norm_offset=1.0, overflows_float16=True)
