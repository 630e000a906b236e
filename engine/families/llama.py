from dataclasses import replace

from ..checkpoint.config import Config
from .decoder import decoder, dense, grouped_query
from .spec import ModelSpec


def llama(config: Config) -> ModelSpec:
    config = config.with_defaults(max_position_embeddings=2048)
    bias = config.boolean("attention_bias")
    attention = replace(grouped_query(config), qkv_bias=bias, out_bias=bias)
    return decoder(config, attention, lambda _: dense(config, bias=config.boolean("mlp_bias")))
