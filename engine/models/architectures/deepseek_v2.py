from collections.abc import Callable
from dataclasses import replace

from ....kernels.interface import Routing
from ...checkpoint.config import Config
from ...errors import NotNative, brief
from ..rope import rotary, score_boost
from ..spec import Experts, FeedForward, LatentAttention, ModelSpec
from .common import FULL, decoder, dense, experts


def _attention(config: Config) -> LatentAttention:
    still, turning = (config.integer(key, most=256) for key in ("qk_nope_head_dim", "qk_rope_head_dim"))
    if turning % 2:
        raise config.complaint("qk_rope_head_dim", "even")
    return LatentAttention(
        query_heads=config.integer("num_attention_heads", most=128),
        rank=config.integer("kv_lora_rank", most=512),
        still_size=still,
        value_size=config.integer("v_head_dim", most=512),
        scale=(still + turning) ** -0.5 * score_boost(config),
        rotary=rotary(config, turning, FULL),
        query_rank=config.integer("q_lora_rank", 0, least=0, most=1 << 16) or None,
        bias=config.boolean("attention_bias"),
    )


def routed(config: Config, routing: Routing, *, grouped: bool) -> Experts:
    mixture = experts(config, "n_routed_experts", "moe_intermediate_size", routing)
    if grouped:
        groups = config.integer("n_group", most=mixture.count)
        kept = config.integer("topk_group", most=groups)
        if mixture.count % groups or mixture.count // groups * kept < mixture.chosen:
            raise config.complaint(
                "n_group", "a divisor of n_routed_experts that leaves enough to choose from"
            )
        mixture = replace(mixture, routing=replace(routing, groups=groups, kept_groups=kept))
    shared = config.integer("n_shared_experts", 0, least=0, most=64) * mixture.width
    return replace(mixture, shared=FeedForward(shared, config.boolean("mlp_bias")) if shared else None)


def _experts(config: Config) -> Experts:
    method, scoring = config.text("topk_method", "greedy"), config.text("scoring_func", "softmax")
    if method not in ("greedy", "group_limited_greedy") or scoring != "softmax":
        raise NotNative(f"{brief(method)} routing with {brief(scoring)} scores")
    routing = Routing(renormalise=False, scale=config.number("routed_scaling_factor", 1))
    if config.boolean("norm_topk_prob"):  # DeepSeek's own code then does not scale
        routing = Routing(renormalise=True)
    return routed(config, routing, grouped=method != "greedy")


def deepseek(config: Config, mixture: Callable[[Config], Experts]) -> ModelSpec:
    first, step = config.integer("first_k_dense_replace", 0, least=0), config.integer("moe_layer_freq", 1)

    def feed_forward(layer: int) -> FeedForward | Experts:
        plain = layer < first or layer % step
        return dense(config, bias=config.boolean("mlp_bias")) if plain else mixture(config)

    return decoder(config, _attention(config), feed_forward)


def deepseek_v2(config: Config) -> ModelSpec:
    config = config.with_defaults(max_position_embeddings=2048, q_lora_rank=1536, n_shared_experts=2)
    return deepseek(config, _experts)
