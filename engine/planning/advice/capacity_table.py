"""What else the budget would allow: context against sequences at once, and the speed of each."""

from bisect import bisect_left
from dataclasses import dataclass, replace

from ..plan import Plan, pages_for
from ..problem import Problem
from ..solver import least_capacity, solve, tiers

MOST_SEQUENCES = 256
_MOST_COLUMNS = 7


@dataclass(frozen=True)
class CapacityOption:
    max_model_len: int
    sequences: int  # each of that whole length
    ceiling_tokens_per_second: float | None  # for one of them, at its end


def capacity_table(problem: Problem, bytes_a_second: int | None) -> list[CapacityOption]:
    """From a short context to the longest that fits. Empty if none does."""
    longest = solve(_with_context(problem, "auto"))
    if longest.total_bytes > min(problem.budget_bytes, problem.device.free_bytes):
        return []
    most, asked = longest.max_model_len, problem.options.max_model_len
    contexts = {1 << power for power in range(10, most.bit_length()) if 1.1 * (1 << power) < most}
    marked = {most, *([asked] if asked and asked < most else [])}
    usual = sorted(contexts - marked)
    while len(usual) + len(marked) > _MOST_COLUMNS:
        usual = usual[1:] if len(usual) + len(marked) < _MOST_COLUMNS + 3 else usual[::2]
    return [_option(_with_context(problem, tokens), bytes_a_second) for tokens in sorted({*usual, *marked})]


def ceiling(plan: Plan, bytes_a_second: int | None) -> float | None:
    """Decoding a token reads the weights that it uses and the sequence's state, once each."""
    return bytes_a_second / (plan.read_bytes_per_token + plan.sequence_bytes) if bytes_a_second else None


def _with_context(problem: Problem, tokens: int | str) -> Problem:
    return replace(problem, settings=replace(problem.settings, max_model_len=tokens))


def _option(problem: Problem, bytes_a_second: int | None) -> CapacityOption:
    one, room_bytes = least_capacity(problem), min(problem.budget_bytes, problem.device.free_bytes)
    plan, options = problem.plan(one), problem.options

    def too_many(count: int) -> bool:
        capacity = replace(
            one,
            sequences=count,
            step_tokens=max(count, options.max_num_batched_tokens or tiers(problem)[0].step_tokens),
            pages=count * pages_for(one.context_tokens),
            windows=count * one.windows,
        )
        return problem.decoder.total_bytes(capacity) > room_bytes

    most = 1 if problem.execution.one_sequence else options.max_num_seqs or MOST_SEQUENCES
    most = min(most, 1 + (room_bytes - problem.decoder.total_bytes(one)) // max(1, plan.sequence_bytes))
    sequences = 1 + bisect_left(range(2, most + 1), True, key=too_many)
    return CapacityOption(plan.max_model_len, sequences, ceiling(plan, bytes_a_second))
