"""All that a plan depends on: a model, the settings, and the devices with their budgets."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

from ...kernels.layouts import Layout
from ..events import Notice
from ..hardware.device import Device
from ..models.model import Model
from ..models.spec import ModelSpec
from ..settings import Settings
from .backend_selection import on_host
from .execution import Execution
from .fallback_execution import execution_of
from .options import PlanOptions, resolve
from .overhead import Overhead, OverheadEstimator
from .parts import DecoderPlanner, PartPlanner
from .plan import Capacity, Plan

Purpose = Literal["chat", "serve"]


@dataclass(frozen=True)
class Problem:
    model: Model
    settings: Settings  # as the user gave them, for advice to change; planning reads `options`
    device: Device  # the decoder's
    backend: str
    purpose: Purpose
    overhead: Overhead
    notices: tuple[Notice, ...] = ()

    @property
    def name(self) -> str:
        return self.model.checkpoint.name

    @property
    def spec(self) -> ModelSpec:
        return self.model.spec

    @cached_property
    def execution(self) -> Execution:
        return execution_of(self.model)

    @cached_property
    def layout(self) -> Layout:
        return self.execution.layout(self.backend)

    @cached_property
    def options(self) -> PlanOptions:
        return resolve(self.settings, self.execution, self.device, self.layout)

    @cached_property
    def estimator(self) -> OverheadEstimator:
        return OverheadEstimator(
            self.model, self.options, self.device, self.backend, self.layout, self.purpose
        )

    @cached_property
    def decoder(self) -> DecoderPlanner:
        place = (self.device, self.backend, self.layout)
        return DecoderPlanner(self.execution, self.options, *place, self.estimator, self.overhead)

    @property
    def planners(self) -> tuple[PartPlanner, ...]:
        """One for each part of the plan, the decoder's first."""
        return (self.decoder,)

    @property
    def budget_bytes(self) -> int:
        """On the decoder's device."""
        return self.device.spare_bytes if self.options.budget_bytes is None else self.options.budget_bytes

    @cached_property
    def budgets(self) -> dict[str, int]:
        """For each device that has a part."""
        spare = {planner.device.label: planner.device.spare_bytes for planner in self.planners}
        return spare | {self.device.label: self.budget_bytes}

    def plan(self, capacity: Capacity) -> Plan:
        decoder, options = self.decoder, self.options
        return Plan(
            model=self.name,
            estimated=self.execution.estimated,
            threads=options.threads,
            dtype=options.dtype,
            kv_cache_dtype=options.kv_cache_dtype,
            quantization=decoder.footprint.quantization,
            kv_bytes_per_token=decoder.kv_bytes_per_token(windowed=False),
            window_bytes_per_token=decoder.kv_bytes_per_token(windowed=True),
            state_bytes_per_sequence=decoder.state_bytes_per_sequence(),
            read_bytes_per_token=decoder.footprint.read_bytes_per_token,
            runtime_measured=self.overhead.measured,
            capacity=capacity,
            step_cost=decoder.step_cost(),
            graph_sizes=decoder.graph_sizes(capacity),
            parts=tuple(planner.part(capacity) for planner in self.planners),
        )

    def needs(self, capacity: Capacity) -> dict[str, int]:
        """The bytes that its plan would take on each device, without listing the buffers."""
        needs = dict.fromkeys(self.budgets, 0)
        for planner in self.planners:
            needs[planner.device.label] += planner.total_bytes(capacity)
        return needs

    def spare_bytes(self, capacity: Capacity) -> int:
        """On the device that has least to spare."""
        return min(self.budgets[device] - size for device, size in self.needs(capacity).items())

    def has_room(self, needs: dict[str, int], context_tokens: int) -> bool:
        return (
            all(needs[device] <= budget for device, budget in self.budgets.items())
            and self.budget_bytes <= self.device.free_bytes
            and context_tokens <= self.spec.max_model_len
        )

    def fits(self, plan: Plan) -> bool:
        return self.has_room({device: plan.bytes_on(device) for device in self.budgets}, plan.max_model_len)

    def changed(self, **changes: Any) -> "Problem":
        """With the overhead that such a start can expect."""
        problem = replace(self, **changes)
        return replace(problem, overhead=problem.estimator.expected())

    def beside(self, ram_bytes: int) -> "Problem":
        """In a process that also holds this much of something else, such as a screen."""
        resting_bytes = self.overhead.resting_bytes + ram_bytes * self.device.in_ram
        return replace(self, overhead=replace(self.overhead, resting_bytes=resting_bytes))

    def on_host(self) -> "Problem":
        choice = on_host(self.settings)
        return self.changed(device=choice.device, backend=choice.backend)


def pose(model: Model, settings: Settings, purpose: Purpose, elsewhere: Device | None = None) -> Problem:
    """The problem on this machine now, or on a GPU of another."""
    choice = execution_of(model).choose(settings, elsewhere)
    notices = (*choice.notices, *model.checkpoint.notices, *model.notices)
    if settings.trust_remote_code and not model.runs_own_code:
        unused = "--trust-remote-code is not needed: none of it will run."
        notices += (Notice("unused_option", "info", unused),)
    unknown = Overhead(0, measured=False)
    return Problem(model, settings, choice.device, choice.backend, purpose, unknown, notices).changed()
