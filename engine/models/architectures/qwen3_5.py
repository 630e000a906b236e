"""Qwen3.5: three layers of linear attention (Gated DeltaNet) to each of gated attention."""

from collections.abc import Callable
from dataclasses import replace

from ....kernels.interface import Routing
from ...checkpoint.config import Config
from ...errors import NotNative
from ..spec import MLP, GatedDeltaNet, ModelSpec, MoE
from .common import LINEAR, biased_attention, decoder, layer_types, read_moe, with_mixers

DEFAULTS = {
    "head_dim": 256,
    "max_position_embeddings": 32_768,
    "partial_rotary_factor": 0.25,
    "num_key_value_heads": 2,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}


def gated_delta_net(config: Config) -> GatedDeltaNet:
    keys = config.integer("linear_num_key_heads", 16, most=1024)
    values = config.integer("linear_num_value_heads", 32, most=1024)
    if values % keys:
        raise config.complaint("linear_num_value_heads", f"a multiple of the {keys} linear_num_key_heads")
    return GatedDeltaNet(
        key_heads=keys,
        value_heads=values,
        key_dim=config.integer("linear_key_head_dim", 128, most=1024),
        value_dim=config.integer("linear_value_head_dim", 128, most=1024),
        conv_kernel_size=config.integer("linear_conv_kernel_dim", 4, most=64),
        tiled=config.boolean("linear_value_heads_tiled"),
    )


def gated_moe(config: Config, *, renormalise: bool) -> MoE:
    return replace(
        read_moe(config, "num_experts", "moe_intermediate_size", Routing(renormalise)),
        shared=MLP(config.integer("shared_expert_intermediate_size", most=1 << 20)),
        shared_gate=True,
        stored_as=("mlp.gate", "mlp.experts", "mlp.shared_expert"),
    )


def hybrid(
    config: Config, delta_net: GatedDeltaNet, feed_forward: Callable[[int], MLP | MoE] | None = None
) -> ModelSpec:
    attention = replace(
        biased_attention(config, partial_rope=True), qk_norm=True, gated=True, rope_interleaved=False
    )
    if config.text("hidden_act", "silu") not in ("silu", "swish"):  # which the convolution has too
        raise NotNative("an activation other than SiLU")
    interval = config.integer("full_attention_interval", 4)
    kinds = layer_types(config, LINEAR, lambda layer: (layer + 1) % interval > 0)
    spec = replace(decoder(config, attention, feed_forward), norm_offset=1.0)
    spec = replace(spec, mtp_layer=replace(spec.layers[-1], mixer=attention))
    return with_mixers(spec, (delta_net if kind == LINEAR else attention for kind in kinds))


def qwen3_5(config: Config) -> ModelSpec:
    config = config.with_defaults(**DEFAULTS | {"num_key_value_heads": 4})
    return hybrid(config, gated_delta_net(config))


def qwen3_5_moe(config: Config) -> ModelSpec:
    config = config.with_defaults(**DEFAULTS, num_experts=256, num_experts_per_tok=8)
    moe = gated_moe(config, renormalise=True)
    return hybrid(config, gated_delta_net(config), lambda _: moe)
