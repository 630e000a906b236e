from collections.abc import Callable
from dataclasses import replace

from ....kernels.interface import Routing
from ...checkpoint.config import Config
from ...errors import NotNative, brief
from ..rope import read_rope, score_boost
from ..spec import MLA, MLP, ModelSpec, MoE
from .common import FULL, decoder, dense, read_moe


def latent_attention(config: Config) -> MLA:
    nope_dim, rope_dim = (config.integer(key, most=256) for key in ("qk_nope_head_dim", "qk_rope_head_dim"))
    if rope_dim % 2:
        raise config.complaint("qk_rope_head_dim", "even")
    return MLA(
        query_heads=config.integer("num_attention_heads", most=128),
        kv_lora_rank=config.integer("kv_lora_rank", most=512),
        qk_nope_head_dim=nope_dim,
        v_head_dim=config.integer("v_head_dim", most=512),
        scale=(nope_dim + rope_dim) ** -0.5 * score_boost(config),
        rope=read_rope(config, rope_dim, FULL),
        q_lora_rank=config.integer("q_lora_rank", 0, least=0, most=1 << 16) or None,
        bias=config.boolean("attention_bias"),
        stored_split=config.boolean("kv_b_proj_split"),
    )


def routed(config: Config, routing: Routing, *, grouped: bool) -> MoE:
    moe = read_moe(config, "n_routed_experts", "moe_intermediate_size", routing)
    if grouped:
        groups = config.integer("n_group", most=moe.num_experts)
        kept = config.integer("topk_group", most=groups)
        if moe.num_experts % groups or moe.num_experts // groups * kept < moe.experts_per_token:
            raise config.complaint(
                "n_group", "a divisor of n_routed_experts that leaves enough to choose from"
            )
        moe = replace(moe, routing=replace(routing, groups=groups, kept_groups=kept))
    shared = config.integer("n_shared_experts", 0, least=0, most=64) * moe.intermediate_size
    return replace(moe, shared=MLP(shared, config.boolean("mlp_bias")) if shared else None)


def _moe(config: Config) -> MoE:
    method, scoring = config.text("topk_method", "greedy"), config.text("scoring_func", "softmax")
    if method not in ("greedy", "group_limited_greedy") or scoring != "softmax":
        raise NotNative(f"{brief(method)} routing with {brief(scoring)} scores")
    routing = Routing(renormalise=False, scale=config.number("routed_scaling_factor", 1))
    if config.boolean("norm_topk_prob"):  # DeepSeek's own code then does not scale
        routing = Routing(renormalise=True)
    return routed(config, routing, grouped=method != "greedy")


def dense_then_sparse(config: Config, moe: Callable[[Config], MoE]) -> Callable[[int], MLP | MoE]:
    first, step = config.integer("first_k_dense_replace", 0, least=0), config.integer("moe_layer_freq", 1)

    def feed_forward(layer: int) -> MLP | MoE:
        plain = layer < first or layer % step
        return dense(config, bias=config.boolean("mlp_bias")) if plain else moe(config)

    return feed_forward


def deepseek_v2(config: Config) -> ModelSpec:
    config = config.with_defaults(max_position_embeddings=2048, q_lora_rank=1536, n_shared_experts=2)
    return decoder(config, latent_attention(config), dense_then_sparse(config, _moe))
