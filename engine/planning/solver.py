"""Context, concurrency and budget, solved together. A value that the user set is never changed here."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Literal
from weakref import WeakKeyDictionary

from ...kernels.layouts import DTYPE_BYTES, PAGE_TOKENS, Layout, Work
from ..events import Notice
from ..hardware.device import Device
from ..models.model import Model
from ..models.spec import ModelSpec
from ..models.weights import Weight
from ..settings import Settings
from .backend_selection import automatic_dtype, nearest_dtype, on_host, usable_dtypes
from .buffers import cache_buffers, state_buffers, workspace_buffers
from .execution import Execution, WeightFootprint
from .fallback_execution import execution_of
from .io_buffers import io_buffers
from .overhead import Overhead, OverheadEstimator
from .plan import MOST_DRAFT_TOKENS, Buffer, Capacity, Plan, StepCost, arena_sizes, pages_for

Purpose = Literal["chat", "serve"]

_USUAL_CONTEXT = 32_768
_LEAST_CONTEXT = 256
_CACHED_SEQUENCES = {"chat": 1, "serve": 4}
# (sequences, tokens a step, the longest context that is worth giving up the tier above for).
_LEAN_TIERS = ((4, 128, 4096), (1, 32, 2048))
_CPU_TIERS = ((16, 256, 1 << 30), *_LEAN_TIERS)
_GPU_TIERS = ((32, 1024, 1 << 30), (16, 512, 1 << 30), *_LEAN_TIERS)
_MOST_SNAPSHOTS = 3  # for the system prompt, the last turn and the one before it
_LARGEST_GRAPH = 256
# By backend, type and quantisation. Advice solves many problems that differ in none of those.
_FOOTPRINTS: WeakKeyDictionary[Model, dict[tuple[str, str, str | None], WeightFootprint]] = (
    WeakKeyDictionary()
)


@dataclass(frozen=True)
class Problem:
    """All that a plan depends on."""

    model: Model
    settings: Settings
    device: Device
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
    def runtime(self) -> OverheadEstimator:
        return OverheadEstimator(
            self.model, self.settings, self.device, self.backend, self.layout, self.purpose
        )

    @property
    def tiers(self) -> tuple[tuple[int, int, int], ...]:
        return _CPU_TIERS if self.device.kind == "cpu" else _GPU_TIERS

    @cached_property
    def dtype(self) -> str:
        if self.settings.dtype == "auto":
            return automatic_dtype(self.model, self.device, self.layout)
        return nearest_dtype(self.settings.dtype, usable_dtypes(self.device, self.layout))

    @property
    def cache_dtype(self) -> str:
        return self.dtype if self.settings.kv_cache_dtype == "auto" else self.settings.kv_cache_dtype

    @property
    def set_budget_bytes(self) -> int | None:
        if self.settings.gpu_memory_utilization is not None:
            return int(self.settings.gpu_memory_utilization * self.device.total_bytes)
        return self.settings.memory_limit if isinstance(self.settings.memory_limit, int) else None

    @property
    def budget_bytes(self) -> int:
        return self.device.spare_bytes if self.set_budget_bytes is None else self.set_budget_bytes

    @cached_property
    def footprint(self) -> WeightFootprint:
        known, key = (
            _FOOTPRINTS.setdefault(self.model, {}),
            (self.backend, self.dtype, self.settings.quantization),
        )
        if key not in known:
            known[key] = self.execution.footprint(self.layout, self.dtype, self.settings.quantization)
        return known[key]

    @property
    def weights(self) -> tuple[Weight, ...]:
        return self.footprint.weights

    def work(self, capacity: Capacity) -> Work:
        return replace(self.footprint.work, tokens=capacity.step_tokens)

    def cached_bytes_per_token(self, *, windowed: bool) -> int:
        widths = (
            x.kv_cache_width * count
            for x, count in self.spec.mixers.items()
            if bool(x.sliding_window) == windowed
        )
        return sum(widths) * DTYPE_BYTES[self.cache_dtype]

    @cached_property
    def speculates(self) -> bool:
        return self.execution.speculates(self.settings, self.layout)

    def _step_cost(self) -> StepCost:
        footprint = self.footprint
        row, read_bytes = self.layout.row_cost(footprint.quantization), max(1, footprint.read_bytes_per_token)
        return StepCost(
            row=row + (1 - row) * footprint.unshared,
            cached=self.cached_bytes_per_token(windowed=False) / read_bytes,
            windowed=self.cached_bytes_per_token(windowed=True) / read_bytes,
            window_tokens=self.spec.sliding_window,
        )

    def _graphs(self, capacity: Capacity) -> tuple[int, ...]:
        return _graph_sizes(capacity.rows) if self.layout.captures and not self.settings.enforce_eager else ()

    def _runtime_bytes(self, capacity: Capacity, work: Work) -> int:
        return (
            self.overhead.resting_bytes
            + self.runtime.drift_bytes
            + self.runtime.allowance_bytes(capacity)
            + self.layout.transient_bytes(work)
            + (
                0
                if self.overhead.measured
                else self.runtime.estimated_graph_bytes(len(self._graphs(capacity)))
            )
        )

    def _step_buffers(self, capacity: Capacity, work: Work) -> Iterator[Buffer]:
        activation_dtype = self.layout.activation_dtype(self.dtype, self.device.kind)
        yield from workspace_buffers(self.spec, self.layout, capacity, work, activation_dtype)
        yield from self.execution.more_buffers(capacity, work, self.dtype)
        yield from io_buffers(self.spec, capacity, work)

    def plan(self, capacity: Capacity) -> Plan:
        spec, footprint, work = self.spec, self.footprint, self.work(capacity)
        caches = (
            buffer
            for index, layer in enumerate(spec.layers)
            for buffer in cache_buffers(layer.mixer, capacity, self.dtype, self.cache_dtype, f"{index}.")
        )
        return Plan(
            model=self.name,
            device=self.device.label,
            device_uuid=self.device.uuid,
            backend=self.execution.label(self.backend),
            estimated=self.execution.estimated,
            threads=self.settings.threads or self.device.cores,
            dtype=self.dtype,
            kv_cache_dtype=self.cache_dtype,
            quantization=footprint.quantization,
            kv_bytes_per_token=self.cached_bytes_per_token(windowed=False),
            window_bytes_per_token=self.cached_bytes_per_token(windowed=True),
            state_bytes_per_sequence=sum(
                buffer.size_bytes * count
                for mixer, count in spec.mixers.items()
                for buffer in state_buffers(mixer, 1, self.dtype)
            ),
            read_bytes_per_token=footprint.read_bytes_per_token,
            runtime_bytes=self._runtime_bytes(capacity, work),
            runtime_measured=self.overhead.measured,
            capacity=capacity,
            step_cost=self._step_cost(),
            graph_sizes=self._graphs(capacity),
            weights=footprint.weights,
            buffers=(*footprint.buffers, *caches, *self._step_buffers(capacity, work)),
        )

    def total_bytes(self, capacity: Capacity) -> int:
        """That of its plan, without listing the weights or every layer's cache."""
        work = self.work(capacity)
        counted = [(buffer, 1) for buffer in self._step_buffers(capacity, work)]
        for mixer, count in self.spec.mixers.items():
            counted += (
                (part, count) for part in cache_buffers(mixer, capacity, self.dtype, self.cache_dtype)
            )
        return (
            self.footprint.size_bytes
            + sum(arena_sizes(counted).values())
            + self._runtime_bytes(capacity, work)
        )

    def spare_bytes(self, capacity: Capacity) -> int:
        return self.budget_bytes - self.total_bytes(capacity)

    def within_budget(self, capacity: Capacity) -> bool:
        return self.footprint.size_bytes < self.budget_bytes and self.spare_bytes(capacity) >= 0

    def has_room(self, total_bytes: int, context_tokens: int) -> bool:
        return (
            total_bytes <= self.budget_bytes <= self.device.free_bytes
            and context_tokens <= self.spec.max_model_len
        )

    def fits(self, plan: Plan) -> bool:
        return self.has_room(plan.total_bytes, plan.max_model_len)

    def changed(self, **changes: Any) -> "Problem":
        """With the runtime's share that such a start can expect."""
        problem = replace(self, **changes)
        return replace(problem, overhead=problem.runtime.expected())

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
        notices += (
            Notice("unused_option", "info", "--trust-remote-code is not needed: none of it will run."),
        )
    unknown = Overhead(0, measured=False)
    return Problem(model, settings, choice.device, choice.backend, purpose, unknown, notices).changed()


def _graph_sizes(rows: int) -> tuple[int, ...]:
    """Powers of two: decoding waits on the weights, so a few rows of padding cost little."""
    most = min(rows, _LARGEST_GRAPH)
    return (*(1 << power for power in range((most - 1).bit_length())), most)


def least_capacity(problem: Problem) -> Capacity:
    """If this does not fit, nothing under the settings does."""
    asked, (sequences, step, _) = problem.settings.max_model_len, problem.tiers[-1]
    context = asked if isinstance(asked, int) else min(_LEAST_CONTEXT, problem.spec.max_model_len)
    return _one_sequence(problem, context, sequences, step)


def solve(problem: Problem) -> Plan:
    """The best plan under the settings. If none fits, the smallest: ask `problem.fits`."""
    asked = problem.settings.max_model_len
    context = asked if isinstance(asked, int) else _longest_context(problem)
    candidates = [_one_sequence(problem, context, sequences, step) for sequences, step, _ in problem.tiers]
    capacity = next(filter(problem.within_budget, candidates), candidates[-1])
    if problem.execution.one_sequence:
        return problem.plan(replace(capacity, prefix_caching=False))
    capacity = replace(capacity, prefix_caching=problem.settings.enable_prefix_caching)
    return problem.plan(_with_more_cache(problem, _with_more_snapshots(problem, capacity)))


def _largest(least: int, most: int, spare: Callable[[int], int]) -> int:
    """The last of `least..most` that leaves no less than nothing to `spare`, or `least` if there is none.

    What is spare falls nearly in a line, so interpolating takes a few tries. Every third halves the range.
    """
    if most <= least or (lack := -spare(most)) <= 0:
        return max(least, most)
    if (room := spare(least)) < 0:
        return least
    tries = 0
    while most - least > 1:
        tries += 1
        middle = least + max(1, (most - least) * room // (room + lack) if tries % 3 else (most - least) // 2)
        if (left := spare(middle)) >= 0:
            least, room = middle, left
        else:
            most, lack = middle, -left
    return least


def _one_sequence(problem: Problem, context: int, usual_sequences: int, usual_step: int) -> Capacity:
    settings = problem.settings
    step = settings.max_num_batched_tokens if isinstance(settings.max_num_batched_tokens, int) else None
    alone = problem.purpose == "chat" or problem.execution.one_sequence
    usual_sequences = 1 if alone else min(usual_sequences, step or usual_sequences)
    sequences = settings.max_num_seqs or usual_sequences
    step, window = step or max(sequences, usual_step), problem.spec.sliding_window
    reuses = settings.enable_prefix_caching and not problem.execution.one_sequence
    return Capacity(
        context,
        sequences,
        step,
        pages_for(context),
        windows=int(window > 0),
        window_tokens=window,
        short_tokens=problem.spec.short_tokens,
        draft_tokens=min(MOST_DRAFT_TOKENS, step - 1, context - 1) * problem.speculates,
        snapshots=int(reuses) if problem.spec.delta_nets else None,
    )


def _longest_context(problem: Problem) -> int:
    limit = problem.spec.max_model_len
    if problem.settings.max_model_len != "auto":
        limit = min(limit, _USUAL_CONTEXT)

    def tokens(pages: int) -> int:
        return min(pages * PAGE_TOKENS, limit)

    def spare(sequences: int, step: int, pages: int) -> int:
        return problem.spare_bytes(_one_sequence(problem, tokens(pages), sequences, step))

    pages = pages_for(_LEAST_CONTEXT)
    for sequences, step, most in problem.tiers if problem.footprint.size_bytes < problem.budget_bytes else ():
        pages = _largest(pages, pages_for(min(limit, most)), partial(spare, sequences, step))
    return tokens(pages)


def _with_more_snapshots(problem: Problem, least: Capacity) -> Capacity:
    """They may take half of what is to spare."""
    if not least.snapshots:
        return least
    kept_bytes = problem.spare_bytes(least) // 2
    count = _largest(
        1, _MOST_SNAPSHOTS, lambda n: problem.spare_bytes(replace(least, snapshots=n)) - max(0, kept_bytes)
    )
    return replace(least, snapshots=count)


def _with_more_cache(problem: Problem, least: Capacity) -> Capacity:
    """Windows, where a model has them, may take half of what is to spare."""
    page_bytes = problem.cached_bytes_per_token(windowed=False) * PAGE_TOKENS
    unset, extra_bytes = problem.set_budget_bytes is None, problem.spare_bytes(least)
    most_pages = min(_CACHED_SEQUENCES[problem.purpose], least.sequences) * least.pages if unset else 1 << 40
    extra_bytes = min(extra_bytes, problem.footprint.size_bytes) if unset else extra_bytes
    capacity = least
    if window_bytes := problem.cached_bytes_per_token(windowed=True) * PAGE_TOKENS * least.pages_per_window:

        def with_windows(count: int) -> Capacity:  # if no layer uses the other pages, they only keep count
            return replace(least, windows=count, pages=least.pages * (1 if page_bytes else count))

        # One more than the sequences keeps the end of a prompt, for a next turn that changes the reply.
        affordable = 1 + extra_bytes // (2 if page_bytes else 1) // window_bytes
        most = min(affordable, least.sequences + 1, -(-most_pages // least.pages_per_window))
        capacity = with_windows(_largest(1, most, lambda count: problem.spare_bytes(with_windows(count))))
        extra_bytes -= (capacity.windows - 1) * window_bytes
    if not page_bytes:
        return capacity
    most = min(most_pages, least.pages + extra_bytes // page_bytes)
    pages = _largest(least.pages, most, lambda pages: problem.spare_bytes(replace(capacity, pages=pages)))
    return replace(capacity, pages=pages)
