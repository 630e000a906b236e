"""Several models in one process and one budget.

Each keeps a plan of its own, made as if it were alone in the room that is left for it. Every such plan counts
the process and the CUDA context, and the joint total counts them once.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from ..hardware.device import Device
from .plan import Plan
from .problem import Problem
from .solver import solve

Sizes = Mapping[str, int]  # bytes, by device


@dataclass(frozen=True)
class Footprint:
    own: Sizes = field(default_factory=dict)
    shared: Sizes = field(default_factory=dict)  # the process, or the CUDA context

    @classmethod
    def of(cls, problem: Problem, plan: Plan) -> "Footprint":
        sizes = process_bytes(problem)
        shared = {each.device: min(each.runtime_bytes, sizes.get(each.device, 0)) for each in plan.placements}
        return cls({each.device: each.total_bytes - shared[each.device] for each in plan.placements}, shared)

    def bytes_on(self, device: str) -> int:
        return self.own.get(device, 0) + self.shared.get(device, 0)

    def within(self, budgets: Sizes) -> bool:
        """Only the devices in `budgets` are looked at."""
        return all(self.bytes_on(device) <= budget for device, budget in budgets.items())


def combined(footprints: Iterable[Footprint]) -> Footprint:
    own, shared = dict[str, int](), dict[str, int]()
    for each in footprints:
        own |= {device: own.get(device, 0) + size for device, size in each.own.items()}
        shared |= {device: max(shared.get(device, 0), size) for device, size in each.shared.items()}
    return Footprint(own, shared)


def process_bytes(problem: Problem) -> dict[str, int]:
    """The part of a plan's overhead that does not grow with the number of models."""
    return {
        label: replace(problem.estimator, device=device).process_bytes(beside_gpus=device is problem.host)
        for label, device in problem.devices.items()
        if device.kind != "disk"
    }


def room_beside(others: Footprint, problem: Problem, budgets: Sizes) -> dict[str, int]:
    """What the problem's own plan may total."""
    shared = process_bytes(problem)
    return {
        device: budgets[device] - max(0, others.bytes_on(device) - min(overlap, others.shared.get(device, 0)))
        for device in problem.devices
        for overlap in [shared.get(device, 0)]
    }


def confined(problem: Problem, room: Sizes) -> Problem:
    """With the overhead estimated: one that was measured alone cannot be split into its own and shared."""
    devices = {
        label: replace(device, spare_bytes=(size := max(0, room.get(label, 0))), free_bytes=size)
        for label, device in problem.devices.items()
    }
    gpus = {gpu.label: replace(problem.estimator, device=gpu).estimated() for gpu in problem.more_gpus}
    return replace(problem.with_devices(devices), overhead=problem.estimator.estimated(), more_overheads=gpus)


@dataclass(frozen=True)
class JointPlan:
    problems: tuple[Problem, ...]  # each confined to its share
    plans: tuple[Plan, ...]
    budgets: Sizes
    device: Device  # the first model's, as it really is

    @cached_property
    def footprints(self) -> tuple[Footprint, ...]:
        return tuple(map(Footprint.of, self.problems, self.plans))

    @cached_property
    def total(self) -> Footprint:
        return combined(self.footprints)

    @property
    def fits(self) -> bool:
        return self.total.within(self.budgets) and all(map(Problem.fits, self.problems, self.plans))


def solve_together(problems: Sequence[Problem], budgets: Sizes) -> JointPlan:
    """The best plans that fit together. If none do, the smallest: ask `fits`.

    Each model gets the least that it can run in, and then the same fraction of what more it would take alone.
    """
    if (alone := _each_in(problems, budgets, budgets)).fits:
        return alone
    least = _each_in(problems, {}, budgets)
    attempts = (_in_turn(problems, budgets, kept) for kept in _reserves(alone, least))
    return next((attempt for attempt in attempts if attempt.fits), least)


def _each_in(problems: Sequence[Problem], room: Sizes, budgets: Sizes) -> JointPlan:
    each = tuple(confined(problem, room) for problem in problems)
    return JointPlan(each, tuple(map(solve, each)), budgets, problems[0].device)


def _reserves(alone: JointPlan, least: JointPlan) -> Iterator[Sequence[Footprint]]:
    """What to keep for each model while those before it are solved. The fairest comes first."""
    spare = {
        device: max(0, budget - least.total.bytes_on(device)) for device, budget in alone.budgets.items()
    }
    wishes = [
        {device: max(0, wanted.own.get(device, 0) - needed.own.get(device, 0)) for device in spare}
        for wanted, needed in zip(alone.footprints, least.footprints, strict=True)
    ]
    wished = {device: max(1, spare[device], sum(wish[device] for wish in wishes)) for device in spare}
    yield [
        combined(
            [needed, Footprint({device: wish[device] * spare[device] // wished[device] for device in spare})]
        )
        for needed, wish in zip(least.footprints, wishes, strict=True)
    ]
    yield least.footprints
    # The smallest plan of a model that can be split spreads over devices that it may not need.
    yield [Footprint()] * len(wishes)


def _in_turn(problems: Sequence[Problem], budgets: Sizes, kept: Sequence[Footprint]) -> JointPlan:
    shares, plans, footprints = list[Problem](), list[Plan](), list(kept)
    for index, problem in enumerate(problems):
        others = combined(each for at, each in enumerate(footprints) if at != index)
        shares.append(share := confined(problem, room_beside(others, problem, budgets)))
        plans.append(solve(share))
        footprints[index] = Footprint.of(share, plans[-1])
    return JointPlan(tuple(shares), tuple(plans), budgets, problems[0].device)
