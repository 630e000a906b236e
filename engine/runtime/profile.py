"""Runs the largest steps on the plan's real, still empty, buffers, so that the runtime can be measured.

One layer of each kind is enough. That also compiles the kernels, before any weight is read.
"""

import math
import random
import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

import numpy as np

from ..events import OnProgress
from ..hardware.processes import peak_resident_bytes, resident_bytes
from ..models.model import Model
from ..models.spec import ModelSpec
from ..models.vision.finding import Vision
from ..planning.plan import Plan, StepCost, pages_for
from ..sampling import Sampling
from ..scheduling.sequence import Chunk, GivenChunk, Sequence
from .model_runner import NativeRunner, backend_for
from .pooling_runner import PoolingRunner
from .sampler import Sampler

_TIMED_ROUNDS, _MOST_TIMING_SECONDS, _LEAST_ROW_COST = 5, 0.25, 0.01
Turn = Callable[[], AbstractContextManager[None]]  # held for each step, on a device that has other models


@dataclass(frozen=True)
class Profile:
    resting_bytes: int  # the whole process, without the plan's buffers
    transient_bytes: int  # what the step added to that for a moment

    @property
    def total_bytes(self) -> int:
        return self.resting_bytes + self.transient_bytes


Runner = NativeRunner | PoolingRunner


def open_runner(
    model: Model,
    plan: Plan,
    on_progress: OnProgress,
    tuning: Mapping[str, Mapping[str, object]] | None = None,
) -> Runner:
    if (spec := model.spec).pooling:
        return PoolingRunner(spec, plan, backend_for(spec, plan, plan.decoder, on_progress), on_progress)
    vision = model.vision if plan.capacity.pictures and isinstance(model.vision, Vision) else None
    return NativeRunner(spec, plan, on_progress, tuning, model.draft.spec if model.draft else None, vision)


def profile(model: Model, plan: Plan, on_progress: OnProgress, turn: Turn = nullcontext) -> Profile:
    """On the CPU, where the runner must be closed before the rest of the process can be measured."""
    runner, spec = open_runner(model, plan, on_progress), model.spec
    try:
        earlier_peak = peak_resident_bytes()
        with turn():
            _run_full(runner, spec, plan, plan.max_num_batched_tokens)
            rehearse_tower(runner, largest=plan.backend != "cpu")
            if isinstance(runner, NativeRunner) and runner.draft and plan.draft:
                _run_full(runner.draft, runner.draft.spec, plan.draft, 1)
        peak = peak_resident_bytes()
        transient = max(0, peak - resident_bytes()) if peak > earlier_peak else 0
    finally:
        runner.close()
    return Profile(resident_bytes(), transient)


def warm_up(runner: Runner, spec: ModelSpec, plan: Plan, turn: Turn = nullcontext) -> None:
    """Compiles, loads and captures all that serving will need. cuBLAS picks its code by size."""
    most = plan.max_num_batched_tokens
    for tokens in sorted({*plan.graph_sizes, *(most >> power for power in range(most.bit_length()))})[::-1]:
        with turn():
            _run_full(runner, spec, plan, tokens)
    with turn():
        rehearse_tower(runner, largest=True)
    for size in plan.graph_sizes:
        assert isinstance(runner, NativeRunner)
        with turn():
            runner.capture(size)
    if isinstance(runner, NativeRunner) and runner.draft and plan.draft:
        warm_up(runner.draft, runner.draft.spec, plan.draft, turn)


def _run_full(runner: Runner, spec: ModelSpec, plan: Plan, tokens: int) -> None:
    """With as many rows of logits as a step of that size can have."""
    if isinstance(runner, PoolingRunner):
        # The CPU kernels take no memory of their own, and a step of the longest text may take seconds.
        runner.rehearse(min(tokens, 64) if plan.backend == "cpu" else tokens, varied_depth(spec, plan))
        return
    rows = min(tokens, plan.capacity.rows)
    drafts = max(0, rows - plan.max_num_seqs)
    first, *others = full_step(plan, tokens - drafts)
    sequence = Sequence([0] * min(first.end, plan.max_model_len - drafts))
    sequence.pages.extend([0] * pages_for(len(sequence.tokens) + drafts))
    chunks = [Chunk(sequence, 0, len(sequence.tokens), (0,) * drafts), *others]
    sampling = Sampling(top_k=2, top_p=0.5, repetition_penalty=1.1, logprobs=1)
    sampler = Sampler(sampling, [0], spec.vocab_size)
    sequence.slots = (0, 0)
    runner.run(chunks, [sampler] * rows, depth=varied_depth(spec, plan))
    if plan.capacity.mtp:
        runner.run_head(
            [GivenChunk(c.sequence, c.start, c.start + c.size, (), (*c.ids,)) for c in chunks], [], [0]
        )
        runner.run_head([GivenChunk(sequence, 0, 1, (), (0,), 1)], [sampler], [0])


def rehearse_tower(runner: Runner, *, largest: bool) -> None:
    """One layer, on the largest tile or on one token. The CPU kernels take no memory of their own."""
    if isinstance(runner, NativeRunner) and runner.tower:
        tower = runner.tower.vision.tower
        side = tower.token_side * (math.isqrt(tower.tile_tokens) if largest else 1)
        for piece in runner.tower.pieces(np.zeros((side, side, 3), np.uint8), 0, depth=1):
            piece()


def varied_depth(spec: ModelSpec, plan: Plan) -> int:
    """How many layers of a stage come before all the rest are repeats, in quantisation and placement too."""
    kinds: list[list[object]] = [[layer] for layer in spec.layers]
    for part in plan.parts:
        for weight in part.weights:
            if weight.layer is not None:
                kinds[weight.layer].append((weight.quant, part.name))
    runs = (kinds[stage.first_layer : stage.end_layer] for part in plan.parts if (stage := part.stage))
    return max(run.index(kind) for run in runs for kind in run) + 1


def full_step(plan: Plan, tokens: int) -> list[Chunk]:
    """That many tokens, of as many sequences as may be. They all write to page 0: only sizes matter."""
    sequences = min(tokens, plan.max_num_seqs)
    each, extra = divmod(tokens, sequences)
    chunks = []
    for index in range(sequences):
        sequence = Sequence([0] * min(each + (index < extra), plan.max_model_len))
        sequence.pages.extend([0] * pages_for(len(sequence.tokens)))
        chunks.append(Chunk(sequence, 0, len(sequence.tokens)))
    return chunks


def measured_step_cost(runner: NativeRunner, spec: ModelSpec, plan: Plan) -> StepCost:
    """With the time that a draft token adds to a step of the loaded model. It writes to page 0.

    The tokens are random, so that a MoE's experts differ from row to row and from step to step.
    """
    rng, most, counts = random.Random(0), plan.capacity.draft_tokens, runner.expert_counts
    sampler = Sampler(Sampling(temperature=0), (), spec.vocab_size)

    def step(drafts: int) -> list[Chunk]:
        first, *others = (rng.randrange(spec.vocab_size) for _ in range(1 + drafts))
        (sequence := Sequence([first])).pages.append(0)
        sequence.slots = (0, 0)
        return [Chunk(sequence, 0, 1, tuple(others))]

    def in_turn(drafts: int) -> float:
        chunks, began = step(drafts), time.perf_counter()
        runner.run(chunks, [sampler] * (1 + drafts))
        return time.perf_counter() - began

    def ahead() -> float:
        """From one step's tokens to those of the next, which was queued behind it."""
        first, second = runner.start(step(0), [sampler]), runner.start(step(0), [sampler], follows=True)
        first()
        began = time.perf_counter()
        second()
        return time.perf_counter() - began

    rounds, deadline = list[tuple[float, float]](), time.monotonic() + _MOST_TIMING_SECONDS
    while not rounds or (len(rounds) < _TIMED_ROUNDS and time.monotonic() < deadline):
        rounds.append((in_turn(0), in_turn(most)))
    plain, drafted = map(statistics.median, zip(*rounds, strict=True))
    queued = plain
    if (
        runner.runs_ahead(1) and time.monotonic() < deadline
    ):  # beside slower steps, the host's time is nothing
        queued = min(plain, max(plain / 2, statistics.median(ahead() for _ in range(_TIMED_ROUNDS))))
    runner.expert_counts = counts
    row = max(_LEAST_ROW_COST, (drafted - plain) / most / queued)
    return replace(plan.step_cost, row=row, drafting=plain / queued - 1)
