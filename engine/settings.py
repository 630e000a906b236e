"""What the user asked for. None means unset: the planner chooses."""

import json
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cache, partial
from itertools import count
from typing import Any

from ..kernels.registry import BUILT_IN, backend_names
from .codec import JsonData
from .errors import BadSetting, brief
from .units import GIB, MIB, parse_length, parse_size

_DTYPES = {
    "auto": "auto",
    **dict.fromkeys(("bfloat16", "bf16"), "bfloat16"),
    **dict.fromkeys(("float16", "fp16", "half"), "float16"),
    **dict.fromkeys(("float32", "fp32", "float"), "float32"),
}
_CACHE_DTYPES = _DTYPES | dict.fromkeys(("fp8", "fp8_e4m3", "float8"), "fp8")
_FORMATS = {name: name for name in ("auto", "hf", "mistral")}
_TASKS = {name: name for name in ("auto", "generate", "embed", "score", "transcribe", "pooling")}
_TASKS |= {"embedding": "embed", "classify": "score", "rerank": "score", "transcription": "transcribe"}
_SPELLINGS = {
    "task": _TASKS,
    "dtype": _DTYPES,
    "kv_cache_dtype": _CACHE_DTYPES,
    "tokenizer_mode": _FORMATS,
    "config_format": _FORMATS,
    "load_format": _FORMATS | {"safetensors": "hf", "gguf": "gguf"},
}
# Besides our own two, vLLM's names for what a checkpoint may already be.
_QUANTIZATIONS = {name: name for name in ("int8", "int4", "awq", "gptq", "fp8", "compressed-tensors", "gguf")}
_QUANTIZATIONS |= {"awq_marlin": "awq", "gptq_marlin": "gptq"}
_QUANTIZATIONS |= {"mxfp4": "mxfp4", "nvfp4": "nvfp4", "modelopt_fp4": "nvfp4"}
_PARALLEL_SIZES = ("tensor_parallel_size", "pipeline_parallel_size")
# The settings that are JSON objects, with an example of each.
JSON_SETTINGS = {
    "hf_overrides": '{"max_position_embeddings": 8192}',
    "default_chat_template_kwargs": '{"enable_thinking": false}',
    "override_generation_config": '{"temperature": 0.6}',
    "limit_mm_per_prompt": '{"image": 4}',
    "speculative_config": '{"method": "mtp", "num_speculative_tokens": 2}',
}
# The settings that `text.options` reads.
TEXT_SETTINGS = (
    *("chat_template", "default_chat_template_kwargs", "tool_call_parser", "reasoning_parser"),
    *("generation_config", "override_generation_config"),
)
VISION_SETTINGS = ("language_model_only", "limit_mm_per_prompt", "max_image_tokens", "mmproj")
DRAFT_SETTINGS = ("draft_model", "draft_quantization", "speculative_config")
_MOST_OVERRIDE_VALUES = 10_000
_DEEPEST_OVERRIDE = 16


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def switch(name: str) -> str:
    """The flag that turns a true-or-false setting from its default, or both if it has none."""
    default = getattr(Settings, name)
    return "/".join(_switch_to(name, value) for value in (True, False) if value is not default)


def _switch_to(name: str, value: bool) -> str:
    return flag(name if value else f"no_{name}")


def choices(name: str) -> list[str]:
    """The usual spellings of a setting's values. Empty if they cannot be listed."""
    known = {"quantization": ("int8", "int4"), "device": ("auto", "cpu", "cuda")}
    known |= {"generation_config": ("auto", "vllm")}
    if name == "backend":
        return ["auto", *backend_names()]
    return list(known.get(name) or dict.fromkeys(_SPELLINGS.get(name, {}).values()))


@dataclass(frozen=True)
class Settings(JsonData):
    """Plain data, checked and put in one spelling as it is made. The fields are the command's options."""

    model: str | os.PathLike[str]
    _: KW_ONLY
    gpu_memory_utilization: float | None = None
    memory_limit: int | str | None = None
    max_model_len: int | str | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | str | None = None
    dtype: str = "auto"
    kv_cache_dtype: str = "auto"
    quantization: str | None = None
    device: str = "auto"
    tensor_parallel_size: int | None = None
    pipeline_parallel_size: int | None = None
    offload: bool | None = None
    cpu_offload_gb: float | None = None
    backend: str = "auto"
    threads: int | None = None
    enforce_eager: bool = False
    tokenizer_mode: str = "auto"
    config_format: str = "auto"
    load_format: str = "auto"
    trust_remote_code: bool = False
    revision: str | None = None
    hf_overrides: Mapping[str, Any] | str | None = field(default=None, hash=False)
    chat_template: str | os.PathLike[str] | None = None
    default_chat_template_kwargs: Mapping[str, Any] | str | None = field(default=None, hash=False)
    generation_config: str | os.PathLike[str] = "auto"
    override_generation_config: Mapping[str, Any] | str | None = field(default=None, hash=False)
    tool_call_parser: str = "auto"
    reasoning_parser: str = "auto"
    enable_prefix_caching: bool = True
    speculation: bool | None = None
    seed: int | None = None
    task: str = "auto"
    draft_model: str | os.PathLike[str] | None = None
    draft_quantization: str | None = None
    language_model_only: bool = False
    limit_mm_per_prompt: Mapping[str, Any] | str | None = field(default=None, hash=False)
    max_image_tokens: int | None = None
    mmproj: str | os.PathLike[str] | None = None
    speculative_config: Mapping[str, Any] | str | None = field(default=None, hash=False)

    def __post_init__(self) -> None:
        errors = []
        for name, value in list(vars(self).items()):
            try:
                object.__setattr__(self, name, checked_setting(name, value))
            except BadSetting as error:
                errors.append(error)
        refuse_all(errors)
        if self.gpu_memory_utilization is not None and self.memory_limit is not None:
            raise BadSetting("--gpu-memory-utilization and --memory-limit both set the budget.", "Give one.")
        step = self.max_num_batched_tokens
        if self.max_num_seqs and isinstance(step, int) and step < self.max_num_seqs:
            raise BadSetting(
                f"A step of {step} tokens cannot advance {self.max_num_seqs} sequences.",
                "Make --max-num-batched-tokens at least --max-num-seqs.",
            )
        _check_placement(self)


def refuse_all(errors: Sequence[BadSetting]) -> None:
    """Raises one error that names them all, so that a command line is put right in one try."""
    if errors[1:]:
        lines = "".join(f"\n  {error.message} {error.fix}" for error in errors)
        raise BadSetting(f"{len(errors)} options are refused:{lines}", "Change them all, and try again.")
    if errors:
        raise errors[0]


def checked_setting(name: str, value: object) -> object:
    """One setting in its one spelling, whatever the others are."""
    return _checks()[name](value)


def is_foreign_quantization(name: str | None) -> bool:
    """Whether --quantization is another engine's name for a method or a kernel, such as moe_wna16."""
    return name is not None and name not in _QUANTIZATIONS


def gpu_indices(settings: Settings) -> tuple[int, ...]:
    """The GPUs that --device names by number, in its order. Empty if it leaves the choice open."""
    return tuple(map(int, re.findall(r"(?:^|,)cuda:([0-9]+)", settings.device)))


def gpu_count(settings: Settings) -> int | None:
    """How many GPUs were asked for, by the parallel sizes or by --device. None if neither says."""
    sizes = [size for name in _PARALLEL_SIZES if (size := getattr(settings, name))]
    return math.prod(sizes) if sizes else len(gpu_indices(settings)) or None


def _check_placement(settings: Settings) -> None:
    gib = settings.cpu_offload_gb
    if gib is not None and settings.offload is not None and settings.offload != (gib > 0):
        both = f"{_switch_to('offload', settings.offload)} and --cpu-offload-gb {gib:g}"
        raise BadSetting(f"{both} contradict each other.", "Give one.")
    gpus, named = gpu_count(settings) or 1, len(gpu_indices(settings))
    sizes = " ".join(word for name in _PARALLEL_SIZES for word in as_typed(settings, name))
    if settings.device == "cpu" and gpus > 1:
        raise BadSetting(f"{sizes} asks for {gpus} GPUs, but --device is cpu.", "Leave one of them out.")
    if named and named != gpus:
        raise BadSetting(
            f"--device {settings.device} names {named} GPU{'s' * (named > 1)}, but {sizes} asks for {gpus}.",
            "List the GPUs in --device, as in cuda:0,cuda:1, and leave the sizes out.",
        )


def as_typed(settings: Settings, name: str) -> list[str]:
    """A setting as words of a command line; none if it is unset."""
    value = getattr(settings, name)
    if value is None or value == getattr(Settings, name):
        return []
    if isinstance(value, bool):
        return [_switch_to(name, value)]
    if name == "memory_limit" and value % 10**6 == 0 != value % MIB:
        value = f"{value // 10**6}MB"
    elif name == "memory_limit" and value % MIB == 0:
        value = f"{value // GIB}GiB" if value % GIB == 0 else f"{value // MIB}MiB"
    if name == "cpu_offload_gb" and value == int(value):
        value = int(value)
    return [flag(name), json.dumps(value) if isinstance(value, dict) else str(value)]


@cache
def _checks() -> dict[str, Callable[[object], object]]:
    switches = (
        "language_model_only",
        "enforce_eager",
        "trust_remote_code",
        "enable_prefix_caching",
        "speculation",
        "offload",
    )
    most = {
        "max_num_seqs": 4096,
        "max_num_batched_tokens": 1 << 20,
        "threads": 1024,
        "max_image_tokens": 16_384,
    }
    most |= dict.fromkeys(_PARALLEL_SIZES, 1024)
    return {
        "model": _model,
        "gpu_memory_utilization": _share,
        "memory_limit": _memory_limit,
        "max_model_len": _context,
        "quantization": _quantization,
        "draft_model": lambda value: None if value is None else _model(value),
        "mmproj": lambda value: None if value is None else _model(value),
        "draft_quantization": partial(_quantization, setting="draft_quantization"),
        "device": _device,
        "cpu_offload_gb": _offloaded_gib,
        "backend": _backend,
        "revision": _revision,
        "chat_template": _template,
        "generation_config": _generation_config,
        "seed": _seed,
        **{name: partial(_count, name, least=1, most=most[name]) for name in most},
        **{name: partial(_choice, name, spellings=known) for name, known in _SPELLINGS.items()},
        **{name: partial(_json_object, name) for name in JSON_SETTINGS},
        "limit_mm_per_prompt": _media_limits,
        **{name: partial(_parser, name) for name in ("tool_call_parser", "reasoning_parser")},
        **{name: partial(_true_or_false, name) for name in switches},
    }


def _model(value: object) -> str:
    name = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(name, str) or not name.strip() or "\0" in name:
        raise BadSetting(f"{brief(value)} does not name a model.", "Give a hub id, a hub URL or a folder.")
    return name


def _share(value: object) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value <= 1:
        raise BadSetting(
            f"--gpu-memory-utilization is {brief(value)}.", "Give a share above 0 and at most 1, such as 0.9."
        )
    return float(value)


def _memory_limit(value: object) -> int | None:
    size = parse_size(value) if isinstance(value, str) else value
    if size is not None and (not isinstance(size, int) or size < MIB):
        raise BadSetting(f"--memory-limit is {brief(value)}, less than 1 MiB.", "Give a size such as 6GiB.")
    return size


def _offloaded_gib(value: object) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= 1 << 20:
        raise BadSetting(f"--cpu-offload-gb is {brief(value)}.", "Give a number of GiB from 0, such as 16.")
    return abs(float(value))


def _context(value: object) -> int | str | None:
    if str(value).strip().lower() in ("auto", "-1"):
        return "auto"
    return _count("max_model_len", value, 2, 1 << 30)


def _count(name: str, value: object, least: int, most: int) -> int | None:
    if value is None:
        return None
    try:
        number = parse_length(value) if isinstance(value, str) else value
    except BadSetting as error:
        raise BadSetting(f"{flag(name)}: {error.message}", error.fix) from None
    if isinstance(number, bool) or not isinstance(number, int) or not least <= number <= most:
        raise BadSetting(f"{flag(name)} is {brief(value)}.", f"Give a whole number from {least} to {most:,}.")
    return number


def _choice(name: str, value: object, spellings: dict[str, str]) -> str:
    spelling = str(value).strip().lower().removeprefix("torch.")
    if spelling not in spellings:
        known = ", ".join(dict.fromkeys(spellings.values()))
        raise BadSetting(f"{flag(name)} is {brief(value)}.", f"Choose from {known}.")
    return spellings[spelling]


def _quantization(value: object, setting: str = "quantization") -> str | None:
    """Any other name of a method is kept: whether it can apply depends on the checkpoint."""
    name = str(value).strip().lower()
    if name in ("none", "auto"):
        return None
    if known := _QUANTIZATIONS.get(name) or _QUANTIZATIONS.get(name.replace("_", "-")):
        return known
    is_width = re.fullmatch(r"int[0-9]*|[ib]?[qf]p?[0-9]+", name)  # asks for a conversion that we lack
    if not is_width and re.fullmatch(r"[a-z][\w-]{1,40}", name):
        return name
    return _choice(setting, value, _QUANTIZATIONS)


def _backend(value: object) -> str:
    known = BUILT_IN if str(value).strip().lower() in ("auto", *BUILT_IN) else backend_names()
    return _choice("backend", value, {name: name for name in ("auto", *known)})


def _device(value: object) -> str:
    """Whether there is such a device is the planner's question."""
    if isinstance(value, list | tuple):
        value = ",".join(map(str, value))
    if len(names := str(value).lower().replace(",", " ").split()) > 1:
        return _gpu_list(value, names)
    match = re.fullmatch(r"([a-z][a-z0-9_]{0,31})(?::([0-9]{1,4}))?", str(value).strip().lower())
    if value is None or not match or (match[1] in ("auto", "cpu") and match[2]):
        raise BadSetting(
            f"--device is {brief(value)}.", "Choose from auto, cpu, cuda, cuda:N and cuda:N,cuda:M."
        )
    return {"gpu": "cuda"}.get(match[1], match[1]) + (f":{int(match[2])}" if match[2] else "")


def _gpu_list(value: object, names: list[str]) -> str:
    """Also reads `cuda:0,1`, and llama.cpp's `CUDA0,CUDA1`."""
    matches = [re.fullmatch(r"((?:cuda|gpu):?)?([0-9]{1,4})", name) for name in names]
    indices = [int(match[2]) for match in matches if match]
    if len(indices) < len(names) or names[0].isdigit():
        fix = "A list holds only numbered NVIDIA GPUs, as in cuda:0,cuda:1. To use RAM too, add --offload."
        raise BadSetting(f"--device is {brief(value)}.", fix)
    if len(set(indices)) < len(indices):
        raise BadSetting(f"--device is {brief(value)}, which repeats a GPU.", "Name each GPU once.")
    return ",".join(f"cuda:{index}" for index in indices)


def _revision(value: object) -> str | None:
    """It becomes part of a path in the cache, so it must be a name that Git would allow."""
    if value is None:
        return None
    name, part = value.strip() if isinstance(value, str) else "", r"[^\0- \x7f~^:?*\[\\/]+"
    if (
        len(name) > 255
        or ".." in name
        or not name.isprintable()
        or not re.fullmatch(rf"{part}(/{part})*", name)
    ):
        raise BadSetting(f"--revision is {brief(value)}.", "Give a branch, a tag or a commit, as text.")
    return name


def _json_object(name: str, value: object) -> dict[str, Any] | None:
    """A copy of our own, of nothing but JSON's types."""
    option, fix = flag(name), f"Give a JSON object, such as '{JSON_SETTINGS[name]}'."
    values = count()

    def plain(part: object, depth: int) -> Any:
        if depth > _DEEPEST_OVERRIDE or next(values) > _MOST_OVERRIDE_VALUES:
            limits = f"{_MOST_OVERRIDE_VALUES:,} values or {_DEEPEST_OVERRIDE} levels"
            raise BadSetting(f"{option} has more than {limits}.", "Give only what is to change.")
        if isinstance(part, Mapping) and all(isinstance(key, str) for key in part):
            return {key: plain(inner, depth + 1) for key, inner in part.items()}
        if isinstance(part, list | tuple):
            return [plain(inner, depth + 1) for inner in part]
        if part is None or isinstance(part, str | int) or (isinstance(part, float) and math.isfinite(part)):
            return part
        raise BadSetting(f"{option} holds {brief(part)}, which JSON cannot.", fix)

    try:
        given = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise BadSetting(f"{option} is not JSON: {error}.", fix) from None
    if not isinstance(given, Mapping | None):
        raise BadSetting(f"{option} is {brief(value)}.", fix)
    return plain(given, 0) or None


def _media_limits(value: object) -> dict[str, Any] | None:
    """vLLM once took image=4,video=0."""
    if isinstance(value, str) and re.fullmatch(r"(\s*\w+\s*=\s*[0-9]{1,9}\s*,?)+", value[:200]):
        value = {kind.lower(): int(count) for kind, count in re.findall(r"(\w+)\s*=\s*([0-9]{1,9})", value)}
    return _json_object("limit_mm_per_prompt", value)


def _template(value: object) -> str | None:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if text is not None and (not isinstance(text, str) or not text.strip() or "\0" in text):
        raise BadSetting(f"--chat-template is {brief(value)}.", "Give a Jinja file, or the template itself.")
    return text


def _generation_config(value: object) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or not text.strip() or "\0" in text:
        fix = "Give auto, vllm, or a folder that has a generation_config.json."
        raise BadSetting(f"--generation-config is {brief(value)}.", fix)
    return keyword if (keyword := text.strip().lower()) in ("auto", "vllm") else text


def _true_or_false(name: str, value: object) -> object:
    if not isinstance(value, bool | type(getattr(Settings, name))):
        raise BadSetting(f"{name} is {brief(value)}.", "Give True or False.")
    return value


def _parser(name: str, value: object) -> str:
    """Whether there is such a parser is the question of those who keep the list."""
    if not isinstance(value, str | None):
        raise BadSetting(f"{flag(name)} is {brief(value)}.", "Give a parser's name, or auto.")
    return (value or "").strip().lower() or "auto"


def _seed(value: object) -> int | None:
    if value is not None and (
        isinstance(value, bool) or not isinstance(value, int) or not 0 <= value < 1 << 64
    ):
        raise BadSetting(f"--seed is {brief(value)}.", "Give a whole number from 0, of at most 64 bits.")
    return value
