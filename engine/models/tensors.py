"""The stored tensors, under the names that the weights use, and checked against what they imply."""

import math
import re
import struct
from collections.abc import Iterable, Iterator
from dataclasses import replace

from ..checkpoint.formats.interface import StoredTensor
from ..checkpoint.schemes import FLOATS, Expected, Scheme, Tensors
from ..checkpoint.sources.source import Folder
from ..errors import BadCheckpoint, Error, Unsupported
from .expert_stacks import experts_apart
from .spec import ModelSpec
from .weights import StoredModule, Weight

# What wrappers, torch.compile and some releases of transformers put before a name, even several times.
_PREFIX = re.compile(r"((model|language_model|text_model|_orig_mod|module)\.)*")
_ENCODER_PREFIX = re.compile(r"^(bert|roberta|model)\.")
_TEXT = re.compile(r"(layers|norm|embed_tokens\w*|per_layer_\w+)\.")
# What sees or hears, in Hugging Face's names and in Mistral's.
_NOT_TEXT = re.compile(
    r"(vision_(tower|model|encoder|embedder|language_adapter)|visual|audio_tower"
    r"|embed_(vision|audio)|multi_modal_projector|connector|patch_merger|pre_mm_projector_norm)\."
)
_MIXTRAL_NAMES = (
    (".block_sparse_moe.", ".mlp."),
    (".w1.", ".gate_proj."),
    (".w2.", ".down_proj."),
    (".w3.", ".up_proj."),
)
# RoPE's tables, Transformer Engine's state, scales for activations or a KV cache, a second copy of a tied
# lm_head, and an MTP head.
_REDUNDANT = re.compile(
    r".*\.(inv_freq|(cos|sin)_cached|_extra_state|weight_shape|activation_scale"
    r"|(input|output|q|k|v|kv|prob)_(scale|zero_point))|lm_head\.weight|mtp\..*"
)
_MTP_LAYER = re.compile(r"model\.layers\.\d+\.eh_proj\.")
_NUMBER = re.compile(r"\.\d+")
_USUAL_TENSOR = re.compile(r"model\.layers\..*\.(weight|bias)")
_FIX = "Make sure that the config and the weights come from the same model. If it is GGUF, use another file."
_OTHER_COPY = "If the config belongs to these weights, use another copy of the model, or a GGUF file of it."


def _unprefixed(name: str) -> str:
    return _PREFIX.sub("", name, count=1)


def text_name(name: str) -> str | None:
    """What a vision model's tensor would be called in its text model alone. None if it is no part of that."""
    return None if _NOT_TEXT.match(_unprefixed(name)) else name.replace("language_model.", "", 1)


def text_tensors(stored: Tensors, *, tied: bool = False) -> dict[str, StoredTensor]:
    """Of a vision model, only the text model's. Experts that are stored in one tensor are taken apart."""
    is_wrapped = any("language_model." in name for name in stored)  # then any tower is known by its place
    tensors: dict[str, StoredTensor] = {}
    for whole_name, tensor in stored.items():
        name = _unprefixed(whole_name)
        if _TEXT.match(name):
            name = f"model.{name}"
        elif not name.startswith(("lm_head.", "mtp.")):
            if _NOT_TEXT.match(name) or (is_wrapped and "language_model." not in whole_name):
                continue
            name = whole_name
        for old, new in _MIXTRAL_NAMES:
            name = name.replace(old, new)
        if name.endswith((".k_b_proj.weight", ".v_b_proj.weight")) and len(tensor.shape) == 3:
            heads, rows, columns = tensor.shape
            tensor = replace(tensor, shape=(heads * rows, columns))
        # Of two spellings of one name, either may be the stale one. The second stays a surplus tensor.
        tensors[f"a second {name}" if name in tensors and name != "lm_head.weight" else name] = tensor
    if tied and "lm_head.weight" in tensors and not any(".embed_tokens." in name for name in tensors):
        tensors["model.embed_tokens.weight"] = tensors.pop("lm_head.weight")  # the name that its writer kept
    return experts_apart(tensors)


def model_tensors(spec: ModelSpec, stored: Tensors) -> dict[str, StoredTensor]:
    """Those that the spec may have a use for. A model that pools has none for the heads of other tasks."""
    pooling = spec.pooling
    if spec.encoder:
        parts = (
            "embeddings.",
            "encoder.",
            *(spec.encoder.head_modules if pooling and pooling.labels else ()),
        )
        names = {name: _ENCODER_PREFIX.sub("", name) for name in stored if not name.endswith("_ids")}
        return {
            name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias"): stored[whole_name]
            for whole_name, name in names.items()
            if name.startswith(parts)
        }
    tensors = text_tensors(stored, tied=spec.tied_embeddings)
    if not pooling:
        return tensors
    idle = ("score.",) if pooling.answers else ("lm_head.",) if pooling.labels else ("score.", "lm_head.")
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(idle)}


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
    error: Error | None = None
    for weight in weights:
        for source in weight.sources:
            for index, module in enumerate(weight.modules(source)):
                wanted, bias = expected(module, source, source.scheme, tensors), f"{module}.bias"
                if weight.bias:
                    wanted[bias] = (FLOATS, (source.rows,))
                elif source.scheme and source.scheme.packing == "gptq" and bias in tensors:
                    wanted[bias] = (FLOATS, tensors[bias].shape)  # which the loader checks to be zero
                if not error:
                    error = mismatch(owner, wanted, tensors) or _shared_blocks(owner, module, source, tensors)
                    if error and index and _is_quantised_otherwise(module, source, wanted, tensors):
                        found = f"In {owner}, {module} is not quantised as its layer's other experts are."
                        raise Unsupported(found, "Use a copy that quantises a layer's experts alike.")
                elif len(used) > 8 * len(tensors):  # a wild config may imply millions
                    raise error
                used.update(wanted)
    surplus = _surplus(used, tensors)
    absent, unknown = used.difference(tensors), _unknown(surplus, used)
    if not absent:  # a further bias or norm is rather a sign of another model's config
        unknown = [name for name in unknown if not _USUAL_TENSOR.fullmatch(name)]
    if unknown and (absent or not error):
        instead = f", and has no {min(absent)}" if absent else ""
        found = f"{owner} has a layout that snugllm does not know: it stores {unknown[0]}{instead}."
        raise Unsupported(found, _OTHER_COPY)
    if error:
        raise error
    if surplus:
        raise BadCheckpoint(f"{owner} has the tensor {surplus[0]}, which its config has no use for.", _FIX)


def _is_quantised_otherwise(module: str, source: StoredModule, wanted: Expected, tensors: Tensors) -> bool:
    if not source.scheme:
        return any(f"{module}.{part}" in tensors for part in ("qweight", "weight_packed", "weight_scale"))
    plain = tensors.get(f"{module}.weight")
    return wanted.keys() <= tensors.keys() or bool(plain and plain.dtype in FLOATS)


def _shared_blocks(owner: str, module: str, source: StoredModule, tensors: Tensors) -> Error | None:
    """If gate and up were quantised as one matrix, a block of scales or a word of zeros may span both."""
    if not (scheme := source.scheme):
        return None
    _, scales, zeros, _ = (tensors.get(f"{module}.{name}") for name in scheme.names)
    block = scheme.block_rows if scales and scales.half is not None else 1
    word = 32 // scheme.bits if zeros and zeros.half is not None and zeros.dtype in ("I32", "U32") else 1
    if source.rows % math.lcm(block or 1, word):
        found = f"In {owner}, {module} is fused with another matrix in the middle of a quantisation block."
        return Unsupported(found, "Use a copy that stores each expert's matrices apart.")
    return None


def _unknown(surplus: list[str], used: set[str]) -> list[str]:
    """Those that are not merely of another layer or expert."""
    known = {_NUMBER.sub("", name) for name in used} if surplus else ()
    return [name for name in surplus if _NUMBER.sub("", name) not in known]


def _surplus(used: set[str], tensors: Tensors) -> list[str]:
    # A layer that shares another's KV cache may have been saved with the parts that would fill its own.
    modules = {name.rpartition(".")[0] for name in used}
    layers = {module.removesuffix("q_proj") for module in modules if module.endswith("self_attn.q_proj")}
    idle = tuple(f"{layer}{part}_" for layer in layers if f"{layer}k_proj" not in modules for part in "kv")
    # An MTP head is stored as further layers, and only those have an eh_proj.
    idle += tuple({name.partition("eh_proj.")[0] for name in tensors if _MTP_LAYER.match(name)})
    unused = (name for name in tensors if name not in used)
    return [name for name in unused if not _REDUNDANT.fullmatch(name) and not name.startswith(idle)]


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
