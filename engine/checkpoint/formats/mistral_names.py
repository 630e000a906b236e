"""Hugging Face's names for the modules and tensors of Mistral's own format."""

import re
from collections.abc import Iterator

from .interface import StoredTensor

_OUTER = {"tok_embeddings": "model.embed_tokens", "norm": "model.norm", "output": "lm_head"}
_NORMS = {"attention_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
_ATTENTION = {f"attention.w{letter}": f"self_attn.{letter}_proj" for letter in "qkvo"}
_ROUTER = {"feed_forward.gate": "mlp.gate"}
_MLP = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
_SUFFIXES = {"qscale_weight": "weight_scale", "qscale_act": "input_scale"}

_IN_LAYER = re.compile(r"(layers\.\d+)\.(.+)")
_IN_MLP = re.compile(r"feed_forward\.((?:experts\.\d+\.)?)(w[123])")


def module_name(native: str) -> str:
    """One that is not known keeps its name, and is refused under it."""
    if layer := _IN_LAYER.fullmatch(native):
        if mlp := _IN_MLP.fullmatch(layer[2]):
            return f"model.{layer[1]}.mlp.{mlp[1]}{_MLP[mlp[2]]}"
        if inner := (_NORMS | _ATTENTION | _ROUTER).get(layer[2]):
            return f"model.{layer[1]}.{inner}"
    return _OUTER.get(native, native)


def matrix_modules(layers: int, experts: int) -> Iterator[str]:
    """The native name of everything that could be quantised."""
    owners = [f"feed_forward.experts.{expert}" for expert in range(experts)] or ["feed_forward"]
    inner = [*_ATTENTION, *(_ROUTER if experts else ()), *(f"{o}.{name}" for o in owners for name in _MLP)]
    yield from ("tok_embeddings", "output")
    yield from (f"layers.{layer}.{name}" for layer in range(layers) for name in inner)


def are_native(tensors: dict[str, StoredTensor]) -> bool:
    """The names say how queries and keys are laid out; a file's name does not."""
    return any(".attention.wq." in name for name in tensors)


def renamed_tensors(native: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    renamed = {}
    for name, tensor in native.items():
        module, dot, suffix = name.rpartition(".")
        renamed[module_name(module) + dot + _SUFFIXES.get(suffix, suffix)] = tensor
    return renamed
