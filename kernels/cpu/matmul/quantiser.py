"""Quantising a weight as it loads, by the same method as `quantising.py`.

Each lane takes one row, as in a panel, so nothing is summed across lanes and results come out packed.
"""

from ..arithmetic import ROUNDER, transposed
from ..jit.tracer import Span, Tracer
from ..jit.values import Pointer, Value, magnitude
from .inputs import BLOCK_COLUMNS
from .packing import Packed, columns_per_step, rows_in_panel


def quantise(
    k: Tracer,
    item: Value,
    rows: Pointer,
    first: Value,
    count: Value,
    width: Value,
    matrix: Packed,
    *,
    zero: int,
    steps: tuple[float, ...],
) -> None:
    """Quantise one panel's share of `rows`. The format must have groups."""
    assert matrix.scales is not None
    lanes, step, bits = k.isa.lanes, columns_per_step(matrix.kind), matrix.bits
    low, high = rows_in_panel(item, first, count)
    group, converted = k.array(matrix.group * lanes), k.array(lanes, matrix.scales.dtype)
    with k.loop(low - low % lanes, high, lanes) as top, k.loop(0, width, matrix.group) as start:
        ours = (k.indices(top, lanes) >= k.narrow(low)) & (k.indices(top, lanes) < k.narrow(high))
        columns = (matrix.depth - start).at_most(matrix.group)
        sources = [rows + ((top + at).at_least(low).at_most(high - 1) - first) * width for at in range(lanes)]

        def gather(span: Span) -> None:
            for index, values in enumerate(transposed([span.load(source + start) for source in sources])):
                (group + (span.start + index) * lanes).store(values)

        with k.loop(width - start, columns) as padding:
            (group + padding * lanes).store(k.constant(0.0, lanes))
        k.across((width - start).at_most(columns), gather)

        converted.store(_best_scales(k, group, columns, zero, steps))
        scales, target = converted.load(lanes), matrix.scales + matrix.group_at(top, start)
        target.store(scales.where(ours, target.load(lanes)))
        with k.loop(0, columns, step) as column:
            words = k.narrow(0).spread(lanes)
            for index in range(step):
                ratios = (group + (column + index) * lanes).load(lanes) / scales
                codes = (_clamped(ratios.where(ratios.equals(ratios), 0.0), zero) + (ROUNDER + zero)).bits()
                words |= (codes & (1 << bits) - 1) << bits * index
            target = matrix.unit(top, start + column - column % BLOCK_COLUMNS, column % BLOCK_COLUMNS)
            target.store(words.where(ours, target.load(lanes)))


def _clamped(ratios: Value, zero: int) -> Value:
    return ratios.at_least(float(-zero)).at_most(float(zero - 1))


def _best_scales(k: Tracer, group: Pointer, columns: Value, zero: int, steps: tuple[float, ...]) -> Value:
    lanes = k.isa.lanes
    highest, lowest = k.variable(0.0, lanes), k.variable(0.0, lanes)
    with k.loop(0, columns * lanes, lanes) as at:
        highest.set((group + at).load(lanes).at_least(highest.get()))
        lowest.set((group + at).load(lanes).at_most(lowest.get()))
    inverse = k.constant(1.0) / highest.get().where(highest.get() + lowest.get() > 0.0, lowest.get())

    best = best_fit = k.constant(0.0, lanes)
    for step in steps:
        # Two columns at a time, or each sum would wait for the last.
        along, squares = k.variable(0.0, 2 * lanes), k.variable(0.0, 2 * lanes)
        gain = (inverse * -step).shuffle([*range(lanes)] * 2)
        with k.loop(0, columns * lanes, 2 * lanes) as at:
            values = (group + at).load(2 * lanes)
            codes = _clamped(values * gain, zero) + ROUNDER - ROUNDER
            weighted = codes * magnitude(values)
            along.set(along.get().plus_product(weighted, values))
            squares.set(squares.get().plus_product(weighted, codes))
        fitted, norm = (
            s.get().shuffle(range(lanes)) + s.get().shuffle(range(lanes, 2 * lanes)) for s in (along, squares)
        )
        scale = fitted / norm
        better = scale * fitted > best_fit  # not for a group of zeros, where it is NaN
        best, best_fit = scale.where(better, best), (scale * fitted).where(better, best_fit)
    return best
