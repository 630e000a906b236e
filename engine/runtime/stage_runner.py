"""One stage of a step: it sends its inputs, and replays recordings or CUDA graphs on its device."""

from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from ...kernels.interface import Array, Backend
from ..models.spec import ModelSpec
from ..models.vision.finding import Vision
from ..planning.buffers import PASSED_BUFFERS
from ..planning.plan import Part, Plan
from ..planning.vision import has_tower
from ..scheduling.sequence import Chunk
from .arenas import allocate, open_mirror
from .cpu_experts import CpuExperts
from .decoder import Decoder
from .expert_cache import CachedExperts
from .expert_homes import ExpertFile, ExpertHome, PinnedExperts
from .recordings import Recordings
from .sampler import Sampler
from .speculation_steps import speculation_steps
from .staging import Staging
from .step_io import Rollback, StepIO
from .views import Handover, WeightViews
from .vision.placing import PicturePlacer
from .vision.runner import TowerRunner


class _Step(NamedTuple):
    segments: list[object]
    handovers: list[Handover]


class StageRunner:
    """`offloaded` has the plan's offloaded experts, if they are in RAM."""

    def __init__(
        self,
        spec: ModelSpec,
        plan: Plan,
        part: Part,
        backend: Backend[Any],
        offloaded: PinnedExperts | WeightViews | None,
        vision: Vision | None = None,
    ) -> None:
        assert part.stage
        self.part, self.backend, stage = part, backend, part.stage
        arenas, self.buffers = allocate(part, backend)
        self._placer = PicturePlacer(vision.tower, spec.ropes[0], plan.capacity) if vision else None
        self._staging = Staging(self.buffers["staging"], backend) if vision else None
        self.tower: TowerRunner | None = None
        if vision and self._staging and has_tower(spec, stage):
            self.tower = TowerRunner(vision, self.buffers, backend, self._staging)
        # A step that is queued behind another needs host memory of its own, so there may be two of these.
        self.runs_ahead = bool(plan.graph_sizes and not plan.capacity.stages[1:] and not stage.hands_over)
        self._ios = deque(
            StepIO(
                plan,
                open_mirror(backend, arenas["inputs"]),
                open_mirror(backend, arenas["outputs"]),
                part,
                self._placer,
            )
            for _ in range(1 + self.runs_ahead)
        )
        passed = [name for name in PASSED_BUFFERS if name in self.buffers and plan.capacity.stages[1:]]
        self._passed = [
            (open_mirror(backend, self._bytes_of(name)), self.buffers[name][0].nbytes) for name in passed
        ]
        self.home: ExpertHome | None = None
        self.cached: CachedExperts | None = None
        self.offloaded_weights = [
            weight for weight in plan.parts[-1].weights if weight.layer in stage.offloaded
        ]
        if stage.hands_over:
            assert isinstance(offloaded, WeightViews)
            self._cpu_experts = CpuExperts(spec, part, open_mirror(backend, arenas["handover"]), offloaded)
        elif stage.expert_slots:
            self.home = (
                offloaded
                if isinstance(offloaded, PinnedExperts)
                else ExpertFile(plan.parts[-1], self.buffers)
            )
            self.cached = CachedExperts(spec, part, self.buffers, backend, self.home, plan.capacity.rows)
        weights = (*part.weights, *(self.offloaded_weights if self.cached else ()))
        self.stacks: dict[str, Array] = self.cached.stacks if self.cached else {}
        self._decoder = Decoder(spec, stage, weights, self.buffers | self.stacks, backend, self.cached)
        # What a step with draft tokens needs afterwards, by name. Each takes a number of tokens.
        self._extras = speculation_steps(spec, plan, self._decoder, stage)
        self._extra_steps, self._extra_graphs = Recordings[object](), dict[tuple[str, int], object]()
        self._most_drafted, self._tokens = plan.capacity.speculating_rows, 0
        self._steps, self._samples, self.graphs = (
            Recordings[_Step](),
            Recordings[object](),
            dict[int, _Step](),
        )

    @property
    def io(self) -> StepIO:
        """That of the latest step."""
        return self._ios[0]

    def capture(self, size: int) -> None:
        decoder = self._decoder  # a graph that held the stage would keep its memory from being freed at once
        (*earlier, last), handovers = decoder.segments(size)

        def finish() -> None:
            last()
            if decoder.samples:
                decoder.sample(size)

        self.graphs[size] = _Step([*map(self.backend.capture, (*earlier, finish))], handovers)
        for name, operations in self._extras.items():
            if name == "follow" or size <= self._most_drafted:
                self.backend.replay(self.backend.record(partial(operations, size)))  # which compiles it
                self._extra_graphs[name, size] = self.backend.capture(partial(operations, size))

    def drop_graphs(self) -> None:
        self.graphs.clear()
        self._extra_graphs.clear()

    def run(
        self, chunks: list[Chunk], samplers: list[Sampler], depth: int | None, earlier: "StageRunner | None"
    ) -> None:
        """It goes on from the `earlier` stage, and may still be running on return."""
        samplers = samplers if self._decoder.samples else []
        tokens = real_tokens = sum(chunk.size for chunk in chunks)
        if sizes := [size for size in self.graphs if size >= tokens]:
            tokens = rows = min(sizes)
            step, sampling = self.graphs[tokens], []
        else:
            step, rows = self._steps.get((tokens, depth), partial(self._record, tokens, depth)), len(samplers)
            sampling = [self.sampling(rows)]
        self._tokens = tokens
        self.io.send(chunks, samplers, tokens, rows)
        if self._placer and self._staging and (table := self._placer.rope_table()) is not None:
            self._staging.copy(table, self.buffers["rope.0"][self._placer.first_rope_row :])
        if earlier:
            self._take_over(earlier, real_tokens, tokens)
        for segment, handover in zip(step.segments, step.handovers, strict=False):
            self.backend.replay(segment)
            self._cpu_experts.run(handover.layer, real_tokens)
        self.backend.replay(step.segments[-1], *sampling)

    def run_behind(self, chunks: list[Chunk], samplers: list[Sampler]) -> None:
        """A step on the tokens that the latest samples, row for row. That one may still be running."""
        size, count = min(size for size in self.graphs if size >= len(chunks)), len(chunks)
        self._tokens = size
        self._ios.rotate()
        self.io.send(chunks, samplers, size, size)
        self.backend.copy(self.buffers["sampled_ids"][:count, 0], out=self.buffers["ids"][:count])
        self.backend.replay(*self.graphs[size].segments)

    def roll_back(self, rollbacks: Sequence[Rollback]) -> None:
        if "roll_back" in self._extras:
            self.io.send_rollback(rollbacks)
            self._replay_extra("roll_back", self._tokens)

    def run_head(
        self, chunks: list[Chunk], samplers: list[Sampler], rows: Sequence[int], first: "StageRunner"
    ) -> None:
        """With samplers the MTP head drafts, and with none it follows. `first` has the embedding."""
        real_tokens = sum(chunk.size for chunk in chunks)
        tokens = min((size for size in self.graphs if size >= real_tokens), default=real_tokens)
        if first is not self:
            first.io.send(chunks, [], real_tokens, 0)
            first._replay_extra("embed", real_tokens)
        self.io.send(chunks, samplers, tokens, tokens if samplers else 0, rows)
        if first is not self:
            self._take_over(first, real_tokens, tokens)
        self._replay_extra("draft" if samplers else "follow", tokens)
        if not samplers:
            self.io.expect_no_answer()

    def follow_sampled(self, count: int) -> None:
        """The MTP head follows a step of decoding that may still be running."""
        self.backend.copy(self.buffers["sampled_ids"][:count, 0], out=self.buffers["ids"][:count])
        self._replay_extra("follow", self._tokens)

    def _replay_extra(self, name: str, tokens: int) -> None:
        record = partial(self.backend.record, partial(self._extras[name], tokens))
        self.backend.replay(
            self._extra_graphs.get((name, tokens)) or self._extra_steps.get((name, tokens), record)
        )

    def sampling(self, rows: int) -> object:
        return self._samples.get(rows, partial(self.backend.record, partial(self._decoder.sample, rows)))

    def _record(self, tokens: int, depth: int | None) -> _Step:
        segments, handovers = self._decoder.segments(tokens, depth)
        return _Step([*map(self.backend.record, segments)], handovers)

    def _take_over(self, earlier: "StageRunner", tokens: int, padded_tokens: int) -> None:
        """Through the host, so GPUs need no access to each other."""
        for (source, row_bytes), (target, _) in zip(earlier._passed, self._passed, strict=True):
            end, padded_end = tokens * row_bytes, padded_tokens * row_bytes
            source.receive_first(end)
            target.host[:end], target.host[end:padded_end] = source.host[:end], bytes(padded_end - end)
            target.send(padded_end)

    def _bytes_of(self, name: str) -> Array:
        return self.backend.view(self.buffers[name], "uint8", (-1,))
