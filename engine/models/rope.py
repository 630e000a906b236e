"""RoPE and its scalings (linear, Llama 3, YaRN, LongRoPE), in every spelling of the config."""

import math
from collections.abc import Callable
from dataclasses import replace

from ..checkpoint.config import Config
from ..errors import NotNative
from .spec import Rope


def _parameters(config: Config, layer_type: str) -> Config:
    section = config.section("rope_scaling" if config.values.get("rope_scaling") else "rope_parameters")
    if section.has(layer_type):
        section = section.section(layer_type)
    # The section's own values beat those at the top level, except for the original length.
    outer = {key: config.values[key] for key in ("rope_theta", "partial_rotary_factor") if config.has(key)}
    inner = {key: value for key, value in section.values.items() if value is not None}
    original = "original_max_position_embeddings"
    values = {original: config.values.get("max_position_embeddings"), **outer, **inner}
    if config.has(original):
        values[original] = config.values[original]
    return replace(section, values=values, prefix=section.prefix if inner else "")


def _kind(parameters: Config) -> str:
    return parameters.text("rope_type", parameters.text("type", "default"))


def _original_length(parameters: Config) -> int:
    return parameters.integer("original_max_position_embeddings", most=1 << 30)


def _theta(parameters: Config) -> float:
    return parameters.number("rope_theta", 10_000, above=1)


def _blend(frequencies: list[float], factor: float, shares: list[float]) -> tuple[float, ...]:
    """Slow each frequency by `factor`, to the extent of its share, clipped to [0, 1]."""
    shares = [min(1, max(0, share)) for share in shares]
    return tuple(f * (1 - share) + f / factor * share for f, share in zip(frequencies, shares, strict=True))


def _linear(frequencies: list[float], parameters: Config) -> Rope:
    return Rope(tuple(frequency / parameters.number("factor") for frequency in frequencies))


def _llama3(frequencies: list[float], parameters: Config) -> Rope:
    low = parameters.number("low_freq_factor")
    high = parameters.number("high_freq_factor", above=low)
    rotations = [_original_length(parameters) * frequency / math.tau for frequency in frequencies]
    return Rope(
        _blend(frequencies, parameters.number("factor"), [(high - n) / (high - low) for n in rotations])
    )


def _mscale(factor: float, strength: float) -> float:
    return 0.1 * strength * math.log(max(factor, 1)) + 1


def _yarn(frequencies: list[float], parameters: Config) -> Rope:
    factor, size, length = parameters.number("factor"), 2 * len(frequencies), _original_length(parameters)

    def channel_that_rotates(key: str, default: float) -> float:
        rotations = parameters.number(key) if parameters.values.get(key) else default
        return size * math.log(length / (rotations * math.tau)) / (2 * math.log(_theta(parameters)))

    first, last = channel_that_rotates("beta_fast", 32), channel_that_rotates("beta_slow", 1)
    if parameters.boolean("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, size - 1)
    shares = [(channel - first) / (last - first or 0.001) for channel in range(len(frequencies))]

    over, under = (parameters.number(key, 0, above=-1) for key in ("mscale", "mscale_all_dim"))
    usual = _mscale(factor, over) / _mscale(factor, under) if over and under else _mscale(factor, 1)
    return Rope(_blend(frequencies, factor, shares), parameters.number("attention_factor", usual))


def _divided(frequencies: list[float], parameters: Config, key: str) -> tuple[float, ...]:
    factors = parameters.numbers(key)
    if len(factors) != len(frequencies) or not all(factors):
        raise parameters.complaint(key, f"{len(frequencies)} numbers above 0")
    return tuple(frequency / factor for frequency, factor in zip(frequencies, factors, strict=True))


def _longrope(frequencies: list[float], parameters: Config) -> Rope:
    long, short = (_divided(frequencies, parameters, key) for key in ("long_factor", "short_factor"))
    original, factor = _original_length(parameters), max(1, parameters.number("factor"))
    attention_factor = math.sqrt(1 + math.log(factor) / math.log(max(2, original)))
    attention_factor = parameters.number("attention_factor", attention_factor)
    return Rope(long, attention_factor, original, short)


_OTHER_KINDS = ("dynamic", "proportional")  # which transformers has
_KINDS: dict[str, Callable[[list[float], Config], Rope]] = {
    "default": lambda frequencies, _: Rope(tuple(frequencies)),
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "divided": lambda frequencies, parameters: Rope(_divided(frequencies, parameters, "factors")),  # GGUF's
}


def read_rope(config: Config, head_dim: int, layer_type: str, *, partial: bool = False) -> Rope:
    """`partial` says that the architecture can leave a head's last channels unrotated."""
    parameters = _parameters(config, layer_type)
    kind, share = _kind(parameters), parameters.number("partial_rotary_factor", 1)
    if kind in _OTHER_KINDS:
        raise NotNative(f"{kind!r} RoPE scaling")
    if kind not in _KINDS:
        key = "rope_type" if parameters.has("rope_type") else "type"
        raise parameters.complaint(key, f"one of {', '.join((*_KINDS, *_OTHER_KINDS))}")
    if share != 1 and not partial:
        raise NotNative("partial_rotary_factor")
    size = int(head_dim * share)
    if size % 2 or not 0 < size <= head_dim:
        raise parameters.complaint(
            "partial_rotary_factor", "a share of a head with an even number of channels"
        )
    if kind in ("yarn", "longrope") and not parameters.has("factor"):
        parameters = parameters.with_defaults(factor=_trained_length(config) / _original_length(parameters))
    theta = _theta(parameters)
    return _KINDS[kind]([theta ** (-j / size) for j in range(0, size, 2)], parameters)


def proportional(config: Config, head_dim: int, layer_type: str) -> Rope:
    """As `read_rope`, but all of a head's channels may pair up while only the fastest rotate."""
    parameters = _parameters(config, layer_type)
    if _kind(parameters) != "proportional":
        return read_rope(config, head_dim, layer_type)
    rotating = parameters.number("partial_rotary_factor", 1) * head_dim // 2
    factor = parameters.number("factor", 1)
    theta, pairs = _theta(parameters), range(head_dim // 2)
    return Rope(tuple(theta ** (-2 * j / head_dim) / factor if j < rotating else 0.0 for j in pairs))


def with_query_gain(rope: Rope, config: Config) -> Rope:
    parameters = _parameters(config, "full_attention")
    gain = parameters.number("llama_4_scaling_beta", 0, above=-1)
    return replace(rope, query_gain=gain, gain_tokens=_original_length(parameters))


def score_boost(config: Config) -> float:
    """DeepSeek makes up for YaRN in the scores, since RoPE rotates only part of a key."""
    parameters = _parameters(config, "full_attention")
    strength = parameters.number("mscale_all_dim", 0, above=-1) * (_kind(parameters) != "default")
    return _mscale(parameters.number("factor", 1), strength) ** 2


def _trained_length(config: Config) -> int:
    return config.integer("max_position_embeddings", most=1 << 30)


def context_limit(config: Config) -> int:
    """Model cards say to lengthen the context by adding YaRN alone, leaving the stated maximum as it was."""
    parameters = _parameters(config, "full_attention")
    stretched = _kind(parameters) == "yarn" and _original_length(parameters) * parameters.number("factor", 1)
    return max(_trained_length(config), min(int(stretched), 1 << 30), 2)
