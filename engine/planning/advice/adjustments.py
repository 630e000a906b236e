"""What a user could give up to make a model fit, and what each thing costs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from ...hardware.device import Device
from ...hardware.processes import MemoryHolder, stoppable
from ...settings import DRAFT_SETTINGS, gpu_count
from ...units import MIB, format_size
from ..backend_selection import nearest_dtype, overflows, usable_dtypes
from ..plan import Plan
from ..problem import Problem
from .wording import offloading

# Only the order matters. Halving the context costs 3, which is a little more than 8-bit numbers do.
COSTS = {
    "lower_budget": 0.1,
    "higher_budget": 0.5,
    "narrower": 1.0,
    "more_gpus": 1.2,
    "no_draft": 1.3,
    "smaller_step": 1.5,
    "int8": 2.4,
    "fp8_cache": 2.8,
    "all_memory": 3.5,
    "stop_programs": 4.0,
    "int4": 8.0,
    "offload": 9.0,
    "cpu": 30.0,
}
_HALVING_COST = 3.0
_AMPLE_CONTEXT = 8192  # for a user who named none
_MOST_PROGRAMS = 3
NO_BUDGET: dict[str, Any] = {"gpu_memory_utilization": None, "memory_limit": None}


@dataclass(frozen=True)
class Adjustment:
    code: str
    changes: dict[str, Any] = field(default_factory=dict, hash=False)
    stopped: tuple[MemoryHolder, ...] = ()


def adjusted(problem: Problem, adjustments: tuple[Adjustment, ...]) -> Problem:
    changes = {name: value for adjustment in adjustments for name, value in adjustment.changes.items()}
    device = _without(problem.device, [holder for adjustment in adjustments for holder in adjustment.stopped])
    keeps_batch = problem.keeps_batch or "max_model_len" in changes
    return replace(
        problem, settings=replace(problem.settings, **changes), device=device, keeps_batch=keeps_batch
    )


def _without(device: Device, stopped: list[MemoryHolder]) -> Device:
    freed_bytes = min(sum(each.size_bytes for each in stopped), device.total_bytes - device.free_bytes)
    return replace(
        device, free_bytes=device.free_bytes + freed_bytes, spare_bytes=device.spare_bytes + freed_bytes
    )


def smaller_needs(problem: Problem) -> list[list[Adjustment]]:
    """In groups, of which at most one adjustment each can be made."""
    settings, layout, device = problem.settings, problem.layout, problem.device
    half = nearest_dtype("bfloat16", usable_dtypes(device, layout))
    narrows = problem.options.dtype == "float32" != half and not overflows(
        half, problem.model, device, layout
    )
    narrower: dict[str, Any] = {"dtype": half} if narrows else {}
    weights = [Adjustment("narrower", narrower)] * narrows
    if settings.quantization != "int4":
        kinds = (k for k in problem.model.conversions if k in layout.formats and k != settings.quantization)
        weights += [Adjustment(kind, narrower | {"quantization": kind}) for kind in kinds]
    cache = [Adjustment("narrower", {"kv_cache_dtype": half})] * (
        settings.kv_cache_dtype == "float32" != half
    )
    cache += [Adjustment("fp8_cache", {"kv_cache_dtype": "fp8"})] * (
        layout.fp8_cache and settings.kv_cache_dtype != "fp8"
    )
    step = Adjustment("smaller_step", {"max_num_seqs": None, "max_num_batched_tokens": None})
    return [
        weights,
        cache,
        [Adjustment("shorter_context", {"max_model_len": "auto"})] * bool(problem.options.max_model_len),
        [step] * bool(settings.max_num_seqs or settings.max_num_batched_tokens),
        [Adjustment("no_draft", dict.fromkeys(DRAFT_SETTINGS))] * bool(problem.decoder.draft),
    ]


def more_room(problem: Problem) -> Iterator[tuple[Adjustment, ...]]:
    device, set_bytes = problem.device, problem.options.budget_bytes
    yield ()
    if set_bytes and set_bytes > device.free_bytes:
        yield (Adjustment("lower_budget", NO_BUDGET),)
    elif set_bytes and set_bytes < device.spare_bytes:
        yield (Adjustment("higher_budget", NO_BUDGET),)
    # RAM's other users come and go, where a GPU's hardly do.
    margin_bytes = device.free_bytes // 20 if device.in_ram else 64 * MIB
    most_bytes = min(each.free_bytes * device.total_bytes // each.total_bytes for each in _asked_for(problem))
    if (most_bytes := most_bytes - margin_bytes) > max(device.spare_bytes, device.total_bytes // 100, MIB):
        share = {"gpu_memory_utilization": math.floor(1000 * most_bytes / device.total_bytes) / 1000}
        size = {"memory_limit": most_bytes // MIB * MIB}
        yield (Adjustment("all_memory", NO_BUDGET | (size if problem.settings.memory_limit else share)),)
    programs = stoppable(device)[:_MOST_PROGRAMS]
    # What a program frees is of no use to a budget that is free already, unless that grows too.
    raised = (Adjustment("higher_budget", NO_BUDGET),) * bool(set_bytes and set_bytes <= device.free_bytes)
    for count in range(1, len(programs) + 1):
        yield (Adjustment("stop_programs", stopped=tuple(programs[:count])), *raised)


def _asked_for(problem: Problem) -> list[Device]:
    """The devices that a budget would apply to."""
    return [problem.device, *(problem.more_gpus if gpu_count(problem.settings) else ())]


def adjustment_cost(adjustments: tuple[Adjustment, ...]) -> float:
    return sum(
        COSTS.get(adjustment.code, 0.0) * max(1, len(adjustment.stopped)) for adjustment in adjustments
    )


def wanted_context(asked: Problem) -> int:
    return min(asked.spec.max_model_len, asked.options.max_model_len or _AMPLE_CONTEXT)


def context_cost(asked: Problem, plan: Plan) -> float:
    return _HALVING_COST * max(0.0, math.log2(wanted_context(asked) / plan.max_model_len))


def price(adjustment: Adjustment, asked: Problem, problem: Problem, plan: Plan) -> str:
    """In the user's terms."""
    left = format_size(max(0, problem.device.free_bytes - plan.total_bytes))
    share = plan.max_model_len / wanted_context(asked)
    if adjustment.code == "offload":
        return offloading(problem, plan)
    return {
        "lower_budget": "no loss",
        "higher_budget": f"leaves {left} free",
        "all_memory": f"leaves other programs only {left}",
        "narrower": f"{'16 bits' if 'dtype' in adjustment.changes else 'a 16-bit KV cache'}, hardly any loss",
        "smaller_step": f"{plan.max_num_seqs} at once, {plan.max_num_batched_tokens:,} tokens a step",
        "no_draft": "the same replies, perhaps slower",
        "int8": "8-bit weights, a slight loss of quality",
        "int4": "4-bit weights, a clear loss of quality",
        "fp8_cache": "an 8-bit KV cache, a slight loss of quality",
        "shorter_context": f"{max(0.01, min(share, 0.99)):.0%} of the context"
        if share < 1
        else "the model's own limit",
        "stop_programs": f"frees {format_size(sum(each.size_bytes for each in adjustment.stopped))}",
        "more_gpus": f"split by layers, in {plan.quantization or plan.dtype}",
        "cpu": "much slower",
    }[adjustment.code]
