"""Rounding a weight to codes as it loads, by the rule of `quantising.py`."""

from .arithmetic import fold
from .inputs import BLOCK_COLUMNS
from .packing import CODED_PANEL, Coded, rows_in_panel
from .tracer import Span, Tracer
from .values import I8, Pointer, Value, magnitude

# Adding this rounds to the nearest integer, ties to even, and leaves it in the low bits.
_ROUNDER = 1.5 * 2**23


def quantise(
    k: Tracer,
    item: Value,
    rows: Pointer,
    first: Value,
    count: Value,
    width: Value,
    matrix: Coded,
    *,
    zero: int,
    steps: tuple[float, ...],
) -> None:
    """Those of `rows` that belong to one panel."""
    size = k.constant(matrix.group or width)
    with k.loop(0, width, size) as start:
        columns, panel = (width - start).at_most(size), rows_in_panel(item, first, count, CODED_PANEL)
        # Two passes, so that one row's long chain of divisions and sums overlaps the next row's.
        with k.loop(*panel) as row:
            weights = rows + (row - first) * width + start
            matrix.scales[matrix.group_at(row, start)] = _best_scale(k, weights, columns, zero, steps)
        with k.loop(*panel) as row:
            weights, scale = rows + (row - first) * width + start, matrix.scales[matrix.group_at(row, start)]

            def block(span: Span) -> None:
                ratios = span.load(weights) / scale
                ratios = _clamped(ratios.where(ratios.equals(ratios), 0.0), zero)
                matrix.put(row, start + span.start, ((ratios + _ROUNDER).bits() + zero).convert("trunc", I8))

            k.across(columns, block, BLOCK_COLUMNS)


def _clamped(ratios: Value, zero: int) -> Value:
    return ratios.at_least(float(-zero)).at_most(float(zero - 1))


def _best_scale(k: Tracer, weights: Pointer, columns: Value, zero: int, steps: tuple[float, ...]) -> Value:
    lanes = k.isa.lanes
    highest, lowest = k.variable(0.0, lanes), k.variable(0.0, lanes)

    def widen(span: Span) -> None:
        highest.set(span.load(weights).at_least(highest.get()))
        lowest.set(span.load(weights).at_most(lowest.get()))

    k.across(columns, widen)
    high, low = fold(highest.get(), Value.at_least), fold(lowest.get(), Value.at_most)
    largest = high.where(high + low > 0.0, low)
    inverse = k.constant(1.0) / largest
    sums = [(k.variable(0.0, lanes), k.variable(0.0, lanes)) for _ in steps]

    def measure(span: Span) -> None:
        values = span.load(weights)
        for step, (along, squares) in zip(steps, sums, strict=True):
            codes = _clamped(values * (inverse * -step), zero) + _ROUNDER - _ROUNDER
            weighted = codes * magnitude(values)
            along.set(along.get().plus_product(weighted, values))
            squares.set(squares.get().plus_product(weighted, codes))

    k.across(columns, measure)
    best = best_fit = k.constant(0.0)
    for along, squares in sums:
        total = fold(along.get(), Value.__add__)
        scale = total / fold(squares.get(), Value.__add__)
        best, best_fit = scale.where(scale * total > best_fit, best), (scale * total).at_least(best_fit)
    return best
