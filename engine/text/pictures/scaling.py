"""Checks pictures, and scales them to a tower's tiles."""

import hashlib
import threading
from collections import OrderedDict
from functools import partial

import numpy as np

from ...models.vision.spec import Tower
from ...models.vision.tiling import Tiling, tiling_of
from ...scheduling.sequence import Picture, Pixels
from ...units import MIB
from .decoding import decoded
from .parts import Attached

_KEPT_PIXEL_BYTES = 32 * MIB
_KEPT_TILINGS = 4096
_RESAMPLING = {"smolvlm": 1, "gemma3": 2}  # Pillow's Lanczos and bilinear. Others take its bicubic, 3


class Scaler:
    """A request that waits holds only its files. The latest pixels are kept, and the rest are made again."""

    def __init__(self, tower: Tower) -> None:
        self._tower, self._lock = tower, threading.Lock()
        self._tilings: OrderedDict[bytes, Tiling] = OrderedDict()
        self._pixels: OrderedDict[bytes, list[Pixels]] = OrderedDict()

    def checked(self, given: Attached) -> tuple[Picture, Tiling]:
        """It has no place in a prompt yet. One that a later turn sends again is not decoded again."""
        digest = hashlib.blake2b(given.content, digest_size=16).digest()
        tiling = self._tilings.get(digest) or self._scale(given, digest)[0]
        rows, columns = (side // self._tower.token_side for side in tiling.tile)
        tiles = partial(self._tiles, given, digest)
        return Picture(digest, (), (rows, columns), tiles, len(given.content)), tiling

    def _tiles(self, given: Attached, digest: bytes) -> list[Pixels]:
        return self._pixels.get(digest) or self._scale(given, digest)[1]

    def _scale(self, given: Attached, digest: bytes) -> tuple[Tiling, list[Pixels]]:
        resampling = _RESAMPLING.get(self._tower.family, 3)
        with decoded(*given) as image:
            tiling = tiling_of(self._tower, image.height, image.width)
            for height, width in tiling.resizes:
                image = image.resize((width, height), resampling)
        (rows, columns), (height, width), whole = tiling.grid, tiling.tile, np.asarray(image)
        tiles = [
            whole[r * height : (r + 1) * height, c * width : (c + 1) * width]
            for r, c in np.ndindex(rows, columns)
        ]
        tiles.append(np.asarray(image.resize((width, height), resampling)))
        with self._lock:
            self._tilings[digest], self._pixels[digest] = tiling, tiles
            if len(self._tilings) > _KEPT_TILINGS:
                self._tilings.popitem(last=False)
            while sum(tile.nbytes for each in self._pixels.values() for tile in each) > _KEPT_PIXEL_BYTES:
                self._pixels.popitem(last=False)
        return tiling, tiles
