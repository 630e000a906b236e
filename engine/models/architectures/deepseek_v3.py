"""DeepSeek-V3: V2's attention, with experts chosen by sigmoid scores and a selection bias."""

from dataclasses import replace

from ....kernels.interface import Routing
from ...checkpoint.config import Config
from ..spec import MLA, ModelSpec, MoE
from .common import decoder
from .deepseek_v2 import dense_then_sparse, latent_attention, routed

_DEFAULTS = {
    "max_position_embeddings": 4096,
    "q_lora_rank": 1536,
    "first_k_dense_replace": 3,
    "n_shared_experts": 1,
    "n_group": 8,
    "topk_group": 4,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "rope_interleave": True,
}


def sigmoid_moe(config: Config) -> MoE:
    scale = config.number("routed_scaling_factor", 1)
    routing = Routing(config.boolean("norm_topk_prob"), scale, sigmoid=True)
    moe = routed(config, routing, grouped=config.integer("n_group", 1, least=0) > 1)
    if moe.routing.groups > max(1, moe.num_experts // 2):
        raise config.complaint("n_group", "at most half of n_routed_experts")
    return moe


def attention(config: Config) -> MLA:
    return replace(latent_attention(config), rope_interleaved=config.boolean("rope_interleave"))


def deepseek_v3(config: Config) -> ModelSpec:
    config = config.with_defaults(**_DEFAULTS)
    return decoder(config, attention(config), dense_then_sparse(config, sigmoid_moe))
