"""What `chat` and `serve` do first: choose the model, announce the plan, load, and report the profile."""

import atexit
import gc
import sys
from functools import cache

from ..engine.checkpoint.sources.suggestions import DEFAULT_MODELS
from ..engine.errors import DoesNotFit, ModelNotFound
from ..engine.models.model import open_model
from ..engine.planning.plan import Plan
from ..engine.planning.solver import Purpose
from ..engine.service.service import Service
from ..engine.settings import Settings
from ..engine.units import format_size
from ..tui.history.last_model import last_model, remember_model
from ..tui.text import counted
from .options import Options
from .terminal import ProgressLine, note, tell


def planned(model: str | None, options: Options, purpose: Purpose) -> Service:
    """Planned and announced, with its tokenizer open but no weight downloaded or read."""

    tell_once = cache(tell)  # a second model is tried on the same machine

    def service_for(name: str) -> Service:
        settings = Settings(name, **options)
        return Service(open_model(settings), settings, purpose, owns_process=True, on_notice=tell_once)

    origin = ""
    if model is not None:
        service = service_for(model)
    elif last := last_model():
        try:
            service, origin = service_for(last), " (the last used)"
        except ModelNotFound as error:
            fix = f"That was the last model used; name another, as in `llm {purpose} {DEFAULT_MODELS[0]}`."
            raise ModelNotFound(error.message, fix) from None
    else:
        try:
            service = service_for(DEFAULT_MODELS[0])
        except DoesNotFit:
            note(f"{DEFAULT_MODELS[0]} does not fit, so trying a smaller one.")
            service = service_for(DEFAULT_MODELS[1])
    note((service.plan.model, "bold"), f"{origin} {_where(service)}")
    _announce(service.plan)
    with ProgressLine() as progress:
        service.open_text(progress)
    return service


def _where(service: Service) -> str:
    plan, device = service.plan, service.startup.problem.device
    place = counted(plan.threads, "CPU thread") if device.kind == "cpu" else f"{device.name} ({device.label})"
    return f"in {plan.quantization or plan.dtype}, on {place}" + f", with the {plan.backend} backend" * (
        plan.backend != device.kind
    )


def _announce(plan: Plan) -> None:
    sharing = f"; up to {plan.max_num_seqs} replies share a cache of {plan.kv_cache_tokens:,}"
    total = format_size(plan.total_bytes)
    note(
        "Estimate: " if plan.estimated else "Plan: ",
        (total, "bold"),
        f" for a context of {plan.max_model_len:,} tokens",
        sharing * (plan.max_num_seqs > 1),
    )
    parts = {
        "weights": plan.weights_bytes,
        "cache": plan.kv_cache_bytes,
        "activations": plan.activation_bytes,
        "runtime": plan.runtime_bytes,
    }
    note(("  " + " + ".join(f"{name} {format_size(size)}" for name, size in parts.items()), "dim"))


def load(service: Service, *, remembers: bool = True) -> None:
    announced = service.plan
    with ProgressLine() as progress:
        service.start(progress)
    # What start-up made never dies, so the collector need not walk it in the middle of replies or at exit.
    gc.freeze()
    if "triton" in sys.modules:  # which reports whatever of its own is left at exit as a leak
        atexit.register(gc.unfreeze)
    plan = service.plan
    if plan is not announced:
        note((f"The plan was made again: {_where(service)}", "yellow"))
        _announce(plan)
    if (runtime := service.startup.measured_runtime_bytes) is not None:
        measured = plan.buffer_bytes + runtime  # as it will be once the cache is full
        note(
            f"Measured: {format_size(measured)} of {format_size(plan.total_bytes)} planned",
            (f" (runtime {format_size(runtime)} of {format_size(plan.runtime_bytes)})", "dim"),
        )
    if remembers:
        remember_model(plan.model)
