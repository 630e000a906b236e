"""All that a plan depends on: a model, the settings, and the devices with their budgets."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from ...kernels.layouts import Layout
from ..events import Notice
from ..hardware.device import Device, find_disk
from ..home import experts_folder
from ..models.drafting import drafting_of
from ..models.model import Model
from ..models.spec import ModelSpec
from ..settings import Settings, gpu_count
from .backend_selection import layout_of, oldest, on_host, usable_dtypes
from .execution import Execution
from .fallback_execution import EstimateOnly, ThroughTransformers
from .options import PlanOptions, resolve, set_budget_bytes
from .overhead import Overhead, OverheadEstimator
from .parts import DecoderPlanner, DraftPlanner
from .plan import Capacity, Plan
from .pooling import Pooled, PoolingPlanner
from .speed import PROMPT_TOKENS, USUAL_LOCALITY, Speed, StageTimer
from .split import Split
from .whisper_execution import Transcribing

Purpose = Literal["chat", "serve"]
Extra = Literal["vision", "mtp"]  # parts that a plan has only where there is room


@dataclass(frozen=True)
class Problem:
    model: Model
    settings: Settings  # as the user gave them, for advice to change; planning reads `options`
    device: Device  # the decoder's, or that of its first stage on a GPU
    backend: str
    purpose: Purpose
    overhead: Overhead
    notices: tuple[Notice, ...] = ()
    # These three are for a GPU that may share the decoder with others.
    more_gpus: tuple[Device, ...] = ()
    host: Device | None = None
    more_overheads: Mapping[str, Overhead] = field(default_factory=dict)  # those measured at this start
    beside_bytes: int = 0  # of RAM, as in `beside`
    keeps_batch: bool = False  # for advice: `auto` is then the longest context with the usual batch size
    weight_scale: float = 1.0  # to estimate another quantisation by this one; no plan can be made then
    extras: frozenset[Extra] = frozenset()  # that the solver's capacities are to have
    _splits: dict[Capacity, Split] = field(default_factory=dict, init=False, repr=False, compare=False)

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
        gpus = (self.device, *self.more_gpus) if gpu_count(self.settings) else (self.device,)
        return resolve(
            self.settings,
            self.execution,
            replace(self.device, capability=oldest(gpus).capability),
            self.layout,
        )

    @cached_property
    def estimator(self) -> OverheadEstimator:
        return self._estimator(self.device)

    @cached_property
    def decoder(self) -> DecoderPlanner:
        place = (self.device, self.backend, self.layout, self.estimator, self.overhead)
        planner = PoolingPlanner if self.spec.pooling else DecoderPlanner
        return planner(self.execution, self.options, *place, self.weight_scale, self._draft())

    @cached_property
    def decoders(self) -> dict[str, DecoderPlanner]:
        """For each device that may have a stage."""
        decoders = {self.device.label: self.decoder}
        for gpu in self.more_gpus:
            estimator = self._estimator(gpu)
            overhead = self.more_overheads.get(gpu.label) or estimator.expected()
            decoders[gpu.label] = replace(
                self.decoder, device=gpu, estimator=estimator, overhead=overhead, draft=None
            )
        if self.host:
            threads, estimator = self.settings.threads or self.host.cores, self._estimator(self.host)
            options = replace(self.options, cuda_graphs=False, threads=threads)
            place = (self.host, "cpu", layout_of("cpu"), estimator, estimator.beside_gpus(self.beside_bytes))
            decoders["cpu"] = DecoderPlanner(self.execution, options, *place, self.weight_scale)
        return decoders

    @cached_property
    def timers(self) -> dict[str, StageTimer]:
        return self._timers(PROMPT_TOKENS)

    @cached_property
    def devices(self) -> dict[str, Device]:
        """All that may hold a part, by their labels."""
        disk = find_disk(experts_folder()) if self.device.kind == "cpu" and self.offloads else None
        return {each.label: each for each in (self.device, *self.more_gpus, self.host, disk) if each}

    @property
    def device_sets(self) -> list[list[str]]:
        """The devices to try the decoder on, fewest first.

        A GPU that was not asked for is left out if a budget was set, or if it lacks the first one's type.
        """
        gpus = [self.device, *self.more_gpus][: len(self.spec.cuts)]
        if gpu_count(self.settings):
            return [[gpu.label for gpu in gpus]]
        helps = self.options.budget_bytes is None or self.device.absent
        others = [
            gpu.label for gpu in gpus[1:] if helps and self.options.dtype in usable_dtypes(gpu, self.layout)
        ]
        return [[self.device.label, *others[:count]] for count in range(len(others) + 1)]

    @property
    def caches_experts(self) -> bool:
        """Whether the decoder's device can have an expert cache."""
        if self.host:
            return self.layout.expert_home == "cpu" and self.host.can_pin
        return (
            self.layout.expert_home == "disk"
            and not self.execution.estimated
            and self.execution.keeps_kv_cache
        )

    @property
    def offloads(self) -> bool:
        """Whether weights may be kept off the decoder's devices, if they do not fit there."""
        if self.host:
            return self.options.offloads_layers or bool(self.spec.moes and self.options.most_offloaded_bytes)
        return bool(self.options.offloads_layers and self.spec.moes and self.caches_experts)

    @property
    def possible_extras(self) -> list[Extra]:
        """The most wanted first."""
        tower, step = self.model.tower, self.options.max_num_batched_tokens
        sees = tower and "vision" in self.layout.features
        if (
            tower
            and tower.both_ways
            and step
            and step <= tower.tile_tokens + (self.options.max_num_seqs or 1)
        ):
            sees = False
        drafts = (
            self.model.mtp_weights and self.options.draft_tokens and drafting_of(self.settings).allows_mtp
        )
        extras: dict[Extra, object] = {"vision": sees, "mtp": drafts}
        return [extra for extra, is_possible in extras.items() if is_possible]

    @property
    def splits(self) -> bool:
        return self.offloads or len(self.device_sets[-1]) > 1

    @property
    def budget_bytes(self) -> int:
        """On the decoder's device."""
        return self.device.spare_bytes if self.options.budget_bytes is None else self.options.budget_bytes

    @cached_property
    def budgets(self) -> dict[str, int]:
        """For each of `devices`. A budget that was set is that of each GPU."""
        budgets = {label: device.spare_bytes for label, device in self.devices.items()}
        for gpu in self.more_gpus:
            budgets[gpu.label] = set_budget_bytes(self.settings, gpu) or gpu.spare_bytes
        return budgets | {self.device.label: self.budget_bytes}

    def plan(self, capacity: Capacity) -> Plan:
        parts = (
            self.split(capacity).parts(capacity.stages) if capacity.stages else (self.decoder.part(capacity),)
        )
        return self.decoder.plan(capacity, parts)

    def split(self, capacity: Capacity) -> Split:
        """For any stages at that capacity."""
        if (key := replace(capacity, stages=())) not in self._splits:
            self._splits[key] = Split(self.decoders, key)
        return self._splits[key]

    def needs(self, capacity: Capacity) -> dict[str, int]:
        """The bytes that its plan would take on each device, without listing the buffers."""
        if capacity.stages:
            return self.split(capacity).needs(capacity.stages)
        return {self.device.label: self.decoder.total_bytes(capacity)}

    def has_room(self, needs: dict[str, int], context_tokens: int) -> bool:
        return context_tokens <= self.spec.max_model_len and all(
            size_bytes <= self.budgets[device] <= self.devices[device].free_bytes
            for device, size_bytes in needs.items()
        )

    def holds(self, capacity: Capacity) -> bool:
        """Whether its plan would fit."""
        return self.has_room(self.needs(capacity), capacity.context_tokens) and not self.excess_bytes(
            capacity
        )

    def fits(self, plan: Plan) -> bool:
        needs = {each.device: each.total_bytes for each in plan.placements}
        return self.has_room(needs, plan.max_model_len) and not self.excess_bytes(plan.capacity)

    def excess_bytes(self, capacity: Capacity) -> int:
        """Of offloaded weights, beyond --cpu-offload-gb."""
        offloaded_bytes = self.split(capacity).offloaded_bytes(capacity.stages) if capacity.stages else 0
        return max(0, offloaded_bytes - self.options.most_offloaded_bytes)

    def speed(self, capacity: Capacity, locality: float = USUAL_LOCALITY, *, at_end: bool = False) -> Speed:
        """An estimate, after a typical prompt or `at_end` of the context, for a model that we run."""
        stages, tokens = capacity.stages or (self.decoder.whole,), capacity.step_tokens
        timers = self._timers(capacity.context_tokens) if at_end else self.timers
        return Speed.of(
            [cost for each in stages for cost in timers[each.device].costs(each, tokens, locality)]
        )

    def changed(self, **changes: Any) -> "Problem":
        """With the overhead that such a start can expect."""
        problem = replace(self, **changes)
        return replace(problem, overhead=problem.estimator.expected())

    def beside(self, ram_bytes: int) -> "Problem":
        """In a process that also holds this much of something else, such as a screen."""
        resting_bytes = self.overhead.resting_bytes + ram_bytes * self.device.in_ram
        overhead = replace(self.overhead, resting_bytes=resting_bytes)
        return replace(self, overhead=overhead, beside_bytes=ram_bytes)

    def with_devices(self, devices: Mapping[str, Device]) -> "Problem":
        """These replace those of the same labels."""
        device, *more_gpus = (devices.get(each.label, each) for each in (self.device, *self.more_gpus))
        host = self.host and devices.get("cpu", self.host)
        return replace(self, device=device, more_gpus=tuple(more_gpus), host=host)

    def on_host(self) -> "Problem":
        choice = on_host(self.settings)
        return self.changed(device=choice.device, backend=choice.backend, more_gpus=(), host=None)

    def _draft(self) -> DraftPlanner | None:
        if not ((model := self.model.draft) and (own := drafting_of(self.settings).draft)):
            return None
        # On a GPU, a second type would need every kernel to be compiled again.
        dtype = self.options.dtype if self.device.kind != "cpu" else self.settings.dtype
        kept = {name: getattr(self.settings, name) for name in ("kv_cache_dtype", "threads", "enforce_eager")}
        settings, execution = replace(own, dtype=dtype, **kept), execution_of(model)
        options = resolve(settings, execution, self.device, self.layout)
        estimator = replace(self.estimator, model=model, options=options)
        return DraftPlanner(
            execution, options, self.device, self.backend, self.layout, estimator, self.overhead
        )

    def _estimator(self, device: Device) -> OverheadEstimator:
        return OverheadEstimator(self.model, self.options, device, self.backend, self.layout, self.purpose)

    def _timers(self, context_tokens: int) -> dict[str, StageTimer]:
        host = StageTimer(self.decoders["cpu"], None, context_tokens) if self.host else None
        timers = {label: StageTimer(each, host, context_tokens) for label, each in self.decoders.items()}
        return timers | ({"cpu": host} if host else {})


def execution_of(model: Model) -> Execution:
    if model.fallback is None:
        return Pooled(model) if model.spec.pooling else Execution(model)
    kind = ThroughTransformers if model.fallback.through_transformers else EstimateOnly
    return (Transcribing if model.task == "transcribe" else kind)(model, model.fallback)


def pose(model: Model, settings: Settings, purpose: Purpose, *elsewhere: Device) -> Problem:
    """The problem on this machine now, or on the GPUs or the RAM of another."""
    choice = execution_of(model).choose(settings, elsewhere)
    notices = (*choice.notices, *model.checkpoint.notices, *model.notices)
    if settings.trust_remote_code and not model.runs_own_code:
        unused = "--trust-remote-code is not needed: none of it will run."
        notices += (Notice("unused_option", "info", unused),)
    place, unknown = (choice.device, choice.backend, purpose), Overhead(0, measured=False)
    problem = Problem(model, settings, *place, unknown, notices, choice.more_gpus, choice.host)
    if problem.options.offloads_layers and not problem.offloads:
        unused = "--offload has no effect: it needs snugllm's own kernels, and on the CPU a MoE model."
        notices += (Notice("unused_option", "info", unused),)
    return problem.changed(notices=notices)
