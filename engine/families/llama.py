from ..checkpoint.config import Config
from .decoder import biased_attention, decoder, dense
from .spec import ModelSpec


def llama(config: Config) -> ModelSpec:
    config = config.with_defaults(max_position_embeddings=2048)
    return decoder(config, biased_attention(config), lambda _: dense(config, bias=config.boolean("mlp_bias")))
