from collections.abc import Callable
from dataclasses import replace

from ....kernels.interface import Routing
from ...checkpoint.config import Config
from ..spec import MLP, Attention, ModelSpec, MoE
from .common import biased_attention, decoder, dense, read_moe
from .qwen2 import DEFAULTS, upper_layers_slide


def _attention(config: Config) -> Attention:
    return replace(biased_attention(config), qk_norm=True)


def qwen3(config: Config) -> ModelSpec:
    config = config.with_defaults(**DEFAULTS, head_dim=128)
    return decoder(config, _attention(config), slides=upper_layers_slide(config))


def sparse_layers(config: Config, moe: MoE) -> Callable[[int], MLP | MoE]:
    step, plain = config.integer("decoder_sparse_step", 1), set(config.numbers("mlp_only_layers"))
    return lambda layer: dense(config) if layer in plain or (layer + 1) % step else moe


def qwen3_moe(config: Config) -> ModelSpec:
    config = config.with_defaults(**DEFAULTS | {"num_key_value_heads": 4}, num_experts_per_tok=8)
    count_key = "num_local_experts" if config.has("num_local_experts") else "num_experts"
    moe = read_moe(config, count_key, "moe_intermediate_size", Routing(config.boolean("norm_topk_prob")))
    slides = (lambda _: True) if config.boolean("use_sliding_window") else None
    return decoder(config, _attention(config), sparse_layers(config, moe), slides=slides)
