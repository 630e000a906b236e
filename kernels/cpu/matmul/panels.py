"""Reading a panel of a weight as it is held.

It gives a vector of `lanes` rows, from `row` on, for each word of the inputs.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from ...layouts import QUANT_BITS
from ..jit.values import FP8_SHORTFALL, I16, I32, Pointer, Value, from_fp8
from .dots import split
from .inputs import BLOCK_COLUMNS
from .packing import PLANE_COLUMNS, Packed, columns_per_step


def input_gains(kind: str) -> tuple[float, ...]:
    """For real inputs: what makes up exactly for each column of a step being read too large or too small."""
    if kind not in ("int4", "int8"):
        return (FP8_SHORTFALL if kind == "fp8" else 1.0,)
    return (*(2.0**-shift for shift in range(0, 32 - QUANT_BITS[kind], QUANT_BITS[kind])), 1.0)


def _reals(words: Value, bits: int) -> list[Value]:
    """Each quantised value is masked in place, which saves a shift. The highest would read as negative."""
    masked = [words & ((1 << bits) - 1 << shift) for shift in range(0, 32 - bits, bits)]
    return [code.real() for code in (*masked, words >> 32 - bits)]


def words_of_bytes(words: Value, per_word: int) -> list[Value]:
    """Four columns' codes, a byte each, as they meet inputs that have `per_word` columns in a word."""
    if per_word == 1:
        return _reals(words, 8)
    return [words] if per_word == 4 else [words & 0x00FF00FF, split(split(words, I16) >> 8, I32)]


@dataclass(frozen=True)
class Panel:
    matrix: Packed
    top: Value
    per_word: int
    lanes: int
    row: Value | int = 0
    unrolled: bool = False  # each plane then has loads of its own, whose strides a prefetcher can learn

    @property
    def stride(self) -> int:
        """The columns that `words` covers. With bytes for inputs a block is too short to be worth a loop."""
        return BLOCK_COLUMNS if self.per_word == 4 or self.unrolled else PLANE_COLUMNS

    @property
    def sides(self) -> tuple[Pointer | None, Pointer | None]:
        return self.matrix.scales, self.matrix.zeros

    def words(self, block: Value, within: Value) -> Iterator[Value]:
        """Each is read only as it is asked for, or they would crowd out the sums."""
        matrix, step = self.matrix, columns_per_step(self.matrix.kind)
        for column in range(0, self.stride, PLANE_COLUMNS):
            first = matrix.at(self.top + self.row, block, within + column)
            for line in range(0, PLANE_COLUMNS * self.lanes * matrix.bits // 8, 64):
                (first.viewed_as("uint8") + (first.code.isa.prefetch_bytes + line)).prefetch()
            for index in range(PLANE_COLUMNS // step):
                yield from self._unpacked((first + index * self.lanes).load(self.lanes))

    def _unpacked(self, words: Value) -> list[Value]:
        kind, bits = self.matrix.kind, self.matrix.bits
        if columns_per_step(kind) == 1:
            return [from_fp8(words) if kind == "fp8" else words]
        if bits == 16 and self.per_word == 2:
            return [words]
        if bits == 16:  # a bfloat16 is the upper half of a float32, so one shift or mask widens it
            return [(words << 16).from_bits(), (words & -0x10000).from_bits()]
        if bits == 8:
            return words_of_bytes(words, self.per_word)
        return [words & 0x0F0F0F0F, (words >> 4) & 0x0F0F0F0F] if self.per_word == 4 else _reals(words, bits)

    def scales(self, column: Value) -> Value | None:
        return self._of_group(self.matrix.scales, column)

    def zeros(self, column: Value) -> Value | None:
        zeros = self._of_group(self.matrix.zeros, column)
        return None if zeros is None else zeros.convert("zext", I32).real()

    def _of_group(self, array: Pointer | None, column: Value) -> Value | None:
        at = self.matrix.group_at(self.top, column) + self.row
        return None if array is None else (array + at).load(self.lanes)
