"""A checkpoint's EOS tokens and default sampling parameters, from `generation_config.json` or GGUF's keys."""

from dataclasses import dataclass
from typing import Any

from ..checkpoint.config import Config
from ..checkpoint.sources.source import Folder, read_config
from ..errors import BadCheckpoint, BadRequest
from ..sampling import Sampling, with_defaults
from .tokenizer.gguf import GgufTokenizer
from .tokenizer.interface import Tokenizer

_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_GGUF_NAMES = {"temperature": "temp", "repetition_penalty": "penalty_repeat"}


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
    return GenerationConfig(eos_ids, _sampling(config, defaults))


def gguf_generation_config(tokenizer: GgufTokenizer, stored: Config) -> GenerationConfig:
    """`stored` has the defaults that the model's store gives it, which come before the file's."""
    defaults: dict[str, Any] = {}
    for key in _DEFAULTS:
        value = tokenizer.keys.values.get(f"general.sampling.{_GGUF_NAMES.get(key, key)}")
        defaults[key] = float(f"{value:.7g}") if isinstance(value, float) else value  # 0.6, not 0.6000000238
    first = _sampling(stored, dict(stored.values))
    return GenerationConfig(tokenizer.stop_ids, with_defaults(first, _sampling(tokenizer.keys, defaults)))


def _sampling(config: Config, defaults: dict[str, Any]) -> Sampling:
    try:
        return Sampling(**defaults)
    except BadRequest as error:
        raise BadCheckpoint(f"In {config.file}, {error.message}", error.fix) from None
