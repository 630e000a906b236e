"""The model runner. A step sends its inputs, replays a recording or a CUDA graph, and receives tokens."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Protocol

from ...kernels.interface import Array, Resources
from ...kernels.registry import open_backend
from ..checkpoint.schemes import Tensors
from ..checkpoint.sources.source import Folder
from ..events import OnProgress, Progress, SampledToken, ignore
from ..home import cache_folder
from ..models.spec import ModelSpec
from ..models.tensors import text_tensors
from ..planning.plan import Plan
from ..scheduling.sequence import Chunk
from .arenas import allocate, open_mirror
from .decoder import Decoder
from .sampler import Sampler
from .step_io import StepIO, given_tokens

_MOST_RECORDINGS = 96


class ModelRunner(Protocol):
    """What the engine needs of a runner."""

    def load(self, folder: Folder, stored: Tensors) -> None: ...

    def run(self, chunks: list[Chunk], samplers: list[Sampler]) -> list[SampledToken]:
        """One sampler, and one sampled token, for each of each chunk's `rows`.

        After those come the prompt logprobs, one for each position that a chunk scores.
        """

    def close(self) -> None: ...


class NativeRunner:
    def __init__(self, spec: ModelSpec, plan: Plan, on_progress: OnProgress = ignore) -> None:
        self._spec, self._plan, self._on_progress = spec, plan, on_progress
        resources = Resources(
            threads=plan.threads,
            cache_folder=cache_folder() / "kernels",
            on_compile=lambda kernel: on_progress(Progress("Compiling kernels", detail=kernel)),
            device=plan.device,
            uuid=plan.decoder.device_uuid,
            exact=plan.dtype == "float32",
        )
        self._recordings: OrderedDict[tuple[object, ...], object] = OrderedDict()
        self._graphs: dict[int, object] = {}
        self.buffers: dict[str, Array] = {}
        self.backend = open_backend(plan.backend, resources)
        try:
            [part] = plan.parts  # it runs a decoder that is all on one device
            arenas, self.buffers = allocate(part, self.backend)
            mirrors = [open_mirror(self.backend, raw) for raw in (arenas["inputs"], arenas["outputs"])]
            self._io = StepIO(plan, *mirrors)
        except BaseException:
            self.backend.close()
            raise
        self._decoder = Decoder(spec, plan.decoder.weights, self.buffers, self.backend)

    def load(self, folder: Folder, stored: Tensors) -> None:
        from .loader.weight_loader import Loader

        loader = Loader(self._spec, self._plan, self.buffers, self.backend)
        loader.fill_rope_tables()
        loader.load_weights(folder, text_tensors(stored, tied=self._spec.tied_embeddings), self._on_progress)

    def capture(self, size: int) -> None:
        """From now on, smaller steps may be padded to this many tokens and rows. One must have run."""

        def step() -> None:
            self._decoder.forward(size)
            self._decoder.sample(size)

        self._graphs[size] = self.backend.capture(step)

    def drop_graphs(self) -> None:
        self._graphs.clear()

    def run(
        self, chunks: list[Chunk], samplers: list[Sampler], depth: int | None = None
    ) -> list[SampledToken]:
        tokens, rows = sum(chunk.size for chunk in chunks), len(samplers)
        if sizes := [size for size in self._graphs if size >= tokens]:
            tokens = rows = min(sizes)
            recordings = [self._graphs[tokens]]
        else:
            recordings = [
                self._recording(self._decoder.forward, tokens, depth),
                self._recording(self._decoder.sample, rows),
            ]
        self._io.send(chunks, samplers, tokens, rows)
        self.backend.replay(*recordings)
        return self._io.receive(samplers) + self._score(chunks)

    def _score(self, chunks: list[Chunk]) -> list[SampledToken]:
        """The step has left each token's final state behind. They go through the sampler's rows in turns."""
        if not any(chunk.scored for chunk in chunks):
            return []
        given, most, sampled = given_tokens(chunks, self._spec.vocab_size), self._plan.capacity.rows, []
        for first in range(0, len(given), most):
            turn = given[first : first + most]
            self._io.send_given(turn)
            self.backend.replay(self._recording(self._decoder.sample, len(turn)))
            sampled += self._io.receive(turn)
        return sampled

    def close(self) -> None:
        self.backend.close()
        self._recordings.clear()
        self._graphs.clear()
        self.buffers.clear()
        del self._decoder, self._io, self.backend

    def _recording(self, part: Callable[..., None], *shape: int | None) -> object:
        key = (part.__name__, *shape)
        if key not in self._recordings:
            self._recordings[key] = self.backend.record(partial(part, *shape))
            if len(self._recordings) > _MOST_RECORDINGS:
                self._recordings.popitem(last=False)
        self._recordings.move_to_end(key)
        return self._recordings[key]
