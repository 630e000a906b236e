"""One stored tensor, read a few rows or columns at a time."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...checkpoint.block_types import BY_NAME
from ...checkpoint.formats.interface import STORED_TYPES, StoredTensor
from ...checkpoint.sources.source import Folder, changed

Numbers = NDArray[Any]

_UNDO: dict[str, Callable[[Numbers], Numbers]] = {
    "plus_one": lambda numbers: numbers.astype(np.float32) - 1,
    "minus_one": lambda numbers: numbers.astype(np.float32) + 1,
    "minus_exp": lambda numbers: np.log(-numbers.astype(np.float32)),
}
_SLAB_BYTES, _PIECE_BYTES = 16 << 20, 2 << 20


class TensorReader:
    """As a matrix of `width` columns. bfloat16 comes as float32, and fp8 and blocks as their bytes."""

    def __init__(self, folder: Folder, tensor: StoredTensor, width: int) -> None:
        self._folder, self.tensor = folder, tensor
        if stored := STORED_TYPES.get(tensor.dtype):
            self._type = np.dtype(stored.read_as)
        else:
            block = BY_NAME[tensor.dtype]
            self._type, width = np.dtype(np.uint8), width // block.weights * block.size_bytes
        self._width, self.row_bytes = width, width * self._type.itemsize
        self.height = tensor.size_bytes // self.row_bytes
        self._slab, self._slab_start = np.empty((0, 0)), 0

    def read_into(self, target: "memoryview[int]", first_row: int) -> None:
        parity = self.tensor.alternate
        if parity is None and not self.tensor.transposed:
            self._read(target, first_row * self.row_bytes)
            return
        rows = np.frombuffer(target, self._type).reshape(-1, self._width)
        if self.tensor.transposed:
            rows[:] = self._transposed_rows(first_row, first_row + len(rows))
        else:
            rows[:] = self._stored(2 * first_row, 2 * len(rows), self._width)[parity::2]

    def _transposed_rows(self, first: int, end: int) -> Numbers:
        """Each pass through the tensor keeps a slab of them, so ask from the top down."""
        if not self._slab_start <= first <= end <= self._slab_start + len(self._slab):
            last = min(self.height, max(end, first + _SLAB_BYTES // self.row_bytes))
            parity, half = self.tensor.alternate, self.tensor.half
            every = 1 if parity is None and half is None else 2
            own = slice((half or 0) * self.height, None) if parity is None else slice(parity, None, 2)
            step = max(1, _PIECE_BYTES // (every * self.height * self._type.itemsize))
            self._slab, self._slab_start = np.empty((last - first, self._width), self._type), first
            for at in range(0, self._width, step):
                piece = self._stored(at, min(step, self._width - at), every * self.height)
                self._slab[:, at : at + step] = piece[:, own][:, first:last].T
        return self._slab[first - self._slab_start : end - self._slab_start]

    def _stored(self, first: int, count: int, width: int) -> Numbers:
        """Rows of that width, as they lie in the file."""
        block = np.empty((count, width), self._type)
        self._read(block.reshape(-1).view(np.uint8).data, first * width * self._type.itemsize)
        return block

    def _read(self, target: "memoryview[int]", start: int) -> None:
        with self._folder.open(self.tensor.file) as file:
            file.seek(self.tensor.offset + start)
            if file.readinto(target) != len(target):
                raise changed(self._folder.path / self.tensor.file)

    def rows(self, first: int, end: int) -> Numbers:
        block = np.empty((min(end, self.height) - first, self._width), self._type)
        self.read_into(block.reshape(-1).view(np.uint8).data, first)
        numbers = (block.astype(np.uint32) << 16).view(np.float32) if self.tensor.dtype == "BF16" else block
        return _UNDO[self.tensor.transform](numbers) if self.tensor.transform else numbers

    def columns(self, first: int, end: int) -> Numbers:
        """Transposed. Ask from left to right: each pass through the tensor keeps a slab of them."""
        end = min(end, self._width)
        if not self._slab_start <= first <= end <= self._slab_start + self._slab.shape[1]:
            most = (end - first) * max(1, _SLAB_BYTES // (4 * self.height * (end - first)))
            step, kept = max(1, _PIECE_BYTES // self.row_bytes), slice(first, first + most)
            self._slab = np.empty((0, 0))  # let go of the last before reading the next
            pieces = [self.rows(at, at + step)[:, kept].copy() for at in range(0, self.height, step)]
            self._slab, self._slab_start = np.concatenate(pieces), first
        return np.ascontiguousarray(self._slab[:, first - self._slab_start : end - self._slab_start].T)
