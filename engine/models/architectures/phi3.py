from dataclasses import replace

from ...checkpoint.config import Config
from ..spec import ModelSpec
from .common import decoder, dense, grouped_query


def phi3(config: Config) -> ModelSpec:
    config = config.with_defaults(
        max_position_embeddings=4096, original_max_position_embeddings=4096, rms_norm_eps=1e-5
    )
    for key in ("rope_scaling", "rope_parameters"):
        section = config.section(key)
        if section.text("rope_type", section.text("type", "")) in ("su", "yarn"):  # its earlier names
            config = config.overridden(**{key: {**section.values, "rope_type": "longrope"}})
    attention = replace(grouped_query(config, partial_rope=True), stored_fused=True)
    return decoder(
        config, attention, lambda _: replace(dense(config), stored_fused=True), slides=lambda _: True
    )
