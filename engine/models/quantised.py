"""Which weights are held quantised, and how: as they are stored, or as `--quantization` asks."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from ...kernels.layouts import QuantFormat
from ..checkpoint.quantisation import Quantisation
from ..checkpoint.schemes import FLOATS, Scheme, Tensors
from .tensors import expected, mismatch
from .weights import StoredModule, Weight

CONVERSIONS = {"int8": QuantFormat("int8", 128, "float16"), "int4": QuantFormat("int4", 32, "float16")}


def as_stored(
    weights: Iterable[Weight], quantisation: Quantisation, tensors: Tensors, dtype: str
) -> Iterator[Weight]:
    for weight in weights:
        sources = tuple(replace(s, scheme=_scheme(weight, s, quantisation, tensors)) for s in weight.sources)
        weight = replace(weight, sources=sources)
        if weight.role != "linear":
            yield weight
            continue
        quants = [s.scheme.quant(s.columns or 0, dtype) if s.scheme else None for s in sources]
        # Each may have its columns in an order of its own, and the headers do not say whether they agree.
        if len(set(quants)) == 1 and not (quants[0] and quants[0].reordered):
            yield replace(weight, quant=quants[0])
            continue
        first = weight.first_output
        for index, (source, quant) in enumerate(zip(sources, quants, strict=True)):
            name = weight.name + f"#{index}" * bool(index)
            rows = source.held(source.rows)
            yield replace(weight, name=name, sources=(source,), rows=rows, first_output=first, quant=quant)
            first += rows


def _scheme(
    weight: Weight, source: StoredModule, quantisation: Quantisation, tensors: Tensors
) -> Scheme | None:
    """The tensors that are there say more than a config's lists of names."""
    module = source.module.format(0)
    stated = quantisation.stated(module) if weight.role == "linear" else None
    if not tensors or source.columns is None:
        return stated
    if (plain := tensors.get(f"{module}.weight")) and plain.dtype in FLOATS:
        return None
    candidates = [scheme.as_stored(module, tensors) for scheme in (stated, *quantisation.schemes) if scheme]
    matching = (s for s in candidates if not mismatch("", expected(module, source, s, tensors), tensors))
    return next(matching, candidates[0] if candidates else None)


def converted(weights: Iterable[Weight], kind: str) -> Iterator[Weight]:
    """Embeddings and lm_head suffer most from rounding, so they never go below 8 bits."""
    for weight in weights:
        if weight.role in ("linear", "table"):
            delicate = weight.role == "table" or weight.name == "lm_head"
            weight = replace(weight, quant=CONVERSIONS["int8" if delicate else kind])
        yield weight
