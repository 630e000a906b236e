from dataclasses import replace

from ....kernels.interface import Routing
from ...checkpoint.config import Config
from ..spec import ModelSpec, MoE
from .deepseek_v2 import deepseek, routed

_DEFAULTS = {
    "max_position_embeddings": 4096,
    "q_lora_rank": 1536,
    "first_k_dense_replace": 3,
    "n_shared_experts": 1,
    "n_group": 8,
    "topk_group": 4,
}


def _moe(config: Config) -> MoE:
    routing = Routing(config.boolean("norm_topk_prob", True), config.number("routed_scaling_factor", 2.5))
    return replace(routed(config, routing, grouped=config.has("n_group")), sigmoid_scores=True)


def deepseek_v3(config: Config) -> ModelSpec:
    return deepseek(config.with_defaults(**_DEFAULTS), _moe)
