from dataclasses import replace

from ...checkpoint.config import Config
from ..spec import ModelSpec
from .qwen3 import sparse_layers
from .qwen3_5 import DEFAULTS, delta_rule, gated_experts, hybrid


def qwen3_next(config: Config) -> ModelSpec:
    config = config.with_defaults(**DEFAULTS, num_experts=512, num_experts_per_tok=10)
    recurrent = replace(delta_rule(config), stored_fused=True)
    if config.integer("num_experts", least=0, most=1024) == 0:
        return hybrid(config, recurrent)
    mixture = gated_experts(config, renormalise=config.boolean("norm_topk_prob", True))
    return hybrid(config, recurrent, sparse_layers(config, mixture))
