"""A checkpoint's `generation_config.json`: its EOS tokens and its default sampling parameters."""

from dataclasses import dataclass
from typing import Any

from ..checkpoint.config import Config
from ..checkpoint.sources.source import Folder, read_config
from ..errors import BadCheckpoint, BadRequest
from ..sampling import Sampling
from .tokenizer.interface import Tokenizer

_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@dataclass(frozen=True)
class GenerationConfig:
    eos_ids: frozenset[int]
    defaults: Sampling


def read_generation_config(folder: Folder, model_config: Config, tokenizer: Tokenizer) -> GenerationConfig:
    config = read_config(folder, "generation_config.json")
    eos_ids = config.token_ids("eos_token_id") | model_config.token_ids("eos_token_id")
    if tokenizer.eos_id is not None:
        eos_ids |= {tokenizer.eos_id}
    defaults: dict[str, Any] = {key: config.values.get(key) for key in _DEFAULTS}
    if not config.boolean("do_sample", True):
        defaults["temperature"] = 0
    try:
        return GenerationConfig(eos_ids, Sampling(**defaults))
    except BadRequest as error:
        raise BadCheckpoint(f"In {config.file}, {error.message}", error.fix) from None
