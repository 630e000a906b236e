"""The options that all the commands share, defined once. Each is a field of `Settings`."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any

import typer

from ..engine.settings import Settings, flag, switch
from . import completion

Options = dict[str, Any]

# name: (type, placeholder, help)
_DEVICE: dict[str, tuple[type, str, str]] = {
    "gpu_memory_utilization": (float, "F", "The memory budget, as a fraction of VRAM (on the CPU, of RAM)."),
    "memory_limit": (str, "SIZE", "The memory budget as a size, such as 6GiB."),
    "max_model_len": (str, "N", "Context length: 8192, 8k (8,000), 8K (8,192), or auto for the longest."),
    "max_num_seqs": (int, "N", "How many requests may run at once."),
    "max_num_batched_tokens": (str, "N", "The most tokens in one step (the size of a prefill chunk)."),
    "dtype": (str, "TYPE", "auto (as stored), bfloat16, float16 or float32."),
    "kv_cache_dtype": (str, "TYPE", "auto (as --dtype), fp8 (half the size), bfloat16, float16 or float32."),
    "quantization": (str, "TYPE", "int8 or int4: quantise 16-bit weights as they load."),
    "device": (str, "NAME", "auto (the freest GPU, or else the CPU), cpu, cuda:0 or cuda:0,1."),
    "tensor_parallel_size": (int, "N", "Use N GPUs (-tp). The model is split by layers."),
    "pipeline_parallel_size": (int, "N", "Use N GPUs (-pp), or N times --tensor-parallel-size."),
    "offload": (bool, "", "Whether weights may be kept in RAM for a GPU, or on disk for the CPU."),
    "cpu_offload_gb": (float, "N", "Keep at most N GiB of weights in RAM. 0 is --no-offload."),
    "backend": (str, "NAME", "auto, cuda or cpu (tuned kernels), reference (plain torch), or a plug-in."),
    "threads": (int, "N", "CPU threads. By default, one for each usable core."),
    "enforce_eager": (bool, "", "Do not use CUDA graphs."),
    "enable_prefix_caching": (bool, "", "Turn off prefix caching."),
}
_SPECULATION: dict[str, tuple[type, str, str]] = {
    "speculation": (bool, "", "Draft tokens by n-grams and any MTP head. On by default, where it pays."),
    "draft_model": (str, "MODEL", "Draft with this smaller model, which has the same vocabulary."),
    "draft_quantization": (str, "TYPE", "int8 or int4: quantise the draft model as it loads."),
    "speculative_config": (str, "JSON", "vLLM's: method, model, quantization and num_speculative_tokens."),
}
_PICTURES: dict[str, tuple[type, str, str]] = {
    "language_model_only": (bool, "", "Leave the vision tower out, and refuse pictures."),
    "limit_mm_per_prompt": (str, "JSON", 'The most pictures in a prompt, as in {"image": 4}. By default 32.'),
    "max_image_tokens": (str, "N", "Scale a larger picture down to this many tokens."),
    "mmproj": (str, "FILE", "A GGUF model's vision tower, if it is not beside the model."),
}
_FILES: dict[str, tuple[type, str, str]] = {
    "task": (str, "NAME", "auto, generate, embed, score or transcribe. vLLM's --runner sets it too."),
    "tokenizer_mode": (str, "FORMAT", "auto, hf (tokenizer.json) or mistral (tekken.json, *.model.v*)."),
    "config_format": (str, "FORMAT", "auto, hf (config.json) or mistral (params.json)."),
    "load_format": (str, "FORMAT", "auto, hf (model*.safetensors), mistral (consolidated*) or gguf."),
    "trust_remote_code": (bool, "", "Run the checkpoint's own code, if transformers has none for it."),
    "revision": (str, "NAME", "A branch, tag or commit on the hub."),
    "hf_overrides": (str, "JSON", "Overrides for the model's config.json."),
}
_REPLIES: dict[str, tuple[type, str, str]] = {
    "chat_template": (str, "FILE", "A Jinja file, or its text, in place of the model's template."),
    "default_chat_template_kwargs": (str, "JSON", "Template variables, unless a request sets them."),
    "generation_config": (str, "FROM", "Sampling defaults: auto (the model's), vllm (none) or a folder's."),
    "override_generation_config": (str, "JSON", "Sampling defaults that replace those."),
    "tool_call_parser": (str, "NAME", "The tool call parser, if auto picks the wrong one."),
    "reasoning_parser": (str, "NAME", "The reasoning parser, if auto picks the wrong one."),
    "seed": (int, "N", "Makes sampling repeatable."),
}
_PANELS = {
    "Memory and device": _DEVICE,
    "Speculative decoding": _SPECULATION,
    "Pictures": _PICTURES,
    "The model's files": _FILES,
    "Prompts and replies": _REPLIES,
}
TYPES = {name: kind for panel in _PANELS.values() for name, (kind, _, _) in panel.items()}

ModelArgument = Annotated[
    str | None,
    typer.Argument(
        metavar="MODEL",
        help="A hub id (org/repo or org/repo:QUANT), a hub URL, a folder, a GGUF file or Ollama's name.",
        show_default=False,
        autocompletion=completion.models,
    ),
]
MoreModels = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[MODEL]...",
        help="More models, all in one plan and one budget.",
        show_default=False,
        autocompletion=completion.models,
    ),
]


def _parameter(name: str, panel: str) -> inspect.Parameter:
    kind, placeholder, text = _PANELS[panel][name]
    option = typer.Option(
        switch(name) if kind is bool else flag(name),
        metavar=placeholder or None,
        help=text,
        rich_help_panel=panel,
        autocompletion=lambda: completion.values_of(name),
    )
    annotation = Annotated[kind | None, option]  # type: ignore[valid-type]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def with_shared_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces the command's `options` parameter by the shared options, and passes it those that were set."""

    @wraps(command)
    def wrapper(**arguments: Any) -> None:
        given = {name: arguments.pop(name) for panel in _PANELS.values() for name in panel}
        options = {name: value for name, value in given.items() if value is not None}
        flipped = {name: not getattr(Settings, name) for name, value in options.items() if value is True}
        command(options=options | flipped, **arguments)

    own = [each for each in inspect.signature(command).parameters.values() if each.name != "options"]
    shared = [_parameter(name, title) for title, panel in _PANELS.items() for name in panel]
    wrapper.__signature__ = inspect.Signature([*own, *shared])  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *shared)}
    return wrapper
