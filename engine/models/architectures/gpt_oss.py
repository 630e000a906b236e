from dataclasses import replace

from ....kernels.interface import Routing
from ...checkpoint.config import Config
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


def gpt_oss(config: Config) -> ModelSpec:
    """The spec does not say that its experts' activation is clamped, which changes no size."""
    config = config.with_defaults(**_DEFAULTS)
    moe = read_moe(config, "num_local_experts", "intermediate_size", Routing(renormalise=True))
    moe = replace(moe, bias=True, stored_as=("mlp.router", "mlp.experts", ""))
    attention = replace(biased_attention(config), sinks=True)
    return decoder(config, attention, lambda _: moe, slides=lambda layer: layer % 2 == 0)
