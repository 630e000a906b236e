"""Context, concurrency and budget, solved together. A value that the user set is never changed here."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

from ...kernels.layouts import CODE_BITS, DTYPE_BYTES, PAGE_TOKENS, Layout, Work
from ..events import Notice
from ..families.model import Model
from ..families.spec import ModelSpec
from ..families.weights import Weight
from ..settings import Settings
from . import foreign
from .buffers import cache_buffers, largest_work, weight_buffers, workspace_buffers
from .choice import automatic_dtype, checked_types, choose, layout_of, nearest_dtype, on_host, usable_dtypes
from .device import Device
from .exchange import exchange_buffers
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

    model: Model
    settings: Settings
    device: Device
    backend: str
    purpose: Purpose
    share: RuntimeShare
    notices: tuple[Notice, ...] = ()

    @property
    def name(self) -> str:
        return self.model.checkpoint.name

    @property
    def spec(self) -> ModelSpec:
        return self.model.spec

    @cached_property
    def layout(self) -> Layout:
        return foreign.ForeignLayout() if self.model.foreign else layout_of(self.backend)

    @cached_property
    def runtime(self) -> Runtime:
        return Runtime(self.model, self.settings, self.device, self.backend, self.layout, self.purpose)

    @property
    def tiers(self) -> tuple[tuple[int, int, int], ...]:
        return _CPU_TIERS if self.device.kind == "cpu" else _CARD_TIERS

    @property
    def dtype(self) -> str:
        if self.settings.dtype == "auto":
            return automatic_dtype(self.model, self.device, self.layout)
        return nearest_dtype(self.settings.dtype, usable_dtypes(self.device, self.layout))

    @property
    def set_budget_bytes(self) -> int | None:
        if self.settings.gpu_memory_utilization is not None:
            return int(self.settings.gpu_memory_utilization * self.device.total_bytes)
        return self.settings.memory_limit if isinstance(self.settings.memory_limit, int) else None

    @property
    def budget_bytes(self) -> int:
        return self.device.spare_bytes if self.set_budget_bytes is None else self.set_budget_bytes

    @cached_property
    def weights(self) -> tuple[Weight, ...]:
        return self.model.weights(self.settings.quantization)

    @cached_property
    def weight_buffers(self) -> tuple[Buffer, ...]:
        if self.model.foreign:
            return (foreign.weights_buffer(self.model, self.dtype),)
        return tuple(weight_buffers(self.spec, self.weights, self.layout, self.dtype))

    @cached_property
    def _work(self) -> Work:
        return largest_work(self.spec, self.weights, 1)

    def work(self, capacity: Capacity) -> Work:
        return replace(self._work, tokens=capacity.step_tokens)

    def plan(self, capacity: Capacity) -> Plan:
        spec, settings, layout, runtime = self.spec, self.settings, self.layout, self.runtime
        cache_dtype = self.dtype if settings.kv_cache_dtype == "auto" else settings.kv_cache_dtype
        graphs = _graph_sizes(capacity.sequences) if layout.captures and not settings.enforce_eager else ()
        work, kinds = self.work(capacity), {weight.coding.kind for weight in self.weights if weight.coding}

        def cached_bytes(windowed: bool) -> int:
            mixers = (layer.mixer for layer in spec.layers if bool(layer.mixer.window) == windowed)
            return sum(mixer.cached_width for mixer in mixers) * DTYPE_BYTES[cache_dtype]

        beyond_rest = (
            runtime.drift_bytes
            + runtime.allowance_bytes(capacity)
            + layout.transient_bytes(work)
            + (foreign.growth_bytes(self.model, capacity, cache_dtype) if self.model.foreign else 0)
            + (0 if self.share.measured else runtime.estimated_graph_bytes(len(graphs)))
        )
        return Plan(
            model=self.name,
            device=self.device.label,
            device_uuid=self.device.uuid,
            backend=foreign.BACKEND if self.model.foreign else self.backend,
            estimated=self.model.foreign is not None,
            threads=settings.threads or self.device.cores,
            dtype=self.dtype,
            kv_cache_dtype=cache_dtype,
            quantization=min(kinds, default=None, key=lambda kind: (CODE_BITS[kind], kind)),
            kv_bytes_per_token=cached_bytes(windowed=False),
            window_bytes_per_token=cached_bytes(windowed=True),
            runtime_bytes=self.share.resting_bytes + beyond_rest,
            runtime_measured=self.share.measured,
            capacity=capacity,
            graph_sizes=graphs,
            weights=self.weights,
            buffers=(
                *self.weight_buffers,
                *cache_buffers(spec, capacity, cache_dtype),
                *workspace_buffers(
                    spec, layout, capacity, work, layout.activation_dtype(self.dtype, self.device.kind)
                ),
                *exchange_buffers(spec, capacity, work),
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


def pose(model: Model, settings: Settings, purpose: Purpose, elsewhere: Device | None = None) -> Problem:
    """The problem on this machine now, or on a card of another."""
    choice = foreign.choose_for(model, settings, elsewhere) if model.foreign else choose(settings, elsewhere)
    if settings.trust_remote_code and not (model.foreign and model.foreign.own_code):
        unused = Notice("unused_option", "info", "--trust-remote-code is not needed: none of it will run.")
        choice = replace(choice, notices=(*choice.notices, unused))
    formats = {
        weight.coding.kind if weight.coding else "float" for weight in model.weights(settings.quantization)
    }
    choice = checked_types(settings, choice, model, formats)
    unknown = RuntimeShare(0, measured=False)
    return Problem(model, settings, choice.device, choice.backend, purpose, unknown, choice.notices).changed()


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
    capacity = replace(capacity, reuses_pages=problem.settings.enable_prefix_caching)
    if problem.model.foreign:  # whose runner keeps the last sequence by itself
        return problem.plan(replace(capacity, reuses_pages=False))
    return problem.plan(_with_more_cache(problem, capacity))


def _largest(least: int, most: int, holds: Callable[[int], bool]) -> int:
    """The last of `least..most` for which `holds`, or `least` if there is none."""
    if most <= least or holds(most):
        return max(least, most)
    return least + bisect_left(range(least + 1, most), True, key=lambda value: not holds(value))


def _one_sequence(problem: Problem, context: int, usual_sequences: int, usual_step: int) -> Capacity:
    settings = problem.settings
    step = settings.max_num_batched_tokens if isinstance(settings.max_num_batched_tokens, int) else None
    alone = problem.purpose == "chat" or problem.model.foreign
    usual_sequences = 1 if alone else min(usual_sequences, step or usual_sequences)
    sequences = settings.max_num_seqs or usual_sequences
    step, window = step or max(sequences, usual_step), problem.spec.window
    return Capacity(
        context, sequences, step, pages_for(context), int(window > 0), window, problem.spec.short_tokens
    )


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


def _with_more_cache(problem: Problem, least: Capacity) -> Capacity:
    """Windows, where a model has them, may take half of what is to spare."""
    plan, budget_bytes = problem.plan(least), problem.budget_bytes
    page_bytes, unset = plan.kv_bytes_per_token * PAGE_TOKENS, problem.set_budget_bytes is None
    most_pages = min(_CACHED_SEQUENCES[problem.purpose], least.sequences) * least.pages if unset else 1 << 40
    extra_bytes = min(budget_bytes - plan.total_bytes, plan.weights_bytes if unset else budget_bytes)
    capacity = least
    if least.windows:

        def with_windows(count: int) -> Capacity:  # if no layer uses the other pages, they only keep count
            return replace(least, windows=count, pages=least.pages * (1 if page_bytes else count))

        # One more than the sequences keeps the end of a prompt, for a next turn that changes the reply.
        window_bytes = plan.window_bytes_per_token * PAGE_TOKENS * least.pages_per_window
        affordable = 1 + extra_bytes // (2 if page_bytes else 1) // window_bytes
        most = min(affordable, least.sequences + 1, -(-most_pages // least.pages_per_window))
        capacity = with_windows(_largest(1, most, lambda count: problem.within_budget(with_windows(count))))
        extra_bytes -= (capacity.windows - 1) * window_bytes
    if not page_bytes:
        return capacity
    most = min(most_pages, least.pages + extra_bytes // page_bytes)
    pages = _largest(least.pages, most, lambda pages: problem.within_budget(replace(capacity, pages=pages)))
    return replace(capacity, pages=pages)
