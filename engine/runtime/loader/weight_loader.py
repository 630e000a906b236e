"""Weights from disk into their planned buffers, through one small staging buffer."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ....kernels.interface import Array, Backend, Matrix
from ....kernels.layouts import round_up
from ...checkpoint.formats.interface import FLOAT_TYPES, StoredTensor
from ...checkpoint.schemes import Tensors
from ...checkpoint.sources.source import Folder
from ...errors import BadCheckpoint
from ...models.spec import ModelSpec, Rope
from ...models.weights import StoredModule, Weight
from ...planning.plan import Plan
from ..staging import Staging
from ..views import matrix_of
from .tensor_reader import Numbers, TensorReader
from .unpacking import Unpacker, open_unpacker

_BLOCK_NUMBERS = 1 << 20  # that are translated at a time
_ROPE_ROWS = 512  # at a time: 1 MiB for the largest head


@dataclass(frozen=True)
class _Piece:
    """One stored module, and where it goes."""

    weight: Weight
    source: StoredModule
    module: str
    expert: int
    first_row: int
    tensor: StoredTensor  # its largest


def stored_bytes(weights: Iterable[Weight], tensors: Tensors) -> int:
    """As `Loader.load_weights` counts them."""
    return sum(piece.tensor.size_bytes for piece in _pieces(weights, tensors))


def _pieces(weights: Iterable[Weight], tensors: Tensors) -> Iterator[_Piece]:
    for weight in weights:
        first_row = 0
        for source in weight.sources:
            suffix = f".{source.scheme.names[0]}" if source.scheme else source.suffix
            for expert, module in enumerate(weight.modules(source)):
                yield _Piece(weight, source, module, expert, first_row, tensors[module + suffix])
            first_row += source.held(source.rows)


def _blocks(source: StoredModule) -> Iterator[tuple[int, int, Numbers | slice]]:
    """Runs of rows, each with those of them that are held, in their order."""
    period, kept = 1, np.r_[:1]
    if source.kept and source.kept[0] == source.rows:  # one run, of which only the kept rows need be read
        _, first, end = source.kept
        yield first - first % 8, end, slice(first % 8, None)
        return
    if source.interleaved:
        period, nope_dim = source.interleaved
        kept = np.r_[:nope_dim, nope_dim:period:2, nope_dim + 1 : period : 2]
    elif source.kept:
        period, kept = source.kept[0], np.arange(*source.kept[1:])
    step = round_up(max(1, _BLOCK_NUMBERS // (source.columns or 1)), math.lcm(period, 8))
    for first in range(0, source.rows, step):
        end = min(source.rows, first + step)
        order = np.add.outer(np.arange(0, end - first, period), kept).ravel()
        yield first, end, order if period > 1 else slice(None)


class Loader:
    def __init__(self, spec: ModelSpec, plan: Plan, buffers: dict[str, Array], backend: Backend[Any]) -> None:
        self._spec, self._plan, self._buffers, self._backend = spec, plan, buffers, backend
        self._staging = Staging(buffers["staging"], backend)

    def _store(self, numbers: Numbers, matrix: Matrix, first_row: int) -> None:
        for first, (rows,) in self._staging.staged(numbers):
            self._backend.store(matrix, first_row + first, rows)

    def load_weights(
        self, weights: Iterable[Weight], folder: Folder, tensors: Tensors, *, only_biases: bool = False
    ) -> Iterator[int]:
        """Says from time to time how many more stored bytes are done."""
        # In the files' own order, for the sake of the disk.
        for piece in sorted(
            _pieces(weights, tensors), key=lambda each: (each.tensor.file, each.tensor.offset)
        ):
            done = 0
            for rows in [piece.source.rows] if only_biases else self._load(piece, folder, tensors):
                before, done = done, piece.tensor.size_bytes * rows // piece.source.rows
                yield done - before
            if bias := tensors.get(f"{piece.module}.bias"):
                self._load_bias(piece, TensorReader(folder, bias, 1))

    def _load(self, piece: _Piece, folder: Folder, tensors: Tensors) -> Iterator[int]:
        """Says from time to time how many rows are done."""
        weight, source = piece.weight, piece.source
        if source.columns is None or weight.role == "plain":
            numbers = TensorReader(folder, piece.tensor, source.columns or 1).rows(0, source.rows).T.ravel()
            offset = self._spec.norm_offset * (weight.role == "norm")
            numbers = (numbers.astype(np.float32) + np.float32(offset)) * np.float32(source.gain)
            self._staging.copy(numbers, self._buffers[weight.name].reshape(-1))
            yield source.rows
            return
        matrix = matrix_of(weight, self._buffers)
        matrix = matrix.at(piece.expert) if weight.stack and weight.role == "linear" else matrix
        if source.scheme:
            unpacker = open_unpacker(
                folder, tensors, piece.module, source.scheme, source.rows, source.columns
            )
            read = unpacker.numbers
        else:
            stored = TensorReader(folder, piece.tensor, source.columns)
            read = stored.rows
        if weight.role in ("latent_keys", "latent_values"):
            yield from self._load_mla(weight, matrix, read)
        elif source.scheme and weight.quant and weight.quant.kind == source.scheme.kind:
            yield from self._load_codes(piece, matrix, unpacker)
        elif source.scheme or source.interleaved or source.kept:
            for first, end, order in _blocks(source):
                self._store(read(first, end)[order], matrix, piece.first_row + source.held(first))
                yield end
        else:
            yield from self._load_unchanged(piece, matrix, stored)

    def _load_unchanged(self, piece: _Piece, matrix: Matrix, stored: TensorReader) -> Iterator[int]:
        """Straight from the file into the staging buffer."""
        most = len(self._staging.host) // stored.row_bytes
        for first in range(0, stored.height, most):
            count = min(most, stored.height - first)
            stored.read_into(self._staging.host[: count * stored.row_bytes], first)
            self._staging.send(count * stored.row_bytes)
            rows = self._staging.view(
                0, count * stored.row_bytes, FLOAT_TYPES[piece.tensor.dtype], (matrix.columns,)
            )
            self._backend.store(matrix, piece.first_row + first, rows)
            yield first + count

    def _load_codes(self, piece: _Piece, matrix: Matrix, unpacker: Unpacker) -> Iterator[int]:
        if matrix.order is not None and unpacker.order is not None:
            self._staging.copy(unpacker.order, matrix.order)
        for first, end, order in _blocks(piece.source):
            parts = {
                name: part for name, part in unpacker.coded(first, end)._asdict().items() if part is not None
            }
            for at, staged in self._staging.staged(*(part[order] for part in parts.values())):
                row, named = (
                    piece.first_row + piece.source.held(first) + at,
                    dict(zip(parts, staged, strict=True)),
                )
                codes, scales, zeros = named.pop("codes"), named.pop("scales"), named.pop("zeros", None)
                self._backend.store_codes(matrix, row, codes, scales, zeros, **named)
            yield end

    def _load_mla(self, weight: Weight, stack: Matrix, read: Callable[[int, int], Numbers]) -> Iterator[int]:
        """A head's stored rows make its key without RoPE, then its value. RoPE channels pass through."""
        [source] = weight.sources
        each = source.rows // weight.stack
        rank = each if source.transposed else source.columns or 0
        for head in range(weight.stack):
            start, end = head * each, (head + 1) * each
            rows = read(start - start % 8, end)[start % 8 :]
            if weight.role == "latent_values":
                block = rows[-stack.rows :]
            else:
                nope_dim = stack.columns - (stack.rows - rank)
                block = np.eye(stack.rows, stack.columns, nope_dim - rank, np.float32)
                block[:rank, :nope_dim] = rows if source.transposed else rows[:nope_dim].T
            self._store(block, stack.at(head), 0)
            yield end

    def _load_bias(self, piece: _Piece, stored: TensorReader) -> None:
        numbers = stored.rows(0, stored.height).ravel()
        if piece.weight.bias:
            bias = self._buffers[f"{piece.weight.name}.bias"].reshape(-1)[piece.expert * piece.weight.rows :]
            for first, end, order in _blocks(piece.source):
                self._staging.copy(
                    numbers[first:end][order], bias[piece.first_row + piece.source.held(first) :]
                )
        elif numbers.any():  # GPTQ's tools have written zeros for every bias that a model lacks
            raise BadCheckpoint(
                f"{piece.module} has a bias, which its config has no use for.",
                "Make sure that the config and the weights come from the same model.",
            )

    def fill_rope_tables(self) -> None:
        context = self._plan.max_model_len
        for index, rope in enumerate(self._spec.ropes):
            table = self._buffers[f"rope.{index}"]
            self._fill_rope(table[:context], rope, rope.frequencies)
            self._fill_rope(table[context:], rope, rope.short_frequencies or rope.frequencies)
            if rope.query_gain:
                gains = 1 + rope.query_gain * np.log1p(np.arange(len(table)) % context // rope.gain_tokens)
                self._staging.copy(gains.astype(np.float32), self._buffers[f"query_gains.{index}"])

    def _fill_rope(self, table: Array, rope: Rope, frequencies: tuple[float, ...]) -> None:
        """With angles in float32, as the models were trained."""
        for first in range(0, len(table), _ROPE_ROWS):
            positions = np.arange(first, min(len(table), first + _ROPE_ROWS), dtype=np.float32)
            angles = np.outer(positions, np.array(frequencies, np.float32))
            cos_sin = np.hstack((np.cos(angles), np.sin(angles)))
            self._staging.copy(cos_sin * np.float32(rope.attention_factor), table[first:])
