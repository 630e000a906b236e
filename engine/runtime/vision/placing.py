"""Where a step's tokens are in pictures: their embeddings, what they see, and their multimodal RoPE."""

from array import array
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...models.spec import Rope
from ...models.vision.spec import Tower
from ...planning.plan import Capacity
from ...scheduling.sequence import Chunk, Picture


class PicturePlacer:
    """With multimodal RoPE a picture takes only as many positions as its longer side has tokens.

    Each of its tokens has a time, a row and a column, and so needs a row of the RoPE table of its own.
    """

    def __init__(self, tower: Tower, rope: Rope, capacity: Capacity) -> None:
        self._sections, self._rope = tower.mrope_sections, rope
        self.first_rope_row = capacity.rope_rows - capacity.picture_rope_rows
        self._coordinates: list[NDArray[Any]] = []

    def write(self, host: dict[str, Any], chunks: list[Chunk], tokens: int) -> None:
        """After the step's positions have been written."""
        host["picture_rows"][:tokens] = array("i", [-1]) * tokens
        horizons = [host[name] for name in ("horizons", "window_horizons") if name in host]
        for each in horizons:
            each[:tokens] = host["positions"][:tokens]
        self._coordinates, row = [], 0
        for chunk in chunks:
            offset, row = row - chunk.start, row + chunk.size
            for picture, index, own in _tiles_in(chunk):
                rows, start = slice(own.start + offset, own.stop + offset), picture.starts[index]
                if (first := chunk.sequence.picture_rows.get(picture.digest)) is not None:
                    first += index * picture.tile_tokens + own.start - start
                    host["picture_rows"][rows] = array("i", range(first, first + len(own)))
                for each in horizons:
                    each[rows] = array("i", [start + picture.tile_tokens - 1]) * len(own)
            if self._sections and chunk.sequence.pictures:
                host["rope_positions"][row - chunk.size : row] = self._rope_rows(chunk)

    def rope_table(self) -> NDArray[np.float32] | None:
        """The rows from `first_rope_row` on, if the latest step has any."""
        if not self._coordinates:
            return None
        frequencies = np.array(self._rope.frequencies, np.float32)
        axes = np.zeros(len(frequencies), int)
        for axis in (1, 2):
            axes[axis : 3 * self._sections[axis] : 3] = axis
        angles = np.concatenate(self._coordinates).astype(np.float32)[:, axes] * frequencies
        table = np.hstack((np.cos(angles), np.sin(angles)), dtype=np.float32)
        table *= self._rope.attention_factor
        return table

    def _rope_rows(self, chunk: Chunk) -> "array[int]":
        positions = np.arange(chunk.start, chunk.start + chunk.size)
        rows, saved = positions.copy(), 0
        for picture in chunk.sequence.pictures:
            within = positions - picture.starts[0]
            if (inside := (within >= 0) & (within < picture.tile_tokens)).any():
                places = np.stack((0 * within[inside], *np.divmod(within[inside], picture.grid[1])), 1)
                rows[inside] = self.first_rope_row + sum(map(len, self._coordinates)) + np.arange(len(places))
                self._coordinates.append(places + (picture.starts[0] - saved))
            saved += picture.tile_tokens - max(picture.grid)
            rows = np.where(positions >= picture.end, positions - saved, rows)
        return array("i", rows.tolist())


def _tiles_in(chunk: Chunk) -> Iterator[tuple[Picture, int, range]]:
    """Each with its index, and those of its positions that the chunk has."""
    for picture in (each for each in chunk.sequence.pictures if each.end > chunk.start):
        for index, start in enumerate(picture.starts):
            end = min(start + picture.tile_tokens, chunk.start + chunk.size)
            if own := range(max(start, chunk.start), end):
                yield picture, index, own
