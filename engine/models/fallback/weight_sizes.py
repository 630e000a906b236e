"""The size of weights that our own engine does not hold: from their headers, or failing that the config."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction

from ....kernels.layouts import DTYPE_BYTES
from ...checkpoint.formats.interface import FLOAT_TYPES, StoredTensor
from ...checkpoint.quantisation import Quantisation
from ...checkpoint.schemes import Tensors
from ..spec import ModelSpec
from ..tensors import text_name
from ..weights import Weight, stored_sources

LAYER = re.compile(r"(?:^|\.)(\d{1,6})\.")
TABLE = re.compile(r"(^|\.)(\w*embed\w*|wte|wpe)\.weight$")
_HEAD = re.compile(r"(^|\.)(lm_head|embed_out)\.|^(head|output)\.|\.output_layer\.")
_EXPERT = re.compile(r"\.experts\.|\.block_sparse_moe\.(input|output)_linear")
# A module that drafts further tokens, and what old files kept of masks and RoPE frequencies.
_UNUSED = re.compile(r"(model\.)?mtp[._]|.*\.(inv_freq|masked_bias|attn\.bias|attention\.bias)$")
_ABOUT_CODES = re.compile(
    r".*(scales?|scale_inv|scale_2|zeros|zero_point|g_idx|_shape|biases|SCB|\.weight\..*)$"
)
_PACKED_BITS = {"I32": 32, "U32": 32, "U8": 8}


@dataclass(frozen=True)
class Amount:
    floats: int  # numbers that are held in the plan's type
    coded_bytes: int  # held as they are stored

    def size_bytes(self, dtype: str) -> int:
        return self.floats * DTYPE_BYTES[dtype] + self.coded_bytes


@dataclass(frozen=True)
class WeightSizes:
    held: Amount
    read: Amount  # to decode one token


def _summed(parts: Iterable[tuple[int, int, Fraction]]) -> WeightSizes:
    """Each part is its floats, its coded bytes, and the share of them that is read."""
    floats = coded = read_floats = read_coded = 0
    for numbers, size_bytes, share in parts:
        floats, coded = floats + numbers, coded + size_bytes
        read_floats += numbers * share.numerator // share.denominator
        read_coded += size_bytes * share.numerator // share.denominator
    return WeightSizes(Amount(floats, coded), Amount(read_floats, read_coded))


def from_config(
    spec: ModelSpec, weights: Iterable[Weight], quantisation: Quantisation | None, dtype: str
) -> WeightSizes:
    def parts() -> Iterator[tuple[int, int, Fraction]]:
        for weight, source in stored_sources(weights):
            rows, columns, copies = source.rows, source.columns or 1, weight.copies
            is_matmul = weight.role == "linear" or weight.role.startswith("latent")
            scheme = quantisation.stated(source.module.format(0)) if quantisation and is_matmul else None
            coded = scheme.stored_bytes(rows, columns, dtype) if scheme else 0
            yield (
                rows * (weight.bias + columns * (not scheme)) * copies,
                coded * copies,
                weight.share_read(spec),
            )

    return _summed(parts())


def text_model(spec: ModelSpec, stored: Tensors) -> dict[str, StoredTensor]:
    """What decoding uses. Layers past the config's last draft further tokens."""
    tensors = {}
    for whole_name, tensor in stored.items():
        name = text_name(whole_name)
        if name and not _UNUSED.match(name) and not (spec.tied_embeddings and name == "lm_head.weight"):
            layer = LAYER.search(name)
            if not (layer and name.startswith("model.layers.") and int(layer[1]) >= len(spec.layers)):
                tensors[name] = tensor
    return tensors


def has_head(names: Iterable[str]) -> bool:
    return any(_HEAD.search(name) for name in names if not LAYER.search(name))


def from_headers(
    spec: ModelSpec, text: Tensors, idle: Iterable[StoredTensor], *, quantised: bool
) -> WeightSizes:
    """The `idle` tensors are held but never read."""
    none, whole = Fraction(0), Fraction(1)
    chosen = max((Fraction(kind.experts_per_token, kind.num_experts) for kind in spec.moes), default=whole)

    def part(tensor: StoredTensor, share: Fraction, *, coded: bool) -> tuple[int, int, Fraction]:
        if coded or tensor.dtype not in FLOAT_TYPES:
            return 0, tensor.size_bytes, share
        return math.prod(tensor.shape), 0, share

    def parts() -> Iterator[tuple[int, int, Fraction]]:
        for name, tensor in text.items():
            share = chosen if _EXPERT.search(name) else whole
            if share is whole and TABLE.search(name) and not _HEAD.search(name) and len(tensor.shape) == 2:
                is_head = spec.tied_embeddings and tensor.shape[0] >= spec.vocab_size and "layer" not in name
                share = whole if is_head else none
            yield part(tensor, share, coded=quantised and bool(_ABOUT_CODES.match(name)))
        yield from (part(tensor, none, coded=False) for tensor in idle)

    return _summed(parts())


def stored_parameters(text: Tensors, quantisation: Quantisation | None) -> int:
    if not quantisation:
        return sum(math.prod(tensor.shape) for tensor in text.values() if tensor.dtype in FLOAT_TYPES)
    return sum(
        math.prod(tensor.shape) * _PACKED_BITS.get(tensor.dtype, quantisation.bits) // quantisation.bits
        for name, tensor in text.items()
        if not _ABOUT_CODES.match(name)
    )
