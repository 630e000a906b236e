from ...checkpoint.config import Config
from ...errors import Unsupported
from ..spec import ModelSpec
from .common import biased_attention, decoder, dense


def llama(config: Config) -> ModelSpec:
    config = config.with_defaults(max_position_embeddings=2048)
    return decoder(config, biased_attention(config), lambda _: dense(config, bias=config.boolean("mlp_bias")))


def internlm3(config: Config) -> ModelSpec:
    config = config.with_defaults(
        num_key_value_heads=2, head_dim=128, rms_norm_eps=1e-5, max_position_embeddings=32_768
    )
    for key, own in (("attention_bias", "qkv_bias"), ("mlp_bias", "bias")):
        config = config.aliased(key, own) if config.has(own) else config
    return llama(config)


def iquestcoder(config: Config) -> ModelSpec:
    for key in filter(config.values.get, ("clip_qkv", "use_sliding_window")):  # transformers lacks them too
        raise Unsupported(f"{config.file} sets {key}, which snugllm lacks.", "Choose another model.")
    defaults = {"num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 131_072}
    return llama(config.with_defaults(**defaults, rms_norm_eps=1e-5))
