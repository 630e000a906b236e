"""What a whole decoder needs on one device, for a given capacity. `stages.py` splits one."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from weakref import WeakKeyDictionary

from ...kernels.layouts import DTYPE_BYTES, Layout, Work
from ..hardware.device import Device
from ..models.model import Model
from ..models.spec import ModelSpec
from .buffers import io_buffers, kv_cache_buffers, state_buffers, workspace_buffers
from .execution import Execution, WeightFootprint
from .layer_sizes import LayerSizes, layer_sizes
from .options import PlanOptions
from .overhead import Overhead, OverheadEstimator
from .plan import Buffer, Capacity, Part, Stage, StepCost, arena_sizes

_LARGEST_GRAPH = 256
# By backend, type and quantisation. Advice solves many problems that differ in none of those.
_FOOTPRINTS: WeakKeyDictionary[Model, dict[object, WeightFootprint]] = WeakKeyDictionary()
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

    def kv_cache(self, capacity: Capacity, layers: range) -> Iterator[Buffer]:
        dtypes = self.options.dtype, self.options.kv_cache_dtype
        for index in layers:
            yield from kv_cache_buffers(self.spec.layers[index].mixer, capacity, *dtypes, f"{index}.")

    def part(self, capacity: Capacity) -> Part:
        kv_cache = self.kv_cache(capacity, self.whole.layers)
        return Part(
            name="decoder",
            device=self.device.label,
            device_uuid=self.device.uuid,
            backend=self.execution.label(self.backend),
            runtime_bytes=self.runtime_bytes(capacity),
            weights=self.footprint.weights,
            buffers=(*self.footprint.buffers, *kv_cache, *self.step_buffers(capacity)),
            stage=self.whole,
        )

    def total_bytes(self, capacity: Capacity) -> int:
        """That of its part, quickly: the solver asks for many capacities."""
        dtypes = self.options.dtype, self.options.kv_cache_dtype
        counted = [(buffer, 1) for buffer in self.step_buffers(capacity)]
        for mixer, layers in self.spec.mixers.items():
            counted += ((buffer, layers) for buffer in kv_cache_buffers(mixer, capacity, *dtypes))
        return self.weights_bytes + sum(arena_sizes(counted).values()) + self.runtime_bytes(capacity)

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

    def step_cost(self) -> StepCost:
        footprint = self.footprint
        row, read_bytes = (
            self.layout.row_cost(footprint.kind or footprint.quantization),
            max(1, footprint.read_bytes_per_token),
        )
        return StepCost(
            row=row + (1 - row) * footprint.unshared,
            cached=self.kv_bytes_per_token(windowed=False) / read_bytes,
            windowed=self.kv_bytes_per_token(windowed=True) / read_bytes,
            window_tokens=self.spec.sliding_window,
        )

    def graph_sizes(self, capacity: Capacity) -> tuple[int, ...]:
        """Powers of two: decoding waits on the weights, so a few rows of padding cost little."""
        most = min(capacity.rows, _LARGEST_GRAPH)
        sizes = (*(1 << power for power in range((most - 1).bit_length())), most)
        return sizes if self.options.cuda_graphs else ()

    def transient_bytes(self, capacity: Capacity) -> int:
        """What the backend takes for a moment, during a step."""
        return self.layout.transient_bytes(self.work(capacity))

    def work(self, capacity: Capacity) -> Work:
        return replace(self.footprint.work, tokens=capacity.step_tokens)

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
        activation_dtype = self.layout.activation_dtype(dtype, self.device.kind)
        yield from workspace_buffers(self.spec, self.layout, capacity, work, activation_dtype)
        yield from self.execution.more_buffers(capacity, work, dtype)
        yield from io_buffers(self.spec, capacity, work)
