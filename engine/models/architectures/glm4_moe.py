"""GLM-4.5 and later have DeepSeek-V3's experts. The lite models have its attention too."""

from dataclasses import replace

from ...checkpoint.config import Config
from ..spec import MLP, ModelSpec, MoE
from .common import decoder, dense, grouped_query, layer_count
from .deepseek_v2 import dense_then_sparse
from .deepseek_v3 import attention, sigmoid_moe

_DEFAULTS = {"rms_norm_eps": 1e-5, "n_shared_experts": 1, "norm_topk_prob": True, "topk_group": 1}


def glm4_moe(config: Config) -> ModelSpec:
    config = config.with_defaults(
        **_DEFAULTS,
        max_position_embeddings=131_072,
        num_key_value_heads=8,
        num_experts_per_tok=8,
        first_k_dense_replace=1,
        partial_rotary_factor=0.5,
    )
    heads = replace(
        grouped_query(config, partial_rope=True),
        qkv_bias=config.boolean("attention_bias"),
        qk_norm=config.boolean("use_qk_norm"),
    )
    return decoder(config, heads, dense_then_sparse(config, sigmoid_moe))


def glm4_moe_lite(config: Config) -> ModelSpec:
    config = config.with_defaults(
        **_DEFAULTS,
        max_position_embeddings=202_752,
        q_lora_rank=768,
        num_experts_per_tok=4,
        routed_scaling_factor=1.8,
        rope_interleave=True,
    )
    count = layer_count(config)
    kinds = config.texts("mlp_layer_types") or ["dense", *["sparse"] * (count - 1)]
    if len(kinds) != count or not set(kinds) <= {"dense", "sparse"}:
        raise config.complaint(
            "mlp_layer_types", f"dense or sparse for each of the {count} num_hidden_layers"
        )

    def feed_forward(layer: int) -> MLP | MoE:
        return dense(config) if kinds[layer] == "dense" else sigmoid_moe(config)

    return decoder(config, attention(config), feed_forward)
