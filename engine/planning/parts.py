"""What each part of a plan needs, for a given capacity. Another kind of part goes beside the decoder's."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol
from weakref import WeakKeyDictionary

from ...kernels.layouts import DTYPE_BYTES, Layout, Work
from ..hardware.device import Device
from ..models.model import Model
from ..models.spec import ModelSpec
from .buffers import io_buffers, kv_cache_buffers, state_buffers, workspace_buffers
from .execution import Execution, WeightFootprint
from .options import PlanOptions
from .overhead import Overhead, OverheadEstimator
from .plan import Buffer, Capacity, Part, StepCost, arena_sizes

_LARGEST_GRAPH = 256
# By backend, type and quantisation. Advice solves many problems that differ in none of those.
_FOOTPRINTS: WeakKeyDictionary[Model, dict[tuple[str, str, str | None], WeightFootprint]] = (
    WeakKeyDictionary()
)


class PartPlanner(Protocol):
    @property
    def device(self) -> Device: ...

    def part(self, capacity: Capacity) -> Part: ...

    def total_bytes(self, capacity: Capacity) -> int:
        """That of its part, quickly: the solver asks for many capacities."""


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

    @property
    def _spec(self) -> ModelSpec:
        return self.execution.model.spec

    @cached_property
    def footprint(self) -> WeightFootprint:
        known, options = _FOOTPRINTS.setdefault(self.execution.model, {}), self.options
        if (key := (self.backend, options.dtype, options.quantization)) not in known:
            known[key] = self.execution.footprint(self.layout, options.dtype, options.quantization)
        return known[key]

    def part(self, capacity: Capacity) -> Part:
        dtypes = self.options.dtype, self.options.kv_cache_dtype
        kv_cache = (
            buffer
            for index, layer in enumerate(self._spec.layers)
            for buffer in kv_cache_buffers(layer.mixer, capacity, *dtypes, f"{index}.")
        )
        return Part(
            name="decoder",
            device=self.device.label,
            device_uuid=self.device.uuid,
            backend=self.execution.label(self.backend),
            runtime_bytes=self._runtime_bytes(capacity),
            weights=self.footprint.weights,
            buffers=(*self.footprint.buffers, *kv_cache, *self._step_buffers(capacity)),
        )

    def total_bytes(self, capacity: Capacity) -> int:
        dtypes = self.options.dtype, self.options.kv_cache_dtype
        counted = [(buffer, 1) for buffer in self._step_buffers(capacity)]
        for mixer, layers in self._spec.mixers.items():
            counted += ((buffer, layers) for buffer in kv_cache_buffers(mixer, capacity, *dtypes))
        return self.footprint.size_bytes + sum(arena_sizes(counted).values()) + self._runtime_bytes(capacity)

    def kv_bytes_per_token(self, *, windowed: bool) -> int:
        """Of the sliding-window layers, or of the others."""
        mixers = self._spec.mixers.items()
        width = sum(x.kv_cache_width * layers for x, layers in mixers if bool(x.sliding_window) == windowed)
        return width * DTYPE_BYTES[self.options.kv_cache_dtype]

    def state_bytes_per_sequence(self) -> int:
        return sum(
            buffer.size_bytes * layers
            for mixer, layers in self._spec.mixers.items()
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
            window_tokens=self._spec.sliding_window,
        )

    def graph_sizes(self, capacity: Capacity) -> tuple[int, ...]:
        """Powers of two: decoding waits on the weights, so a few rows of padding cost little."""
        most = min(capacity.rows, _LARGEST_GRAPH)
        sizes = (*(1 << power for power in range((most - 1).bit_length())), most)
        return sizes if self.options.cuda_graphs else ()

    def transient_bytes(self, capacity: Capacity) -> int:
        """What the backend takes for a moment, during a step."""
        return self.layout.transient_bytes(self._work(capacity))

    def _work(self, capacity: Capacity) -> Work:
        return replace(self.footprint.work, tokens=capacity.step_tokens)

    def _runtime_bytes(self, capacity: Capacity) -> int:
        unmeasured_graphs = 0 if self.overhead.measured else len(self.graph_sizes(capacity))
        return (
            self.overhead.resting_bytes
            + self.estimator.drift_bytes
            + self.estimator.allowance_bytes(capacity)
            + self.estimator.estimated_graph_bytes(unmeasured_graphs)
            + self.transient_bytes(capacity)
        )

    def _step_buffers(self, capacity: Capacity) -> Iterator[Buffer]:
        work, dtype = self._work(capacity), self.options.dtype
        activation_dtype = self.layout.activation_dtype(dtype, self.device.kind)
        yield from workspace_buffers(self._spec, self.layout, capacity, work, activation_dtype)
        yield from self.execution.more_buffers(capacity, work, dtype)
        yield from io_buffers(self._spec, capacity, work)
