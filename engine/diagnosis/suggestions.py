"""What to run on a machine: the catalogue's models, each put through the planner. Nothing is downloaded."""

import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice
from pathlib import Path

from ...kernels.layouts import DTYPE_BYTES
from ..checkpoint.block_types import BY_NAME
from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.config import Config
from ..checkpoint.formats.hugging_face import HF
from ..checkpoint.formats.selection import Selection
from ..checkpoint.sources.source import Folder
from ..hardware.bandwidth import known_bytes_a_second
from ..hardware.device import Device
from ..models.model import Model, model_of
from ..models.tasks import Task
from ..models.weights import Weight
from ..planning.advice.wording import place_name
from ..planning.plan import Capacity
from ..planning.problem import Problem, pose
from ..planning.solver import USEFUL_CONTEXT, best_capacity
from ..settings import Settings
from .catalogue import CATALOGUE, Build, Entry, Use

_LEAST_CONTEXT: dict[Use, int] = {"chat": USEFUL_CONTEXT, "coding": 32_768}  # an agent's prompts are long
# Estimated tokens a second. A model must reach the first, and is given more bits only if it keeps the second.
_USABLE_RATE, _AMPLE_RATE = 10, 30
_WORTHWHILE_SPEEDUP = 1.5  # for a second, less capable model
_MARGIN = 1.02  # for the backend's padding, which only a file's header would show


@dataclass(frozen=True)
class Suggestion:
    name: str
    use: Use
    task: Task
    quantization: str
    download_bytes: int
    placement: str
    max_model_len: int
    ceiling_tokens_per_second: float | None  # for one reply, at the end of that context
    command: str


@dataclass(frozen=True)
class _Fit:
    entry: Entry
    build: Build
    problem: Problem
    capacity: Capacity

    @property
    def rate(self) -> float:
        return self.problem.speed(self.capacity).decode_tokens_per_second

    @property
    def offloads(self) -> bool:
        return any(stage.offloaded for stage in self.capacity.stages)


_Fitter = Callable[[Entry, Build], _Fit | None]


def suggest(
    elsewhere: Sequence[Device] = (),
    uses: Sequence[Use] = ("chat", "coding", "retrieval"),
    adjusted: Callable[[Problem], Problem] = lambda problem: problem,
) -> list[Suggestion]:
    """For each use, the most capable model that is fast enough, and any that is much faster."""

    def posed(model: Model) -> Problem:
        return adjusted(pose(model, Settings(model.checkpoint.name), "serve", *elsewhere))

    fit = cache(lambda entry, build: _fit(entry, build, posed))
    suggestions = list[Suggestion]()
    for use in uses:
        if use == "retrieval":
            suggestions += (*_poolers("embed", posed), *_poolers("score", posed))
        else:
            suggestions += (_suggestion(each, use) for each in _chosen(use, fit))
    return suggestions


def _poolers(task: Task, posed: Callable[[Model], Problem]) -> Iterator[Suggestion]:
    """The best that fits as it is stored. A CPU is slow to index with that, so it is offered the rest too."""
    for entry in (each for each in CATALOGUE if each.task == task):
        problem, name = posed(catalogue_model(entry)), entry.repository
        if problem.holds(capacity := best_capacity(problem)):
            size_bytes = problem.model.parameters * DTYPE_BYTES[problem.model.stored_dtype]
            facts = (
                problem.options.dtype,
                size_bytes,
                _placement(problem, capacity),
                capacity.context_tokens,
            )
            yield Suggestion(name, "retrieval", task, *facts, None, f"llm serve {name}")
            if problem.device.kind != "cpu":
                return


def _chosen(use: Use, fit: _Fitter) -> list[_Fit]:
    entries, slow = (entry for entry in CATALOGUE if use in entry.uses), []
    for first in filter(None, (_best_build(entry, use, fit, _AMPLE_RATE) for entry in entries)):
        if first.rate >= _USABLE_RATE:
            wanted = _WORTHWHILE_SPEEDUP * first.rate
            others = (_best_build(entry, use, fit, max(wanted, _AMPLE_RATE)) for entry in entries)
            return [first, *islice((each for each in others if each and each.rate >= wanted), 1)]
        slow.append(first)
    return sorted(slow, key=lambda each: -each.rate)[:1]


def _best_build(entry: Entry, use: Use, fit: _Fitter, least_rate: float) -> _Fit | None:
    """The smallest, or a larger one that keeps `least_rate` and needs no offloading."""
    best = None
    for found in (fit(entry, build) for build in reversed(entry.builds)):
        if not found or found.capacity.context_tokens < _LEAST_CONTEXT[use]:
            break
        if best and (found.offloads or found.rate < least_rate):
            break
        best = found
        if found.offloads or found.rate < least_rate:
            break
    return best


def catalogue_model(entry: Entry, build: Build | None = None) -> Model:
    """A model with a config and no files. With a `build`, its matrices are in that build's blocks."""
    source, selection = Folder(Path(), frozenset()), Selection(HF, HF, HF, (), ())
    checkpoint = Checkpoint(
        entry.repository, source, Config("the catalogue", entry.config), {}, selection, {}
    )
    model = model_of(checkpoint, Settings(entry.repository, task=entry.task))
    if not build:
        return model

    def in_blocks(weight: Weight) -> Weight:
        # Files keep the output matrix in more bits, and in a MoE all but the experts.
        block = BY_NAME["Q8_0" if model.spec.moes and not weight.stack else build.block_type]
        is_output = weight.name == ("embedding" if model.spec.tied_embeddings else "lm_head")
        block = BY_NAME["Q6_K"] if is_output and block.name in ("Q4_K", "Q5_K") else block
        block = BY_NAME["Q5_0"] if (weight.columns or 0) % block.weights else block
        return replace(weight, quant=block.quant) if weight.role in ("linear", "table") else weight

    return replace(model, stored_weights=tuple(map(in_blocks, model.stored_weights)), method="gguf")


def stored_bytes(model: Model) -> int:
    """About the size of its GGUF file."""
    blocks = {each.quant: each for each in reversed(BY_NAME.values())}
    return sum(
        each.rows * (each.columns or 1) * each.copies * block.size_bytes // block.weights
        for each in model.stored_weights
        for block in [blocks[each.quant]]
    )


def _fit(entry: Entry, build: Build, posed: Callable[[Model], Problem]) -> _Fit | None:
    model = catalogue_model(entry, build)
    problem = posed(model)
    if build.size_bytes > sum(problem.budgets.values()):
        return None
    problem = replace(problem, weight_scale=_MARGIN * build.size_bytes / stored_bytes(model))
    capacity = best_capacity(problem)
    return _Fit(entry, build, problem, capacity) if problem.holds(capacity) else None


def _suggestion(fit: _Fit, use: Use) -> Suggestion:
    problem, capacity, name = fit.problem, fit.capacity, f"{fit.entry.repository}:{fit.build.tag}"
    words = ["llm", "chat" if use == "chat" else "serve", name]
    return Suggestion(
        name,
        use,
        "generate",
        fit.build.tag,
        fit.build.size_bytes,
        _placement(problem, capacity),
        capacity.context_tokens,
        _ceiling(fit),
        shlex.join(words),
    )


def _placement(problem: Problem, capacity: Capacity) -> str:
    devices = [*dict.fromkeys(stage.device for stage in capacity.stages)] or [problem.device.label]
    places = " + ".join("CPU" if device == "cpu" else place_name(device) for device in devices)
    return places + ", experts in RAM" * any(stage.offloaded for stage in capacity.stages)


def _ceiling(fit: _Fit) -> float | None:
    """As in the doctor's capacity table, where a split model's is an estimate."""
    problem, capacity = fit.problem, fit.capacity
    if not (rate := known_bytes_a_second(problem.device)):
        return None
    if capacity.stages:
        return problem.speed(capacity, at_end=True).decode_tokens_per_second
    plan = problem.plan(capacity)
    return rate / (problem.weight_scale / _MARGIN * plan.read_bytes_per_token + plan.sequence_bytes)
