"""Tuning a backend's kernels for one GPU, and remembering the winners. They never change a plan."""

import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...kernels.child_process import ChildProcess
from ...kernels.self_test import TuningRequest
from ..events import OnProgress, Progress
from ..hardware.device import Device
from ..home import note_path, recall, remember
from ..installation import source_digest
from ..planning.overhead import gpu_versions
from ..planning.plan import Part, Plan
from ..planning.problem import Problem
from ..units import MIB
from .self_test import self_test_for

_TRYING_SECONDS, _MOST_SECONDS = 80, 100  # for all the GPUs together
_MOST_CONTEXT, _MOST_COPIED_BYTES = 4096, 256 * MIB


@dataclass(frozen=True)
class TunedKernel:
    label: str
    usual_seconds: float
    seconds: float
    read_bytes: int


@dataclass(frozen=True)
class TunedGpu:
    device: str
    bytes_a_second: float | None  # of a copy, counting reads and writes
    kernels: tuple[TunedKernel, ...]
    left_out: str  # why some kernels were not tried, if so


def _note(problem: Problem, device: Device) -> Path:
    types = (problem.options.dtype, problem.options.kv_cache_dtype)
    return note_path("tuning", problem.backend, gpu_versions(device), types, source_digest("kernels"))


def _tuned_parts(problem: Problem, plan: Plan) -> list[Part]:
    return [part for part in plan.parts if problem.layout.tuning_module and part.backend == problem.backend]


def remembered_tuning(problem: Problem, plan: Plan) -> dict[str, dict[str, Any]]:
    """By device."""
    return {
        part.device: recall(_note(problem, problem.devices[part.device]))
        for part in _tuned_parts(problem, plan)
    }


def tune(problem: Problem, plan: Plan, on_progress: OnProgress) -> list[TunedGpu]:
    parts = _tuned_parts(problem, plan)
    return [_tune(problem, plan, part, 1 / len(parts), on_progress) for part in parts]


def _tune(problem: Problem, plan: Plan, part: Part, time_share: float, on_progress: OnProgress) -> TunedGpu:
    def show(facts: dict[str, Any]) -> None:
        done = f": {len(facts.get('kernels', ()))} of {facts['count']}" if "count" in facts else ""
        on_progress(Progress(f"Tuning kernels on {part.device}{done}"))  # a log would leave a detail out

    context, shapes = min(plan.max_model_len, _MOST_CONTEXT), self_test_for(problem.spec, plan, part)
    sizes = (
        min(plan.max_num_batched_tokens, context),
        context,
        min(_MOST_COPIED_BYTES, part.arena_bytes["weights"]),
    )
    request = pickle.dumps(TuningRequest(shapes, *sizes, _TRYING_SECONDS * time_share)).hex()
    outcome = ChildProcess(
        problem.layout.tuning_module, request, most_seconds=_MOST_SECONDS * time_share
    ).follow(show)
    show(outcome.facts)
    found, note = outcome.facts.get("kernels", []), _note(problem, problem.devices[part.device])
    # Decoding comes first, and keeps its winner if a short prefill has the same key.
    remember(note, recall(note) | {each.pop("key"): each.pop("variation") for each in reversed(found)})
    left_out = "the time ran out" * (len(found) < outcome.facts.get("count", 0))
    left_out = left_out if outcome.facts.get("finished") else f"the tuner {outcome.failure}"
    kernels = tuple(TunedKernel(**each) for each in found)
    return TunedGpu(part.device, outcome.facts.get("bytes_a_second"), kernels, left_out)
