"""Whether a verdict would rest on a guess about the model, rather than on what its files show."""

from ...errors import FitUnknown
from ...units import format_size
from ..plan import Plan
from ..problem import Problem

# Weights that are counted from a config alone may be this many times too large, as when layers share them.
_WORST_OVERESTIMATE = 3


def doubt(problem: Problem, plan: Plan) -> FitUnknown | None:
    """None if the plan decides whether the model fits."""
    fallback, budget_bytes = problem.model.fallback, problem.budget_bytes
    if not fallback or plan.max_model_len > problem.spec.max_model_len:
        return None
    if budget_bytes > problem.device.free_bytes:  # which no model could fit
        return None
    if not fallback.guessed_weights and plan.weights_bytes > budget_bytes:
        return None
    excess_bytes = plan.total_bytes - budget_bytes
    if fallback.guessed_layers:
        cause, fix = fallback.guessed_layers, "Its model card may say how much memory it needs."
    elif fallback.guessed_weights and 0 < excess_bytes < plan.weights_bytes * (1 - 1 / _WORST_OVERESTIMATE):
        cause, fix = "only its tensor headers would show the size of its weights", "Give its hub id."
    else:
        return None
    return FitUnknown(
        f"It is not known whether {problem.name} fits, because {cause}. By a guess it needs "
        f"{format_size(plan.total_bytes)} for a context of {plan.max_model_len:,} tokens, "
        f"and there is room for {format_size(budget_bytes)}.",
        fix,
    )
