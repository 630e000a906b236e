"""A stage's expert cache: its slots as stacks of experts, and the calls that fill them during a step."""

from dataclasses import replace
from typing import Any

from ...kernels.expert_cache import FAILURES, LOOKUPS, MISSES, ExpertCache, prefetches
from ...kernels.interface import Array, Routes
from ..models.spec import ModelSpec
from ..planning.plan import Part
from .expert_homes import ExpertHome


class CachedExperts:
    """A step of more than `decoding_tokens` counts as a prompt."""

    def __init__(
        self,
        spec: ModelSpec,
        part: Part,
        buffers: dict[str, Array],
        backend: Any,
        home: ExpertHome,
        decoding_tokens: int,
    ) -> None:
        fields = ("slots", "owners", "last_used", "table", "misses", "counters")
        self._cache = cache = ExpertCache(*(buffers[f"expert_{name}"] for name in fields))
        self._backend, self._home, self._decoding_tokens = backend, home, decoding_tokens
        self._chosen, self._on_gpu = max(kind.experts_per_token for kind in spec.moes), part.device != "cpu"
        self.stacks: dict[str, Array] = {}  # by the names of the buffers that they stand for
        ends: dict[int, int] = {}
        for buffer in part.slot_buffers:
            start = ends.get(layer := int(buffer.name.partition(".")[0]), 0)
            columns = cache.slots[:, start : start + buffer.size_bytes]
            self.stacks[buffer.name] = backend.view(columns, buffer.dtype, (len(columns), *buffer.shape))
            ends[layer] = start + buffer.span_bytes
        self.layers = [*ends]
        self._counted = [0] * 4

    def fetch(self, layer: int, routes: Routes) -> Routes:
        backend, cache, tokens, at = self._backend, self._cache, len(routes.experts), self.layers.index(layer)
        if (overlaps := self._overlaps(tokens)) and at:
            backend.gpu.join()
        backend.fetch_experts(cache, at, self._home.of(layer), routes.starts, tokens > self._decoding_tokens)
        if overlaps and at + 1 < len(self.layers):
            backend.prefetch_experts(cache, at + 1, self._home.of(self.layers[at + 1]))
        return replace(routes, slots=cache.table[at])

    def end_step(self, tokens: int) -> None:
        """A step through only some of the layers leaves a copy under way."""
        if self._overlaps(tokens):
            self._backend.gpu.join()

    def count(self, counters: list[int]) -> tuple[int, int]:
        """A step's lookups and misses. Raises an error if it used an expert that could not be read."""
        added = [(now - before) % (1 << 32) for now, before in zip(counters, self._counted, strict=True)]
        self._counted = counters
        if added[FAILURES]:
            self._home.failed()
        return added[LOOKUPS], added[MISSES]

    def blank_slots(self) -> None:
        """Those that a layer's experts are about to be loaded into, each into the slot of its number."""
        self._home.zero(self._cache.slots[: self._cache.table.shape[1]], self._backend)

    def send_home(self, layer: int) -> None:
        self._home.store(layer, self._cache, self._backend)

    def empty(self) -> None:
        for array in (self._cache.owners, self._cache.last_used):
            self._home.zero(array, self._backend)

    def _overlaps(self, tokens: int) -> bool:
        enough = prefetches(tokens * self._chosen, self._cache.table.shape[1], len(self._cache.slots))
        return self._on_gpu and tokens > self._decoding_tokens and enough
