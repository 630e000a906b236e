"""Encodes tiles into the embeddings that wait for prefill."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from ....kernels.interface import Array, Backend
from ...models.vision.finding import Vision
from ...scheduling.sequence import Pixels
from ..recordings import Recordings
from ..staging import Staging
from .patches import patches_of, tile_inputs
from .tower import TowerLayers

_KEPT_SHAPES = 8


class TowerRunner:
    def __init__(
        self, vision: Vision, buffers: dict[str, Array], backend: Backend[Any], staging: Staging
    ) -> None:
        self.vision, self._backend, self._staging = vision, backend, staging
        self._layers = TowerLayers(vision, buffers, backend)
        self._recordings = Recordings[list[object]](_KEPT_SHAPES)
        tower, own = vision.tower, self._layers.buffers
        firsts = np.arange(tower.tile_tokens, dtype=np.int32)[:, None]
        staging.copy((firsts + np.arange(2, dtype=np.int32)) * tower.merge**2, own["spans"])
        if tower.gated:
            staging.copy(np.ones(tower.hidden_size, np.float32), own["ones"])

    def pieces(
        self, pixels: Pixels, first_row: int, depth: int | None = None
    ) -> Iterator[Callable[[], None]]:
        """To be called in order. Between them the language model may run, but no other tile."""
        side, record = self.vision.tower.patch_size, self._backend.record
        patches = (pixels.shape[0] // side) * (pixels.shape[1] // side)
        tokens = patches // self.vision.tower.merge**2
        out = self._layers.buffers["embeddings"][first_row : first_row + tokens]
        yield partial(self._send, pixels, patches)
        layers = self._recordings.get(patches, lambda: [*map(record, self._layers.by_layer(patches))])
        for recording in (*layers[: depth and 1 + depth], record(partial(self._layers.merge, patches, out))):
            yield partial(self._run, recording)

    def _run(self, recording: object) -> None:
        """It waits, so that whoever shares out the device's time knows what a layer takes."""
        self._backend.replay(recording)
        self._staging.send(0)

    def _send(self, pixels: Pixels, patches: int) -> None:
        tower, buffers = self.vision.tower, self._layers.buffers
        for name, numbers in tile_inputs(tower, pixels).items():
            self._staging.copy(numbers, buffers[name])
        target, side, first = self._layers.rows("narrow", patches, tower.patch_width), tower.token_side, 0
        for top in range(0, len(pixels) - side + 1, side):
            band = patches_of(tower, pixels[top : top + side, : pixels.shape[1] // side * side])
            self._staging.copy(band, target[first:])
            first += len(band)
