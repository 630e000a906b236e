"""Multiplication by a quantised matrix.

Each span of columns is summed with the bare codes as its weights, starting from the offset that its zero
makes, and only the sum is scaled. The inputs are reals, or integers of twice the codes' bits. A few rows read
the codes as they lie. More share a slab of codes that was unpacked once. Both do the same arithmetic in the
same order, and so give the same bits.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from ..layouts import CODE_BITS, Coding
from . import dots
from .inputs import BLOCK_COLUMNS, Runs, Tiles
from .matmul import PREFETCH_BYTES, Outputs, share_of
from .packing import CODED_PANEL, Coded, columns_per_step
from .tracer import Tracer
from .values import FP8_SHORTFALL, I16, I32, Pointer, Value, from_fp8

_SLAB_WORDS = 128  # 16 KiB, so that it stays in L1
_BAND_ROWS = 300  # at most this many share a slab
_UNSHARED_TILES = 2  # so few read the codes themselves sooner than a slab is written


def integer_inputs(coding: Coding) -> dict[str, int]:
    """The form of `Tiles` for integer codes. Bytes need a scale for every block, because of outliers."""
    if coding.kind == "int4":
        return {"per_word": 4, "span": BLOCK_COLUMNS}
    return {"per_word": 2, "span": math.gcd(coding.group, 128)}  # a sum has at most 8 + 15 + 7 bits


def input_gains(kind: str) -> tuple[float, ...]:
    """What makes up, exactly, for each column of a step being read too large or too small."""
    if kind == "fp8":
        return (FP8_SHORTFALL,)
    return (*(2.0**-shift for shift in range(0, 32 - CODE_BITS[kind], CODE_BITS[kind])), 1.0)


@dataclass(frozen=True)
class _Packed:
    """A panel of the matrix itself. It is read `lanes` rows at a time, from `row`."""

    matrix: Coded
    top: Value
    per_word: int
    row: Value | int = 0
    lanes: int = CODED_PANEL

    @property
    def stride(self) -> int:
        return max(4, columns_per_step(self.matrix.kind))

    def codes(self, column: Value) -> list[Value]:
        """Of `stride` columns."""
        bits, first = CODE_BITS[self.matrix.kind], self.matrix.codes_at(self.top, column)
        for line in range(0, self.stride * CODED_PANEL * bits // 8, 64):
            (first + (PREFETCH_BYTES + line)).prefetch()
        if self.matrix.kind == "fp8":
            return [
                from_fp8((first + self.row + at * CODED_PANEL).load(self.lanes)) for at in range(self.stride)
            ]
        words = (first.viewed_as("int32") + self.row).load(self.lanes)
        if self.per_word == 2:
            return [words & 0x00FF00FF, dots.split(dots.split(words, I16) >> 8, I32)]
        if self.per_word == 4:
            return [words & 0x0F0F0F0F, (words >> 4) & 0x0F0F0F0F]
        # A code stays where it is in its word, which saves a shift. Only the highest would read as negative.
        masked = [words & ((1 << bits) - 1 << shift) for shift in range(0, 32 - bits, bits)]
        return [code.real() for code in (*masked, words >> 32 - bits)]

    def scales(self, block: Value) -> Value:
        first = self.matrix.scales + self.matrix.group_at(self.top, block)
        (first + 8 * CODED_PANEL).prefetch()
        return (first + self.row).load(self.lanes)

    def zeros(self, block: Value) -> Value | None:
        if self.matrix.zeros is None:
            return None
        zeros = (self.matrix.zeros + self.matrix.group_at(self.top, block) + self.row).load(self.lanes)
        return zeros.convert("zext", I32).real()


@dataclass(frozen=True)
class _Slab:
    """Some columns of a panel, unpacked, from `start` on. It is read `lanes` rows at a time, from `row`."""

    all_codes: Pointer  # [word, row]
    all_scales: Pointer  # [block, row]
    all_zeros: Pointer | None
    start: Value
    per_word: int
    row: Value | int
    lanes: int

    @property
    def stride(self) -> int:
        return BLOCK_COLUMNS if self.per_word == 4 else 4 * self.per_word

    def _at(self, array: Pointer, column: Value, every: int) -> Pointer:
        return array + (column - self.start) // every * CODED_PANEL + self.row

    def fill(self, k: Tracer, panel: _Packed, end: Value, span: int) -> None:
        with k.loop(self.start, end, panel.stride) as column:
            for index, codes in enumerate(panel.codes(column)):
                (self._at(self.all_codes, column, self.per_word) + index * CODED_PANEL).store(codes)
        with k.loop(self.start, end, span) as block:
            for array, values in (
                (self.all_scales, panel.scales(block)),
                (self.all_zeros, panel.zeros(block)),
            ):
                if array is not None and values is not None:
                    self._at(array, block, BLOCK_COLUMNS).store(values)

    def codes(self, column: Value) -> Iterable[Value]:
        """Each is loaded only as it is asked for, or they would crowd out the sums."""
        first = self._at(self.all_codes, column, self.per_word)
        return ((first + word * CODED_PANEL).load(self.lanes) for word in range(self.stride // self.per_word))

    def scales(self, block: Value) -> Value:
        return self._at(self.all_scales, block, BLOCK_COLUMNS).load(self.lanes)

    def zeros(self, block: Value) -> Value | None:
        if self.all_zeros is None:
            return None
        return self._at(self.all_zeros, block, BLOCK_COLUMNS).load(self.lanes)


def multiply_codes(
    k: Tracer, item: Value, inputs: Tiles, matrix: Coded, shares: Value, runs: Runs, outputs: Outputs
) -> None:
    """This item's share of one matrix's panels, against all the rows that meet that matrix."""
    totals = k.array(_BAND_ROWS * CODED_PANEL)
    few = _direct_rows(k, CODED_PANEL)
    with share_of(k, item, shares, runs, outputs, CODED_PANEL) as share:
        panel, band = (
            _Packed(matrix, share.top, inputs.per_word),
            k.constant(_BAND_ROWS) // share.height * share.height,
        )
        with k.loop(share.start, share.end, band) as first:
            count = (share.end - first).at_most(band)
            with k.loop(0, count) as row:
                (totals + row * CODED_PANEL).store(k.constant(0.0, CODED_PANEL))
            with k.when(share.end - share.start <= few):
                k.specialise(
                    count, few, lambda rows: _tile(k, rows, inputs, first, panel, 0, matrix.depth, totals)
                )
            with k.when((share.end - share.start) > few):
                _in_slabs(k, inputs, first, count, share.height, panel, totals)
            share.write(k, totals, first, count)


def _direct_rows(k: Tracer, lanes: int) -> int:
    """The tallest tile that leaves half of the registers for unpacking codes."""
    return k.isa.registers * k.isa.lanes // (2 * lanes)


def _in_slabs(
    k: Tracer, inputs: Tiles, first: Value, count: Value, height: Value, panel: _Packed, totals: Pointer
) -> None:
    columns, lanes = _SLAB_WORDS * inputs.per_word, k.isa.panel
    codes = k.array(_SLAB_WORDS * CODED_PANEL, "int32" if inputs.per_word > 1 else "float32")
    blocks = columns // BLOCK_COLUMNS * CODED_PANEL
    arrays = (codes, k.array(blocks), panel.matrix.zeros and k.array(blocks))

    def tiles(weights: Callable[[Value], _Packed | _Slab], most: int) -> None:
        with k.loop(0, count, height) as row, k.loop(0, CODED_PANEL, lanes) as output:
            rest = (inputs, first + row, weights(output), start, end, totals + row * CODED_PANEL + output)
            k.specialise((count - row).at_most(height), most, lambda rows: _tile(k, rows, *rest))

    with k.loop(0, inputs.depth, columns) as start:
        end = (start + columns).at_most(inputs.depth)
        direct = (count <= height * _UNSHARED_TILES) & (height <= _direct_rows(k, lanes))
        with k.when(direct):
            tiles(lambda output: replace(panel, row=output, lanes=lanes), _direct_rows(k, lanes))
        with k.when(direct.equals(0)):
            _Slab(*arrays, start, inputs.per_word, 0, CODED_PANEL).fill(k, panel, end, inputs.span)
            tiles(lambda output: _Slab(*arrays, start, inputs.per_word, output, lanes), k.isa.tile_rows)


def _tile(
    k: Tracer,
    rows: int,
    inputs: Tiles,
    place: Value,
    weights: _Packed | _Slab,
    start: Value | int,
    end: Value,
    totals: Pointer,
) -> None:
    """Add the columns from `start` to `end` to `totals`, which is `[row, CODED_PANEL]`."""
    per_word, offsets, lanes = inputs.per_word, inputs.offsets, weights.lanes
    with k.loop(start, end, inputs.span) as span:
        zeros, first = weights.zeros(span), inputs.block(place, rows, span)

        def offset(row: int) -> Value:
            if offsets is None:
                return k.constant(0.0)
            return (offsets + first + row).load(1).lane(0) if zeros is None else zeros * offsets[first + row]

        late = per_word > 1 and zeros is not None  # an offset that is no integer cannot start the sum
        sums = [k.variable(k.narrow(0) if late else offset(row), lanes) for row in range(rows)]

        def add_block(block: Value) -> None:
            with k.loop(0, BLOCK_COLUMNS, weights.stride) as column:
                words = inputs.at(first + (block - span) // BLOCK_COLUMNS * rows) + column // per_word
                for index, codes in enumerate(weights.codes(block + column)):
                    for row, total in enumerate(sums):
                        word = (words + (row * BLOCK_COLUMNS // per_word + index)).load(1).lane(0)
                        if per_word == 1:
                            total.set(total.get().plus_product(codes, word))
                        else:
                            total.set(dots.add_products(total.get(), codes, word, per_word))

        if inputs.span == BLOCK_COLUMNS:
            add_block(span)
        else:
            with k.loop(span, (span + inputs.span).at_most(end), BLOCK_COLUMNS) as block:
                add_block(block)
        scales = weights.scales(span)
        for row, total in enumerate(sums):
            value, factor, target = total.get(), scales, totals + row * CODED_PANEL
            if inputs.scales is not None:
                value, factor = dots.settled(value, per_word).real(), scales * inputs.scales[first + row]
            target.store(target.load(lanes).plus_product(value + offset(row) if late else value, factor))
