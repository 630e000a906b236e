"""From a plan to a runner that is known to work and to fit, before any weight is read.

What fails is given up, with a notice, and the plan is made again: first graphs, then the tuned kernels, then
the GPU. What the user asked for by name is never given up; it is refused.
"""

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

from ...kernels.interface import Unavailable, first_line
from ...kernels.self_test import REPORT
from ..errors import BadSetting, DoesNotFit, Unsupported
from ..events import Notice, OnNotice, OnProgress, Progress
from ..hardware.device import free_now
from ..planning.advice.verdict import fitting_plan
from ..planning.backend_selection import REFERENCE_COST, budget_moves
from ..planning.overhead import Overhead
from ..planning.plan import Plan
from ..planning.solver import Problem, solve
from ..runtime.model_runner import ModelRunner, NativeRunner
from ..runtime.profile import Profile, profile, warm_up
from ..runtime.self_test import try_kernels
from ..units import format_size

_Result = TypeVar("_Result")


class Startup:
    def __init__(self, problem: Problem, *, owns_process: bool, remembers: bool = True) -> None:
        """The size of another program's process says nothing of ours, so there the estimate stands."""
        if problem.device.kind != "cpu" and problem.overhead.measured and not problem.fits(solve(problem)):
            # The figure remembered may hold what another program took meanwhile: it must not bar a new one.
            afresh = replace(problem, overhead=problem.runtime.estimated())
            problem = afresh if afresh.fits(solve(afresh)) else problem
        self.problem, self._owns_process, self._remembers = problem, owns_process, remembers
        self.plan = fitting_plan(problem)
        self.measured_runtime_bytes: int | None = None

    def try_device(self, on_progress: OnProgress, on_notice: OnNotice) -> None:
        """Needs no file of the model's, so it comes before a download."""
        self._with_net(lambda: try_kernels(self.problem, self.plan, on_progress), on_notice)

    def open_runner(self, on_progress: OnProgress, on_notice: OnNotice, *, downloaded: bool) -> ModelRunner:
        self._look_again(on_notice)
        # What a download or another tokenizer's libraries left behind says nothing of the next start.
        typical = self.problem.device.kind != "cpu" or not (downloaded or "transformers" in sys.modules)
        attempt = partial(self._attempt, on_progress, on_notice, remember=self._owns_process and typical)
        while (runner := self._with_net(attempt, on_notice)) is None:
            pass
        return runner

    def _look_again(self, on_notice: OnNotice) -> None:
        """A download takes minutes, and what is free now is also what our own use is measured from."""
        device = free_now(self.problem.device)
        self.problem = replace(self.problem, device=device)
        if self.plan.total_bytes > device.free_bytes:
            on_notice(
                Notice("planned_again", "warning", f"Another program has taken memory on {device.label}.")
            )
            self.plan = fitting_plan(self.problem)

    def _attempt(self, on_progress: OnProgress, on_notice: OnNotice, *, remember: bool) -> ModelRunner | None:
        """None if the runtime is larger than planned for, and so the plan has been made again."""
        problem, plan = self.problem, self.plan
        if problem.model.fallback:
            from ..runtime.transformers_runner import TransformersRunner

            return TransformersRunner(problem.model, plan, on_progress)
        on_progress(Progress("Measuring memory"))
        if problem.device.kind == "cpu":
            measured = profile(problem.spec, plan, on_progress)
            if self._owns_process and not self._accept(measured, on_notice, remember):
                plan = self.plan  # measuring again would only find the first attempt's leavings
            return NativeRunner(problem.spec, plan, on_progress)

        # Graphs hold addresses, so here the runner that is measured is the one that is kept.
        runner = NativeRunner(problem.spec, plan, on_progress)
        try:
            self._warm_up(runner, on_notice)
            free_bytes = None if problem.device.unified else runner.backend.free_bytes()
            taken = 0 if free_bytes is None else problem.device.free_bytes - free_bytes - plan.buffer_bytes
            # Less than nothing means that another program let go of memory meanwhile.
            if taken <= 0 or self._accept(Profile(taken, 0), on_notice, remember):
                return runner
        except RuntimeError as error:  # from CUDA or cuBLAS, on sizes that the kernels' check did not have
            runner.close()
            cause = f"A trial step failed on {plan.device} ({first_line(error)})."
            raise Unavailable(cause, REPORT, "backend" if plan.backend == "cuda" else "device") from error
        except BaseException:
            runner.close()
            raise
        runner.close()
        return None

    def _warm_up(self, runner: NativeRunner, on_notice: OnNotice) -> None:
        try:
            warm_up(runner, self.problem.spec, self.plan)
        except Unavailable as failure:
            if failure.part != "graphs":
                raise
            # The same runner goes on: after a failed capture, torch 2.11 may not give its memory back.
            runner.drop_graphs()
            self.problem = _without(failure, self.problem, self.plan, on_notice)
            self.plan = replace(self.plan, graph_sizes=())

    def _accept(self, measured: Profile, on_notice: OnNotice, remember: bool) -> bool:
        runtime, size_bytes = self.problem.runtime, measured.resting_bytes + measured.transient_bytes
        # A GPU keeps a cuBLAS workspace for each attempt, so the next will be larger again by as much.
        growth_bytes = max(0, size_bytes - (self.measured_runtime_bytes or size_bytes))
        self.measured_runtime_bytes, later_bytes = size_bytes, runtime.allowance_bytes(self.plan.capacity)
        if self.problem.device.kind != "cpu":  # where temporaries are gone by the time of measuring
            later_bytes += self.problem.layout.transient_bytes(self.problem.work(self.plan.capacity))
        if remember and self._remembers:
            runtime.remember(measured.resting_bytes)
        if size_bytes + later_bytes <= self.plan.runtime_bytes:
            return True
        larger = f"The runtime measured {format_size(size_bytes)}, which is more than expected."
        on_notice(Notice("planned_again", "warning", larger))
        self._plan_for(replace(self.problem, overhead=Overhead(size_bytes + growth_bytes, measured=True)))
        return False

    def _plan_for(self, problem: Problem) -> None:
        self.problem, self.plan = problem, fitting_plan(problem)

    def _with_net(self, action: Callable[[], _Result], on_notice: OnNotice) -> _Result:
        while True:
            try:
                return action()
            except MemoryError as error:
                raise DoesNotFit(
                    f"Memory ran out on {self.plan.device} while the engine started ({error}).",
                    "Stop another program that is using it, or set a lower --gpu-memory-utilization.",
                ) from None
            except Unavailable as failure:
                self._plan_for(_without(failure, self.problem, self.plan, on_notice))


def _without(failure: Unavailable, problem: Problem, plan: Plan, on_notice: OnNotice) -> Problem:
    settings = problem.settings

    def tell(code: str, consequence: str) -> None:
        on_notice(Notice(code, "warning", f"{failure.cause} {consequence}", failure.fix))

    if failure.part == "graphs" and plan.graph_sizes:
        tell(
            "no_graphs",
            "Each kernel is launched by itself instead, which slows decoding, small models' most.",
        )
        return problem.changed(settings=replace(settings, enforce_eager=True))
    if problem.device.kind != "cuda":
        raise BadSetting(failure.cause, failure.fix)
    if failure.part == "backend" and plan.backend == "cuda":
        if settings.backend != "auto":
            raise Unsupported(failure.cause, f"{failure.fix} Or use --backend reference.")
        tell("slow_back_end", REFERENCE_COST)
        return problem.changed(backend="reference")
    if settings.device != "auto" or (settings.backend != "auto" and "cpu" not in problem.layout.devices):
        raise Unsupported(failure.cause, failure.fix)
    tell("gpu_unusable", f"The model runs on the CPU instead, which is much slower.{budget_moves(settings)}")
    return problem.on_host()
