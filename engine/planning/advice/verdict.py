"""Whether the settings fit, why not, and settings that do."""

import sys

from ...errors import DoesNotFit
from ...hardware.nvml import under_windows
from ...units import format_size
from ..plan import Placement, Plan
from ..problem import Problem
from ..solver import solve
from .certainty import doubt
from .remedies import Remedy, as_asked, find_remedies
from .wording import holdings


def fitting_plan(problem: Problem) -> Plan:
    plan = solve(problem)
    if not problem.fits(plan):
        raise refusal(problem, plan, find_remedies(problem))
    return plan


def recommend(problem: Problem) -> Remedy | None:
    """The settings asked for if they fit, or else the cheapest that do, with nothing stopped."""
    plan = solve(problem)
    return as_asked(problem, plan) if problem.fits(plan) else at_once(find_remedies(problem))


def at_once(remedies: list[Remedy]) -> Remedy | None:
    return next((remedy for remedy in remedies if not remedy.stopped), None)


def refusal(problem: Problem, plan: Plan, remedies: list[Remedy]) -> DoesNotFit:
    device = problem.devices[short_placement(problem, plan).device]
    if remedies:
        lead = "Any one of these makes it fit, cheapest first:" if remedies[1:] else "This makes it fit:"
        fix = "\n".join([lead, *(f"  {remedy.action} ({remedy.cost})" for remedy in remedies)])
    elif device.kind == "disk":
        fix = f"Free some space in {device.name}, or set SNUGLLM_HOME to a folder on a larger disk."
    elif device.absent or device is problem.host:
        fix = f"Choose a smaller model, or {'more RAM' if device.in_ram else 'a larger GPU'}."
    elif device.limited_by in ("RAM", device.label):
        could_fit = plan.total_bytes < device.total_bytes
        fix = "Choose a smaller model, or free some memory." if could_fit else "Choose a smaller model."
    else:
        fix = f"Choose a smaller model, or raise {device.limited_by}."
    if device is problem.host and under_windows() and sys.platform == "linux":
        fix += "\nWSL2 gets half of the RAM, unless `memory=` in .wslconfig gives it more."
    if unknown := doubt(problem, plan):
        return type(unknown)(unknown.message, fix if remedies else unknown.fix)
    return DoesNotFit(_cause(problem, plan), fix)


def short_placement(problem: Problem, plan: Plan) -> Placement:
    """The first that is not within its budget, or else the plan's first."""
    short = (each for each in plan.placements if not problem.has_room({each.device: each.total_bytes}, 0))
    return next(short, plan.placements[0])


def _cause(problem: Problem, plan: Plan) -> str:
    short, limit = short_placement(problem, plan), problem.spec.max_model_len
    device, budget_bytes = problem.devices[short.device], problem.budgets[short.device]
    where, budget = "in" if device.in_ram else "on", format_size(budget_bytes)
    free = f"{format_size(device.free_bytes)} free {where} {device.limited_by}"
    if device.limited_by.startswith("ulimit"):
        free += ", once libraries and threads have reserved their address space"
    if device.reserved_bytes:
        free += f", once {format_size(device.reserved_bytes)} is left for other snugllm processes' plans"
    if plan.max_model_len > limit:
        return f"--max-model-len is {plan.max_model_len:,}, but the model's own limit is {limit:,} tokens."
    if budget_bytes > device.free_bytes:
        return f"The budget of {budget} is more than the {free}."
    if short.total_bytes <= budget_bytes and (excess_bytes := problem.excess_bytes(plan.capacity)):
        needed = format_size(problem.options.most_offloaded_bytes + excess_bytes)
        allowed = f"--cpu-offload-gb {problem.settings.cpu_offload_gb:g}"
        return f"{problem.name} needs {needed} of its weights in RAM, which is more than {allowed} allows."
    weights, kv_cache = format_size(short.weights_bytes), format_size(short.kv_cache_bytes)
    if plan.capacity.stages:
        amount = {"cpu": "of RAM", "disk": "of disk", "cuda": "of VRAM"}.get(
            short.device, f"on {short.device}"
        )
        held = f"{holdings(problem, plan, short.device)}: {weights} of weights"
        purpose = f"{amount} ({held}) for a context of {plan.max_model_len:,} tokens"
    else:
        purpose = (
            f"for a context of {plan.max_model_len:,} tokens ({weights} of weights, {kv_cache} of KV cache)"
        )
    is_set = problem.options.budget_bytes and device.kind == problem.device.kind
    room = f"the budget of {budget}" if is_set else f"the {budget} to spare ({free})"
    over = format_size(short.total_bytes - budget_bytes)
    return (
        f"{problem.name} needs {format_size(short.total_bytes)} {purpose}, which is {over} more than {room}."
    )
