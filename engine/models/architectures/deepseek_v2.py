from collections.abc import Callable
from dataclasses import replace

from ....kernels.interface import Routing
from ...checkpoint.config import Config
from ...errors import NotNative, brief
from ..rope import read_rope, score_boost
from ..spec import MLA, MLP, ModelSpec, MoE
from .common import FULL, decoder, dense, experts


def _attention(config: Config) -> MLA:
    still, turning = (config.integer(key, most=256) for key in ("qk_nope_head_dim", "qk_rope_head_dim"))
    if turning % 2:
        raise config.complaint("qk_rope_head_dim", "even")
    return MLA(
        query_heads=config.integer("num_attention_heads", most=128),
        kv_lora_rank=config.integer("kv_lora_rank", most=512),
        qk_nope_head_dim=still,
        v_head_dim=config.integer("v_head_dim", most=512),
        scale=(still + turning) ** -0.5 * score_boost(config),
        rope=read_rope(config, turning, FULL),
        q_lora_rank=config.integer("q_lora_rank", 0, least=0, most=1 << 16) or None,
        bias=config.boolean("attention_bias"),
    )


def routed(config: Config, routing: Routing, *, grouped: bool) -> MoE:
    mixture = experts(config, "n_routed_experts", "moe_intermediate_size", routing)
    if grouped:
        groups = config.integer("n_group", most=mixture.num_experts)
        kept = config.integer("topk_group", most=groups)
        if mixture.num_experts % groups or mixture.num_experts // groups * kept < mixture.experts_per_token:
            raise config.complaint(
                "n_group", "a divisor of n_routed_experts that leaves enough to choose from"
            )
        mixture = replace(mixture, routing=replace(routing, groups=groups, kept_groups=kept))
    shared = config.integer("n_shared_experts", 0, least=0, most=64) * mixture.intermediate_size
    return replace(mixture, shared=MLP(shared, config.boolean("mlp_bias")) if shared else None)


def _experts(config: Config) -> MoE:
    method, scoring = config.text("topk_method", "greedy"), config.text("scoring_func", "softmax")
    if method not in ("greedy", "group_limited_greedy") or scoring != "softmax":
        raise NotNative(f"{brief(method)} routing with {brief(scoring)} scores")
    routing = Routing(renormalise=False, scale=config.number("routed_scaling_factor", 1))
    if config.boolean("norm_topk_prob"):  # DeepSeek's own code then does not scale
        routing = Routing(renormalise=True)
    return routed(config, routing, grouped=method != "greedy")


def deepseek(config: Config, mixture: Callable[[Config], MoE]) -> ModelSpec:
    first, step = config.integer("first_k_dense_replace", 0, least=0), config.integer("moe_layer_freq", 1)

    def feed_forward(layer: int) -> MLP | MoE:
        plain = layer < first or layer % step
        return dense(config, bias=config.boolean("mlp_bias")) if plain else mixture(config)

    return decoder(config, _attention(config), feed_forward)


def deepseek_v2(config: Config) -> ModelSpec:
    config = config.with_defaults(max_position_embeddings=2048, q_lora_rank=1536, n_shared_experts=2)
    return deepseek(config, _experts)
