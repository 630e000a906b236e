from dataclasses import replace

from ...checkpoint.config import Config
from ..spec import ModelSpec
from .common import biased_attention
from .gemma3 import DEFAULTS, gemma


def gemma2(config: Config) -> ModelSpec:
    config = config.with_defaults(
        **DEFAULTS | {"vocab_size": 256_000, "max_position_embeddings": 8192},
        attn_logit_softcapping=50,
        final_logit_softcapping=30,
    )
    attention = replace(
        biased_attention(config),
        scale=config.number("query_pre_attn_scalar") ** -0.5,
        score_softcap=config.number("attn_logit_softcapping", 0, above=-1),
    )
    return replace(gemma(config, attention, 2), norm_offset=1.0, overflows_float16=True)
