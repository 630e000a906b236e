"""The model runner. A step goes through the plan's stages, and the last gives its tokens."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Protocol

from ...kernels.interface import Array, Backend, Resources
from ...kernels.registry import open_backend
from ..checkpoint.schemes import Tensors
from ..checkpoint.sources.source import Folder
from ..errors import DoesNotFit
from ..events import OnProgress, Progress, SampledToken, ignore
from ..home import cache_folder
from ..models.spec import ModelSpec
from ..models.tensors import text_tensors
from ..models.vision.finding import Vision
from ..planning.plan import Part, Plan
from ..scheduling.sequence import Chunk
from .arenas import allocate
from .expert_homes import PinnedExperts
from .sampler import Sampler
from .stage_runner import StageRunner
from .step_io import Rollback, StepIO, given_tokens
from .views import WeightViews


class ModelRunner(Protocol):
    """What the engine needs of a runner."""

    def load(self, folder: Folder, stored: Tensors) -> None: ...

    def run(self, chunks: list[Chunk], samplers: list[Sampler]) -> list[SampledToken]:
        """One sampler, and one sampled token, for each of each chunk's `rows`.

        After those come the prompt logprobs, one for each position that a chunk scores.
        """

    def close(self) -> None: ...


def backend_for(
    spec: ModelSpec,
    plan: Plan,
    part: Part,
    on_progress: OnProgress,
    tuning: Mapping[str, object] | None = None,
) -> Backend[Any]:
    resources = Resources(
        threads=plan.threads,
        cache_folder=cache_folder() / "kernels",
        on_compile=lambda kernel: on_progress(Progress("Compiling kernels", detail=kernel)),
        device=part.device,
        uuid=part.device_uuid,
        exact=plan.exact,
        tuning=tuning or {},
        byte_inputs=bool(spec.encoder),
    )
    return open_backend(part.backend, resources)


class NativeRunner:
    """`backend` and `buffers` are those of the last stage."""

    def __init__(
        self,
        spec: ModelSpec,
        plan: Plan,
        on_progress: OnProgress = ignore,
        tuning: Mapping[str, Mapping[str, object]] | None = None,
        draft_spec: ModelSpec | None = None,
        vision: Vision | None = None,
    ) -> None:
        """`tuning` is by device. `vision` is for a plan that has the tower."""
        self._tuning = tuning or {}
        self.spec, self._plan, self._on_progress = spec, plan, on_progress
        self.backends: dict[str, Backend[Any]] = {}
        self.stages: list[StageRunner] = []
        self.expert_counts = (0, 0)  # the lookups and misses of decoding, in all the expert caches
        with ExitStack() as self._closing:
            self._offloaded = self._open_offloaded(plan.parts[-1])
            by_stage = {part.stage: part for part in plan.parts}
            for part in [by_stage[stage] for stage in plan.capacity.stages] or plan.parts:
                self.stages.append(
                    stage := StageRunner(spec, plan, part, self._backend(part), self._offloaded, vision)
                )
                if stage.home:
                    self._closing.callback(stage.home.close)
            self.draft = (
                NativeRunner(draft_spec, plan.draft, on_progress) if draft_spec and plan.draft else None
            )
            if self.draft:
                self._closing.callback(self.draft.close)
            self._closing = self._closing.pop_all()
        self.tower = next((stage.tower for stage in self.stages if stage.tower), None)
        self.backend, self.buffers = self.stages[-1].backend, self.stages[-1].buffers

    def buffers_of(self, part: Part) -> dict[str, Array]:
        """Empty for a part on disk."""
        if part.stage:
            return next(stage.buffers for stage in self.stages if stage.part is part)
        return self._offloaded.buffers if self._offloaded else {}

    def load(self, folder: Folder, stored: Tensors) -> None:
        from .loader.plan_loader import load_plan

        tensors = text_tensors(stored, tied=self.spec.tied_embeddings)
        on_cpu = self._offloaded if isinstance(self._offloaded, WeightViews) else None
        load_plan(self.spec, self._plan, self.stages, on_cpu, folder, tensors, self._on_progress)
        self.expert_counts = (0, 0)

    def load_tower(self, folder: Folder, tensors: Tensors) -> None:
        from .loader.plan_loader import load_tower

        [stage] = [stage for stage in self.stages if stage.tower]
        load_tower(self.spec, self._plan, stage, folder, tensors, self._on_progress)

    def capture(self, size: int) -> None:
        """From now on, smaller steps may be padded to this many tokens and rows. One must have run."""
        for stage in self.stages:
            if stage.part.device != "cpu" or not self.stages[1:]:
                stage.capture(size)

    def drop_graphs(self) -> None:
        for stage in self.stages:
            stage.drop_graphs()
        if self.draft:
            self.draft.drop_graphs()

    def run(
        self, chunks: list[Chunk], samplers: list[Sampler], depth: int | None = None
    ) -> list[SampledToken]:
        """`depth` limits the layers of each stage."""
        for earlier, stage in zip((None, *self.stages), self.stages, strict=False):
            stage.run(chunks, samplers, depth, earlier)
        sampled = stage.io.receive(samplers)
        for each in self.stages:
            if each.cached and each is not stage:
                each.io.receive([])
            self._count_experts(each, each.io)
        return sampled + self._score(chunks)

    def roll_back(self, rollbacks: Sequence[Rollback]) -> None:
        """After a step with draft tokens, and before any other."""
        for stage in self.stages:
            stage.roll_back(rollbacks)

    def run_head(
        self, chunks: list[Chunk], samplers: list[Sampler], rows: Sequence[int]
    ) -> list[SampledToken]:
        """A step of the MTP head: see `StageRunner.run_head`."""
        first, last = self.stages[0], self.stages[-1]
        last.run_head(chunks, samplers, rows, first)
        return last.io.receive(samplers) if samplers else []

    def runs_ahead(self, sequences: int) -> bool:
        """Whether `start` can decode so many."""
        return self.stages[0].runs_ahead and sequences <= max(self.stages[0].graphs, default=0)

    def start(
        self, chunks: list[Chunk], samplers: list[Sampler], *, follows: bool = False
    ) -> Callable[[], list[SampledToken]]:
        """Queues a step of decoding. The result waits for it, and gives its tokens.

        If it `follows` the step before, it decodes what that one samples, whatever the chunks hold.
        """
        [stage] = self.stages
        if follows:
            stage.run_behind(chunks, samplers)
        else:
            stage.run(chunks, samplers, None, None)
        io, wait = stage.io, stage.io.receive_later()
        if self._plan.capacity.mtp:
            stage.follow_sampled(len(chunks))

        def read() -> list[SampledToken]:
            wait()
            self._count_experts(stage, io)
            return io.read(samplers)

        return read

    def close(self) -> None:
        self._closing.close()
        for stage in self.stages:
            stage.buffers.clear()
        self.stages.clear()
        self.backends.clear()
        del self.backend, self._offloaded, self.tower

    def _count_experts(self, stage: StageRunner, io: StepIO) -> None:
        if stage.cached:
            lookups, misses = stage.cached.count(io.expert_counters())
            self.expert_counts = (self.expert_counts[0] + lookups, self.expert_counts[1] + misses)

    def _score(self, chunks: list[Chunk]) -> list[SampledToken]:
        """The step has left each token's final state behind. They go through the sampler's rows in turns."""
        if not any(chunk.scored for chunk in chunks):
            return []
        given, most, sampled = given_tokens(chunks, self.spec.vocab_size), self._plan.capacity.rows, []
        last = self.stages[-1]
        for first in range(0, len(given), most):
            turn = given[first : first + most]
            last.io.send_given(turn)
            last.backend.replay(last.sampling(len(turn)))
            sampled += last.io.receive(turn)
        return sampled

    def _backend(self, part: Part) -> Backend[Any]:
        if part.device not in self.backends:
            tuning = self._tuning.get(part.device, {})
            self.backends[part.device] = backend_for(self.spec, self._plan, part, self._on_progress, tuning)
            self._closing.callback(self.backends[part.device].close)
        return self.backends[part.device]

    def _open_offloaded(self, part: Part) -> PinnedExperts | WeightViews | None:
        if part.stage or not part.weights or part.device == "disk":
            return None
        if part.backend:
            backend = self._backend(part)
            return WeightViews(part.weights, allocate(part, backend)[1], backend)
        backend = self._backend(self._plan.decoder)
        try:
            return PinnedExperts(part, backend)
        except MemoryError as error:
            raise DoesNotFit(
                f"The system refused the RAM for the experts ({error}).", "Free some RAM."
            ) from None
