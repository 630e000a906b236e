"""Translates our settings for vLLM: what it would refuse, what it must be told, and the command line."""

import json
import math
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import replace

from ...checkpoint.formats.hugging_face import HF
from ...checkpoint.formats.mistral import MISTRAL
from ...errors import BadSetting
from ...events import Notice
from ...hardware.device import Device
from ...models.fallback.support import needs_own_config
from ...models.model import Model
from ...models.spec import GatedDeltaNet
from ...settings import Settings, flag

_PASSED_ON = (
    *("gpu_memory_utilization", "max_model_len", "max_num_seqs", "max_num_batched_tokens", "dtype"),
    *("kv_cache_dtype", "enforce_eager", "tokenizer_mode", "config_format", "load_format"),
    *("trust_remote_code", "revision", "hf_overrides", "chat_template", "seed", "enable_prefix_caching"),
)
_OURS_ALONE = ("backend", "threads", "speculation", "tool_call_parser", "reasoning_parser")
_VLLM_SPELLINGS = {("dtype", "float16"): "half", ("load_format", HF.name): "safetensors"}
_UNSET = Settings("unset")
_AMPERE, _VOLTA = (8, 0), (7, 0)
_MOST_GPUS = 64


def check(model: Model, settings: Settings, device: Device, gpus: int) -> None:
    name = model.checkpoint.name
    if device.kind != "cuda":
        found = f"The estimate for vLLM is for an NVIDIA GPU, and the device is {device.label}."
        raise BadSetting(found, "Name one with --gpu or --gpu-memory.")
    if gpus not in (sizes := parallel_sizes(model)):
        found = f"--tensor-parallel-size is {gpus}, which does not divide the heads of {name}."
        raise BadSetting(found, f"Choose from {', '.join(map(str, sizes))}.")
    kinds = {weight.quant.kind for weight in model.stored_weights if weight.quant}
    if (method := settings.quantization) not in (None, model.method, *kinds):
        found = f"--quantization is {method}, but the estimate for vLLM takes {name} as it is stored."
        raise BadSetting(found, "Leave it unset, and give a checkpoint that is already quantised.")
    if (dtype := settings.kv_cache_dtype) not in ("auto", "fp8", dtype_for(model, settings, device)):
        found = f"--kv-cache-dtype is {dtype}, but vLLM's KV cache is in the model's type or in fp8."
        raise BadSetting(found, "Choose auto or fp8.")


def parallel_sizes(model: Model) -> list[int]:
    """KV heads are divided between the GPUs, or else each is copied to as many."""

    def divides(gpus: int) -> bool:
        return all(
            math.gcd(x.key_heads, x.value_heads) % gpus == 0
            if isinstance(x, GatedDeltaNet)
            else x.query_heads % gpus == 0 and (x.kv_heads % gpus == 0 or gpus % x.kv_heads == 0)
            for x in model.spec.mixers
        )

    return [*filter(divides, range(1, _MOST_GPUS + 1))]


def lacks_bfloat16(device: Device) -> bool:
    return (device.capability or _AMPERE) < _AMPERE


def dtype_for(model: Model, settings: Settings, device: Device) -> str:
    """vLLM narrows a float32 checkpoint unless it is told not to."""
    if settings.dtype != "auto":
        return settings.dtype
    if lacks_bfloat16(device):
        return "float32" if model.spec.overflows_float16 else "float16"
    return "float16" if model.stored_dtype == "float16" else "bfloat16"


def completed(model: Model, settings: Settings, device: Device) -> Settings:
    """The settings, with what vLLM must be told about this checkpoint and this GPU."""
    unusable = {"bfloat16": lacks_bfloat16(device), "float16": model.spec.overflows_float16}
    if unusable.get(settings.dtype):
        settings = replace(settings, dtype="auto")
    if lacks_bfloat16(device):
        settings = replace(settings, dtype=dtype_for(model, settings, device))
    tokenizer, weights, config = _mistral_parts(model)

    def format_of(asked: str, native: bool) -> str:
        return MISTRAL.name if asked == "auto" and native else asked

    return replace(
        settings,
        model=model.checkpoint.name,
        kv_cache_dtype="fp8" if settings.kv_cache_dtype == "fp8" else "auto",
        trust_remote_code=needs_own_config(model.checkpoint),
        tokenizer_mode=format_of(settings.tokenizer_mode, tokenizer),
        load_format=format_of(settings.load_format, weights and settings.config_format != HF.name),
        config_format=format_of(settings.config_format, config and settings.load_format != HF.name),
    )


def _mistral_parts(model: Model) -> tuple[bool, bool, bool]:
    """Whether vLLM should take Mistral's tokenizer, weights and config. It does best with all three."""
    selection, files = model.checkpoint.selection, model.checkpoint.source.files
    has_params = MISTRAL.config_file in files
    tokenizer = selection.tokenizer is MISTRAL or (has_params and not selection.vocabulary_files)
    native = not selection.shards or any(file.startswith("consolidated") for file in files)
    whole = tokenizer and has_params and native
    return tokenizer, whole or selection.weights is MISTRAL, whole or selection.config is MISTRAL


def notices(model: Model, settings: Settings, device: Device, gpus: int) -> Iterator[Notice]:
    if needs_own_config(model.checkpoint) and not settings.trust_remote_code:
        message = "The command has --trust-remote-code, since only the model's own code can read its config."
        yield Notice("remote_code", "warning", message, "Read that code first.")
    elif settings.trust_remote_code and not needs_own_config(model.checkpoint):
        message = "--trust-remote-code is not needed, so the command leaves it out."
        yield Notice("unused_option", "info", message)
    if unused := [flag(name) for name in _OURS_ALONE if getattr(settings, name) != getattr(_UNSET, name)]:
        message = f"The command leaves out {' and '.join(unused)}: vLLM's differ."
        yield Notice("unused_option", "info", message)
    has_tokenizer = model.checkpoint.selection.vocabulary_files or any(_mistral_parts(model))
    if "stral" in model.spec.architecture and not has_tokenizer:
        name = model.checkpoint.name
        message = f"{name} has no tokenizer, so whether it is in Mistral's format is unknown."
        fix = "If it is, add --tokenizer-mode mistral --config-format mistral --load-format mistral."
        yield Notice("assumed", "info", message, fix)
    if settings.offload or settings.cpu_offload_gb:
        message = "The estimate for vLLM keeps all the weights on the GPUs, so the command offloads none."
        yield Notice("unused_option", "warning", message)
    if gpus > 1:
        message = f"The sizes are for each of {gpus} GPUs, all taken to be like this one."
        yield Notice("assumed", "info", message)
    elif device.one_of_several:
        message = f"The estimate is for {device.label}, and vLLM takes the first GPU that it sees."
        yield Notice("which_card", "info", message, "Choose with CUDA_VISIBLE_DEVICES.")


def command(settings: Settings, gpus: int) -> str:
    words = ["vllm", "serve", str(settings.model), *("--tensor-parallel-size", str(gpus)) * (gpus > 1)]
    for name in _PASSED_ON:
        value = getattr(settings, name)
        if value == getattr(_UNSET, name):
            continue
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        elif isinstance(value, Mapping):
            words += [flag(name), json.dumps(dict(value))]
        else:
            words += [flag(name), _VLLM_SPELLINGS.get((name, str(value)), str(value))]
    return shlex.join(words)


def old_gpu(device: Device) -> Notice | None:
    if (device.capability or _VOLTA) >= _VOLTA:
        return None
    message = f"vLLM's own builds need compute capability 7.0 or more, which the {device.name} lacks."
    return Notice("old_card", "warning", message, "Use a newer GPU, or another engine.")
