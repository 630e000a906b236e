"""Which rows of a matmul meet which matrix of a stack, and how those rows are arranged to be read.

A pair is a row of the output, and its place is its rank once pairs are sorted by matrix. A plain matmul is
a stack of one. Each matrix's run of places is cut into tiles, of which the last may be
short, and a tile is held as `[block, row, BLOCK_COLUMNS]`, so that its rows lie at fixed offsets.
"""

from dataclasses import dataclass

from .arithmetic import fold
from .layout import PANEL_MULTIPLE
from .tracer import Span, Tracer
from .values import Pointer, Value

BLOCK_COLUMNS = PANEL_MULTIPLE


@dataclass(frozen=True)
class Runs:
    """As `Routes` says; or without them, pair `p` meets matrix `p % matrices`."""

    places: Value
    matrices: Value
    experts: Pointer | None
    pairs: Pointer | None
    starts: Pointer | None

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
    tiles = ((rows + (k.isa.tile_rows - 1)) // k.isa.tile_rows).at_least(1)
    return (rows + tiles - 1) // tiles


def regroup(
    k: Tracer,
    item: Value,
    x: Pointer,
    out: Pointer,
    order: Pointer | None,
    offsets: Pointer | None,
    zero: Value,
    width: Value,
    depth: Value,
    pairs_per_row: Value,
    runs: Runs,
    *,
    gains: tuple[float, ...],
) -> None:
    """A tile's worth of places: converted, in the matrix's order, and padded with zeros to `depth` columns.

    Columns are multiplied by `gains` in rotation. `offsets`, which is `[place, block]`, gets what a code of
    `zero` in every column of the block would add to a sum, negated.
    """
    most, gathered = k.isa.tile_rows, k.array(BLOCK_COLUMNS)
    with k.loop(item * most, (item * most + most).at_most(runs.places)) as place:
        matrix = runs.matrix_at(place)
        height = tile_height(k, runs.start(matrix + 1) - runs.start(matrix))
        row = (place - runs.start(matrix)) % height
        count = (runs.start(matrix + 1) - (place - row)).at_most(height)
        source = x + runs.pair(place, matrix) // pairs_per_row * width
        target = out + (place - row) * depth + row * BLOCK_COLUMNS

        def block(span: Span) -> None:
            if order is None:
                values = span.load(source)
            else:
                with k.loop(0, (width - span.start).at_most(BLOCK_COLUMNS)) as column:
                    gathered[column] = source[order[matrix * width + span.start + column]]
                values = gathered.load(BLOCK_COLUMNS, span.mask)
            if offsets is not None:
                offsets[(place * depth + span.start) // BLOCK_COLUMNS] = (
                    fold(values, Value.__add__) * zero * -1.0
                )
            (target + span.start * count).store(values * k.reals(gains * (BLOCK_COLUMNS // len(gains))))

        k.across(width, block, BLOCK_COLUMNS)
