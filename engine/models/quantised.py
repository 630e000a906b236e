"""Which weights are held quantised, and how: as they are stored, or as `--quantization` asks."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby

from ...kernels.layouts import QuantFormat
from ..checkpoint.block_types import BY_NAME
from ..checkpoint.quantisation import Quantisation
from ..checkpoint.schemes import FLOATS, GGUF_SCHEMES, GgufScheme, Scheme, Tensors
from ..events import Notice
from ..units import format_size
from .tensors import expected, mismatch
from .weights import StoredModule, Weight

CONVERSIONS = {"int8": QuantFormat("int8", 128, "float16"), "int4": QuantFormat("int4", 32, "float16")}
_NOTABLE_GROWTH = 0.02  # the few IQ3 tensors of a 4-bit file add less


def as_stored(
    weights: Iterable[Weight], quantisation: Quantisation, tensors: Tensors, dtype: str
) -> Iterator[Weight]:
    for weight in weights:
        sources = tuple(replace(s, scheme=_scheme(weight, s, quantisation, tensors)) for s in weight.sources)
        weight = replace(weight, sources=sources)
        in_blocks = weight.role == "table" and isinstance(sources[0].scheme, GgufScheme)
        yield from _like_parts(weight, dtype) if weight.role == "linear" or in_blocks else (weight,)


def quantised_modules(weights: Iterable[Weight], tensors: Tensors) -> Iterator[str]:
    """All that may be, if there are no headers."""
    for weight in weights:
        for source in weight.sources if weight.role == "linear" else ():
            for module in weight.modules(source):
                if not ((plain := tensors.get(f"{module}.weight")) and plain.dtype in FLOATS):
                    yield module


def _like_parts(weight: Weight, dtype: str) -> Iterator[Weight]:
    """Neighbouring sources stay in one matrix while they have the same format."""

    def kind(source: StoredModule) -> tuple[QuantFormat | None, str]:
        quant = source.scheme.quant(source.columns or 0, dtype) if source.scheme else None
        # Each may have its columns in an order of its own, and the headers do not say whether they agree.
        return quant, source.module if quant and quant.reordered else ""

    first = weight.first_output
    for index, ((quant, _), run) in enumerate(groupby(weight.sources, kind)):
        name, sources = weight.name + f"#{index}" * bool(index), tuple(run)
        rows = sum(source.held(source.rows) for source in sources)
        yield replace(weight, name=name, sources=sources, rows=rows, first_output=first, quant=quant)
        first += rows


def _scheme(
    weight: Weight, source: StoredModule, quantisation: Quantisation, tensors: Tensors
) -> Scheme | None:
    """The tensors that are there say more than a config's lists of names."""
    module = source.module.format(0)
    stated = quantisation.stated(module) if weight.role == "linear" else None
    if not tensors or source.columns is None or weight.role == "plain":
        return stated
    if (plain := tensors.get(f"{module}.weight")) and plain.dtype in FLOATS:
        return None
    if quantisation.method == "gguf":
        return GGUF_SCHEMES.get(plain.dtype) if plain else None
    candidates = [scheme.as_stored(module, tensors) for scheme in (stated, *quantisation.schemes) if scheme]
    matching = (s for s in candidates if not mismatch("", expected(module, source, s, tensors), tensors))
    return next(matching, candidates[0] if candidates else None)


def converted(weights: Iterable[Weight], kind: str) -> Iterator[Weight]:
    """Embeddings and lm_head suffer most from rounding, so they never go below 8 bits."""
    for weight in weights:
        if weight.role in ("linear", "table") and weight.name not in ("positions", "token_types"):
            delicate = weight.role == "table" or weight.name == "lm_head"
            weight = replace(weight, quant=CONVERSIONS["int8" if delicate else kind])
        yield weight


def widening_notices(owner: str, tensors: Tensors) -> Iterator[Notice]:
    """If a GGUF file's block types make the model notably larger in memory."""
    widened = [each for each in tensors.values() if each.dtype in BY_NAME and BY_NAME[each.dtype].widened]
    stored_bytes, extra_bytes = sum(each.size_bytes for each in tensors.values()), 0
    for each in widened:
        held_bytes = BY_NAME[each.dtype].held_bytes(math.prod(each.shape[:-1]), each.shape[-1])
        extra_bytes += held_bytes - each.size_bytes
    if extra_bytes > _NOTABLE_GROWTH * stored_bytes:
        names = ", ".join(sorted({each.dtype for each in widened}))
        yield Notice(
            "weights_widened",
            "warning",
            f"{owner} takes {format_size(extra_bytes)} ({extra_bytes / stored_bytes:.0%}) more memory than "
            f"its file, because snugllm widens its {names} tensors as they load.",
            "A 4-bit file such as IQ4_XS is more accurate. Q3_K and Q2_K files keep their size in memory.",
        )
