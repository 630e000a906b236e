from ..checkpoint.config import Config
from .decoder import decoder, grouped_query
from .spec import ModelSpec


def mistral(config: Config) -> ModelSpec:
    # A missing window means 4,096; only an explicit null means none.
    config = config.with_defaults(sliding_window=4096, num_key_value_heads=8, max_position_embeddings=131_072)
    return decoder(config, grouped_query(config), slides=lambda _: True)
