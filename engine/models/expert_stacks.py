"""A layer's experts may be stacked in one tensor, with gate and up fused. This names each one's own part."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from ..checkpoint.formats.interface import StoredTensor
from ..checkpoint.schemes import Tensors

# Writers join what a tensor holds to the stack's name in several ways: _scale, _weight_scale, .weight_scale.
_STACK = re.compile(
    r"(?P<experts>.*\.experts)\.(?P<modules>gate_up|gate|up|down)_proj(?:[._]weight)?(?:[._](?P<end>\w+))?"
)
_OWN_NAMES = re.compile(r"bias|qweight|qzeros|scales|g_idx|(input|output|activation)_\w+")
_GPT_OSS_NAMES = {"blocks": "weight_packed", "scales": "weight_scale"}  # in MXFP4
_BY_COLUMN = ("qweight", "qzeros", "scales")  # GPTQ and AWQ, whose fused halves are not read
_WHOLE_MATRIX = ("weight_shape", "weight_g_idx", "g_idx")
_MOST_EXPERTS = 1024


def experts_apart(tensors: Tensors) -> dict[str, StoredTensor]:
    """A stack that cannot be taken apart keeps its name."""
    stacks = {name: match for name in tensors if (match := _STACK.fullmatch(name))}
    counts = {
        m["experts"]: tensors[name].shape[0] for name, m in stacks.items() if len(tensors[name].shape) > 2
    }
    apart: dict[str, StoredTensor] = {}
    for name, tensor in tensors.items():
        count = counts.get(stacks[name]["experts"], 0) if name in stacks else 0
        parts = dict(_parts(stacks[name], tensor, count, tensors)) if 0 < count <= _MOST_EXPERTS else {}
        apart.update(parts or {name: tensor})
    return apart


def _parts(
    match: "re.Match[str]", stack: StoredTensor, count: int, tensors: Tensors
) -> Iterator[tuple[str, StoredTensor]]:
    """Gate rows come before up rows, except in gpt-oss, which alone has biases for its experts.

    There they alternate, and unquantised weights are stored transposed.
    """
    experts, modules, end = match["experts"], match["modules"].split("_"), match["end"]
    is_gpt_oss = f"{experts}.gate_up_proj_bias" in tensors
    suffix = "weight" if not end else end if _OWN_NAMES.fullmatch(end) else f"weight_{end}"
    suffix = _GPT_OSS_NAMES.get(end, suffix) if is_gpt_oss else suffix
    if stack.shape[:1] == (count,):
        shape, stride = stack.shape[1:], stack.size_bytes // count
    elif math.prod(stack.shape) == 1 or suffix in _WHOLE_MATRIX:  # one for all the experts
        shape, stride = stack.shape, 0
    else:
        return
    part = replace(stack, shape=shape, size_bytes=stride or stack.size_bytes)
    if suffix == "weight" and len(shape) == 2 and (is_gpt_oss or _is_transposed(match, tensors)):
        part = replace(part, shape=shape[::-1], transposed=True)
    elif len(shape) > 2:
        part = replace(part, shape=(shape[0], math.prod(shape[1:])))
    if len(modules) == 1 or math.prod(shape) == 1 or suffix in _WHOLE_MATRIX:
        parts = [part] * len(modules)
    elif part.shape[0] % 2 or suffix in _BY_COLUMN:
        return
    else:
        parts = [_half(part, which, alternating=is_gpt_oss) for which in (0, 1)]
    for expert, (module, own) in product(range(count), zip(modules, parts, strict=True)):
        yield f"{experts}.{expert}.{module}_proj.{suffix}", replace(own, offset=own.offset + expert * stride)


def _half(fused: StoredTensor, which: int, *, alternating: bool) -> StoredTensor:
    half = replace(fused, shape=(fused.shape[0] // 2, *fused.shape[1:]), size_bytes=fused.size_bytes // 2)
    if alternating:
        return replace(half, alternate=which)
    return replace(half, half=which, offset=half.offset + (not half.transposed) * which * half.size_bytes)


def _is_transposed(match: "re.Match[str]", tensors: Tensors) -> bool:
    """As in Qwen3-VL: [hidden, 2 * width] and [width, hidden], which the usual layout cannot also be."""
    end = match.string[match.end("modules") :]
    fused, down = (tensors.get(f"{match['experts']}.{modules}{end}") for modules in ("gate_up", "down"))
    if not (fused and down and len(fused.shape) == len(down.shape) == 3):
        return False
    return fused.shape[1:] == (down.shape[2], 2 * down.shape[1])
