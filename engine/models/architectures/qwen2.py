from collections.abc import Callable
from dataclasses import replace

from ...checkpoint.config import Config
from ..spec import ModelSpec
from .common import decoder, grouped_query

DEFAULTS = {"sliding_window": 4096, "num_key_value_heads": 32, "max_position_embeddings": 32_768}


def upper_layers_slide(config: Config) -> Callable[[int], bool] | None:
    """Qwen's configs carry a window even where it is switched off."""
    first = config.integer("max_window_layers", 28, least=0)
    return (lambda layer: layer >= first) if config.boolean("use_sliding_window") else None


def qwen2(config: Config) -> ModelSpec:
    config = config.with_defaults(**DEFAULTS)
    return decoder(config, replace(grouped_query(config), qkv_bias=True), slides=upper_layers_slide(config))
