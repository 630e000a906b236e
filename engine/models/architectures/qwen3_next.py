from dataclasses import replace

from ...checkpoint.config import Config
from ..spec import ModelSpec
from .qwen3 import sparse_layers
from .qwen3_5 import DEFAULTS, gated_delta_net, gated_moe, hybrid


def qwen3_next(config: Config) -> ModelSpec:
    config = config.with_defaults(**DEFAULTS, num_experts=512, num_experts_per_tok=10)
    fused = not config.boolean("linear_qkvz_split")  # llama.cpp's converter splits it
    delta_net = replace(gated_delta_net(config), qkvz_fused=fused, ba_fused=True)
    if config.integer("num_experts", least=0, most=1024) == 0:
        return hybrid(config, delta_net)
    moe = gated_moe(config, renormalise=config.boolean("norm_topk_prob", True))
    return hybrid(config, delta_net, sparse_layers(config, moe))
