"""Reading a panel of a weight: as it is held, or from a slab into which some of it was unpacked.

Both give a vector of `lanes` rows, from `row` on, for each word of the inputs.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ...layouts import QUANT_BITS
from ..jit.tracer import Tracer
from ..jit.values import FP8_SHORTFALL, I16, I32, Pointer, Value, from_fp8
from ..layout import PANEL
from .dots import split
from .inputs import BLOCK_COLUMNS, Tiles
from .packing import PLANE_COLUMNS, Packed, columns_per_step

# Further ahead is slower: each request holds one of L1's few miss buffers until memory answers, where the
# core's own prefetcher would have brought the line to L2 by now.
_PREFETCH_BYTES = 256


def input_gains(kind: str) -> tuple[float, ...]:
    """For real inputs: what makes up exactly for each column of a step being read too large or too small."""
    if kind not in ("int4", "int8"):
        return (FP8_SHORTFALL if kind == "fp8" else 1.0,)
    return (*(2.0**-shift for shift in range(0, 32 - QUANT_BITS[kind], QUANT_BITS[kind])), 1.0)


@dataclass(frozen=True)
class Panel:
    matrix: Packed
    top: Value
    per_word: int
    lanes: int
    row: Value | int = 0

    @property
    def stride(self) -> int:
        """The columns that `words` covers. With bytes for inputs a block is too short to be worth a loop."""
        return BLOCK_COLUMNS if self.per_word == 4 else PLANE_COLUMNS

    def words(self, block: Value, within: Value) -> Iterator[Value]:
        """Each is read only as it is asked for, or they would crowd out the sums."""
        matrix, step = self.matrix, columns_per_step(self.matrix.kind)
        for column in range(0, self.stride, PLANE_COLUMNS):
            first = matrix.at(self.top + self.row, block, within + column)
            for line in range(0, PLANE_COLUMNS * self.lanes * matrix.bits // 8, 64):
                (first.viewed_as("uint8") + (_PREFETCH_BYTES + line)).prefetch()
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
        if self.per_word == 2:
            return [words & 0x00FF00FF, split(split(words, I16) >> 8, I32)]
        if self.per_word == 4:
            return [words & 0x0F0F0F0F, (words >> 4) & 0x0F0F0F0F]
        # Each quantised value is masked in place, which saves a shift. The highest would read as negative.
        masked = [words & ((1 << bits) - 1 << shift) for shift in range(0, 32 - bits, bits)]
        return [code.real() for code in (*masked, words >> 32 - bits)]

    def scales(self, column: Value) -> Value | None:
        return self._of_group(self.matrix.scales, column)

    def zeros(self, column: Value) -> Value | None:
        zeros = self._of_group(self.matrix.zeros, column)
        return None if zeros is None else zeros.convert("zext", I32).real()

    def _of_group(self, array: Pointer | None, column: Value) -> Value | None:
        at = self.matrix.group_at(self.top, column) + self.row
        return None if array is None else (array + at).load(self.lanes)


@dataclass(frozen=True)
class Slab:
    """The columns of one chunk of the inputs, which begins at `start`."""

    all_words: Pointer  # [word, row]
    all_scales: Pointer | None  # [block, row]
    all_zeros: Pointer | None
    start: Value
    per_word: int
    lanes: int
    row: Value | int = 0

    @classmethod
    def filled(cls, k: Tracer, panel: Panel, inputs: Tiles, start: Value, end: Value) -> "Slab":
        matrix, per_word = panel.matrix, panel.per_word
        words = k.array(inputs.chunk // per_word * PANEL, "int32" if per_word > 1 else "float32")
        room = inputs.chunk // BLOCK_COLUMNS * PANEL
        scales, zeros = (array and k.array(room) for array in (matrix.scales, matrix.zeros))
        slab = cls(words, scales, zeros, start, per_word, panel.lanes)
        with k.loop(0, PANEL, panel.lanes) as row:
            replace(slab, row=row)._fill(k, replace(panel, row=row), end, inputs.span)
        return slab

    def _fill(self, k: Tracer, panel: Panel, end: Value, span: int) -> None:
        with (
            k.loop(self.start, end, BLOCK_COLUMNS) as block,
            k.loop(0, BLOCK_COLUMNS, panel.stride) as within,
        ):
            for index, word in enumerate(panel.words(block, within)):
                (self._at(self.all_words, block + within, self.per_word) + index * PANEL).store(word)
        with k.loop(self.start, end, span) as column:
            scales, zeros = panel.scales(column), panel.zeros(column)
            for array, values in ((self.all_scales, scales), (self.all_zeros, zeros)):
                if array is not None and values is not None:
                    self._at(array, column, BLOCK_COLUMNS).store(values)

    @property
    def stride(self) -> int:
        return BLOCK_COLUMNS if self.per_word == 4 else 4 * self.per_word

    def _at(self, array: Pointer, column: Value, every: int) -> Pointer:
        return array + (column - self.start) * (PANEL // every) + self.row

    def words(self, block: Value, within: Value) -> Iterator[Value]:
        first = self._at(self.all_words, block + within, self.per_word)
        return ((first + word * PANEL).load(self.lanes) for word in range(self.stride // self.per_word))

    def scales(self, column: Value) -> Value | None:
        return self._of_block(self.all_scales, column)

    def zeros(self, column: Value) -> Value | None:
        return self._of_block(self.all_zeros, column)

    def _of_block(self, array: Pointer | None, column: Value) -> Value | None:
        return None if array is None else self._at(array, column, BLOCK_COLUMNS).load(self.lanes)
