"""Numbers from the host to a device's buffers, through one small staging buffer."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...kernels.interface import Array, Backend
from ...kernels.layouts import round_up
from .arenas import open_mirror

_ALIGNMENT = 64


class Staging:
    def __init__(self, buffer: Array, backend: Backend[Any]) -> None:
        self._buffer, self._backend, self._mirror = buffer, backend, open_mirror(backend, buffer)
        self.host = self._mirror.host

    def send(self, size_bytes: int) -> None:
        self._mirror.send(size_bytes)
        self._mirror.wait()  # the host's side is about to be written again

    def view(self, start: int, end: int, dtype: str, row_shape: tuple[int, ...]) -> Array:
        return self._backend.view(self._buffer[start:end], dtype, (-1, *row_shape))

    def staged(self, *arrays: NDArray[Any]) -> Iterator[tuple[int, list[Array]]]:
        """The same rows of each on the device, as many at a time as fit."""
        most = (len(self.host) - _ALIGNMENT * len(arrays)) // sum(array[:1].nbytes for array in arrays)
        for first in range(0, len(arrays[0]), most):
            start, views = 0, []
            for array in arrays:
                part = array[first : first + most]
                np.frombuffer(self.host, part.dtype, part.size, start).reshape(part.shape)[:] = part
                views.append(self.view(start, start + part.nbytes, part.dtype.name, part.shape[1:]))
                start = round_up(start + part.nbytes, _ALIGNMENT)
            self.send(min(start, len(self.host)))
            yield first, views

    def copy(self, numbers: NDArray[Any], target: Array) -> None:
        for first, (rows,) in self.staged(numbers):
            self._backend.copy(rows, out=target[first : first + len(rows)])
