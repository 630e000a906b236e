from dataclasses import replace

from ..checkpoint.config import Config
from .decoder import decoder, grouped_query
from .qwen2 import DEFAULTS, upper_layers_slide
from .spec import ModelSpec


def qwen3(config: Config) -> ModelSpec:
    config = config.with_defaults(**DEFAULTS, head_dim=128)
    bias = config.boolean("attention_bias")
    attention = replace(grouped_query(config), qkv_bias=bias, out_bias=bias, qk_norm=True)
    return decoder(config, attention, slides=upper_layers_slide(config))
