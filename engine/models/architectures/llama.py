from ...checkpoint.config import Config
from ..spec import ModelSpec
from .common import biased_attention, decoder, dense


def llama(config: Config) -> ModelSpec:
    config = config.with_defaults(max_position_embeddings=2048)
    return decoder(config, biased_attention(config), lambda _: dense(config, bias=config.boolean("mlp_bias")))
