"""Runs packed batches of whole texts, and pools each into an embedding or a score's logits."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...kernels.interface import Array, Backend
from ...kernels.layouts import PAGE_TOKENS
from ..checkpoint.schemes import Tensors
from ..checkpoint.sources.source import Folder
from ..events import OnProgress, Progress
from ..models.spec import ModelSpec
from ..models.tensors import model_tensors
from ..models.weights import Weight
from ..planning.plan import Part, Plan
from .arenas import allocate, open_mirror
from .decoder import Decoder
from .encoder import EncoderLayers
from .loader.weight_loader import Loader, stored_bytes
from .recordings import Recordings
from .views import WeightViews

Rows = NDArray[np.float32]


class EncodedText(NamedTuple):
    ids: Sequence[int]
    first_part: int  # how many tokens have the type 0. The rest, of a pair's second text, have 1


class PoolingNetwork:
    """The layers, and then the pooling with any classifier."""

    def __init__(self, spec: ModelSpec, part: Part, buffers: dict[str, Array], backend: Backend[Any]) -> None:
        assert part.stage
        self._weights = WeightViews(part.weights, buffers, backend)
        if spec.encoder:
            self.by_layer = EncoderLayers(spec, self._weights).by_layer
            return
        shared = {
            f"{index}.{name}": buffers[f"kind{kind}.{name}"]
            for index, kind in enumerate(spec.mixer_kinds)
            for name in ("keys", "values", "state", "conv_state")
            if f"kind{kind}.{name}" in buffers
        }
        shared["window_table"] = buffers["page_table"]
        self.by_layer = Decoder(spec, part.stage, part.weights, buffers | shared, backend).by_layer

    def pool(self, texts: int) -> None:
        weights, backend, buffers = self._weights, self._weights.backend, self._weights.buffers
        results = buffers["results"][:texts]
        pooled = buffers["pooled"][:texts] if weights.has("head.out") else results
        backend.pool(buffers["hidden"], buffers["spans"], out=pooled)
        if weights.has("head.dense"):
            weights.projection("head.dense")(pooled, out=(pooled := buffers["dense"][:texts]))
            backend.activate(pooled, "tanh")
        if weights.has("head.out"):
            weights.projection("head.out")(pooled, out=results)


class PoolingRunner:
    def __init__(self, spec: ModelSpec, plan: Plan, backend: Backend[Any], on_progress: OnProgress) -> None:
        """It closes the backend."""
        self._spec, self._plan, self._on_progress, part = spec, plan, on_progress, plan.decoder
        self.backend, self.backends = backend, {part.device: backend}
        with ExitStack() as closing:
            closing.callback(backend.close)
            arenas, self.buffers = allocate(part, backend)
            self._mirrors = {name: open_mirror(backend, arenas[name]) for name in ("inputs", "outputs")}
            self._host = {
                each.name: np.frombuffer(mirror.host[part.offsets[each.name]], each.dtype).reshape(each.shape)
                for each in part.buffers
                if (mirror := self._mirrors.get(each.arena))
            }
            self._network = PoolingNetwork(spec, part, self.buffers, backend)
            closing.pop_all()
        self._layers, self._pools = Recordings[list[object]](), Recordings[object]()

    def load(self, folder: Folder, stored: Tensors, answer_ids: Sequence[int] = ()) -> None:
        """`answer_ids` are those of the spec's `answers`."""
        weights = [_with_answers(weight, answer_ids) for weight in self._plan.decoder.weights]
        loader, tensors = (
            Loader(self._spec, self._plan, self.buffers, self.backend),
            model_tensors(self._spec, stored),
        )
        loader.fill_rope_tables()
        total = stored_bytes(weights, tensors)
        for done in accumulate(loader.load_weights(weights, folder, tensors)):
            self._on_progress(Progress("Loading weights", done, total))

    def start(self, texts: Sequence[EncodedText]) -> Iterator[Callable[[], None]]:
        """The pieces of a step, to be called in order. Between them the device may do other work."""
        tokens, record = self._send(texts), self.backend.record
        layers = self._layers.get(tokens, lambda: [*map(record, self._network.by_layer(tokens))])
        pool = self._pools.get(len(texts), partial(record, partial(self._network.pool, len(texts))))
        return (partial(self.backend.replay, recording) for recording in (*layers, pool))

    def results(self, texts: int) -> Rows:
        self._mirrors["outputs"].receive_first(self._host["results"][:texts].nbytes)
        return self._host["results"][:texts].copy()

    def rehearse(self, tokens: int, depth: int) -> None:
        """A step of that many tokens through the first `depth` layers, on empty buffers."""
        count = min(self._plan.max_num_seqs, tokens)
        lengths = [min(self._plan.max_model_len, tokens - count + 1), *[1] * (count - 1)]
        *layers, pool = self.start([EncodedText([0] * length, length) for length in lengths])
        for piece in (*layers[:depth], *layers[depth:][-1:], pool):
            piece()
        self.results(count)

    def close(self) -> None:
        self.backend.close()
        for held in (self.buffers, self.backends, self._mirrors, self._host):
            held.clear()
        del self.backend, self._network, self._layers, self._pools

    def _send(self, texts: Sequence[EncodedText]) -> int:
        host, spec, count = self._host, self._spec, len(texts)
        assert spec.pooling
        lengths = np.array([len(text.ids) for text in texts])
        ends = lengths.cumsum()
        starts, tokens, owners = ends - lengths, int(ends[-1]), np.arange(count).repeat(lengths)
        positions = np.arange(tokens) - starts[owners]
        host["ids"][:tokens] = np.concatenate([text.ids for text in texts])
        host["positions"][:tokens], host["sequence_ids"][:tokens] = positions, owners
        host["query_starts"][:count], host["query_starts"][count:] = starts, tokens
        spans = {"first": (starts, starts + 1), "mean": (starts, ends), "last": (ends - 1, ends)}
        host["spans"][:count] = np.stack(spans[spec.pooling.mode], 1)
        if spec.encoder:
            second = positions >= np.array([text.first_part for text in texts])[owners]
            host["token_type_ids"][:tokens] = second * (spec.encoder.token_types > 1)
            host["rope_positions"][:tokens] = positions + spec.encoder.first_position
        else:
            short = lengths[owners] <= spec.short_tokens
            host["rope_positions"][:tokens] = positions + short * self._plan.max_model_len
            pages = -(-lengths // PAGE_TOKENS)
            own = np.minimum(np.arange(pages.max()), pages[:, None] - 1)
            host["page_table"][:count, : pages.max()] = (pages.cumsum() - pages)[:, None] + own
            if "slots" in host:
                host["slots"][:, 0], host["slots"][:, 1] = -1, np.arange(len(host["slots"]))
        self._mirrors["inputs"].send(len(self._mirrors["inputs"].host))
        return tokens


def _with_answers(weight: Weight, ids: Sequence[int]) -> Weight:
    if weight.name != "head.out" or not ids:
        return weight
    rows = (replace(each, kept=(each.rows, at, at + 1)) for each, at in zip(weight.sources, ids, strict=True))
    return replace(weight, sources=tuple(rows))
