"""Weights from disk into their planned buffers, through one small staging buffer."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ...kernels.interface import Backend, Matrix
from ..checkpoint.headers import FLOAT_TYPES, StoredTensor
from ..checkpoint.source import Folder, unreadable
from ..errors import BadCheckpoint
from ..events import OnProgress, Progress
from ..families.spec import ModelSpec
from ..families.weights import weights


def load_weights(
    spec: ModelSpec,
    folder: Folder,
    stored: dict[str, StoredTensor],
    buffers: dict[str, Tensor],
    backend: Backend[Any],
    on_progress: OnProgress,
) -> None:
    pieces = []
    for weight in weights(spec):
        first_row = 0
        for name, rows in weight.sources.items():
            pieces.append((stored[name], weight, first_row))
            first_row += rows
    done, total = 0, sum(tensor.size_bytes for tensor, _, _ in pieces)
    # In the files' own order, for the sake of the disk.
    for tensor, weight, row in sorted(pieces, key=lambda piece: (piece[0].file, piece[0].offset)):
        for block in _read_blocks(folder, tensor, buffers["staging"]):
            if weight.columns is None:
                buffers[weight.name][row : row + len(block)].copy_(block)
            else:
                backend.store(Matrix(buffers[weight.name], weight.rows, weight.columns), row, block)
            row, done = row + len(block), done + block.nbytes
            on_progress(Progress("Loading weights", done, total))


def _read_blocks(folder: Folder, tensor: StoredTensor, staging: Tensor) -> Iterator[Tensor]:
    """Whole rows at a time. Each block is overwritten by the next."""
    block_bytes = len(staging) - len(staging) % (tensor.size_bytes // tensor.shape[0])
    path, dtype = folder.path / tensor.file, getattr(torch, FLOAT_TYPES[tensor.dtype])
    try:
        with open(path, "rb") as file:
            file.seek(tensor.offset)
            for start in range(0, tensor.size_bytes, block_bytes):
                block = staging[: min(block_bytes, tensor.size_bytes - start)]
                if file.readinto(block.numpy().data) != len(block):
                    raise BadCheckpoint(f"{path} changed while it was being read.", "Start again.")
                yield block.view(dtype).view(-1, *tensor.shape[1:])
    except OSError as error:
        raise unreadable(path, error) from None


def fill_rotary_tables(spec: ModelSpec, buffers: dict[str, Tensor]) -> None:
    """In place, and with angles in float32, as the models were trained."""
    for index, rotary in enumerate(spec.rotaries):
        table, frequencies = buffers[f"rotary.{index}"], torch.tensor(rotary.frequencies, dtype=torch.float32)
        for first in range(0, len(table), 1024):
            cosines, sines = table[first : first + 1024].chunk(2, dim=1)
            positions = torch.arange(first, first + len(sines), dtype=torch.float32)
            cosines.copy_(torch.outer(positions, frequencies, out=sines)).cos_()
            sines.sin_()
        table.mul_(rotary.magnitude)
