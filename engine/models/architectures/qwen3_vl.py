"""Qwen3-VL's text models. Its RoPE has three axes, but text has the same position on each."""

from ...checkpoint.config import Config
from ..spec import ModelSpec
from .qwen3 import qwen3, qwen3_moe

_DEFAULTS = {"rope_theta": 5e5, "max_position_embeddings": 128_000}


def qwen3_vl(config: Config) -> ModelSpec:
    return qwen3(config.with_defaults(**_DEFAULTS).overridden(use_sliding_window=False))


def qwen3_vl_moe(config: Config) -> ModelSpec:
    config = config.with_defaults(**_DEFAULTS, num_key_value_heads=16, num_experts_per_tok=4)
    return qwen3_moe(config.overridden(use_sliding_window=False, norm_topk_prob=True))
