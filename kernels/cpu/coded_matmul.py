"""Multiplication by a quantised matrix.

Each block of columns is summed with the bare codes as its weights, starting from the offset that its zero
makes, and only the sum is scaled. A few rows read the codes as they lie. More share a slab of codes that was
turned into float32 once. Both do the same arithmetic in the same order, and so give the same bits.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from ..layouts import CODE_BITS
from .inputs import BLOCK_COLUMNS, Runs
from .matmul import PREFETCH_BYTES, Outputs, share_of
from .packing import CODED_PANEL, Coded, columns_per_step
from .tracer import Tracer
from .values import FP8_SHORTFALL, I32, Pointer, Value, from_fp8

_SLAB_COLUMNS = 128  # 16 KiB, so that it stays in L1
_BAND_ROWS = 300  # at most this many share a slab
_UNSHARED_TILES = 2  # so few read the codes themselves sooner than a slab is written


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
        # A code stays where it is in its word, which saves a shift. Only the highest would read as negative.
        words = (first.viewed_as("int32") + self.row).load(self.lanes)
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
    """Some columns of a panel in float32, from `start` on. It is read `lanes` rows at a time, from `row`."""

    all_codes: Pointer  # [column, row]
    all_scales: Pointer  # [block, row]
    all_zeros: Pointer | None
    start: Value
    row: Value | int
    lanes: int
    stride = 4

    def _at(self, array: Pointer, column: Value, every: int) -> Pointer:
        return array + (column - self.start) // every * CODED_PANEL + self.row

    def fill(self, k: Tracer, panel: _Packed, end: Value) -> None:
        with k.loop(self.start, end, panel.stride) as column:
            for index, codes in enumerate(panel.codes(column)):
                self._at(self.all_codes, column + index, 1).store(codes)
        with k.loop(self.start, end, BLOCK_COLUMNS) as block:
            for array, values in (
                (self.all_scales, panel.scales(block)),
                (self.all_zeros, panel.zeros(block)),
            ):
                if array is not None and values is not None:
                    self._at(array, block, BLOCK_COLUMNS).store(values)

    def codes(self, column: Value) -> list[Value]:
        first = self._at(self.all_codes, column, 1)
        return [(first + index * CODED_PANEL).load(self.lanes) for index in range(self.stride)]

    def scales(self, block: Value) -> Value:
        return self._at(self.all_scales, block, BLOCK_COLUMNS).load(self.lanes)

    def zeros(self, block: Value) -> Value | None:
        if self.all_zeros is None:
            return None
        return self._at(self.all_zeros, block, BLOCK_COLUMNS).load(self.lanes)


@dataclass(frozen=True)
class _Inputs:
    x: Pointer
    offsets: Pointer | None
    depth: Value


def multiply_codes(
    k: Tracer,
    item: Value,
    x: Pointer,
    offsets: Pointer | None,
    matrix: Coded,
    shares: Value,
    runs: Runs,
    outputs: Outputs,
) -> None:
    """This item's share of one matrix's panels, against all the rows that meet that matrix."""
    inputs, totals = _Inputs(x, offsets, matrix.depth), k.array(_BAND_ROWS * CODED_PANEL)
    few = _direct_rows(k, CODED_PANEL)
    with share_of(k, item, shares, runs, outputs, CODED_PANEL) as share:
        panel, band = _Packed(matrix, share.top), k.constant(_BAND_ROWS) // share.height * share.height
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
    k: Tracer, inputs: _Inputs, first: Value, count: Value, height: Value, panel: _Packed, totals: Pointer
) -> None:
    size, lanes = _SLAB_COLUMNS * CODED_PANEL, k.isa.panel
    zeros = panel.matrix.zeros and k.array(size // BLOCK_COLUMNS)
    arrays = (k.array(size), k.array(size // BLOCK_COLUMNS), zeros)

    def tiles(weights: Callable[[Value], _Packed | _Slab], most: int) -> None:
        with k.loop(0, count, height) as row, k.loop(0, CODED_PANEL, lanes) as output:
            rest = (inputs, first + row, weights(output), start, end, totals + row * CODED_PANEL + output)
            k.specialise((count - row).at_most(height), most, lambda rows: _tile(k, rows, *rest))

    with k.loop(0, inputs.depth, _SLAB_COLUMNS) as start:
        end = (start + _SLAB_COLUMNS).at_most(inputs.depth)
        direct = (count <= height * _UNSHARED_TILES) & (height <= _direct_rows(k, lanes))
        with k.when(direct):
            tiles(lambda output: replace(panel, row=output, lanes=lanes), _direct_rows(k, lanes))
        with k.when(direct.equals(0)):
            _Slab(*arrays, start, 0, CODED_PANEL).fill(k, panel, end)
            tiles(lambda output: _Slab(*arrays, start, output, lanes), k.isa.tile_rows)


def _tile(
    k: Tracer,
    rows: int,
    inputs: _Inputs,
    place: Value,
    weights: _Packed | _Slab,
    start: Value | int,
    end: Value,
    totals: Pointer,
) -> None:
    """Add the columns from `start` to `end` to `totals`, which is `[row, CODED_PANEL]`."""
    with k.loop(start, end, BLOCK_COLUMNS) as block:
        zeros, sums = weights.zeros(block), []
        for row in range(rows):
            at = (place + row) * (inputs.depth // BLOCK_COLUMNS) + block // BLOCK_COLUMNS
            offset = 0.0 if inputs.offsets is None else inputs.offsets[at]
            sums.append(k.variable(offset if zeros is None else zeros * offset, weights.lanes))
        with k.loop(0, BLOCK_COLUMNS, weights.stride) as column:
            factors = inputs.x + place * inputs.depth + block * rows + column
            for index, codes in enumerate(weights.codes(block + column)):
                for row, total in enumerate(sums):
                    total.set(total.get().plus_product(codes, factors[row * BLOCK_COLUMNS + index]))
        scales = weights.scales(block)
        for row, total in enumerate(sums):
            target = totals + row * CODED_PANEL
            target.store(target.load(weights.lanes).plus_product(total.get(), scales))
