"""gpt-oss: attention sinks, and biased experts with a clamped activation."""

import math
from dataclasses import replace

from ....kernels.interface import SWIGLU_ALPHA, SWIGLU_LIMIT, Routing
from ...checkpoint.config import Config
from ...errors import NotNative
from ..spec import ModelSpec
from .common import biased_attention, decoder, read_moe

_DEFAULTS = {
    "head_dim": 64,
    "num_key_value_heads": 8,
    "sliding_window": 128,
    "max_position_embeddings": 131_072,
    "rope_theta": 150_000,
    "rms_norm_eps": 1e-5,
    "attention_bias": True,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
}
_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}


def gpt_oss(config: Config) -> ModelSpec:
    config = config.with_defaults(**_DEFAULTS)
    if not config.has("rope_parameters") and not config.has("rope_scaling"):
        config = config.overridden(rope_parameters=_YARN)
    for key, usual in (("swiglu_limit", SWIGLU_LIMIT), ("swiglu_alpha", SWIGLU_ALPHA)):
        if not math.isclose(config.number(key, usual), usual, rel_tol=1e-6):
            raise NotNative(f"a {key} other than {usual}")
    moe = read_moe(config, "num_local_experts", "intermediate_size", Routing(renormalise=True))
    moe = replace(moe, bias=True, stored_as=("mlp.router", "mlp.experts", ""))
    attention = replace(biased_attention(config), sinks=True)
    spec = decoder(config, attention, lambda _: moe, slides=lambda layer: layer % 2 == 0)
    return replace(spec, activation="clamped_swiglu")
