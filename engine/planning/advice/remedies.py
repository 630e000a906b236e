"""Remedies: the ways to make a model fit, each planned in full, cheapest for the user first."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

from ...hardware.processes import MemoryHolder
from ...settings import Settings
from ..plan import Plan, pages_for
from ..problem import Problem
from ..solver import best_capacity, could_fit, least_capacity, solve
from .adjustments import (
    COSTS,
    NO_BUDGET,
    Adjustment,
    adjusted,
    adjustment_cost,
    context_cost,
    more_room,
    price,
    smaller_needs,
)
from .command import command, difference, pinned, utilization
from .wording import offloading

_MOST_REMEDIES = 6
_MOST_SOLVED = 12
_WORTHWHILE_GAIN = 1.25  # in context, for giving up something more
_OFFLOAD = {"offload": True, "cpu_offload_gb": None}
_ON_CPU = {"device": "cpu", "backend": "auto", "tensor_parallel_size": None, "pipeline_parallel_size": None}


@dataclass(frozen=True)
class Remedy:
    problem: Problem  # with the context and the budget spelled out
    plan: Plan
    longest_model_len: int
    codes: tuple[str, ...] = ()
    stopped: tuple[MemoryHolder, ...] = ()
    changes: str = ""  # the options that differ from those asked for
    cost: str = ""

    @property
    def settings(self) -> Settings:
        return self.problem.settings

    @property
    def gpu_memory_utilization(self) -> float:
        return utilization(self.problem, self.plan)

    @property
    def command(self) -> str:
        return command(self.problem.purpose, self.settings)

    @property
    def action(self) -> str:
        names = " and ".join(f"{each.name} (process {each.process_id})" for each in self.stopped)
        return ", with ".join(filter(None, (names and f"Stop {names}", self.changes)))


@dataclass(frozen=True)
class _Found:
    cost: float
    adjustments: tuple[Adjustment, ...]
    problem: Problem
    plan: Plan

    @property
    def codes(self) -> set[str]:
        return {adjustment.code for adjustment in self.adjustments}


def as_asked(problem: Problem, plan: Plan) -> Remedy:
    """For a plan that fits."""
    return _remedy(problem, _Found(0, (), problem, plan))


def find_remedies(problem: Problem) -> list[Remedy]:
    found = _search(problem, problem, ())
    if found and found[0].cost <= COSTS["lower_budget"]:  # which gives up nothing
        return [_remedy(problem, found[0])]
    found += _by_more_gpus(problem)
    found = sorted(found + _by_offloading(problem, found), key=lambda each: each.cost)
    if problem.device.kind != "cpu" and not problem.device.absent:
        # A budget that was meant for a GPU says nothing of RAM.
        move = (Adjustment("cpu", NO_BUDGET | _ON_CPU),)
        on_host = _search(problem, adjusted(problem, move).on_host(), move)
        found += [each for each in on_host if "stop_programs" not in each.codes][:1]
    kept: list[_Found] = []
    for each in found:
        if any(_adds_little(each, cheaper) for cheaper in kept):
            continue
        # Changes are combined only to offer something new, if only that no program has to stop.
        news = each.codes.difference(*(cheaper.codes for cheaper in kept))
        if (
            len(each.adjustments) == 1
            or news
            or "offload" in each.codes
            or all("stop_programs" in cheaper.codes - each.codes for cheaper in kept)
        ):
            kept.append(each)
    remedies: dict[str, Remedy] = {}
    for each in kept:  # two budgets come to the same once each is cut down to the need
        if len(remedies) < _MOST_REMEDIES or "offload" in each.codes:
            remedy = _remedy(problem, each)
            remedies.setdefault(remedy.action, remedy)
    return [*remedies.values()]


def _by_more_gpus(problem: Problem) -> list[_Found]:
    """With those that are not used unless they are asked for."""
    labels = [gpu.label for gpu in (problem.device, *problem.more_gpus)]
    if len(problem.device_sets[-1]) >= min(len(labels), len(problem.spec.cuts)):
        return []
    move = (Adjustment("more_gpus", {"device": ",".join(labels)}),)
    return _search(problem, adjusted(problem, move), move)[:1]


def _by_offloading(problem: Problem, others: list[_Found]) -> list[_Found]:
    """The cheapest, and the fastest if that is much faster. Neither may give up all that another does."""
    move = (Adjustment("offload", _OFFLOAD),)
    if (allowed := adjusted(problem, move)).options == problem.options or not allowed.offloads:
        return []
    found = [each for each in _search(problem, allowed, move) if each.plan.capacity.stages]
    if not (found := [each for each in found if not any(other.codes < each.codes for other in others)]):
        return []
    rates = [each.problem.speed(each.plan.capacity).decode_tokens_per_second for each in found]
    return [found[0], *[found[rates.index(max(rates))]] * (max(rates) > 2 * rates[0])]


def _adds_little(remedy: _Found, cheaper: _Found) -> bool:
    """It gives up all that the cheaper one does and more, for hardly more context."""
    same_device = "cpu" not in remedy.codes - cheaper.codes
    gain = remedy.plan.max_model_len / cheaper.plan.max_model_len
    return same_device and cheaper.codes < remedy.codes and gain < _WORTHWHILE_GAIN


def _search(asked: Problem, start: Problem, given: tuple[Adjustment, ...]) -> list[_Found]:
    found: list[_Found] = []
    for adjustments in sorted(
        _sufficient(start), key=lambda adjustments: (adjustment_cost(adjustments), len(adjustments))
    ):
        cost = adjustment_cost(given + adjustments)
        codes = {adjustment.code for adjustment in given + adjustments}
        # More adjustments are worth it only to win back context.
        if any(each.codes <= codes and each.cost <= cost for each in found):
            continue
        problem = adjusted(start, adjustments)
        if problem.fits(plan := solve(problem)):
            found.append(_Found(cost + context_cost(asked, plan), given + adjustments, problem, plan))
        if len(found) == (3 if given or start.splits else _MOST_SOLVED):
            break
    return sorted(found, key=lambda each: each.cost)


def _sufficient(problem: Problem) -> Iterator[tuple[Adjustment, ...]]:
    """What is needed and what there is room for are apart, so few plans answer for every combination."""
    rooms = {adjustments: adjusted(problem, adjustments) for adjustments in more_room(problem)}
    for choice in product(*([None, *group] for group in smaller_needs(problem))):
        adjustments = tuple(filter(None, choice))
        if problem.splits:  # then the needs depend on the room
            yield from (room + adjustments for room in rooms if could_fit(adjusted(rooms[room], adjustments)))
            continue
        least = least_capacity(smaller := adjusted(problem, adjustments))
        needs = smaller.needs(least), least.context_tokens
        yield from (room + adjustments for room, roomier in rooms.items() if roomier.has_room(*needs))


def _remedy(asked: Problem, found: _Found) -> Remedy:
    problem, plan, settings = found.problem, found.plan, found.problem.settings
    unbounded = replace(problem, settings=replace(settings, max_model_len="auto"), keeps_batch=False)
    longest = best_capacity(unbounded).context_tokens
    if "shorter_context" in found.codes:
        tokens = min(plan.max_model_len, asked.options.max_model_len or plan.max_model_len)
        if 1024 < tokens < problem.spec.max_model_len:  # a round figure, which survives a little less memory
            tokens -= tokens % (1024 if tokens > 16_384 else 256)
        problem = replace(problem, settings=replace(settings, max_model_len=tokens))
        plan = solve(problem)
    if (
        found.codes & {"higher_budget", "all_memory"} and not plan.capacity.stages
    ):  # raised no further than one sequence needs
        windows = min(1, plan.capacity.windows)
        one = replace(plan.capacity, pages=pages_for(plan.max_model_len), windows=windows)
        problem = replace(problem, settings=replace(problem.settings, **NO_BUDGET))
        plan = problem.plan(one)
    spelled = replace(problem, settings=pinned(asked.settings, problem, plan))
    plan = solve(spelled)
    prices = [price(adjustment, asked, spelled, plan) for adjustment in found.adjustments]
    if "offload" not in found.codes and plan.parts[-1].weights and plan.capacity.stages:
        prices.append(offloading(spelled, plan))
    if not asked.options.max_model_len:
        prices.append(f"a context of {plan.max_model_len:,}")
    return Remedy(
        problem=spelled,
        plan=plan,
        longest_model_len=max(longest, plan.max_model_len),
        codes=tuple(adjustment.code for adjustment in found.adjustments),
        stopped=tuple(holder for adjustment in found.adjustments for holder in adjustment.stopped),
        changes=difference(asked.settings, settings, spelled.settings),
        cost="; ".join(dict.fromkeys(prices)),
    )
