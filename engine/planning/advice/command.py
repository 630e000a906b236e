"""Settings that fit, as a command to paste."""

import math
import shlex
from dataclasses import fields, replace

from ....kernels.layouts import round_up
from ...settings import Settings, as_typed, flag, gpu_count
from ...units import MIB
from ..plan import Plan
from ..problem import Problem

_OPTIONS = [field.name for field in fields(Settings)[1:]]


def pinned(asked: Settings, problem: Problem, plan: Plan) -> Settings:
    """The problem's settings, with the context and the budget spelled out in the unit that was asked in."""
    settings = replace(problem.settings, model=problem.name, max_model_len=plan.max_model_len)
    if plan.capacity.stages:  # it takes all that is spare, which one share of several devices cannot say
        used = [each.label for each in (problem.device, *problem.more_gpus) if plan.bytes_on(each.label)]
        names_them = (used[1:] and not gpu_count(settings)) or (
            problem.device.one_of_several and not used[1:]
        )
        return replace(settings, device=",".join(used)) if names_them else settings
    if problem.options.budget_bytes is None and asked.memory_limit is None:
        settings = replace(settings, gpu_memory_utilization=utilization(problem, plan))
    elif problem.options.budget_bytes is None:
        limit_bytes = min(round_up(plan.total_bytes, MIB), problem.device.free_bytes)
        settings = replace(settings, memory_limit=limit_bytes)
    if problem.device.one_of_several:  # the share is of this GPU
        settings = replace(settings, device=problem.device.label)
    return settings


def utilization(problem: Problem, plan: Plan) -> float:
    """The budget as a share: rounded up, to as few digits as stay within the free memory."""
    if problem.settings.gpu_memory_utilization:
        return problem.settings.gpu_memory_utilization
    needed_bytes, device = problem.options.budget_bytes or plan.total_bytes, problem.device
    for digits in range(3, 16):
        share: float = math.ceil(needed_bytes * 10**digits / device.total_bytes) / 10**digits
        if needed_bytes <= int(share * device.total_bytes) <= device.free_bytes:
            break
    return share


def command(purpose: str, settings: Settings) -> str:
    words = (word for name in _OPTIONS for word in as_typed(settings, name))
    return shlex.join(["llm", purpose, str(settings.model), *words])


def difference(asked: Settings, settings: Settings, spelled: Settings) -> str:
    """What `settings` changes, in the values of `spelled`."""
    changed = [name for name in _OPTIONS if getattr(settings, name) != getattr(asked, name)]
    added = shlex.join(word for name in changed for word in as_typed(spelled, name))
    dropped = " or ".join(flag(name) for name in changed if not as_typed(spelled, name))
    return ", ".join(filter(None, (added, dropped and f"no {dropped}")))
