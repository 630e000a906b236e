"""The stored tensors, under the names that the weights use, and checked against what they imply."""

import math
import re
import struct
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import product

from ..checkpoint.formats.interface import StoredTensor
from ..checkpoint.schemes import FLOATS, Expected, Scheme, Tensors
from ..checkpoint.sources.source import Folder
from ..errors import BadCheckpoint, Error, Unsupported
from .weights import StoredModule, Weight

# What sees or hears, in Hugging Face's names and in Mistral's.
_NOT_TEXT = re.compile(
    r"(model\.)?(vision_(tower|model|encoder|embedder|language_adapter)|visual|audio_tower"
    r"|embed_(vision|audio)|multi_modal_projector|patch_merger|pre_mm_projector_norm)\."
)
_MIXTRAL_NAMES = (
    (".block_sparse_moe.", ".mlp."),
    (".w1.", ".gate_proj."),
    (".w2.", ".down_proj."),
    (".w3.", ".up_proj."),
)
# RoPE frequencies, scales for activations or a KV cache, a second copy of a tied lm_head, and an MTP head.
_REDUNDANT = re.compile(
    r".*\.(inv_freq|weight_shape|activation_scale|(input|output|q|k|v|kv)_(scale|zero_point))|lm_head\.weight"
    r"|mtp\..*"
)
_MTP_LAYER = re.compile(r"model\.layers\.\d+\.eh_proj\.")
_STACK = re.compile(r"(.*\.experts)\.(gate_up|down)_proj(\w*)")
# The end of a stack's name, with the name of each expert's part and the stack's number of axes.
_STACKED = {"": ("weight", 3), "_bias": ("bias", 2)}
_STACKED |= {"_blocks": ("weight_packed", 4), "_scales": ("weight_scale", 3)}  # gpt-oss in MXFP4
_FIX = "Make sure that the config and the weights come from the same model."


def text_name(name: str) -> str | None:
    """What a vision model's tensor would be called in its text model alone. None if it is no part of that."""
    return None if _NOT_TEXT.match(name) else name.replace("language_model.", "", 1)


def text_tensors(stored: Tensors) -> dict[str, StoredTensor]:
    """Of a vision model, only the text model's. Experts that are stored in one tensor are taken apart."""
    tensors: dict[str, StoredTensor] = {}
    for whole_name, tensor in stored.items():
        if name := text_name(whole_name):
            for old, new in _MIXTRAL_NAMES:
                name = name.replace(old, new)
            if name.endswith((".k_b_proj.weight", ".v_b_proj.weight")) and len(tensor.shape) == 3:
                heads, rows, columns = tensor.shape
                tensor = replace(tensor, shape=(heads * rows, columns))
            alternating = f"{whole_name.rpartition('.')[0]}.gate_up_proj_bias" in stored
            tensors.update(_experts_apart(name, tensor, alternating=alternating))
    return tensors


def _experts_apart(
    name: str, stack: StoredTensor, *, alternating: bool
) -> Iterator[tuple[str, StoredTensor]]:
    """Gate rows come before up rows, except in gpt-oss, which alone has biases for its experts.

    There they alternate, and unquantised weights are stored transposed.
    """
    match = _STACK.fullmatch(name)
    suffix, axes = _STACKED.get(match[3], ("", 0)) if match else ("", 0)
    if not (match and suffix and len(stack.shape) == axes and 0 < stack.shape[0] <= 1024):
        yield name, stack
        return
    parts, transposed = match[2].split("_"), alternating and suffix == "weight"
    count, (rows, *columns) = stack.shape[0], stack.shape[:0:-1] if transposed else stack.shape[1:]
    columns = [math.prod(columns)] if columns else []
    if rows % len(parts):
        yield name, stack
        return
    size_bytes, alternating = stack.size_bytes // count // len(parts), alternating and len(parts) > 1
    part = replace(stack, shape=(rows // len(parts), *columns), size_bytes=size_bytes, transposed=transposed)
    for expert, (which, module) in product(range(count), enumerate(parts)):
        offset = stack.offset + (expert * len(parts) + which * (not alternating)) * size_bytes
        own = replace(part, offset=offset, alternate=which if alternating else None)
        yield f"{match[1]}.{expert}.{module}_proj.{suffix}", own


def expected(module: str, source: StoredModule, scheme: Scheme | None, tensors: Tensors) -> Expected:
    if scheme and source.columns:
        return scheme.expected(module, source.rows, source.columns, tensors)
    shape = (source.rows, source.columns) if source.columns else (source.rows,)
    return {module + source.suffix: (FLOATS, shape)}


def mismatch(owner: str, wanted: Expected, tensors: Tensors) -> Error | None:
    for name, (dtypes, shape) in wanted.items():
        stored = tensors.get(name)
        if stored is None:
            return BadCheckpoint(f"{owner} lacks the tensor {name}.", _FIX)
        if stored.dtype not in dtypes:
            found = f"In {owner}, {name} is stored as {stored.dtype}, not {' or '.join(dtypes)}."
            return Unsupported(
                found, "Use a 16-bit checkpoint, or one whose config says how it is quantised."
            )
        # A scale for each row, or for the whole tensor, may be stored without its axes of 1.
        if stored.shape != shape and [n for n in stored.shape if n != 1] != [n for n in shape if n != 1]:
            found = f"{name} has the shape {list(stored.shape)}"
            return BadCheckpoint(f"In {owner}, {found}, but the config implies {list(shape)}.", _FIX)
    return None


def check_tensors(owner: str, weights: Iterable[Weight], tensors: Tensors) -> None:
    """Every stored tensor must be expected, and every expected one stored, in its shape."""
    used: set[str] = set()
    for weight in weights:
        for source in weight.sources:
            for module in weight.modules(source):
                wanted, bias = expected(module, source, source.scheme, tensors), f"{module}.bias"
                if weight.bias:
                    wanted[bias] = (FLOATS, (source.rows,))
                elif source.scheme and source.scheme.packing == "gptq" and bias in tensors:
                    wanted[bias] = (FLOATS, tensors[bias].shape)  # which the loader checks to be zero
                if error := mismatch(owner, wanted, tensors):
                    raise error
                used.update(wanted)
    # A layer that shares another's KV cache may have been saved with the parts that would fill its own.
    modules = {name.rpartition(".")[0] for name in used}
    layers = {module.removesuffix("q_proj") for module in modules if module.endswith("self_attn.q_proj")}
    idle = tuple(f"{layer}{part}_" for layer in layers if f"{layer}k_proj" not in modules for part in "kv")
    # An MTP head is stored as further layers, and only those have an eh_proj.
    idle += tuple({name.partition("eh_proj.")[0] for name in tensors if _MTP_LAYER.match(name)})
    for name in tensors:
        if name not in used and not _REDUNDANT.fullmatch(name) and not name.startswith(idle):
            raise BadCheckpoint(f"{owner} has the tensor {name}, which its config has no use for.", _FIX)


def _first_numbers(folder: Folder, stored: StoredTensor) -> Iterator[float]:
    with folder.open(stored.file) as file:
        file.seek(stored.offset)
        raw = file.read(min(stored.size_bytes, 1 << 16))
    if stored.dtype == "BF16":  # the upper half of a float32
        raw = b"".join(b"\0\0" + raw[at : at + 2] for at in range(0, len(raw), 2))
    return (number for (number,) in struct.iter_unpack("<e" if stored.dtype == "F16" else "<f", raw))


def check_tied_weights(owner: str, folder: Folder, tensors: Tensors) -> None:
    """A second copy of a tied matrix is never loaded, so it had better be a copy."""
    if not all(
        name in tensors and tensors[name].dtype in FLOATS
        for name in ("lm_head.weight", "model.embed_tokens.weight")
    ):
        return
    # Training changes every row of an output matrix, so its start is enough. It may be in another type.
    copies = (_first_numbers(folder, tensors[f"{name}.weight"]) for name in ("lm_head", "model.embed_tokens"))
    if not all(math.isclose(a, b, rel_tol=2**-8, abs_tol=1e-7) for a, b in zip(*copies, strict=False)):
        raise BadCheckpoint(
            f"{owner} says that its embeddings are tied, but stores a different lm_head.weight.",
            "Set tie_word_embeddings (tied_embeddings in params.json) to false.",
        )
