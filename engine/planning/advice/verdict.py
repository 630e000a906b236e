"""Whether the settings fit, why not, and settings that do."""

from ...errors import DoesNotFit
from ...units import format_size
from ..plan import Plan
from ..problem import Problem
from ..solver import solve
from .certainty import doubt
from .remedies import Remedy, as_asked, find_remedies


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
    device = problem.device
    if remedies:
        lead = "Any one of these makes it fit, cheapest first:" if remedies[1:] else "This makes it fit:"
        fix = "\n".join([lead, *(f"  {remedy.action} ({remedy.cost})" for remedy in remedies)])
    elif device.absent:
        fix = "Choose a smaller model, or a larger GPU."
    elif device.limited_by in ("RAM", device.label):
        could_fit = plan.total_bytes < device.total_bytes
        fix = "Choose a smaller model, or free some memory." if could_fit else "Choose a smaller model."
    else:
        fix = f"Choose a smaller model, or raise {device.limited_by}."
    if unknown := doubt(problem, plan):
        return type(unknown)(unknown.message, fix if remedies else unknown.fix)
    return DoesNotFit(_cause(problem, plan), fix)


def _cause(problem: Problem, plan: Plan) -> str:
    device, limit, budget = problem.device, problem.spec.max_model_len, format_size(problem.budget_bytes)
    where = "on" if device.absent or device.limited_by == device.label else "in"
    free = f"{format_size(device.free_bytes)} free {where} {device.limited_by}"
    if device.limited_by.startswith("ulimit"):
        free += ", once libraries and threads have reserved their address space"
    if device.reserved_bytes:
        free += f", once {format_size(device.reserved_bytes)} is left for other snugllm processes' plans"
    if plan.max_model_len > limit:
        return f"--max-model-len is {plan.max_model_len:,}, but the model's own limit is {limit:,} tokens."
    if problem.budget_bytes > device.free_bytes:
        return f"The budget of {budget} is more than the {free}."
    weights, kv_cache = format_size(plan.weights_bytes), format_size(plan.kv_cache_bytes)
    needs = (
        f"{problem.name} needs {format_size(plan.total_bytes)} for a context of {plan.max_model_len:,} "
        f"tokens ({weights} of weights, {kv_cache} of KV cache)"
    )
    is_set = problem.options.budget_bytes
    room = f"the budget of {budget}" if is_set else f"the {budget} to spare ({free})"
    return f"{needs}, which is {format_size(plan.total_bytes - problem.budget_bytes)} more than {room}."
