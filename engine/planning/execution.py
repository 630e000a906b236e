"""How our own engine holds and runs a model. `fallback_execution.py` has the other ways to run one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ...kernels.layouts import QUANT_BITS, Layout, Work
from ..errors import BadSetting, Unsupported
from ..hardware.device import Device
from ..models.drafting import drafting_of
from ..models.model import Model
from ..models.weights import Weight
from ..settings import Settings
from .backend_selection import BackendChoice, automatic_dtype, checked_types, choose, layout_of
from .buffers import largest_work, weight_buffers
from .plan import Buffer, Capacity, arena_sizes


@dataclass(frozen=True)
class WeightFootprint:
    """A model's weights as one backend holds them, which no other setting changes."""

    weights: tuple[Weight, ...]
    buffers: tuple[Buffer, ...]
    size_bytes: int
    read_bytes_per_token: int
    quantization: str | None
    work: Work  # for one token
    unshared: float = 0.0  # what a second token adds to the bytes read, as a share: its other experts
    kind: str | None = None  # among QUANT_BITS, where `quantization` is a name such as Q4_K
    by_weight: dict[str, list[Buffer]] = field(default_factory=dict)  # `buffers`, by their weight's name


class Execution:
    estimated = False
    one_sequence = False  # and then it keeps the last by itself
    keeps_kv_cache = True  # from step to step. If not, it stays on one device
    least_context, usual_context = 256, 32_768  # the shortest and the longest that are chosen unasked

    def __init__(self, model: Model) -> None:
        self.model = model

    def choose(self, settings: Settings, elsewhere: Sequence[Device]) -> BackendChoice:
        weights = self.model.weights(settings.quantization)
        needs = self.model.spec.features
        if (draft := self.model.draft) and (own := drafting_of(settings).draft):
            weights, needs = (*weights, *draft.weights(own.quantization)), needs | draft.spec.features
        formats = {weight.quant.family if weight.quant else "float" for weight in weights}
        choice = checked_types(
            settings, choose(settings, elsewhere, splits=self.keeps_kv_cache), self.model, formats
        )
        if missing := sorted(needs.difference(layout_of(choice.backend).features)):
            raise Unsupported(
                f"The {choice.backend} backend has no {' or '.join(missing)}, "
                f"which {self.model.checkpoint.name} needs.",
                "Choose another --backend or model.",
            )
        return choice

    def automatic_dtype(self, device: Device, layout: Layout) -> str:
        return automatic_dtype(self.model, device, layout)

    def rewinds(self, layout: Layout) -> bool:
        """Whether tokens that have run can be taken back. A linear-attention state has summed them."""
        return not self.model.spec.delta_nets or "state rollback" in layout.features

    def speculates(self, settings: Settings, layout: Layout) -> bool:
        if (settings.speculation or self.model.draft) and not self.rewinds(layout):
            raise cannot_speculate(self.model.checkpoint.name)
        by_default = layout.speculates or drafting_of(settings).asked
        return self.rewinds(layout) and (by_default if settings.speculation is None else settings.speculation)

    def longest_context(self, settings: Settings) -> int:
        """That the solver may choose."""
        limit = self.model.spec.max_model_len
        return limit if settings.max_model_len == "auto" else min(limit, self.usual_context)

    def fitted(self, usual: Capacity, settings: Settings) -> Capacity:
        """What it would have in place of a capacity for generating."""
        return usual

    def label(self, backend: str) -> str:
        return backend

    def layout(self, backend: str) -> Layout:
        return layout_of(backend)

    def footprint(self, layout: Layout, dtype: str, quantization: str | None) -> WeightFootprint:
        return self._footprint(self.model.weights(quantization), layout, dtype)

    def mtp_footprint(self, layout: Layout, dtype: str, quantization: str | None) -> WeightFootprint:
        return self._footprint(self.model.held_mtp_weights(quantization), layout, dtype)

    def _footprint(self, weights: tuple[Weight, ...], layout: Layout, dtype: str) -> WeightFootprint:
        spec = self.model.spec
        by_weight, read_bytes, unshared_bytes = dict[str, list[Buffer]](), 0, 0.0
        for weight in weights:
            parts, share = [*weight_buffers(spec, [weight], layout, dtype)], weight.share_read(spec)
            by_weight[weight.name] = parts
            size_bytes = sum(part.size_bytes for part in parts) * share.numerator // share.denominator
            read_bytes += size_bytes
            unshared_bytes += size_bytes * (1 - share.numerator / share.denominator)
        scheme, buffers = self.model.mostly, [buffer for parts in by_weight.values() for buffer in parts]
        kinds = {weight.quant.kind for weight in weights if weight.quant}
        narrowest = min(kinds, default=None, key=lambda kind: (QUANT_BITS[kind], kind))
        return WeightFootprint(
            weights,
            tuple(buffers),
            arena_sizes((buffer, 1) for buffer in buffers)["weights"],
            read_bytes,
            scheme.label if scheme else narrowest,
            largest_work(spec, weights, 1),
            unshared_bytes / read_bytes,
            scheme.kind if scheme else None,
            by_weight,
        )

    def more_buffers(self, capacity: Capacity, work: Work, dtype: str) -> Iterator[Buffer]:
        """Beyond those that our engine would have."""
        yield from ()


def cannot_speculate(name: str) -> BadSetting:
    return BadSetting(
        f"The state of {name} cannot be wound back, so --speculation cannot apply.", "Leave it unset."
    )
