"""What a whole decoder needs on one device, for a given capacity. `stages.py` splits one."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from weakref import WeakKeyDictionary

from ...kernels.layouts import DTYPE_BYTES, Layout, Work
from ..hardware.device import Device
from ..models.model import Model
from ..models.spec import ModelSpec
from ..models.vision.finding import Vision
from ..models.weights import Weight
from .buffers import Dtypes, io_buffers, kv_cache_buffers, mtp_workspace, state_buffers, workspace_buffers
from .execution import Execution, WeightFootprint
from .layer_sizes import LayerSizes, layer_sizes
from .options import PlanOptions
from .overhead import Overhead, OverheadEstimator
from .plan import Arena, Buffer, Capacity, Part, Plan, Stage, StepCost, arena_sizes, pages_for
from .vision import picture_inputs, tower_work, vision_buffers

_LARGEST_GRAPH = 256
_DRAFTED_SEQUENCES, _DRAFT_STEP_TOKENS = 4, 256
# By backend, type and quantisation. Advice solves many problems that differ in none of those.
_FOOTPRINTS: WeakKeyDictionary[Model, dict[object, WeightFootprint]] = WeakKeyDictionary()
_VISION_BUFFERS: WeakKeyDictionary[Model, dict[object, tuple[Buffer, ...]]] = WeakKeyDictionary()
_SIZES: WeakKeyDictionary[Model, dict[object, LayerSizes]] = WeakKeyDictionary()


@dataclass(frozen=True)
class DecoderPlanner:
    """The language model itself: its weights, KV cache and activations, and its device's overhead."""

    execution: Execution
    options: PlanOptions
    device: Device
    backend: str
    layout: Layout
    estimator: OverheadEstimator
    overhead: Overhead
    weight_scale: float = 1.0  # as in `Problem`
    draft: "DraftPlanner | None" = None  # on the plan's first device

    @property
    def spec(self) -> ModelSpec:
        return self.execution.model.spec

    @cached_property
    def footprint(self) -> WeightFootprint:
        known, options = _FOOTPRINTS.setdefault(self.execution.model, {}), self.options
        if (key := (self.backend, options.dtype, options.quantization)) not in known:
            known[key] = self.execution.footprint(self.layout, options.dtype, options.quantization)
        return known[key]

    @cached_property
    def sizes(self) -> LayerSizes:
        known, options = _SIZES.setdefault(self.execution.model, {}), self.options
        if (key := (self.backend, options.dtype, options.quantization, self.weight_scale)) not in known:
            held = ((weight, self.footprint.by_weight[weight.name]) for weight in self.footprint.weights)
            known[key] = layer_sizes(self.spec, held, self.weight_scale)
        return known[key]

    @property
    def weights_bytes(self) -> int:
        return round(self.weight_scale * self.footprint.size_bytes)

    @property
    def whole(self) -> Stage:
        return Stage(self.device.label, 0, len(self.spec.layers))

    @cached_property
    def dtypes(self) -> Dtypes:
        dtype = self.options.dtype
        return Dtypes(
            dtype, self.options.kv_cache_dtype, self.layout.activation_dtype(dtype, self.device.kind)
        )

    @cached_property
    def mtp_footprint(self) -> WeightFootprint:
        known, options = _FOOTPRINTS.setdefault(self.execution.model, {}), self.options
        if (key := ("mtp", self.backend, options.dtype, options.quantization)) not in known:
            known[key] = self.execution.mtp_footprint(self.layout, options.dtype, options.quantization)
        return known[key]

    def kv_cache(self, capacity: Capacity, layers: range) -> Iterator[Buffer]:
        for index in layers:
            yield from kv_cache_buffers(self.spec.layers[index].mixer, capacity, self.dtypes, f"{index}.")

    @cached_property
    def _vision_buffers(self) -> tuple[Buffer, ...]:
        vision = self.execution.model.vision
        if not isinstance(vision, Vision):
            return ()
        known = _VISION_BUFFERS.setdefault(self.execution.model, {})
        if (key := (self.backend, self.dtypes)) not in known:
            known[key] = tuple(vision_buffers(self.spec, vision, self.layout, self.dtypes))
        return known[key]

    @cached_property
    def _vision_spans(self) -> list[Buffer]:
        """One buffer for each arena, as large as the tower's together."""
        spans = Counter[Arena]()
        for buffer in self._vision_buffers:
            spans[buffer.arena] += buffer.span_bytes
        return [Buffer("vision", arena, (size_bytes,), "uint8") for arena, size_bytes in spans.items()]

    def vision_buffers(self, capacity: Capacity, *, summed: bool = False) -> Sequence[Buffer]:
        return () if not capacity.pictures else self._vision_spans if summed else self._vision_buffers

    def mtp_weights(self, capacity: Capacity) -> tuple[Weight, ...]:
        return self.mtp_footprint.weights if capacity.mtp else ()

    def mtp_buffers(self, capacity: Capacity) -> Iterator[Buffer]:
        """What an MTP head adds to the last stage, but for its few inputs."""
        if capacity.mtp and self.spec.mtp_layer:
            yield from self.mtp_footprint.buffers
            yield from kv_cache_buffers(self.spec.mtp_layer.mixer, capacity, self.dtypes, "mtp.")
            yield from mtp_workspace(self.spec, capacity, self.dtypes.activations)

    def part(self, capacity: Capacity) -> Part:
        kv_cache = self.kv_cache(capacity, self.whole.layers)
        return Part(
            name="decoder",
            device=self.device.label,
            device_uuid=self.device.uuid,
            backend=self.execution.label(self.backend),
            runtime_bytes=self.runtime_bytes(capacity),
            weights=(*self.footprint.weights, *self.mtp_weights(capacity)),
            buffers=(
                *self.footprint.buffers,
                *kv_cache,
                *self.mtp_buffers(capacity),
                *self.vision_buffers(capacity),
                *self.step_buffers(capacity),
            ),
            stage=self.whole,
        )

    def total_bytes(self, capacity: Capacity) -> int:
        """That of its part and of any draft model, quickly: the solver asks for many capacities."""
        counted = [(buffer, 1) for buffer in (*self.step_buffers(capacity), *self.mtp_buffers(capacity))]
        counted += ((buffer, 1) for buffer in self.vision_buffers(capacity, summed=True))
        for mixer, layers in self.spec.mixers.items():
            counted += ((buffer, layers) for buffer in kv_cache_buffers(mixer, capacity, self.dtypes))
        own_bytes = self.weights_bytes + sum(arena_sizes(counted).values()) + self.runtime_bytes(capacity)
        return own_bytes + self.draft_bytes(capacity)

    def draft_bytes(self, capacity: Capacity) -> int:
        return self.draft.total_bytes(self.draft.capacity_beside(capacity)) if self.draft else 0

    def plan(self, capacity: Capacity, parts: tuple[Part, ...]) -> Plan:
        options, draft = self.options, self.draft
        head_width = self.spec.mtp_layer.mixer.kv_cache_width if capacity.mtp and self.spec.mtp_layer else 0
        return Plan(
            model=self.execution.model.checkpoint.name,
            estimated=self.execution.estimated,
            threads=options.threads,
            dtype=options.dtype,
            kv_cache_dtype=options.kv_cache_dtype,
            exact=options.exact,
            quantization=self.footprint.quantization,
            kv_bytes_per_token=self.kv_bytes_per_token(windowed=False)
            + head_width * DTYPE_BYTES[options.kv_cache_dtype],
            window_bytes_per_token=self.kv_bytes_per_token(windowed=True),
            state_bytes_per_sequence=self.state_bytes_per_sequence(),
            read_bytes_per_token=self.footprint.read_bytes_per_token,
            runtime_measured=self.overhead.measured,
            capacity=capacity,
            step_cost=self.step_cost(capacity),
            graph_sizes=self.graph_sizes(capacity),
            parts=parts,
            draft=draft.plan(own := draft.capacity_beside(capacity), (draft.part(own),)) if draft else None,
        )

    def kv_bytes_per_token(self, *, windowed: bool) -> int:
        """Of the sliding-window layers, or of the others."""
        mixers = self.spec.mixers.items()
        width = sum(x.kv_cache_width * layers for x, layers in mixers if bool(x.sliding_window) == windowed)
        return width * DTYPE_BYTES[self.options.kv_cache_dtype]

    def state_bytes_per_sequence(self) -> int:
        return sum(
            buffer.size_bytes * layers
            for mixer, layers in self.spec.mixers.items()
            for buffer in state_buffers(mixer, 1, self.options.dtype)
        )

    def step_cost(self, capacity: Capacity) -> StepCost:
        footprint, round_bytes = self.footprint, 0
        if self.draft:
            round_bytes = self.draft.footprint.read_bytes_per_token
        elif capacity.mtp:
            round_bytes = self.mtp_footprint.read_bytes_per_token + self.sizes.lm_head_bytes
        row, read_bytes = (
            self.layout.row_cost(footprint.kind or footprint.quantization),
            max(1, footprint.read_bytes_per_token),
        )
        return StepCost(
            row=row + (1 - row) * footprint.unshared,
            cached=self.kv_bytes_per_token(windowed=False) / read_bytes,
            windowed=self.kv_bytes_per_token(windowed=True) / read_bytes,
            window_tokens=self.spec.sliding_window,
            draft_round=round_bytes / read_bytes,
        )

    def graph_sizes(self, capacity: Capacity) -> tuple[int, ...]:
        """Powers of two: decoding waits on the weights, so a few rows of padding cost little."""
        most = min(capacity.rows, _LARGEST_GRAPH)
        sizes = (*(1 << power for power in range((most - 1).bit_length())), most)
        return sizes if self.options.cuda_graphs else ()

    def transient_bytes(self, capacity: Capacity) -> int:
        """What the backend takes for a moment, during a step."""
        works, vision = [self.work(capacity)], self.execution.model.vision
        if capacity.pictures and isinstance(vision, Vision):
            works.append(tower_work(vision))
        return max(map(self.layout.transient_bytes, works))

    def work(self, capacity: Capacity) -> Work:
        work = replace(self.footprint.work, tokens=capacity.step_tokens)
        if not capacity.mtp:
            return work
        head = self.mtp_footprint.work
        widest = max(work.input_width, head.input_width)
        return replace(
            work,
            input_width=widest,
            quantised=work.quantised or head.quantised,
            blocks=work.blocks or head.blocks,
        )

    def runtime_bytes(self, capacity: Capacity) -> int:
        unmeasured_graphs = 0 if self.overhead.measured else len(self.graph_sizes(capacity))
        return (
            self.overhead.resting_bytes
            + self.estimator.drift_bytes
            + self.estimator.allowance_bytes(capacity)
            + self.estimator.estimated_graph_bytes(unmeasured_graphs)
            + self.transient_bytes(capacity)
        )

    def step_buffers(self, capacity: Capacity) -> Iterator[Buffer]:
        work, dtype = self.work(capacity), self.options.dtype
        yield from workspace_buffers(self.spec, self.layout, capacity, work, self.dtypes.activations)
        yield from self.execution.more_buffers(capacity, work, dtype)
        if capacity.pictures and (tower := self.execution.model.tower):
            yield from picture_inputs(tower, capacity.step_tokens)
        yield from io_buffers(self.spec, capacity, work)


@dataclass(frozen=True)
class DraftPlanner(DecoderPlanner):
    """A draft model. The process and its requests are counted with the model that it drafts for."""

    def capacity_beside(self, target: Capacity) -> Capacity:
        """Its few sequences share one context's KV cache, and each may borrow a state to look ahead."""
        spec, sequences = self.spec, min(target.sequences, _DRAFTED_SEQUENCES)
        context = min(target.context_tokens, spec.max_model_len)
        return Capacity(
            context,
            sequences,
            min(target.step_tokens, _DRAFT_STEP_TOKENS),
            pages_for(context) + 2 * sequences,
            windows=sequences * bool(spec.sliding_window),
            window_tokens=spec.sliding_window,
            short_tokens=spec.short_tokens,
            prefix_caching=target.prefix_caching,
            snapshots=sequences + 1 if spec.delta_nets else None,
        )

    def runtime_bytes(self, capacity: Capacity) -> int:
        graph_bytes = self.estimator.estimated_graph_bytes(len(self.graph_sizes(capacity)))
        return graph_bytes + self.transient_bytes(capacity)
