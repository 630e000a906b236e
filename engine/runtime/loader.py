"""Weights from disk into their planned buffers, through one small staging buffer."""

from collections.abc import Iterator
from typing import Any

from ...kernels.interface import Array, Backend, Matrix
from ..checkpoint.headers import FLOAT_TYPES, StoredTensor
from ..checkpoint.source import Folder, unreadable
from ..errors import BadCheckpoint
from ..events import OnProgress, Progress
from ..families.spec import ModelSpec
from ..families.weights import weights

_ROTARY_ROWS = 512  # at a time: 1 MiB for the largest head


class Loader:
    def __init__(self, spec: ModelSpec, buffers: dict[str, Array], backend: Backend[Any]) -> None:
        self._spec, self._buffers, self._backend = spec, buffers, backend
        self._exchange = backend.exchange(buffers["staging"])
        self._staging = self._exchange.host

    def _staged(self, size_bytes: int, dtype: str, row_shape: tuple[int, ...]) -> Array:
        self._exchange.send(size_bytes)
        self._exchange.wait()  # the host's side is about to be written again
        return self._backend.view(self._buffers["staging"][:size_bytes], dtype, (-1, *row_shape))

    def load_weights(self, folder: Folder, stored: dict[str, StoredTensor], on_progress: OnProgress) -> None:
        pieces = []
        for weight in weights(self._spec):
            first_row = 0
            for name, rows in weight.sources.items():
                pieces.append((stored[name], weight, first_row))
                first_row += rows
        done, total = 0, sum(tensor.size_bytes for tensor, _, _ in pieces)
        # In the files' own order, for the sake of the disk.
        for tensor, weight, row in sorted(pieces, key=lambda piece: (piece[0].file, piece[0].offset)):
            target = self._buffers[weight.name]
            for size_bytes in self._stage(folder, tensor):
                block = self._staged(size_bytes, FLOAT_TYPES[tensor.dtype], tensor.shape[1:])
                if weight.columns is None:
                    self._backend.copy(block, out=target[row : row + len(block)])
                else:
                    self._backend.store(Matrix(target, weight.rows, weight.columns), row, block)
                row, done = row + len(block), done + size_bytes
                on_progress(Progress("Loading weights", done, total))

    def _stage(self, folder: Folder, tensor: StoredTensor) -> Iterator[int]:
        """Fills the staging buffer with whole rows, again and again, and says with how many bytes."""
        most = len(self._staging) - len(self._staging) % (tensor.size_bytes // tensor.shape[0])
        path = folder.path / tensor.file
        try:
            with open(path, "rb") as file:
                file.seek(tensor.offset)
                for start in range(0, tensor.size_bytes, most):
                    size_bytes = min(most, tensor.size_bytes - start)
                    if file.readinto(self._staging[:size_bytes]) != size_bytes:
                        raise BadCheckpoint(f"{path} changed while it was being read.", "Start again.")
                    yield size_bytes
        except OSError as error:
            raise unreadable(path, error) from None

    def fill_rotary_tables(self) -> None:
        """With angles in float32, as the models were trained."""
        import numpy as np  # not before the plan: under a tight ulimit, importing it aborts the process

        for index, rotary in enumerate(self._spec.rotaries):
            table, frequencies = self._buffers[f"rotary.{index}"], np.array(rotary.frequencies, np.float32)
            for first in range(0, len(table), _ROTARY_ROWS):
                rows = table[first : first + _ROTARY_ROWS]
                angles = np.outer(np.arange(first, first + len(rows), dtype=np.float32), frequencies)
                block = (np.hstack((np.cos(angles), np.sin(angles))) * np.float32(rotary.magnitude)).tobytes()
                self._staging[: len(block)] = block
                self._backend.copy(self._staged(len(block), "float32", rows.shape[1:]), out=rows)
