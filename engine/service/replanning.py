"""The plan during a start: it is measured before any weight is read, and made again if it does not hold.

What fails is given up, with a notice: first CUDA graphs or pinned RAM, then the tuned kernels, then the GPU.
What the user asked for by name is never given up; it is refused.
"""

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
from ..planning.plan import Plan, StepCost
from ..planning.problem import Problem
from ..planning.solver import solve
from ..runtime.model_runner import ModelRunner, NativeRunner
from ..runtime.profile import Profile, Runner, measured_step_cost, open_runner, profile, warm_up
from ..runtime.self_test import check_kernels
from ..runtime.tuning import remembered_tuning
from ..units import format_size
from .memory import MemoryUse
from .share import Share
from .turns import turn_for

_Result = TypeVar("_Result")
OnPlan = Callable[[Problem, Plan], None]


class Replanner:
    """Holds the plan in force. `on_plan` hears of each that replaces it."""

    def __init__(
        self, problem: Problem, on_notice: OnNotice, on_plan: OnPlan, share: Share | None = None
    ) -> None:
        if problem.device.kind != "cpu" and problem.overhead.measured and not problem.fits(solve(problem)):
            # The figure remembered may hold what another program took meanwhile: it must not bar a new one.
            afresh = replace(problem, overhead=problem.estimator.estimated())
            problem = afresh if afresh.fits(solve(afresh)) else problem
        self._on_notice, self._on_plan, self._share = on_notice, on_plan, share
        self.problem, self.plan = problem, fitting_plan(problem)
        self._measured: dict[str, Profile] = {}  # by device

    def self_test(self, on_progress: OnProgress) -> None:
        self._with_fallbacks(lambda: check_kernels(self.problem, self.plan, on_progress))

    def look_again(self) -> None:
        """A download takes minutes, and what is free now is also what our own use is measured from."""
        devices = {label: free_now(device) for label, device in self.problem.devices.items()}
        if self._share:
            devices = {label: self._share.widened(each) for label, each in devices.items()}
        self.problem = self.problem.with_devices(devices)
        if short := [
            label for label, device in devices.items() if self.plan.bytes_on(label) > device.free_bytes
        ]:
            taken = f"Another program has taken memory on {short[0]}."
            self._on_notice(Notice("planned_again", "warning", taken))
            self._adopt(self.problem)

    def measured_runner(
        self, on_progress: OnProgress, *, owns_process: bool, remember: bool
    ) -> ModelRunner | Runner:
        """With its buffers allocated and empty. `remember` keeps the overhead for later plans."""
        attempt = partial(self._attempt, on_progress, owns_process, remember)
        while not (runner := self._with_fallbacks(attempt)):
            pass
        return runner

    def step_cost(self, runner: ModelRunner) -> StepCost:
        """For a loaded model. On the CPU, n-grams do with the estimate, which spares a start two steps."""
        plan, on_gpu = self.plan, self.problem.device.kind == "cuda"
        if not (isinstance(runner, NativeRunner) and plan.drafter) or (
            plan.drafter == "ngram" and not on_gpu
        ):
            return plan.step_cost
        with turn_for(plan):
            measured = measured_step_cost(runner, self.problem.spec, plan)
        # On a busy CPU it may be far too high, and then no draft would ever run to correct it.
        return measured if on_gpu else replace(plan.step_cost, row=min(measured.row, plan.step_cost.row))

    def memory_use(self, runner: object) -> dict[str, MemoryUse]:
        """By device, but for the disk."""
        uses = {}
        for each in (each for each in self.plan.placements if each.device != "disk"):
            measured = self._measured.get(each.device)
            use = MemoryUse(
                self.problem.devices[each.device],
                each.buffer_bytes,
                measured.total_bytes if measured else None,
            )
            if isinstance(runner, Runner):
                use = replace(use, plug_in_free_bytes=lambda: runner.backend.free_bytes())
            uses[each.device] = use
        return uses

    def _gpu_overheads(self, runner: Runner) -> dict[str, Profile]:
        for backend in runner.backends.values():
            backend.trim()
        uses = ((device, use) for device, use in self.memory_use(runner).items() if device != "cpu")
        sizes = {device: (use.now_bytes() or 0) - use.buffer_bytes for device, use in uses}
        # Less than nothing means that another program let go of memory meanwhile.
        return {device: Profile(size_bytes, 0) for device, size_bytes in sizes.items() if size_bytes > 0}

    def _adopt(self, problem: Problem, plan: Plan | None = None) -> None:
        self.problem, self.plan = problem, plan or fitting_plan(problem)
        self._on_plan(self.problem, self.plan)

    def _attempt(
        self, on_progress: OnProgress, owns_process: bool, remember: bool
    ) -> ModelRunner | Runner | None:
        """None if the overhead is larger than planned for, and so the plan has been made again."""
        problem, plan = self.problem, self.plan
        if problem.model.fallback:
            from ..runtime.transformers_runner import TransformersRunner

            return TransformersRunner(problem.model, plan, on_progress)
        on_progress(Progress("Measuring memory"))
        if problem.device.kind == "cpu":
            measured = profile(problem.model, plan, on_progress, partial(turn_for, plan))
            if owns_process:  # and once: measuring again would only find what the first attempt left
                self._accept({"cpu": measured}, remember)
            return open_runner(problem.model, self.plan, on_progress)

        # CUDA graphs hold addresses, so here the runner that is measured is the one that is kept.
        runner = open_runner(problem.model, plan, on_progress, remembered_tuning(problem, plan))
        try:
            self._warm_up(runner)
            if self._accept(self._gpu_overheads(runner), remember and not plan.capacity.stages):
                return runner
        except RuntimeError as error:  # from CUDA or cuBLAS, on sizes that the self-test did not have
            runner.close()
            cause = f"A warm-up step failed on {plan.device} ({first_line(error)})."
            raise Unavailable(cause, REPORT, "backend" if plan.backend == "cuda" else "device") from error
        except BaseException:
            runner.close()
            raise
        runner.close()
        return None

    def _warm_up(self, runner: Runner) -> None:
        try:
            warm_up(runner, self.problem.spec, self.plan, partial(turn_for, self.plan))
        except Unavailable as failure:
            if failure.part != "graphs" or not isinstance(runner, NativeRunner):
                raise
            # The same runner goes on: after a failed capture, torch 2.11 may not give its memory back.
            runner.drop_graphs()
            eager = _without(failure, self.problem, self.plan, self._on_notice)
            self._adopt(
                eager,
                replace(
                    self.plan,
                    graph_sizes=(),
                    draft=(draft := self.plan.draft) and replace(draft, graph_sizes=()),
                ),
            )

    def _accept(self, profiles: dict[str, Profile], remember: bool) -> bool:
        problem, capacity, larger = self.problem, self.plan.capacity, dict[str, Overhead]()
        if self._share and (whole := profiles.get("cpu")):
            resting_bytes = max(0, whole.resting_bytes - self._share.others_bytes)
            profiles = {"cpu": replace(whole, resting_bytes=resting_bytes)}
        for device, measured in profiles.items():
            decoder, size_bytes = problem.decoders[device], measured.total_bytes
            # A GPU keeps a cuBLAS workspace for each attempt, so the next will be larger again by as much.
            growth_bytes = max(0, size_bytes - self._measured.get(device, measured).total_bytes)
            self._measured[device], later_bytes = measured, decoder.estimator.allowance_bytes(capacity)
            if device != "cpu":  # where temporaries are gone by the time of measuring
                later_bytes += decoder.transient_bytes(capacity)
            if remember:
                decoder.estimator.remember(measured.resting_bytes)
            if size_bytes + later_bytes > self.plan.placement(device).runtime_bytes:
                larger[device] = Overhead(size_bytes + growth_bytes, measured=True)
                told = f"The runtime measured {format_size(size_bytes)}, which is more than expected."
                self._on_notice(Notice("planned_again", "warning", told))
        if not larger:
            return True
        overhead = larger.pop(problem.device.label, problem.overhead)
        self._adopt(replace(problem, overhead=overhead, more_overheads={**problem.more_overheads, **larger}))
        return False

    def _with_fallbacks(self, action: Callable[[], _Result]) -> _Result:
        while True:
            try:
                return action()
            except MemoryError as error:
                raise DoesNotFit(
                    f"Memory ran out on {self.plan.device} while the engine started ({error}).",
                    "Stop another program that is using it, or set a lower --gpu-memory-utilization.",
                ) from None
            except Unavailable as failure:
                self._adopt(_without(failure, self.problem, self.plan, self._on_notice))


def _without(failure: Unavailable, problem: Problem, plan: Plan, on_notice: OnNotice) -> Problem:
    settings = problem.settings

    def tell(code: str, consequence: str) -> None:
        on_notice(Notice(code, "warning", f"{failure.cause} {consequence}", failure.fix))

    if failure.part == "graphs" and plan.graph_sizes:
        tell("no_graphs", "Each kernel is launched by itself instead, which slows decoding.")
        return problem.changed(settings=replace(settings, enforce_eager=True))
    if problem.device.kind != "cuda":
        raise BadSetting(failure.cause, failure.fix)
    if failure.part == "pinning" and problem.host and problem.host.can_pin:
        tell("no_pinning", "The offloaded experts run on the CPU instead, which slows prompts most.")
        return replace(problem, host=replace(problem.host, can_pin=False))
    if failure.part == "backend" and plan.backend == "cuda":
        if settings.backend != "auto":
            raise Unsupported(failure.cause, f"{failure.fix} Or use --backend reference.")
        tell("slow_back_end", REFERENCE_COST)
        return problem.changed(backend="reference")
    if settings.device != "auto" or (settings.backend != "auto" and "cpu" not in problem.layout.devices):
        raise Unsupported(failure.cause, failure.fix)
    tell("gpu_unusable", f"The model runs on the CPU instead, which is much slower.{budget_moves(settings)}")
    return problem.on_host()
