"""A model's weights layer by layer, so that any run of layers can be sized at once."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import accumulate

from ..models.spec import ModelSpec
from ..models.weights import Weight
from .plan import Buffer

_OUTPUT = ("norm", "lm_head")
_NEVER_CACHED = (".bias", ".order")  # small, and found by the expert's number, not by its slot


def comes_first(weight: Weight) -> bool:
    return weight.layer is None and weight.name not in _OUTPUT


def tied_lm_head(spec: ModelSpec, weights: Iterable[Weight]) -> list[Weight]:
    """The copy of a tied embedding that the last stage needs, if it is not the first stage too."""
    return [replace(w, name="lm_head") for w in weights if w.name == "embedding" and spec.tied_embeddings]


def slot_buffers(stack: Iterable[Buffer]) -> list[Buffer]:
    """What an expert cache's slot holds of these buffers of a stack of experts."""
    return [replace(each, shape=each.shape[1:]) for each in stack if not each.name.endswith(_NEVER_CACHED)]


def span_bytes(buffers: Iterable[Buffer]) -> int:
    return sum(buffer.span_bytes for buffer in buffers)


@dataclass(frozen=True)
class LayerSizes:
    """The lists are running totals: entry i is the sum over the layers before i."""

    first_bytes: int  # the embeddings
    last_bytes: int  # the last norm and lm_head
    tied_bytes: int  # as in `tied_lm_head`
    lm_head_bytes: int  # tied or not
    slot_bytes: int  # the largest expert
    held_bytes: list[int]
    expert_bytes: list[int]  # of `held_bytes`
    cached_bytes: list[int]  # of `expert_bytes`, what an expert cache takes over
    home_bytes: list[int]  # the same, laid out expert by expert
    experts: list[int]
    products: list[int]  # of one token with weights, but for the experts
    expert_products: list[int]


def layer_sizes(spec: ModelSpec, held: Iterable[tuple[Weight, list[Buffer]]], scale: float) -> LayerSizes:
    """As if every weight were `scale` times as large."""
    layers: defaultdict[str, Counter[int]] = defaultdict(Counter)
    ends, slots = Counter[str](), Counter[int]()
    for weight, buffers in held:
        size_bytes, layer = round(scale * span_bytes(buffers)), weight.layer
        if layer is None:
            ends[weight.name] = size_bytes
            continue
        layers["held_bytes"][layer] += size_bytes
        products = weight.rows * (weight.columns or 0)
        if not weight.experts_per_token:
            layers["products"][layer] += products * max(1, weight.stack)
            continue
        slot = slot_buffers(buffers)
        slots[layer] += (one_bytes := round(scale * span_bytes(slot)))
        layers["experts"][layer] = weight.stack
        layers["expert_products"][layer] += products * weight.experts_per_token
        layers["expert_bytes"][layer] += size_bytes
        layers["home_bytes"][layer] += one_bytes * weight.stack
        cached = (buffer for buffer in buffers if not buffer.name.endswith(_NEVER_CACHED))
        layers["cached_bytes"][layer] += round(scale * span_bytes(cached))

    def running(name: str) -> list[int]:
        return [*accumulate((layers[name][index] for index in range(len(spec.layers))), initial=0)]

    last_bytes, tied_bytes = sum(ends[name] for name in _OUTPUT), ends["embedding"] * spec.tied_embeddings
    return LayerSizes(
        ends.total() - last_bytes,
        last_bytes,
        tied_bytes,
        tied_bytes or ends["lm_head"],
        max(slots.values(), default=0),
        *map(running, ("held_bytes", "expert_bytes", "cached_bytes", "home_bytes", "experts")),
        *map(running, ("products", "expert_products")),
    )
