"""Start-up as `chat` and `serve` show it: choose a model, print its plan, load it, report its memory."""

import atexit
import gc
import sys
from functools import cache

from ..engine.checkpoint.sources.suggestions import DEFAULT_MODELS
from ..engine.errors import DoesNotFit, ModelNotFound
from ..engine.models.model import open_model
from ..engine.planning.advice.wording import drafter_note, holdings, place_name, vision_note
from ..engine.planning.plan import Placement, Plan
from ..engine.planning.problem import Problem, Purpose
from ..engine.service.frontend import Frontend
from ..engine.service.loaded import LoadedModel
from ..engine.service.startup import Listener, Prepared, PreparedGenerator, Process, prepare, prepare_any
from ..engine.settings import Settings
from ..engine.units import format_size
from ..tui.history.last_model import last_model, remember_model
from ..tui.text import counted
from .options import Options
from .terminal import ProgressLine, note, tell


class Launch:
    """Constructing it prints the plan and opens the tokenizer; `load` then reads the weights."""

    def __init__(self, model: str | None, options: Options, purpose: Purpose) -> None:
        self._options, self._purpose, self._progress = options, purpose, ProgressLine()
        self._origin, self._problems = "", list[Problem]()
        # `cache` drops the repeated notices that trying a second default model would give.
        self._listener = Listener(self._progress, cache(tell), self._on_plan)
        with self._progress:
            self._prepared = self._prepare_default() if model is None else self._prepare(model)
        self.model, self.plan = self._prepared.start.model, self._prepared.start.plan

    @property
    def frontend(self) -> Frontend:
        """For `chat`, whose model generates."""
        assert isinstance(self._prepared, PreparedGenerator)
        return self._prepared.frontend

    def load(self, *, remembers: bool = True) -> LoadedModel:
        with self._progress:
            service = self._prepared.load()
        # Start-up's objects live until exit, so the garbage collector need not scan them.
        gc.freeze()
        if "triton" in sys.modules:  # Triton reports frozen objects as leaks at exit
            atexit.register(gc.unfreeze)
        plan = service.plan
        if plan is not self.plan:
            note((f"The plan was made again: {_where(plan, self._problems[-1])}", "yellow"))
            _announce(plan, self._problems[-1])
        for device, memory in service.memory.items():
            if memory.when_full_bytes and memory.runtime_bytes:
                planned, place = (
                    plan.placement(device),
                    f" ({place_name(device)})" * bool(plan.capacity.stages),
                )
                total = f"{format_size(memory.when_full_bytes)} of {format_size(planned.total_bytes)}"
                runtime = f"{format_size(memory.runtime_bytes)} of {format_size(planned.runtime_bytes)}"
                note(f"Measured{place}: {total} planned", (f" (runtime {runtime})", "dim"))
        if remembers and self.model.task == "generate":  # since `chat` would take it next
            remember_model(plan.model)
        return service

    def _prepare(self, model: str) -> Prepared:
        settings, process = Settings(model, **self._options), Process(owned=True)
        if self._purpose == "chat":
            return prepare(settings, self._purpose, self._listener, process)
        return prepare_any(open_model(settings), settings, self._purpose, self._listener, process)

    def _prepare_default(self) -> Prepared:
        if last := last_model():
            self._origin = " (the last used)"
            try:
                return self._prepare(last)
            except ModelNotFound as error:
                example = f"`llm {self._purpose} {DEFAULT_MODELS[0]}`"
                fix = f"That was the last model used; name another, as in {example}."
                raise ModelNotFound(error.message, fix) from None
        try:
            return self._prepare(DEFAULT_MODELS[0])
        except DoesNotFit:
            note(f"{DEFAULT_MODELS[0]} does not fit, so trying a smaller one.")
            return self._prepare(DEFAULT_MODELS[1])

    def _on_plan(self, problem: Problem, plan: Plan) -> None:
        self._problems.append(problem)
        if len(self._problems) == 1:  # if replanning follows, `load` prints the final plan
            note((plan.model, "bold"), f"{self._origin} {_where(plan, problem)}")
            _announce(plan, problem)


def _where(plan: Plan, problem: Problem) -> str:
    used = (problem.devices[part.device] for part in plan.parts if part.backend)
    threads = counted(plan.threads, "CPU thread")
    places = dict.fromkeys(threads if each.kind == "cpu" else f"{each.name} ({each.label})" for each in used)
    backend = f", with the {plan.backend} backend" * (plan.backend != problem.device.kind)
    return f"in {plan.quantization or plan.dtype}, on {' and '.join(places)}{backend}"


def _announce(plan: Plan, problem: Problem) -> None:
    sharing = f"; up to {plan.max_num_seqs} replies share a KV cache of {plan.kv_cache_tokens:,}"
    shares = plan.max_num_seqs > 1 and problem.model.task == "generate"
    context = f"a context of {plan.max_model_len:,} tokens" + sharing * shares
    if not plan.capacity.stages:
        note(
            "Estimate: " if plan.estimated else "Plan: ",
            (format_size(plan.total_bytes), "bold"),
            f" for {context}",
        )
        note((f"  {_sum(plan.placements[0])}", "dim"))
    else:
        note(f"Plan: {context}")
        for each in plan.placements:
            held = f" for {holdings(problem, plan, each.device)}"
            note(f"  {place_name(each.device)}: ", (format_size(each.total_bytes), "bold"), held)
            if each.device != "disk":
                note((f"    {_sum(each)}", "dim"))
    if plan.vision_bytes:
        note((f"  {vision_note(problem, plan)}", "dim"))
    if plan.drafter_bytes:
        note((f"  {drafter_note(plan)}", "dim"))


def _sum(placement: Placement) -> str:
    parts = {
        "weights": placement.weights_bytes,
        "KV cache": placement.kv_cache_bytes,
        "activations": placement.activation_bytes,
        "runtime": placement.runtime_bytes,
    }
    return " + ".join(f"{name} {format_size(size)}" for name, size in parts.items() if size)
