from dataclasses import replace

from ....kernels.interface import Routing
from ...checkpoint.config import Config
from ..rope import with_query_gain
from ..spec import Mixer, ModelSpec
from .common import decoder, grouped_query, read_moe, with_mixers

_DEFAULTS = {"num_key_value_heads": 8, "max_position_embeddings": 131_072}


def mistral(config: Config) -> ModelSpec:
    # A missing window means 4,096; only an explicit null means none.
    config = config.with_defaults(**_DEFAULTS, sliding_window=4096)
    return decoder(config, grouped_query(config), slides=lambda _: True)


def ministral3(config: Config) -> ModelSpec:
    config = config.with_defaults(num_key_value_heads=8, head_dim=128, rms_norm_eps=1e-5)
    spec = decoder(config, grouped_query(config), slides=lambda _: True)
    gained: dict[Mixer, Mixer] = {
        mixer: replace(mixer, rope=with_query_gain(mixer.rope, config)) for mixer in spec.attentions
    }
    return with_mixers(spec, (gained[layer.mixer] for layer in spec.layers))


def mixtral(config: Config) -> ModelSpec:
    config = config.with_defaults(
        **_DEFAULTS, rope_theta=1e6, rms_norm_eps=1e-5, num_local_experts=8, num_experts_per_tok=2
    )
    moe = read_moe(config, "num_local_experts", "intermediate_size", Routing(renormalise=True))
    return decoder(config, grouped_query(config), lambda _: moe, slides=lambda _: True)
