"""Choosing among a model's GGUF quantisations.

A header is megabytes long, so one stands for all: the rest differ from it only in the size of their weights.
Only the one that is chosen has its own header read.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ..checkpoint.locate import with_overrides
from ..checkpoint.locate_gguf import open_listed
from ..checkpoint.sources.gguf_models import GgufModel
from ..errors import BadCheckpoint, Unsupported
from ..events import Notice
from ..models.model import Model, model_of
from ..models.weights import parameter_count
from ..settings import Settings
from ..units import format_size
from .problem import Problem, Purpose, pose
from .solver import USEFUL_CONTEXT, best_capacity

_GOOD_BITS = 4  # a weight. Below this, quality falls quickly
_MOST_HEADERS = 4  # beside the first, if estimates turn out wrong


@dataclass(frozen=True)
class Candidate:
    listed: GgufModel
    longest_model_len: int  # 0 if nothing fits
    read_bytes_per_token: int
    problem: Problem | None = None  # None if the figures are estimates
    obstacle: str = ""  # why it cannot run
    offloaded_tokens_per_second: float | None = None  # an estimate, if it fits only by offloading


@dataclass(frozen=True)
class Comparison:
    """`problem` is that of the best candidate, or of the smallest if none fits."""

    problem: Problem
    candidates: Sequence[Candidate] = ()  # largest first; none if the name left no choice


def pose_best(model: Model, settings: Settings, purpose: Purpose) -> Problem:
    """As `pose`, but if the model's name left its quantisation open, for the best that fits."""
    return compare(model, lambda each: pose(each, settings, purpose)).problem


def compare(model: Model, posed: Callable[[Model], Problem], *, every: bool = False) -> Comparison:
    """Unless `every` is set, the hub is asked only if nothing that is downloaded fits."""
    problem, choices = posed(model), model.checkpoint.quantisations
    if choices is None:
        return Comparison(problem)
    chooser = _Chooser(problem, posed, choices.at_hand)
    best = chooser.best(choices.at_hand)
    listed = choices.every() if every or not chooser.fits(best) else choices.at_hand
    if not chooser.fits(best):
        best = chooser.best(listed)
    assert best.problem
    found = f"Of {choices.name}, {best.listed.tag} ({format_size(best.listed.size_bytes)}) is chosen"
    fix = f"`llm doctor {choices.name}` compares them." * (not every)
    notice = Notice("quantisation_chosen", "info", f"{found}: {chooser.reason(best, listed)}.", fix)
    candidates = sorted(map(chooser.candidate, listed), key=lambda each: -each.listed.size_bytes)
    return Comparison(replace(best.problem, notices=(notice, *best.problem.notices)), candidates)


class _Chooser:
    def __init__(
        self, problem: Problem, posed: Callable[[Model], Problem], models: Sequence[GgufModel]
    ) -> None:
        self._problem, self._posed = problem, posed
        listed = next(each for each in models if each.name == problem.name)
        self._typical = _exact(listed, problem)
        self._parameters = parameter_count(problem.model.stored_weights)
        self._known = {listed.name: self._typical}
        self._asked = problem.options.max_model_len
        self._wanted = self._asked or min(USEFUL_CONTEXT, problem.spec.max_model_len)

    def candidate(self, listed: GgufModel) -> Candidate:
        if listed.name not in self._known:
            self._known[listed.name] = (
                _estimate(listed, self._problem, listed.size_bytes / max(1, self._typical.listed.size_bytes))
                if listed.whole
                else Candidate(listed, 0, 0, obstacle="Some of its parts are missing.")
            )
        return self._known[listed.name]

    def fits(self, candidate: Candidate) -> bool:
        return candidate.longest_model_len >= (self._asked or 1)

    def best(self, models: Sequence[GgufModel]) -> Candidate:
        """Planned exactly, and so compared again, since an estimate may have been wrong."""
        for _ in range(_MOST_HEADERS):
            if (best := max(map(self.candidate, models), key=self._merit)).problem or best.obstacle:
                break
            self._known[best.listed.name] = self._opened(best.listed)
        return max((each for each in self._known.values() if each.problem), key=self._merit)

    def reason(self, best: Candidate, listed: Sequence[GgufModel]) -> str:
        if not self.fits(best):
            return "it is the smallest, though none fits"
        if best.listed.downloaded:
            return "it is the best that is downloaded and fits"
        if len(listed) == 1:
            return "it is the only one"
        if best.offloaded_tokens_per_second and self._bits(best) == _GOOD_BITS:
            return f"it is the fastest with {_GOOD_BITS} bits a weight or more, which all need offloading"
        return f"it is the best quantisation that leaves room for {self._room(best):,} tokens"

    def _room(self, candidate: Candidate) -> int:
        """Short of what is wanted, only a doubling of the context is worth a smaller quantisation."""
        longest = candidate.longest_model_len
        return self._wanted if longest >= self._wanted else (1 << longest.bit_length()) // 2

    def _bits(self, candidate: Candidate) -> float:
        return min(_GOOD_BITS, 8 * candidate.listed.size_bytes / self._parameters)

    def _merit(self, candidate: Candidate) -> tuple[float, ...]:
        """Plain floats take twice the memory and time of Q8_0, for replies that are hardly different.

        Offloading is worth its time to reach four bits a weight, but not to go further.
        """
        listed, runs = candidate.listed, not candidate.obstacle
        if not self.fits(candidate):
            return runs, False, -listed.size_bytes
        quality = listed.size_bytes if listed.quantised else -listed.size_bytes
        speed = candidate.offloaded_tokens_per_second or math.inf
        return runs, True, listed.downloaded, self._room(candidate), self._bits(candidate), speed, quality

    def _opened(self, listed: GgufModel) -> Candidate:
        settings = self._problem.settings
        try:
            return _exact(
                listed, self._posed(model_of(with_overrides(open_listed(listed), settings), settings))
            )
        except (BadCheckpoint, Unsupported) as error:
            return Candidate(listed, 0, 0, obstacle=error.message)


def _exact(listed: GgufModel, problem: Problem) -> Candidate:
    return replace(_estimate(listed, problem, 1.0), problem=problem)


def _estimate(listed: GgufModel, problem: Problem, scale: float) -> Candidate:
    """As the problem's quantisation, if its weights were `scale` times as large."""
    asked = replace(problem, weight_scale=scale)
    unbounded = replace(asked, settings=replace(problem.settings, max_model_len="auto"), keeps_batch=True)
    capacity, read_bytes = (
        best_capacity(unbounded),
        round(scale * problem.decoder.footprint.read_bytes_per_token),
    )
    if problem.offloads and capacity.context_tokens < (problem.options.max_model_len or 0):
        capacity = max(
            capacity, best_capacity(asked), key=lambda each: asked.holds(each) * each.context_tokens
        )
    if not asked.holds(capacity):
        return Candidate(listed, 0, read_bytes)
    offloads = any(stage.offloaded or stage.device == "cpu" for stage in capacity.stages)
    rate = asked.speed(capacity).decode_tokens_per_second if offloads else None
    return Candidate(listed, capacity.context_tokens, read_bytes, offloaded_tokens_per_second=rate)
