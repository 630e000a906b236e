"""Matrix multiplication.

Each lane sums one output from the first column to the last. A few rows read a panel as it lies. More share a
slab of it that was unpacked once. Both do the same arithmetic in the same order, so a row's result does not
depend on the others.
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ...layouts import QuantFormat
from ..jit.isa import Isa
from ..jit.tracer import Tracer, Variable
from ..jit.values import Pointer, Value
from ..layout import PANEL
from . import dots
from .blocks import BlockPanel, Blocks, largest_code
from .inputs import BLOCK_COLUMNS, Runs, Tiles
from .packing import Packed
from .panels import Panel
from .shares import Outputs, share_of
from .slab import Slab

_Weights = Panel | BlockPanel | Slab
_BAND_ROWS = 300  # at most this many share a slab
_UNROLLED_ROWS = 4  # up to this many wait for memory. For more, unrolling would only lengthen the code


def integer_inputs(quant: QuantFormat, isa: Isa, byte_inputs: bool = False) -> dict[str, Any]:
    """The form of `Tiles` for integer weights. int8 inputs need a scale per block, because of outliers."""
    if quant.family == "blocks":
        as_bytes = bool(dots.products_that_fit(isa, 4, largest_code(quant)))
        return {"per_word": 4 if as_bytes else 2, "in_order": as_bytes}
    if quant.kind == "int4":
        return {"per_word": 4, "span": BLOCK_COLUMNS}
    if byte_inputs and isa.fused_dot:  # without VNNI, two products of bytes would overflow their int16
        return {"per_word": 4, "span": math.gcd(quant.group, 128), "in_order": True}
    return {"per_word": 2, "span": math.gcd(quant.group, 128)}  # a sum has at most 8 + 15 + 7 bits


def multiply(
    k: Tracer,
    item: Value,
    inputs: Tiles,
    stack: Packed | Blocks,
    threads: Value,
    shares: Value,
    runs: Runs,
    outputs: Outputs,
) -> None:
    """This item's share of one matrix's panels, against all the rows that meet that matrix."""
    totals = k.array(_BAND_ROWS * PANEL)
    with share_of(k, item, threads, shares, runs, outputs) as share:
        matrix, place = _one(stack, share.matrix, runs), (share.output, inputs.per_word, k.isa.tile_lanes)
        panel = BlockPanel(matrix, *place) if isinstance(matrix, Blocks) else Panel(matrix, *place)
        band = k.constant(_BAND_ROWS) // share.height * share.height
        with k.loop(share.start, share.end, band) as first:
            count = (share.end - first).at_most(band)
            with k.loop(0, count) as row:
                (totals + row * PANEL).store(k.constant(0.0, PANEL))
            with k.loop(0, inputs.depth, inputs.chunk) as start:
                end = (start + inputs.chunk).at_most(inputs.depth)
                _chunk(k, _Work(inputs, first, start, end, totals), count, share.height, panel)
            share.write(k, totals, first, count)


def _one(stack: Packed | Blocks, index: Value, runs: Runs) -> Packed | Blocks:
    if runs.slots is None:
        return stack.one(index)
    offset = runs.slots[index] * runs.slot_bytes
    moved: dict[str, Any] = {
        name: (array.viewed_as("uint8") + offset).viewed_as(array.dtype)
        for name, array in vars(stack).items()
        if isinstance(array, Pointer)
    }
    return replace(stack, **moved)


@dataclass(frozen=True)
class _Work:
    """Add the columns from `start` to `end`, of the rows from `place` on, to `totals`: `[row, PANEL]`."""

    inputs: Tiles
    place: Value
    start: Value
    end: Value
    totals: Pointer


def _chunk(k: Tracer, work: _Work, count: Value, height: Value, panel: Panel | BlockPanel) -> None:
    tile = partial(_tile_of_blocks, quant=panel.matrix.quant) if isinstance(panel, BlockPanel) else _tile

    def tiles(weights: _Weights, most: int) -> None:
        with k.loop(0, count, height) as row, k.loop(0, PANEL, panel.lanes) as output:
            part = replace(work, place=work.place + row, totals=work.totals + row * PANEL + output)
            strip = replace(weights, row=output)
            k.specialise((count - row).at_most(height), most, lambda rows: tile(k, rows, part, strip))

    if isinstance(panel, Panel) and panel.matrix.bits * panel.per_word == 32:  # there is nothing to unpack
        tiles(panel, k.isa.tile_rows)
        return
    # By height too, since a last band may have few rows, in tiles as tall as the others'.
    direct = (count <= k.isa.most_direct_rows) & (height <= k.isa.direct_rows)
    with k.when(direct):
        tiles(panel, k.isa.direct_rows)
    with k.when(direct.equals(0)):
        tiles(Slab.filled(k, panel, work.inputs, work.start, work.end), k.isa.tile_rows)


def _tile(k: Tracer, rows: int, work: _Work, weights: _Weights) -> None:
    inputs, lanes = work.inputs, weights.lanes
    targets = [work.totals + row * PANEL for row in range(rows)]
    base = inputs.block(work.place, rows, work.start)

    def first_of(column: Value) -> Value:
        return base + (column - work.start) // BLOCK_COLUMNS * rows

    if weights.scales(work.start) is None:
        sums = [k.variable(target.load(lanes)) for target in targets]
        with k.loop(work.start, work.end, BLOCK_COLUMNS) as block:
            _add_block(k, sums, weights, block, inputs, first_of(block))
        for target, total in zip(targets, sums, strict=True):
            target.store(total.get())
        return

    # A span is summed with the raw quantised values, starting from its zero point's offset, then scaled.
    with k.loop(work.start, work.end, inputs.span) as span:
        zeros, first = weights.zeros(span), first_of(span)

        def offset(row: int) -> Value:
            if inputs.offsets is None:
                return k.constant(0.0)
            stored = (inputs.offsets + first + row).load(1).lane(0)
            return stored if zeros is None else zeros * stored

        late = inputs.scales is not None and zeros is not None  # a real offset cannot start an integer sum
        sums = [k.variable(k.narrow(0) if late else offset(row), lanes) for row in range(rows)]
        end = (span + inputs.span).at_most(work.end) - span if inputs.span > BLOCK_COLUMNS else 1
        with k.loop(0, end, BLOCK_COLUMNS) as further:
            _add_block(k, sums, weights, span + further, inputs, first + further // BLOCK_COLUMNS * rows)
        scales = weights.scales(span)
        assert scales is not None
        for row, (target, total) in enumerate(zip(targets, sums, strict=True)):
            value, factor = total.get(), scales
            if inputs.scales is not None:
                value = dots.settled(value, inputs.per_word).real()
                factor = scales * inputs.scales[first + row]
            target.store(target.load(lanes).plus_product(value + offset(row) if late else value, factor))


def _tile_of_blocks(k: Tracer, rows: int, work: _Work, weights: _Weights, quant: QuantFormat) -> None:
    """Each group is summed with its raw codes. Its scale and its min then apply to the sum."""
    inputs, lanes, per_word = work.inputs, weights.lanes, work.inputs.per_word
    base = inputs.block(work.place, rows, work.start)
    fitting = dots.products_that_fit(k.isa, per_word, largest_code(quant))
    zero = k.constant(0.0 if inputs.scales is None else k.narrow(0), lanes)
    with k.loop(work.start, work.end, BLOCK_COLUMNS) as block, k.loop(0, inputs.sums) as part:
        first, group = base + (block - work.start) // BLOCK_COLUMNS * rows, part * quant.group
        sums, settled = [k.variable(zero) for _ in range(rows)], [k.variable(zero) for _ in range(rows)]
        with k.loop(0, quant.group, weights.stride) as further:
            for index, held in enumerate(weights.words(block, group + further)):
                if index and index % fitting == 0:  # before the narrow sums overflow
                    for total, earlier in zip(sums, settled, strict=True):
                        earlier.add(dots.settled(total.get(), per_word))
                        total.set(zero)
                _add_word(sums, held, inputs, first, (group + further) // per_word + index)
        scales, mins = weights.scales(block + group), weights.zeros(block + group)
        assert scales is not None and mins is not None and inputs.offsets is not None
        for row, (total, earlier) in enumerate(zip(sums, settled, strict=True)):
            value, factor, target = total.get(), scales, work.totals + row * PANEL
            if inputs.scales is not None:
                value = (earlier.get() + dots.settled(value, per_word)).real()
                factor = scales * inputs.scales[first + row]
            offset = inputs.offsets[(first + row) * inputs.sums + part]
            target.store(target.load(lanes).plus_product(mins, offset).plus_product(value, factor))


def _add_block(
    k: Tracer, sums: list[Variable], weights: _Weights, block: Value, inputs: Tiles, first: Value
) -> None:
    if isinstance(weights, Panel) and weights.per_word > 1 and len(sums) <= _UNROLLED_ROWS:
        weights = replace(weights, unrolled=True)
    with k.loop(0, BLOCK_COLUMNS, weights.stride) as within:
        for index, held in enumerate(weights.words(block, within)):
            _add_word(sums, held, inputs, first, within // inputs.per_word + index)


def _add_word(sums: list[Variable], held: Value, inputs: Tiles, first: Value, index: Value) -> None:
    """Add the products of `held` with each row's word of that index, in the blocks from `first` on."""
    per_word = inputs.per_word
    words = inputs.at(first).viewed_as("int32" if per_word > 1 else "float32") + index
    for row, total in enumerate(sums):
        word = (words + row * BLOCK_COLUMNS // per_word).load(1).lane(0)
        if per_word == 1:
            total.set(total.get().plus_product(held, word))
        elif inputs.scales is None:
            total.set(dots.bfloat_pairs(total.get(), held, word))
        else:
            total.set(dots.add_products(total.get(), held, word, per_word))
