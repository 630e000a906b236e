"""Runs one step: writes its inputs, replays its recording, and reads the tokens chosen."""

from array import array
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from ...kernels.interface import Resources, Unavailable
from ...kernels.registry import open_backend
from ..checkpoint.headers import StoredTensor
from ..checkpoint.source import Folder
from ..errors import BadSetting
from ..events import OnProgress, Progress, ignore
from ..families.spec import ModelSpec
from ..home import cache_folder
from ..planning.plan import Plan
from ..scheduling.sequence import Chunk
from .decoder import Decoder
from .loader import Loader
from .memory import allocate
from .sampler import Sampler

_MOST_RECORDINGS = 96


@dataclass(frozen=True)
class Pick:
    token: int
    logprob: float
    likeliest: dict[int, float]


class Runner:
    def __init__(self, spec: ModelSpec, plan: Plan, on_progress: OnProgress = ignore) -> None:
        self._spec, self._on_progress = spec, on_progress
        resources = Resources(
            threads=plan.threads,
            cache_folder=cache_folder() / "kernels",
            on_compile=lambda kernel: on_progress(Progress("Compiling kernels for this CPU", detail=kernel)),
        )
        try:
            self._backend = open_backend(plan.backend, resources)
        except Unavailable as error:
            raise BadSetting(*error.args) from None
        try:
            self.buffers = allocate(plan, self._backend)
        except BaseException:
            self._backend.close()
            raise
        self._decoder = Decoder(spec, self.buffers, self._backend)
        self._recordings: OrderedDict[tuple[object, ...], object] = OrderedDict()
        self._host: dict[str, Any] = {
            buffer.name: self._backend.host_view(self.buffers[buffer.name])
            for buffer in plan.buffers
            if buffer.arena == "exchange"
        }

    def load(self, folder: Folder, stored: dict[str, StoredTensor]) -> None:
        loader = Loader(self._spec, self.buffers, self._backend)
        loader.fill_rotary_tables()
        loader.load_weights(folder, stored, self._on_progress)

    def run(self, chunks: list[Chunk], samplers: list[Sampler], depth: int | None = None) -> list[Pick]:
        """One sampler, and one pick, for each chunk that reaches its sequence's end."""
        tokens = self._write_batch(chunks)
        for row, sampler in enumerate(samplers):
            self._write_draw(row, sampler)
        forward = self._recording(self._decoder.forward, tokens, depth)
        self._backend.replay(forward, self._recording(self._decoder.pick, len(samplers)))
        return [self._read_pick(row, sampler.top_count) for row, sampler in enumerate(samplers)]

    def close(self) -> None:
        self._backend.close()
        self._recordings.clear()
        self._host.clear()
        self.buffers.clear()
        del self._decoder, self._backend

    def _recording(self, part: Callable[..., None], *shape: int | None) -> object:
        key = (part.__name__, *shape)
        if key not in self._recordings:
            self._recordings[key] = self._backend.record(partial(part, *shape))
            if len(self._recordings) > _MOST_RECORDINGS:
                self._recordings.popitem(last=False)
        self._recordings.move_to_end(key)
        return self._recordings[key]

    def _write_row(self, name: str, row: int, values: "array[Any]") -> None:
        first = row * self.buffers[name].shape[1]
        self._host[name][first : first + len(values)] = values

    def _write_batch(self, chunks: list[Chunk]) -> int:
        host, end, sampled = self._host, 0, 0
        for owner, chunk in enumerate(chunks):
            start, end = end, end + chunk.end - chunk.start
            host["ids"][start:end] = chunk.sequence.tokens[chunk.start : chunk.end]
            host["positions"][start:end] = array("i", range(chunk.start, chunk.end))
            host["owners"][start:end] = array("i", [owner]) * (end - start)
            host["starts"][owner + 1] = end
            self._write_row("page_table", owner, chunk.sequence.pages)
            if chunk.samples:
                host["last_rows"][sampled] = end - 1
                sampled += 1
        return end

    def _write_draw(self, row: int, sampler: Sampler) -> None:
        for name in ("temperature", "top_k", "top_p", "min_p", "top_count"):
            self._host[name][row] = getattr(sampler, name)
        for name in ("edit_ids", "edit_penalties", "edit_offsets"):
            self._write_row(name, row, getattr(sampler, name))
        self._host["edit_count"][row] = len(sampler.edit_ids)
        self._host["uniform"][row] = sampler.uniform()

    def _read_pick(self, row: int, top_count: int) -> Pick:
        first = row * self.buffers["picked_ids"].shape[1]
        ids, logprobs = (
            self._host[name][first : first + 1 + top_count] for name in ("picked_ids", "picked_logprobs")
        )
        return Pick(ids[0], logprobs[0], dict(zip(ids[1:], logprobs[1:], strict=True)))
