"""What else the budget would allow: context against sequences at once, and the speed of each."""

from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import partial

from ..placement import Placer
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
    """From a short context to the longest that fits on one device. Empty if none does."""
    problem = replace(problem, more_gpus=(), host=None)
    problem = replace(problem, settings=replace(problem.settings, offload=None, cpu_offload_gb=None))
    longest = solve(_with_context(problem, "auto"))
    if longest.total_bytes > min(problem.budget_bytes, problem.device.free_bytes):
        return []
    contexts = _contexts(longest.max_model_len, problem.options.max_model_len)
    return [_option(_with_context(problem, tokens), bytes_a_second) for tokens in contexts]


def split_capacity_table(problem: Problem, plan: Plan) -> list[CapacityOption]:
    """For a plan with stages. Its speeds are estimates, and its batch size is kept."""
    devices = [stage.device for stage in plan.capacity.stages if stage.device != "cpu" or not problem.host]
    offloads = bool(plan.parts[-1].weights or len(devices) < len(plan.capacity.stages))

    def placer(tokens: int, sequences: int = 1) -> Placer:
        pages, windows = sequences * pages_for(tokens), sequences * min(1, plan.capacity.windows)
        return Placer(
            problem, devices, replace(plan.capacity, context_tokens=tokens, pages=pages, windows=windows)
        )

    def overflows(tokens: int, sequences: int = 1) -> bool:
        placed = placer(tokens, sequences)
        return not problem.holds(placed.leanest()) if offloads else placed.resident_spare_bytes() < 0

    def option(tokens: int) -> CapacityOption:
        if offloads:
            sequences, fastest = 1, placer(tokens).fastest()
            capacity = fastest[1] if fastest else placer(tokens).leanest()
        else:
            more = range(2, plan.max_num_seqs + 1)
            sequences, capacity = 1 + bisect_left(more, True, key=partial(overflows, tokens)), plan.capacity
        rate = (
            problem.speed(replace(capacity, context_tokens=tokens), at_end=True).decode_tokens_per_second
            if problem.timers[plan.device].rated
            else None
        )
        return CapacityOption(tokens, sequences, rate)

    longer = range(problem.spec.max_model_len, plan.max_model_len, -1024)[::-1]
    most = (plan.max_model_len, *longer)[bisect_left(longer, True, key=overflows)]
    return [*map(option, _contexts(most, plan.max_model_len))]


def _contexts(most: int, asked: int | None) -> list[int]:
    contexts = {1 << power for power in range(10, most.bit_length()) if 1.1 * (1 << power) < most}
    marked = {most, *([asked] if asked and asked < most else [])}
    usual = sorted(contexts - marked)
    while len(usual) + len(marked) > _MOST_COLUMNS:
        usual = usual[1:] if len(usual) + len(marked) < _MOST_COLUMNS + 3 else usual[::2]
    return sorted({*usual, *marked})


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
