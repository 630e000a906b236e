"""Which rows of a matmul meet which matrix of a stack, and how those rows are arranged to be read.

A pair is a row with one of its matrices, and its place is its rank once pairs are sorted by matrix. A plain
matmul is a stack of one. Each matrix's run of places is cut into tiles, of which the last may be short, and
the inputs are held as `[chunk, tile, block, row, BLOCK_COLUMNS]`: the order in which they are read.
"""

from dataclasses import dataclass

from ..arithmetic import ROUNDER, fold, row_fold
from ..jit.tracer import Span, Tracer
from ..jit.values import I8, I16, I32, I64, Pointer, Value, magnitude
from ..layout import PANEL
from .dots import split, sums_in_halves

BLOCK_COLUMNS = PANEL
_CHUNK_WORDS = 128  # 16 KiB of a panel, which stays in L1 while every tile meets it


@dataclass(frozen=True)
class Runs:
    """Each matrix's run of places: from MoE's `Routes`, or else pair `p` meets matrix `p % matrices`."""

    places: Value
    matrices: Value
    experts: Pointer | None
    pairs: Pointer | None
    starts: Pointer | None
    slots: Pointer | None  # of an expert cache
    slot_bytes: Value

    def start(self, matrix: Value) -> Value:
        return matrix * (self.places // self.matrices) if self.starts is None else self.starts[matrix]

    def matrix_at(self, place: Value) -> Value:
        if self.experts is None or self.pairs is None:
            return place // (self.places // self.matrices)
        return self.experts[self.pairs[place]]

    def pair(self, place: Value, matrix: Value) -> Value:
        if self.pairs is None:
            return (place - self.start(matrix)) * self.matrices + matrix
        return self.pairs[place]

    def busy(self, k: Tracer, rank: Value) -> Value:
        """The matrix of this rank among those that have rows, or `matrices` if there are too few."""
        if self.starts is None:
            return rank
        met, passed = k.variable(0), k.variable(0)
        with k.loop(0, self.matrices) as matrix:
            met.add(k.constant(1).where(self.starts[matrix + 1] > self.starts[matrix], 0))
            passed.add(k.constant(1).where(met.get() <= rank, 0))
        return passed.get()


def tile_height(k: Tracer, rows: Value) -> Value:
    """As even as the fewest tiles allow: a tile of two rows waits on its sums, so 4 + 4 beats 6 + 2."""
    most = k.constant(k.isa.direct_rows).where(rows <= k.isa.most_direct_rows, k.isa.tile_rows)
    tiles = ((rows + most - 1) // most).at_least(1)
    return (rows + tiles - 1) // tiles


@dataclass(frozen=True)
class Rows:
    """A matmul's input as it is given. It is read in the matrix's `order`, if that has one."""

    x: Pointer
    order: Pointer | None
    width: Value
    pairs_per_row: Value


@dataclass(frozen=True)
class Tiles:
    """A matmul's input as it is packed for the kernel, padded with zeros to `depth` columns.

    A 32-bit word holds `per_word` columns. Integers have a scale for each `span` columns.
    `offsets` has what the zero point in every column of a span would add to a sum, negated. Both are in
    tiles of `[block, row]`, and a span's entry is that of its first block.

    For a block format (`of_blocks`), a span is one block. Its offsets are the negated sums of the inputs, as
    reals, with one for each of its `sums` groups side by side.
    """

    words: Pointer
    offsets: Pointer | None
    scales: Pointer | None
    places: Value
    depth: Value
    per_word: int = 1
    span: int = BLOCK_COLUMNS
    of_blocks: bool = False
    sums: int = 1
    in_order: bool = False  # if not, a word's integers are in the order that masks unpack the weights

    @property
    def chunk(self) -> int:
        return _CHUNK_WORDS * self.per_word

    def block(self, place: Value, rows: Value | int, column: Value) -> Value:
        """For the first row of the tile at `place`: how many blocks are held before this column's."""
        start = column - column % self.chunk
        width = (self.depth - start).at_most(self.chunk)
        return (start * self.places + place * width + (column - start) * rows) // BLOCK_COLUMNS

    def at(self, block: Value) -> Pointer:
        start = self.words.viewed_as("int32") + block * (BLOCK_COLUMNS // self.per_word)
        return start.viewed_as(self.words.dtype)


def regroup(
    k: Tracer, item: Value, given: Rows, out: Tiles, zero: Value, runs: Runs, *, gains: tuple[float, ...]
) -> None:
    """Pack one tile's worth of input rows. Reals are multiplied by `gains`, which repeat along the row."""
    most, gathered = k.isa.tile_rows, k.array(out.span)
    with k.loop(item * most, (item * most + most).at_most(runs.places)) as place:
        matrix = runs.matrix_at(place)
        height = tile_height(k, runs.start(matrix + 1) - runs.start(matrix))
        row = (place - runs.start(matrix)) % height
        count = (runs.start(matrix + 1) - (place - row)).at_most(height)
        source = given.x + runs.pair(place, matrix) // given.pairs_per_row * given.width

        with k.loop(0, given.width, out.span) as start:
            columns, values = (given.width - start).at_most(out.span), source + start
            if given.order is not None:
                with k.loop(0, columns) as column:
                    gathered[column] = source[given.order[matrix * given.width + start + column]]
                values = gathered
            first = out.block(place - row, count, start) + row
            if out.scales is not None:
                _round(k, values, columns, out, first, count, zero)
            else:
                _convert(k, values, columns, out, first, zero, gains)


def _store_sums(out: Tiles, block: Value, values: Value, gain: Value) -> None:
    assert out.offsets is not None
    size = BLOCK_COLUMNS // out.sums
    for part in range(out.sums):
        group = values.shuffle(range(part * size, (part + 1) * size))
        out.offsets[block * out.sums + part] = fold(group, Value.__add__) * gain


def _convert(
    k: Tracer,
    values: Pointer,
    columns: Value,
    out: Tiles,
    block: Value,
    zero: Value,
    gains: tuple[float, ...],
) -> None:
    def convert(span: Span) -> None:
        if out.offsets is not None:
            _store_sums(out, block, span.load(values), zero * -1.0)
        out.at(block).store(span.load(values) * k.reals(gains * (BLOCK_COLUMNS // len(gains))))

    k.across(columns, convert, BLOCK_COLUMNS)


def _round(
    k: Tracer, values: Pointer, columns: Value, out: Tiles, first: Value, rows: Value, zero: Value
) -> None:
    """Quantise one span of activations, so that its largest is the largest integer. NaN gives a NaN scale."""
    element, step = (I16 if out.per_word == 2 else I8), 2 * out.per_word
    limit = float((1 << element.width - 1) - 1)
    least = k.constant(1e-30).bits()  # as bits, NaN is larger than any number
    largest = row_fold(k, columns, lambda span: magnitude(span.load(values)).bits(), Value.at_least, least)
    gain, total = k.constant(limit) / largest.from_bits(), k.variable(0.0, BLOCK_COLUMNS)
    # One mask leaves the even columns of a word of weights, and a shift before it the odd ones.
    starts = range(0, BLOCK_COLUMNS, step)
    order = [at + odd + even for at in starts for odd in (0, 1) for even in range(0, step, 2)]

    order = list(range(BLOCK_COLUMNS)) if out.in_order else order

    def convert(span: Span) -> None:
        shifted = span.load(values) * gain + ROUNDER
        total.add(shifted - ROUNDER)
        words = split(shifted.bits().convert("trunc", element).shuffle(order), I32)
        out.at(first + span.start // BLOCK_COLUMNS * rows).store(words)

    k.across(columns, convert, BLOCK_COLUMNS)
    assert out.offsets is not None and out.scales is not None
    out.scales[first] = largest.from_bits() / limit
    if out.of_blocks:
        _store_sums(out, first, total.get(), largest.from_bits() / -limit)
        return
    offset = fold(total.get(), Value.__add__) * zero * -1.0  # exact: the sum has 22 bits, and zero one
    if out.offsets.dtype == "int32":  # a sum starts from it
        offset = offset.convert("fptosi", I64)
        offset = offset & 0xFFFF if sums_in_halves(k.isa, out.per_word) else offset
    out.offsets[first] = offset
