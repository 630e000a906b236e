"""A quantised checkpoint's matrices, translated to the one form that backends are given."""

import math
from abc import ABC, abstractmethod

import numpy as np

from ...checkpoint.block_types import BY_NAME
from ...checkpoint.schemes import Fp4Scheme, Scheme, Tensors
from ...checkpoint.sources.source import Folder
from ...errors import BadCheckpoint
from .block_decoders import DECODERS
from .coded import Coded, dequantised
from .tensor_reader import Numbers, TensorReader

_AWQ_FIELDS = (0, 4, 1, 5, 2, 6, 3, 7)  # where in a word each of its eight rows is


class Unpacker(ABC):
    """One stored matrix. Rows are asked for from the top down, starting at multiples of 8."""

    order: Numbers | None = None  # of its columns, if they are held in another

    def __init__(
        self, folder: Folder, tensors: Tensors, module: str, scheme: Scheme, rows: int, columns: int
    ) -> None:
        self._scheme, self._rows, self._columns = scheme, rows, columns
        self._name = f"{module} of {folder.path}"
        self._quant, shapes = (
            scheme.quant(columns, "float32"),
            scheme.expected(module, rows, columns, tensors),
        )
        codes, *others = (
            TensorReader(folder, tensors[name], shapes[name][1][-1]) if name in shapes else None
            for name in (f"{module}.{part}" for part in scheme.names)
        )
        assert codes
        self._codes = codes
        self._open(*others)

    @abstractmethod
    def _open(self, *others: TensorReader | None) -> None:
        """Takes the rest of the tensors in `Scheme.names`."""

    @abstractmethod
    def coded(self, first: int, end: int) -> Coded: ...

    def numbers(self, first: int, end: int) -> Numbers:
        """For a matrix that is not held as it is stored."""
        values = dequantised(self.coded(first, end), self._quant)
        return values if self.order is None else values[:, np.argsort(self.order)]

    def _whole_scale(self, stored: TensorReader | None) -> float:
        """The one number that NVFP4 has for a matrix."""
        scale = float(stored.rows(0, 1).item()) if stored else 1.0
        divides = isinstance(self._scheme, Fp4Scheme) and self._scheme.divides
        if not math.isfinite(scale) or (divides and not scale):
            raise BadCheckpoint(f"{self._name} has the global scale {scale}.", "Download it again.")
        return 1 / scale if divides else scale


class _GgufUnpacker(Unpacker):
    def _open(self, *others: TensorReader | None) -> None:
        self._factor = self._whole_scale(others[0])

    def coded(self, first: int, end: int) -> Coded:
        rows, block = self._codes.rows(first, end), BY_NAME[self._codes.tensor.dtype]
        parts = DECODERS[block.name](rows.reshape(-1, block.size_bytes))
        coded = Coded(*(None if part is None else part.reshape(len(rows), -1) for part in parts))  # type: ignore[arg-type]
        return (
            coded
            if self._quant.scale_columns
            else coded._replace(scales=_fp4_scales(len(rows), self._factor))
        )


class _Fp4Unpacker(Unpacker):
    def _open(self, *others: TensorReader | None) -> None:
        scales, stored, _ = others
        assert scales
        self._scales, self._factor = scales, self._whole_scale(stored)

    def coded(self, first: int, end: int) -> Coded:
        codes = _bytes_apart(self._codes.rows(first, end), 4)[:, : self._columns]
        return Coded(codes, _fp4_scales(len(codes), self._factor), scale_codes=self._scales.rows(first, end))


def _fp4_scales(rows: int, factor: float) -> Numbers:
    return np.full((rows, 1), factor / 2, np.float32)  # the table has twice the values


class _GroupUnpacker(Unpacker):
    """Integers or FP8, with their scales and zeros in tensors of their own."""

    def _open(self, *others: TensorReader | None) -> None:
        scales, self._zeros, groups = others
        assert scales
        self._scales = scales
        self.order = self._order(groups.rows(0, 1)[0]) if groups else None

    def _order(self, groups: Numbers) -> Numbers | None:
        """The columns, sorted by their groups."""
        plain = np.arange(self._columns) // (self._scheme.group or self._columns)
        groups = plain if (groups < 0).any() else groups
        order = np.argsort(groups, kind="stable").astype(np.int32)
        if not np.array_equal(groups[order], plain):
            raise self._contradiction("has groups of other sizes than its config says", "group_size")
        if not self._scheme.reordered and not np.array_equal(groups, plain):
            raise self._contradiction("is in activation order, which its config denies", "desc_act")
        return order if self._scheme.reordered else None

    def _contradiction(self, found: str, key: str) -> BadCheckpoint:
        return BadCheckpoint(f"{self._name} {found}.", f"Correct {key} in its quantization_config.")

    def coded(self, first: int, end: int) -> Coded:
        scheme, middle = self._scheme, 0 if self._scheme.kind == "fp8" else 1 << self._scheme.bits - 1
        if scheme.packing == "plain":
            codes = self._codes.rows(first, end).view(np.uint8) + np.uint8(middle)
        elif scheme.packing == "awq":
            codes = self._down_the_rows(self._codes, first, end)
        else:
            words = self._codes.columns(first, end) if scheme.transposed else self._codes.rows(first, end)
            codes = _bytes_apart(words.view(np.uint8), scheme.bits)[:, : self._columns]
        if scheme.bits < 8 and scheme.packing == "plain" and codes.max() >> scheme.bits:
            raise self._contradiction(f"has values of more than {scheme.bits} bits", "num_bits")

        zeros = None
        if self._zeros and self._zeros.tensor.dtype in ("I32", "U32"):
            zeros = (self._down_the_rows(self._zeros, first, end) + scheme.zeros_less_one) & (2 * middle - 1)
        elif self._zeros:
            zeros = self._by_row(self._zeros, first, end).view(np.uint8) + np.uint8(middle)
        if zeros is not None and not scheme.has_zeros and (zeros != middle).any():
            raise self._contradiction("is not symmetric, as its config says", "sym or symmetric")
        return Coded(
            codes if self.order is None else codes.take(self.order, axis=1),
            self._by_row(self._scales, first, end).astype(np.float32),
            zeros if scheme.has_zeros else None,
        )

    def _by_row(self, stored: TensorReader, first: int, end: int) -> Numbers:
        if self._scheme.transposed:
            return stored.columns(first, end)
        blocks = np.arange(first, end) // (self._scheme.block_rows or self._rows)
        return np.asarray(stored.rows(int(blocks[0]), int(blocks[-1]) + 1)[blocks - blocks[0]])

    def _down_the_rows(self, stored: TensorReader, first: int, end: int) -> Numbers:
        """From words that each hold one column of several rows."""
        bits, each = self._scheme.bits, 32 // self._scheme.bits
        words = (stored.columns if self._scheme.transposed else stored.rows)(first // each, -(-end // each))
        fields = np.empty((len(words), each, words.shape[1]), np.uint8)
        for row, field in enumerate(_AWQ_FIELDS if self._scheme.packing == "awq" else range(each)):
            fields[:, row] = words >> field * bits & (1 << bits) - 1
        return fields.reshape(-1, words.shape[1])[: end - first]


def open_unpacker(
    folder: Folder, tensors: Tensors, module: str, scheme: Scheme, rows: int, columns: int
) -> Unpacker:
    kind = {"gguf": _GgufUnpacker, "fp4": _Fp4Unpacker}.get(scheme.packing, _GroupUnpacker)
    return kind(folder, tensors, module, scheme, rows, columns)


def _bytes_apart(packed: Numbers, bits: int) -> Numbers:
    if bits == 8:
        return packed
    pairs = packed.astype("<u2")
    pairs |= pairs << 4
    pairs &= 0x0F0F
    return pairs.view(np.uint8)
