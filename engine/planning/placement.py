"""Where each layer and its experts go, for a given capacity: the fastest way that fits, or the leanest.

GPUs take runs of layers in their order. Layers that run on the CPU come before them. The layers whose experts
are offloaded are the first of each stage.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

from .plan import ARENA_ALIGNMENT, Capacity, Stage
from .problem import Problem
from .speed import AMPLE_SHARE, request_seconds


class Placed(NamedTuple):
    seconds: float
    fill: float  # the largest share of a budget. Among equal GPUs, it decides
    stages: tuple[Stage, ...]

    @property
    def rank(self) -> tuple[float, float]:
        return round(self.seconds, 6), self.fill

    def then(self, later: "Placed") -> "Placed":
        return Placed(self.seconds + later.seconds, max(self.fill, later.fill), self.stages + later.stages)


class _Offload(NamedTuple):
    """What the stages that follow the CPU's may offload."""

    embeds: bool = True  # there is no stage on the CPU
    end_layer: int = 0  # the experts of the layers before this
    hands_over: bool = False


class Placer:
    """Each of `devices` gets a stage. They are GPUs, or the CPU alone."""

    def __init__(self, problem: Problem, devices: Sequence[str], capacity: Capacity) -> None:
        self._problem, self._devices, self._capacity = problem, devices, capacity
        self._split, self._budgets = problem.split(capacity), problem.budgets
        self._layers, self._cuts = len(problem.spec.layers), problem.spec.cuts
        self._fastest_from = cache(self._fastest_from)  # type: ignore[method-assign]

    def resident(self) -> Capacity:
        """With nothing offloaded. If it cannot fit, the first GPU is the one that overflows."""
        placed = self._fastest_from(0, 0, _Offload())
        return replace(self._capacity, stages=placed.stages if placed else self._packed(0, _Offload()))

    def resident_spare_bytes(self) -> int:
        """On all the GPUs together, or the worst shortfall, which may be of RAM."""
        spare = self._spare_bytes(self._packed(0, _Offload()))
        least = min(*spare, self._budgets["cpu"] - self._split.beside_bytes(self._devices, hands_over=False))
        return sum(spare) if least >= 0 else least

    def fastest(self) -> tuple[float, Capacity] | None:
        """With the seconds of a typical request."""
        best: Placed | None = None
        for on_cpu in self._cpu_stages():
            head = Placed(sum(map(self._seconds, on_cpu)), 0, on_cpu)
            if best and head.seconds >= best.seconds:
                break
            for hands_over in self._expert_modes():
                if offload := self._most_offload(on_cpu, hands_over):
                    rest = self._fastest_from(0, sum(stage.end_layer for stage in on_cpu), offload)
                    if rest and (not best or head.then(rest).rank < best.rank):
                        best = head.then(rest)
                if best and len(self._devices) > 2:  # trying the CPU's way too would double a long search
                    break
            if best and not self._problem.spec.moes:  # of a dense model, the fewest layers leave the GPUs
                break
        return best and (best.seconds, replace(self._capacity, stages=best.stages))

    def leanest(self) -> Capacity:
        """With the least offloaded that lets the stages fit, or else with the most."""
        options = [replace(self._capacity, stages=self._leanest(mode)) for mode in self._expert_modes()]
        return max(
            options, key=lambda each: (min(0, *self._spare_bytes(each.stages)), self._problem.holds(each))
        )

    def _expert_modes(self) -> list[bool]:
        """Whether offloaded experts run on the CPU, for each way that is open."""
        problem = self._problem
        hands_over = [True] * bool(problem.spec.moes and problem.device.kind != "cpu")
        return [False] * (problem.caches_experts or not problem.spec.moes) + hands_over

    def _cpu_stages(self) -> Iterator[tuple[Stage, ...]]:
        yield ()
        if self._problem.options.offloads_layers and self._split.home == "cpu":
            for end in self._cuts[: len(self._cuts) - len(self._devices) + 1]:
                yield (Stage("cpu", 0, end),)

    def _most_offload(self, on_cpu: tuple[Stage, ...], hands_over: bool) -> _Offload | None:
        """All that the experts' home has room for. None if it has too little even without them."""
        split, first = self._split, sum(stage.end_layer for stage in on_cpu)
        room_bytes = self._budgets[split.home] - split.beside_bytes(self._devices, hands_over=hands_over)
        room_bytes -= sum(split.on("cpu").total_bytes(stage) for stage in on_cpu)
        room_bytes = min(
            room_bytes, self._problem.options.most_offloaded_bytes - split.offloaded_bytes(on_cpu)
        )
        if room_bytes < 0:
            return None
        running = split.running_home_bytes(self._devices[0], hands_over=hands_over)
        end = bisect_right(running, running[first] + room_bytes - room_bytes % ARENA_ALIGNMENT) - 1
        return _Offload(not on_cpu, end if running[-1] else 0, hands_over)

    def _fastest_from(self, index: int, first: int, offload: _Offload) -> Placed | None:
        """For that device and those after it, from that layer on."""
        if index == len(self._devices) - 1:
            return self._fastest_stage(index, first, self._layers, offload)
        options, later = [], offload._replace(embeds=False)
        for end in self._cuts[bisect_right(self._cuts, first) :]:
            if rest := self._fastest_from(index + 1, end, later):
                if not (own := self._fastest_stage(index, first, end, offload)):
                    break
                options.append(own.then(rest))
        return min(options, key=lambda each: each.rank, default=None)

    def _fastest_stage(self, index: int, first: int, end: int, offload: _Offload) -> Placed | None:
        device = self._devices[index]
        planner, budget_bytes = self._split.on(device), self._budgets[device]
        whole = Stage(device, first, end, offload.embeds)
        if (size_bytes := planner.total_bytes(whole)) <= budget_bytes:
            return Placed(self._seconds(whole), size_bytes / budget_bytes, (whole,))

        def stage(offloaded_end: int, slots: int) -> Stage:
            return Stage(device, first, end, offload.embeds, offloaded_end, slots)

        sizes = planner.sizes
        ends = range(bisect_right(sizes.experts, sizes.experts[first]), min(end, offload.end_layer) + 1)
        if offload.hands_over:  # as few as will do
            fewest = bisect_left(ends, True, key=lambda at: planner.total_bytes(stage(at, 0)) <= budget_bytes)
            options = [stage(at, 0) for at in ends[fewest:][:1]]
        else:

            def cached(at: int) -> Stage:
                return stage(at, planner.most_slots(stage(at, 1), budget_bytes))

            def is_ample(at: int) -> bool:
                enough = max(
                    2 * planner.least_slots, AMPLE_SHARE * (sizes.experts[at] - sizes.experts[first])
                )
                return cached(at).expert_slots >= enough

            # A cache of more layers hits more often, unless smaller experts leave its slots part empty.
            if sizes.home_bytes[-1] == sizes.experts[-1] * sizes.slot_bytes or len(self._devices) > 2:
                ends = ends[bisect_left(ends[:-1], True, key=is_ample) :][:1]
            options = [each for each in map(cached, ends) if each.expert_slots >= planner.least_slots]
        timed = (Placed(self._seconds(each), 1, (each,)) for each in options)
        return min(timed, key=lambda each: each.rank, default=None)

    def _seconds(self, stage: Stage) -> float:
        return request_seconds(self._problem.timers[stage.device].costs(stage, self._capacity.step_tokens))

    def _leanest(self, hands_over: bool) -> tuple[Stage, ...]:
        for on_cpu in self._cpu_stages():
            first, offload = sum(stage.end_layer for stage in on_cpu), _Offload(not on_cpu, 0, hands_over)

            def packed(end: int, first: int = first, offload: _Offload = offload) -> tuple[Stage, ...]:
                return self._packed(first, offload._replace(end_layer=end))

            if self._fits(stages := packed(self._layers)):
                stages = packed(
                    bisect_left(range(self._layers), True, key=lambda end: self._fits(packed(end)))
                )
                break
        return on_cpu + stages

    def _packed(self, first: int, offload: _Offload) -> tuple[Stage, ...]:
        """From the last device back, each takes as many layers as it can. The first takes the rest."""
        stages, end, cuts = list[Stage](), self._layers, self._cuts[bisect_left(self._cuts, first) :]
        for index in range(len(self._devices) - 1, 0, -1):
            stages.insert(
                0, self._longest_stage(index, [cut for cut in cuts[index:] if cut < end], end, offload)
            )
            end = stages[0].first_layer
        return (self._least_stage(0, first, end, offload), *stages)

    def _longest_stage(self, index: int, starts: list[int], end: int, offload: _Offload) -> Stage:
        """From the earliest of `starts` that fits, or else from the last."""
        stage = partial(self._least_stage, index, end=end, offload=offload._replace(embeds=False))
        return stage(starts[bisect_left(starts[:-1], True, key=lambda start: self._fits([stage(start)]))])

    def _least_stage(self, index: int, first: int, end: int, offload: _Offload) -> Stage:
        planner, away = self._split.on(self._devices[index]), min(end, offload.end_layer)
        whole = Stage(planner.label, first, end, offload.embeds)
        if planner.sizes.experts[away] <= planner.sizes.experts[first]:
            return whole
        slots = 0 if offload.hands_over else planner.least_slots
        return min(whole, replace(whole, offloaded_end=away, expert_slots=slots), key=planner.total_bytes)

    def _fits(self, stages: Sequence[Stage]) -> bool:
        return min(self._spare_bytes(stages)) >= 0

    def _spare_bytes(self, stages: Sequence[Stage]) -> list[int]:
        return [
            self._budgets[stage.device] - self._split.on(stage.device).total_bytes(stage) for stage in stages
        ]
