"""`--hf-overrides`: values that take the place of a config's own."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from ..errors import brief
from ..events import Notice
from .config import Config

_ROPE_SECTIONS = ("rope_scaling", "rope_parameters")
_ROPE_KEYS = ("rope_theta", "partial_rotary_factor")
_TEXT = "text_config"
_RERANKER_KEYS = ("classifier_from_token", "is_original_qwen3_reranker")  # as vLLM takes them


def overridden(config: Config, overrides: Mapping[str, Any]) -> Config:
    """As in vLLM, a nested model's config is merged key by key, and any other value is replaced whole."""
    if not overrides:
        return config
    values = _merged(config.values, _placed(config, dict(overrides)), deep=False)
    return replace(config, file=f"{config.file} with --hf-overrides", values=values)


def idle_overrides(config: Config, overrides: Mapping[str, Any]) -> Iterator[Notice]:
    """`config` is the file's own."""
    placed = _placed(config, dict(overrides))
    known = {*_ROPE_SECTIONS, *_ROPE_KEYS, *config.values, *_section(config.values, _TEXT), *_RERANKER_KEYS}
    if added := [key for key in placed | _section(placed, _TEXT) if key not in known]:
        message = f"--hf-overrides sets {', '.join(map(brief, added))}, which {config.file} does not have."
        yield Notice(
            "new_config_key", "warning", message, "Check the spelling: an unknown key has no effect."
        )
    if "architectures" in overrides and "SequenceClassification" not in str(overrides["architectures"]):
        message = "architectures in --hf-overrides has no effect."
        yield Notice("unused_option", "info", message, "A model's architecture is its model_type.")


def _section(values: Mapping[str, Any], key: str) -> dict[str, Any]:
    """Empty if it is anything but an object, since that may be the mistake that an override mends."""
    return section if isinstance(section := values.get(key), dict) else {}


def _placed(config: Config, overrides: dict[str, Any]) -> dict[str, Any]:
    """A vision model reads its text model's keys only from `text_config`, so that is where they go too."""
    text, given = _section(config.values, _TEXT), overrides.get(_TEXT, {})
    inner = {
        key: value
        for key, value in overrides.items()
        if text and (key in text or key not in config.values) and not key.endswith(("model_type", "_config"))
    }
    if not (inner and isinstance(given, dict)):
        return overrides
    outer = {key: value for key, value in overrides.items() if key not in inner or key in config.values}
    return {**outer, _TEXT: inner | given}


def _merged(old: Mapping[str, Any], new: dict[str, Any], *, deep: bool) -> dict[str, Any]:
    values = _with_one_rope_spelling(old, new)
    for key, value in new.items():
        is_model = key.endswith("_config") and key not in ("quantization_config", "compression_config")
        if isinstance(value, dict) and isinstance(values.get(key), dict) and (deep or is_model):
            value = _merged(values[key], value, deep=True)
        elif key in _ROPE_SECTIONS and isinstance(value, dict):  # scaling alone must not reset the base
            before = _section(values, key)
            value = {name: before[name] for name in _ROPE_KEYS if name in before} | value
        values[key] = value
    return values


def _with_one_rope_spelling(old: Mapping[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """Configs have two ways to describe RoPE, and the file's must not outrank the override's."""
    values = dict(old)
    for key, other in (_ROPE_SECTIONS, _ROPE_SECTIONS[::-1]):
        if key in new and other not in new and values.get(other):
            values[key] = values.pop(other)
        if section := _section(values, key):
            values[key] = section | {
                name: new[name] for name in _ROPE_KEYS if name in new and name in section
            }
            if key in new and not new[key]:
                values |= {name: section[name] for name in _ROPE_KEYS if name in section}
    return values
