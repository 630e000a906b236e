"""Experts that run on the CPU kernels, for a stage on a GPU. They work in the host's side of its handover."""

from functools import partial
from typing import Any

import numpy as np

from ...kernels.interface import Array, Backend, HostMirror
from ..models.spec import ModelSpec, MoE
from ..planning.buffers import EXPERT_VIEWS, ROUTE_BUFFERS
from ..planning.plan import Part
from .layers.moe import experts, routes_in
from .recordings import Recordings
from .views import WeightViews, Workspace


class CpuExperts:
    def __init__(self, spec: ModelSpec, stage_part: Part, mirror: HostMirror, weights: WeightViews) -> None:
        self._spec, self._mirror, self._weights = spec, mirror, weights
        self._backend: Backend[Any] = weights.backend
        host, offsets = np.frombuffer(mirror.host, np.uint8), stage_part.offsets
        self._buffers: dict[str, Array] = weights.buffers | {
            buffer.name: self._backend.view(host[offsets[buffer.name]], buffer.dtype, buffer.shape)
            for buffer in stage_part.buffers
            if buffer.arena == "handover"
        }
        self._rows_at, self._recordings = offsets["handed"].start, Recordings[dict[int, object]]()

    def run(self, layer: int, tokens: int) -> None:
        """`tokens` leaves out any padding."""
        recorded = self._recordings.get(tokens, dict)
        if layer not in recorded:
            recorded[layer] = self._backend.record(partial(self._operations, layer, tokens))
        size_bytes = self._rows_at + 4 * tokens * self._spec.hidden_size
        self._mirror.receive_first(size_bytes)
        self._backend.replay(recorded[layer])
        self._mirror.send(size_bytes)

    def _operations(self, layer: int, tokens: int) -> None:
        kind, step = self._spec.layers[layer].feed_forward, Workspace(self._buffers, tokens)
        assert isinstance(kind, MoE)
        views = kind.activations(self._spec.hidden_size)
        x = step.bind({name: views[name] for name in views if name in (*EXPERT_VIEWS, *ROUTE_BUFFERS)})
        routes, handed = routes_in(x, kind, self._buffers), step.rows_of("handed")
        experts(self._spec, self._weights.within(layer))(handed, routes, x)
        self._backend.combine(x.results, routes, None, out=handed)
