"""How one reply is generated."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

from ..kernels.layouts import MAX_TOP_LOGPROBS
from .errors import BadRequest, brief, check_unicode

MAX_LOGIT_BIASES = 1024
MAX_STOP_STRINGS = 64
MAX_STOP_CHARACTERS = 1024

# name: (kind, least, most)
_RANGES: dict[str, tuple[type, float, float]] = {
    "max_tokens": (int, 1, math.inf),
    "temperature": (float, 0, 2),
    "top_k": (int, -1, math.inf),
    "top_p": (float, 0, 1),
    "min_p": (float, 0, 1),
    "repetition_penalty": (float, 0.01, 100),
    "presence_penalty": (float, -2, 2),
    "frequency_penalty": (float, -2, 2),
    "seed": (int, -(2**63), 2**64 - 1),
    "logprobs": (int, 0, MAX_TOP_LOGPROBS),
}


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """A field left as None takes the model's default from `generation_config.json`, or else is off."""

    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = field(default=None, hash=False)
    seed: int | None = None
    stop: str | Sequence[str] = ()
    ignore_eos: bool = False
    logprobs: int | None = None

    def __post_init__(self) -> None:
        for name, limits in _RANGES.items():
            if getattr(self, name) is not None:
                _check(name, getattr(self, name), *limits)
        object.__setattr__(self, "stop", _stop_strings(self.stop))
        if self.logit_bias is not None:
            object.__setattr__(self, "logit_bias", _biases(self.logit_bias))


def with_defaults(sampling: Sampling, defaults: Sampling) -> Sampling:
    unset = (each.name for each in fields(sampling) if getattr(sampling, each.name) is None)
    return replace(sampling, **{name: getattr(defaults, name) for name in unset})


def _check(name: str, value: Any, kind: type, least: float, most: float) -> None:
    if (
        isinstance(value, bool)
        or not isinstance(value, int if kind is int else int | float)
        or not least <= value <= most
    ):
        noun = "a whole number" if kind is int else "a number"
        bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise BadRequest(f"{name} is {brief(value)}.", f"Give {noun} {bounds}.", name)


def _stop_strings(stop: object) -> tuple[str, ...]:
    strings = () if stop is None else (stop,) if isinstance(stop, str) else stop
    if (
        not isinstance(strings, Sequence)
        or len(strings) > MAX_STOP_STRINGS
        or not all(isinstance(string, str) and len(string) <= MAX_STOP_CHARACTERS for string in strings)
    ):
        fix = f"Give up to {MAX_STOP_STRINGS} strings of up to {MAX_STOP_CHARACTERS} characters each."
        raise BadRequest(f"stop is {brief(stop)}.", fix, "stop")
    return tuple(check_unicode(string, "stop") for string in strings if string)


def _biases(biases: object) -> dict[int, float]:
    if not isinstance(biases, Mapping) or len(biases) > MAX_LOGIT_BIASES:
        fix = f"Map up to {MAX_LOGIT_BIASES} token ids to biases."
        raise BadRequest(f"logit_bias is {brief(biases)}.", fix, "logit_bias")
    for token, bias in biases.items():
        if not isinstance(token, int) or token < 0:
            raise BadRequest(f"logit_bias has the key {brief(token)}.", "Keys are token ids.", "logit_bias")
        _check("logit_bias", bias, float, -100, 100)
    return dict(biases)
