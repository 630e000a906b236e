"""Matrix multiplication, and the two other things that know the packed order of a weight.

A weight is stored as panels of `isa.panel` output rows, and a panel as `[step, row]`, so that a thread
reads one unbroken stream and each lane sums one output from the first column to the last. A step is one
column, or for bfloat16 two neighbours in a 32-bit word. The order of that sum is the same for any
number of input rows, so a row's result does not depend on the others.
"""

from typing import Any

from llvmlite import ir

from ..layouts import DTYPE_BYTES
from .isa import Isa
from .tracer import Span, Tracer
from .values import Pointer, Value

# Inputs are regrouped as [tile, block, row, BLOCK_COLUMNS], so a tile's rows lie at fixed offsets.
BLOCK_COLUMNS = 32
_PREFETCH_BYTES = 4096


def columns_per_step(dtype: str) -> int:
    return 2 if dtype == "bfloat16" else 1


def input_dtype(isa: Isa, weight_dtype: str) -> str:
    return "bfloat16" if isa.bfloat_dot and weight_dtype == "bfloat16" else "float32"


def pack(
    k: Tracer,
    item: Value,
    rows: Pointer,
    out: Pointer,
    first: Value,
    count: Value,
    width: Value,
    depth: Value,
) -> None:
    """Convert and transpose those of `rows` that belong to one panel. They are a weight's from `first` on."""
    panel, step = k.isa.panel, columns_per_step(out.dtype)
    top = (first // panel + item) * panel
    converted = k.array(BLOCK_COLUMNS, out.dtype)
    unit = "int32" if step == 2 else out.dtype

    def block(span: Span) -> None:
        with k.loop(top.at_least(first), (top + panel).at_most(first + count)) as row:
            converted.store(span.load(rows + (row - first) * width))
            target = (out + top * depth + span.start * panel + (row - top) * step).viewed_as(unit)
            for index in range(BLOCK_COLUMNS // step):
                (target + index * panel).copy_item(converted.viewed_as(unit) + index)

    k.across(width, block, BLOCK_COLUMNS)


def embed(
    k: Tracer, row: Value, ids: Pointer, table: Pointer, out: Pointer, width: Value, depth: Value
) -> None:
    panel, step, token = k.isa.panel, columns_per_step(table.dtype), ids[row]
    first = table + token // panel * panel * depth + token % panel * step
    with k.loop(0, width) as column:
        out[row * width + column] = first[column // step * step * panel + column % step]


def regroup(
    k: Tracer, tile: Value, x: Pointer, out: Pointer, rows: Value, width: Value, depth: Value
) -> None:
    """One tile of a matmul's input, converted and padded with zeros to `depth` columns."""
    height = k.isa.tile_rows
    with k.loop(0, (rows - tile * height).at_most(height)) as row:
        source = x + (tile * height + row) * width
        target = out + tile * height * depth + row * BLOCK_COLUMNS
        k.across(width, lambda span: (target + span.start * height).store(span.load(source)), BLOCK_COLUMNS)


def multiply(
    k: Tracer,
    item: Value,
    x: Pointer,
    weight: Pointer,
    bias: Pointer | None,
    out: Pointer,
    rows: Value,
    outputs: Value,
    depth: Value,
    items: Value,
) -> None:
    """This item's share of the panels, against every tile of the regrouped input."""
    panel, height, lanes = k.isa.panel, k.isa.tile_rows, k.isa.lanes
    panels = (outputs + (panel - 1)) // panel
    sums = k.array(height * panel)
    with (
        k.loop(panels * item // items * panel, panels * (item + 1) // items * panel, panel) as column,
        k.loop(0, rows, height) as first,
    ):
        count = (rows - first).at_most(height)
        operands = (x + first * depth, weight + column * depth)
        k.specialise(count, height, lambda known: _tile(k, known, *operands, depth, sums))

        def write(offset: int, mask: Value | None) -> None:
            with k.loop(0, count) as row:
                total = (sums + row * panel + offset).load(lanes)
                if bias is not None:
                    total += (bias + column + offset).load(lanes, mask)
                (out + (first + row) * outputs + column + offset).store(total, mask)

        with k.when(column + panel <= outputs):
            for offset in range(0, panel, lanes):
                write(offset, None)
        with k.when(column + panel > outputs):
            for offset in range(0, panel, lanes):
                write(offset, k.indices(column + offset, lanes) < k.narrow(outputs))


def _tile(k: Tracer, rows: int, x: Pointer, weight: Pointer, depth: Value, out: Pointer) -> None:
    panel, lanes, step = k.isa.panel, k.isa.lanes, columns_per_step(weight.dtype)
    item_bytes = DTYPE_BYTES[weight.dtype]
    sums = [[k.variable(0.0, lanes) for _ in range(0, panel, lanes)] for _ in range(rows)]
    with k.loop(0, depth, BLOCK_COLUMNS) as block, k.loop(0, BLOCK_COLUMNS, step) as column:
        weights = weight + (block + column) * panel
        inputs = x + block * k.isa.tile_rows + column
        for line in range(0, panel * step * item_bytes, 64):
            (weights + (_PREFETCH_BYTES + line) // item_bytes).prefetch()
        if x.dtype == "bfloat16":
            words = [(weights.viewed_as("int32") + at).load(lanes) for at in range(0, panel, lanes)]
            for row, totals in enumerate(sums):
                pair = (inputs + row * BLOCK_COLUMNS).viewed_as("int32").load(1).shuffle([0] * lanes)
                for total, word in zip(totals, words, strict=True):
                    total.set(_dot_pairs(total.get(), word, pair))
        else:
            for half in range(step):
                values = [_column(weights, at, half, lanes) for at in range(0, panel, lanes)]
                for row, totals in enumerate(sums):
                    factor = inputs[row * BLOCK_COLUMNS + half]
                    for total, value in zip(totals, values, strict=True):
                        total.set(total.get().plus_product(value, factor))
    for row, totals in enumerate(sums):
        for index, total in enumerate(totals):
            (out + row * panel + index * lanes).store(total.get())


def _column(weights: Pointer, at: int, half: int, lanes: int) -> Value:
    if weights.dtype != "bfloat16":
        return (weights + at).load(lanes)
    # A bfloat16 is the upper half of a float32, so one shift or mask widens it.
    words = (weights.viewed_as("int32") + at).load(lanes)
    return (words & -0x10000 if half else words << 16).from_bits()


class _BFloat(ir.Type):  # type: ignore[misc]
    """LLVM's `bfloat`, which llvmlite does not name."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, _BFloat)

    def __hash__(self) -> int:
        return hash(_BFloat)


def _dot_pairs(total: Value, left: Value, right: Value) -> Value:
    pairs = [side.emit("bitcast", ir.VectorType(_BFloat(), 32)).raw for side in (left, right)]
    name = "llvm.x86.avx512bf16.dpbf16ps.512"
    return Value(total.code, total.code.call(name, total.raw.type, total.raw, *pairs))
