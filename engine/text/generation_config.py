"""A checkpoint's EOS tokens and default sampling parameters, from `generation_config.json` or GGUF's keys."""

from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..checkpoint.config import MAX_JSON_BYTES, Config, parse_json
from ..checkpoint.sources.source import Folder, read_config
from ..errors import BadCheckpoint, BadRequest, BadSetting, brief
from ..events import Notice
from ..models.fallback.config_keys import TEXT_SECTIONS
from ..sampling import Sampling, with_defaults
from ..settings import Settings

if TYPE_CHECKING:
    from .tokenizer.gguf import GgufTokenizer
    from .tokenizer.interface import Tokenizer

_FILE = "generation_config.json"
_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
# Further keys, and their fields. Files often hold such as `"max_new_tokens": -1` for none, which is no error.
_OPTIONAL = {name: name for name in ("presence_penalty", "frequency_penalty", "max_tokens")}
_OPTIONAL |= {"max_new_tokens": "max_tokens"}
_GGUF_NAMES = {"temperature": "temp", "repetition_penalty": "penalty_repeat"}


@dataclass(frozen=True)
class GenerationConfig:
    eos_ids: frozenset[int] = frozenset()
    defaults: Sampling = field(default_factory=Sampling)


@dataclass(frozen=True)
class GenerationOptions:
    """--generation-config and --override-generation-config."""

    given: GenerationConfig = GenerationConfig()
    replaces: bool = False  # the checkpoint's sampling defaults are left out; its EOS tokens never are
    notices: tuple[Notice, ...] = ()

    def over(self, eos_ids: frozenset[int], defaults: Sampling) -> GenerationConfig:
        return GenerationConfig(self.given.eos_ids | eos_ids, with_defaults(self.given.defaults, defaults))


_UNSET = GenerationOptions()


def generation_options(settings: Settings) -> GenerationOptions:
    values = settings.override_generation_config
    overrides = Config("--override-generation-config", values if isinstance(values, dict) else {})
    place = str(settings.generation_config)
    try:
        file = Config(_FILE, {}) if place in ("auto", "vllm") else _read_from(place)
        eos_ids = overrides.token_ids("eos_token_id") | file.token_ids("eos_token_id")
        defaults = with_defaults(_defaults(overrides, strict=True), _defaults(file))
    except BadCheckpoint as error:
        raise BadSetting(error.message, error.fix if "Give" in error.fix else "Correct it.") from None
    notices: tuple[Notice, ...] = ()
    if unread := sorted(overrides.values.keys() - {*_DEFAULTS, *_OPTIONAL, "do_sample", "eos_token_id"}):
        message = f"In {overrides.file}, {', '.join(map(brief, unread[:8]))} has no effect here."
        notices = (Notice("unused_option", "warning", message, "Send other parameters with each request."),)
    return GenerationOptions(GenerationConfig(eos_ids, defaults), place != "auto", notices)


def _read_from(folder: str) -> Config:
    try:
        with (path := Path(folder).expanduser() / _FILE).open("rb") as file:
            return Config(str(path), parse_json(str(path), file.read(MAX_JSON_BYTES + 1)))
    except (OSError, ValueError, RuntimeError) as error:
        cause = getattr(error, "strerror", None) or error
        found = f"--generation-config is {brief(folder)}, where {_FILE} cannot be read: {cause}."
        raise BadSetting(found, "Give auto, vllm, or a folder that has that file.") from None


def read_generation_config(
    folder: Folder, model_config: Config, tokenizer: "Tokenizer", options: GenerationOptions = _UNSET
) -> GenerationConfig:
    config = read_config(folder, _FILE)
    levels = [model_config, *map(model_config.section, TEXT_SECTIONS)]  # a vision model may use either
    eos_ids = frozenset[int]().union(*(each.token_ids("eos_token_id") for each in (config, *levels)))
    if tokenizer.eos_id is not None:
        eos_ids |= {tokenizer.eos_id}
    return options.over(eos_ids, Sampling() if options.replaces else _defaults(config))


def gguf_generation_config(
    tokenizer: "GgufTokenizer", stored: Config, options: GenerationOptions = _UNSET
) -> GenerationConfig:
    """`stored` has the defaults that the model's store gives it, which come before the file's."""
    if options.replaces:
        return options.over(tokenizer.stop_ids, Sampling())
    defaults: dict[str, Any] = {}
    for key in _DEFAULTS:
        value = tokenizer.keys.values.get(f"general.sampling.{_GGUF_NAMES.get(key, key)}")
        defaults[key] = float(f"{value:.7g}") if isinstance(value, float) else value  # 0.6, not 0.6000000238
    first = _sampling(stored, dict(stored.values))
    return options.over(tokenizer.stop_ids, with_defaults(first, _sampling(tokenizer.keys, defaults)))


def _defaults(config: Config, *, strict: bool = False) -> Sampling:
    values: dict[str, Any] = {key: config.values.get(key) for key in _DEFAULTS}
    if not config.boolean("do_sample", True):
        values["temperature"] = 0
    for key in filter(config.has, _OPTIONAL):
        with nullcontext() if strict else suppress(BadCheckpoint):
            _sampling(config, one := {_OPTIONAL[key]: config.values[key]})
            values |= one
    return _sampling(config, values)


def _sampling(config: Config, defaults: dict[str, Any]) -> Sampling:
    try:
        return Sampling(**defaults)
    except BadRequest as error:
        raise BadCheckpoint(f"In {config.file}, {error.message}", error.fix) from None
