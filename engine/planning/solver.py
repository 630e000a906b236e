"""Context, concurrency and budget, solved together. A value that the user set is never changed here."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

from ...kernels.layouts import DTYPE_BYTES, PAGE_TOKENS, Layout
from ..events import Notice
from ..families.model import Model
from ..families.spec import ModelSpec
from ..settings import Settings
from .buffers import cache_buffers, exchange_buffers, largest_work, weight_buffers, workspace_buffers
from .choice import checked_types, choose, layout_of, nearest_dtype, on_host, usable_dtypes
from .device import Device
from .plan import Buffer, Capacity, Plan, pages_for
from .runtime_share import Runtime, RuntimeShare

Purpose = Literal["chat", "serve"]

_USUAL_CONTEXT = 32_768
_LEAST_CONTEXT = 256
_CACHED_SEQUENCES = {"chat": 1, "serve": 4}
# (sequences, tokens a step, the longest context that is worth giving up the tier above for).
_LEAN_TIERS = ((4, 128, 4096), (1, 32, 2048))
_CPU_TIERS = ((16, 256, 1 << 30), *_LEAN_TIERS)
_CARD_TIERS = ((32, 2048, 1 << 30), (16, 512, 1 << 30), *_LEAN_TIERS)
_LARGEST_GRAPH = 256


@dataclass(frozen=True)
class Problem:
    """All that a plan depends on."""

    name: str
    spec: ModelSpec
    stored_dtype: str
    settings: Settings
    device: Device
    backend: str
    purpose: Purpose
    share: RuntimeShare
    notices: tuple[Notice, ...] = ()

    @cached_property
    def layout(self) -> Layout:
        return layout_of(self.backend)

    @cached_property
    def runtime(self) -> Runtime:
        return Runtime(self.spec, self.settings, self.device, self.backend, self.layout, self.purpose)

    @property
    def tiers(self) -> tuple[tuple[int, int, int], ...]:
        return _CPU_TIERS if self.device.kind == "cpu" else _CARD_TIERS

    @property
    def dtype(self) -> str:
        wanted = self.stored_dtype if self.settings.dtype == "auto" else self.settings.dtype
        return nearest_dtype(wanted, usable_dtypes(self.device, self.layout))

    @property
    def set_budget_bytes(self) -> int | None:
        if self.settings.gpu_memory_utilization is not None:
            return int(self.settings.gpu_memory_utilization * self.device.total_bytes)
        return self.settings.memory_limit if isinstance(self.settings.memory_limit, int) else None

    @property
    def budget_bytes(self) -> int:
        return self.device.spare_bytes if self.set_budget_bytes is None else self.set_budget_bytes

    @cached_property
    def _weights(self) -> tuple[Buffer, ...]:
        return tuple(weight_buffers(self.spec, self.layout, self.dtype))

    def plan(self, capacity: Capacity) -> Plan:
        spec, settings, layout, runtime = self.spec, self.settings, self.layout, self.runtime
        cache_dtype = self.dtype if settings.kv_cache_dtype == "auto" else settings.kv_cache_dtype
        graphs = _graph_sizes(capacity.sequences) if layout.captures and not settings.enforce_eager else ()
        beyond_rest = (
            runtime.drift_bytes
            + runtime.allowance_bytes(capacity)
            + layout.transient_bytes(largest_work(spec, capacity))
            + (0 if self.share.measured else runtime.estimated_graph_bytes(len(graphs)))
        )
        return Plan(
            model=self.name,
            device=self.device.label,
            device_uuid=self.device.uuid,
            backend=self.backend,
            threads=settings.threads or self.device.cores,
            dtype=self.dtype,
            kv_cache_dtype=cache_dtype,
            kv_bytes_per_token=sum(2 * layer.mixer.kv_width for layer in spec.layers)
            * DTYPE_BYTES[cache_dtype],
            runtime_bytes=self.share.resting_bytes + beyond_rest,
            runtime_measured=self.share.measured,
            capacity=capacity,
            graph_sizes=graphs,
            buffers=(
                *self._weights,
                *cache_buffers(spec, capacity.pages, cache_dtype),
                *workspace_buffers(
                    spec, layout, capacity, layout.activation_dtype(self.dtype, self.device.kind)
                ),
                *exchange_buffers(spec, capacity),
            ),
        )

    def within_budget(self, capacity: Capacity) -> bool:
        return self.plan(capacity).total_bytes <= self.budget_bytes

    def fits(self, plan: Plan) -> bool:
        return (
            plan.total_bytes <= self.budget_bytes <= self.device.free_bytes
            and plan.max_model_len <= self.spec.max_model_len
        )

    def changed(self, **changes: Any) -> "Problem":
        """With the runtime's share that such a start can expect."""
        problem = replace(self, **changes)
        return replace(problem, share=problem.runtime.expected())

    def on_host(self) -> "Problem":
        choice = on_host(self.settings)
        return self.changed(device=choice.device, backend=choice.backend)


def pose(model: Model, settings: Settings, purpose: Purpose) -> Problem:
    """The problem on this machine, now."""
    choice = checked_types(settings, choose(settings), model.stored_dtype, model.weight_format)
    described = (model.checkpoint.name, model.spec, model.stored_dtype)
    unknown = RuntimeShare(0, measured=False)
    return Problem(
        *described, settings, choice.device, choice.backend, purpose, unknown, choice.notices
    ).changed()


def _graph_sizes(sequences: int) -> tuple[int, ...]:
    """Powers of two: decoding waits on the weights, so a few rows of padding cost little."""
    most = min(sequences, _LARGEST_GRAPH)
    return (*(1 << power for power in range((most - 1).bit_length())), most)


def solve(problem: Problem) -> Plan:
    """The best plan under the settings. If none fits, the smallest: ask `problem.fits`."""
    asked = problem.settings.max_model_len
    context = asked if isinstance(asked, int) else _longest_context(problem)
    candidates = [_one_sequence(problem, context, sequences, step) for sequences, step, _ in problem.tiers]
    capacity = next(filter(problem.within_budget, candidates), candidates[-1])
    return problem.plan(replace(capacity, pages=_cache_pages(problem, capacity)))


def _largest(least: int, most: int, holds: Callable[[int], bool]) -> int:
    """The last of `least..most` for which `holds`, or `least` if there is none."""
    if most <= least or holds(most):
        return max(least, most)
    return least + bisect_left(range(least + 1, most), True, key=lambda value: not holds(value))


def _one_sequence(problem: Problem, context: int, usual_sequences: int, usual_step: int) -> Capacity:
    settings = problem.settings
    step = settings.max_num_batched_tokens if isinstance(settings.max_num_batched_tokens, int) else None
    usual_sequences = 1 if problem.purpose == "chat" else min(usual_sequences, step or usual_sequences)
    sequences = settings.max_num_seqs or usual_sequences
    return Capacity(context, sequences, step or max(sequences, usual_step), pages_for(context))


def _longest_context(problem: Problem) -> int:
    limit = problem.spec.max_model_len
    if problem.settings.max_model_len != "auto":
        limit = min(limit, _USUAL_CONTEXT)

    def longest(sequences: int, step: int, most: int) -> int:
        def tokens(pages: int) -> int:
            return min(pages * PAGE_TOKENS, limit)

        def holds(pages: int) -> bool:
            return problem.within_budget(_one_sequence(problem, tokens(pages), sequences, step))

        return tokens(_largest(pages_for(_LEAST_CONTEXT), pages_for(min(limit, most)), holds))

    return max(longest(*tier) for tier in problem.tiers)


def _cache_pages(problem: Problem, capacity: Capacity) -> int:
    plan = problem.plan(capacity)
    page_bytes = plan.kv_bytes_per_token * PAGE_TOKENS
    if problem.set_budget_bytes is None:
        others = min(_CACHED_SEQUENCES[problem.purpose], capacity.sequences) - 1
        most = capacity.pages + min(others * capacity.pages, plan.weights_bytes // page_bytes)
    else:
        most = problem.budget_bytes // page_bytes
    return _largest(capacity.pages, most, lambda pages: problem.within_budget(replace(capacity, pages=pages)))
