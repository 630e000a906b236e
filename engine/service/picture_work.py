"""Encodes the pictures that running sequences are about to read, a little between each two steps."""

import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass

from ..planning.plan import PICTURE_SLOTS
from ..runtime.vision.runner import TowerRunner
from ..scheduling.sequence import Picture, Sequence

_DECODING_SECONDS = 0.02  # that it waits for Pillow at a time


@dataclass
class _Encoding:
    digest: bytes
    first_row: int
    pieces: Iterator[Callable[[], object]]


class PictureWork:
    """A picture stays in its slot until that is needed, so another question about it finds it there."""

    def __init__(self, tower: TowerRunner) -> None:
        self._tower, self._decoder = tower, ThreadPoolExecutor(1, "snugllm-pictures")
        self.rows: OrderedDict[bytes, int] = OrderedDict()  # as `Sequence.picture_rows`, the last used last
        self._free = [slot * tower.vision.tower.most_tokens for slot in range(PICTURE_SLOTS)]
        self._encoding: _Encoding | None = None
        self.encoded = 0

    def work(self, running: list[Sequence], seconds: float) -> bool:
        """For about so long, if any is to be done. It says whether any was."""
        wanted = {picture.digest: picture for each in running if (picture := each.next_picture)}
        for digest in wanted.keys() & self.rows.keys():
            self.rows.move_to_end(digest)
        if self._encoding and self._encoding.digest not in wanted:
            self._free.append(self._encoding.first_row)
            self._encoding = None
        if not (encoding := self._encoding or self._begin(wanted)):
            return False
        self._encoding, deadline = encoding, time.monotonic() + seconds
        for piece in encoding.pieces:
            piece()
            if time.monotonic() >= deadline:
                return True
        self.rows[encoding.digest], self._encoding, self.encoded = encoding.first_row, None, self.encoded + 1
        return True

    def close(self) -> None:
        self._decoder.shutdown(cancel_futures=True)

    def _begin(self, wanted: dict[bytes, Picture]) -> _Encoding | None:
        """For the oldest sequence that waits. A slot that another is about to read is never taken."""
        if not (picture := next((each for digest, each in wanted.items() if digest not in self.rows), None)):
            return None
        if not self._free and (idle := next((digest for digest in self.rows if digest not in wanted), None)):
            self._free.append(self.rows.pop(idle))
        if not self._free:
            return None
        first_row = self._free.pop()
        return _Encoding(picture.digest, first_row, self._pieces(picture, first_row))

    def _pieces(self, picture: Picture, first_row: int) -> Iterator[Callable[[], object]]:
        decoding = self._decoder.submit(picture.tiles)
        while not decoding.done():
            yield lambda: wait([decoding], _DECODING_SECONDS)
        for index, pixels in enumerate(decoding.result()):
            yield from self._tower.pieces(pixels, first_row + index * picture.tile_tokens)
