"""Whether the settings fit, why not, and settings that do."""

import math
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import Any

from ...kernels.layouts import round_up
from ..errors import DoesNotFit
from ..families.codings import CONVERSIONS
from ..settings import Settings, flag
from ..units import GIB, MIB, format_size
from .choice import nearest_dtype, usable_dtypes
from .plan import Plan
from .solver import Problem, solve


@dataclass(frozen=True)
class Recommendation:
    plan: Plan  # what the command gives
    gpu_memory_utilization: float
    longest_model_len: int
    command: str  # with the context and the budget spelled out
    changes: str  # only what differs from the settings asked for


def fitting_plan(problem: Problem) -> Plan:
    plan = solve(problem)
    if not problem.fits(plan):
        raise refusal(problem, plan, recommend(problem))
    return plan


def refusal(problem: Problem, plan: Plan, recommendation: Recommendation | None) -> DoesNotFit:
    if recommendation:
        fix = f"It fits {recommendation.changes}."
    elif problem.device.limited_by in ("RAM", problem.device.label):
        fix = "Choose a smaller model, or free some memory."
    else:
        fix = f"Choose a smaller model, or raise {problem.device.limited_by}."
    return DoesNotFit(_cause(problem, plan), fix)


def _cause(problem: Problem, plan: Plan) -> str:
    device, limit, budget = problem.device, problem.spec.max_model_len, format_size(problem.budget_bytes)
    where = "on" if device.limited_by == device.label else "in"
    free = f"{format_size(device.free_bytes)} free {where} {device.limited_by}"
    if device.limited_by.startswith("ulimit"):
        free += ", once libraries and threads have reserved their address space"
    if plan.max_model_len > limit:
        return f"--max-model-len is {plan.max_model_len:,}, but the model's own limit is {limit:,} tokens."
    if problem.budget_bytes > device.free_bytes:
        return f"The budget of {budget} is more than the {free}."
    needs = (
        f"{problem.name} needs {format_size(plan.total_bytes)} for a context of {plan.max_model_len:,} "
        f"tokens ({format_size(plan.weights_bytes)} of weights, {format_size(plan.kv_cache_bytes)} of cache)"
    )
    room = f"the budget of {budget}" if problem.set_budget_bytes else f"the {budget} to spare of the {free}"
    return f"{needs}, which is {format_size(plan.total_bytes - problem.budget_bytes)} more than {room}."


def _alternatives(problem: Problem) -> Iterator[Settings]:
    """The settings asked for, then with more and more given up."""
    no_budget: dict[str, Any] = {"gpu_memory_utilization": None, "memory_limit": None}
    nearly_all = no_budget | {"memory_limit": max(MIB, problem.device.free_bytes * 95 // 100 // MIB * MIB)}
    shorter: dict[str, Any] = {"max_model_len": "auto" if problem.settings.max_model_len else None}
    leaner: dict[str, Any] = {"max_num_seqs": None, "max_num_batched_tokens": None}
    usable = usable_dtypes(problem.device, problem.layout)
    narrower: dict[str, Any] = (
        {"dtype": nearest_dtype("bfloat16", usable)} if problem.dtype == "float32" else {}
    )
    if problem.spec.overflows_float16 and narrower.get("dtype") == "float16":
        narrower = {}
    narrower |= {"kv_cache_dtype": "auto"} if problem.settings.kv_cache_dtype == "float32" else {}
    kinds = [] if problem.model.method else [kind for kind in CONVERSIONS if kind in problem.layout.formats]
    converted = [
        narrower | {"quantization": kind} for kind in kinds if problem.settings.quantization != "int4"
    ]
    for precision in ({}, narrower, *converted):
        held = replace(problem, settings=replace(problem.settings, **precision)).weight_buffers
        if sum(buffer.size_bytes for buffer in held) > problem.device.free_bytes:
            continue
        for budget in ({}, no_budget, nearly_all):
            for sizes in ({}, shorter, leaner, shorter | leaner):
                yield replace(problem.settings, **precision, **budget, **sizes)


def recommend(problem: Problem) -> Recommendation | None:
    for place in _places(problem):
        for settings in dict.fromkeys(_alternatives(place)):
            candidate = replace(place, settings=settings)
            if candidate.fits(plan := solve(candidate)):
                return _spelled_out(problem.settings, candidate, plan)
    return None


def _places(problem: Problem) -> Iterator[Problem]:
    yield problem
    if problem.device.kind != "cpu":
        # A budget that was meant for a card says nothing of RAM.
        no_budget = replace(problem.settings, gpu_memory_utilization=None, memory_limit=None)
        yield replace(problem, settings=replace(no_budget, device="cpu", backend="auto")).on_host()


def _spelled_out(asked: Settings, problem: Problem, plan: Plan) -> Recommendation:
    settings, device = problem.settings, problem.device
    utilization = settings.gpu_memory_utilization or _share_holding(
        problem.set_budget_bytes or plan.total_bytes, device.total_bytes, device.free_bytes
    )
    pinned = replace(settings, model=problem.name, max_model_len=plan.max_model_len)
    if settings.memory_limit is None and asked.memory_limit is None:
        pinned = replace(pinned, gpu_memory_utilization=utilization)
    elif settings.memory_limit is None:  # answer in the unit of the question
        pinned = replace(pinned, memory_limit=round_up(plan.total_bytes, MIB))
    if device.one_of_several:  # the share is of this card
        pinned = replace(pinned, device=device.label)
    longest = solve(replace(problem, settings=replace(settings, max_model_len="auto"))).max_model_len
    names = [field.name for field in fields(Settings)[1:]]
    changed = [name for name in names if getattr(settings, name) != getattr(asked, name)]
    added = " ".join(word for name in changed for word in _option(pinned, name))
    dropped = " and ".join(flag(name) for name in changed if not _option(pinned, name))
    return Recommendation(
        plan=solve(replace(problem, settings=pinned)),
        gpu_memory_utilization=utilization,
        longest_model_len=max(longest, plan.max_model_len),
        command=shlex.join(
            ["llm", problem.purpose, problem.name, *(w for n in names for w in _option(pinned, n))]
        ),
        changes=" and ".join(
            f"{lead} {rest}" for lead, rest in (("with", added), ("without", dropped)) if rest
        ),
    )


def _share_holding(needed_bytes: int, total_bytes: int, free_bytes: int) -> float:
    """Rounded up, to as few digits as stay within the free memory."""
    for digits in range(3, 16):
        share: float = math.ceil(needed_bytes * 10**digits / total_bytes) / 10**digits
        if needed_bytes <= int(share * total_bytes) <= free_bytes:
            break
    return share


def _option(settings: Settings, name: str) -> list[str]:
    """As it would be typed; nothing if it is unset."""
    value = getattr(settings, name)
    if value is None or value == getattr(Settings, name):
        return []
    if name == "memory_limit" and value % MIB == 0:
        value = f"{value // GIB}GiB" if value % GIB == 0 else f"{value // MIB}MiB"
    return [flag(name)] if value is True else [flag(name), str(value)]
