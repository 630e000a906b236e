"""Matrix multiplication: how it is shared between threads, and the kernel for weights that are reals.

Each lane sums one output from the first column to the last. The order of that sum is the same for any number
of input rows, so a row's result does not depend on the others.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ..layouts import DTYPE_BYTES
from . import dots
from .inputs import BLOCK_COLUMNS, Runs, Tiles, tile_height
from .isa import Isa
from .layout import PANEL_MULTIPLE
from .packing import columns_per_step
from .tracer import Tracer
from .values import Pointer, Value

PREFETCH_BYTES = 4096


def input_dtype(isa: Isa, weight_dtype: str) -> str:
    return "bfloat16" if isa.bfloat_dot and weight_dtype == "bfloat16" else "float32"


@dataclass(frozen=True)
class Outputs:
    """Rows `stride` apart. From `first` on, each has the `count` results of one pair, or of every head."""

    out: Pointer
    bias: Pointer | None
    count: Value
    stride: Value
    first: Value


@dataclass(frozen=True)
class Share:
    """One panel of one matrix, and the places from `start` to `end` that meet it."""

    runs: Runs
    outputs: Outputs
    panel: int
    matrix: Value
    output: Value  # the panel's first row in its matrix
    top: Value  # and in the whole stack
    start: Value
    end: Value
    height: Value  # of their tiles

    def _first_result(self, place: Value) -> Value:
        outputs = self.outputs
        if self.runs.pairs is not None:
            return self.runs.pairs[place] * outputs.stride + outputs.first
        return (place - self.start) * outputs.stride + outputs.first + self.matrix * outputs.count

    def write(self, k: Tracer, sums: Pointer, first: Value, count: Value) -> None:
        """`sums` is `[place, panel]`, for `count` places from `first` on."""
        outputs = self.outputs

        def rows(mask: Value | None) -> None:
            with k.loop(0, count) as row:
                total = (sums + row * self.panel).load(self.panel)
                if outputs.bias is not None:
                    total += (outputs.bias + self.output).load(self.panel, mask)
                (outputs.out + self._first_result(first + row) + self.output).store(total, mask)

        with k.when(self.output + self.panel <= outputs.count):
            rows(None)
        with k.when(self.output + self.panel > outputs.count):
            rows(k.indices(self.output, self.panel) < k.narrow(outputs.count))


@contextmanager
def share_of(
    k: Tracer, item: Value, shares: Value, runs: Runs, outputs: Outputs, panel: int
) -> Iterator[Share]:
    """A loop over an item's panels. Each matrix that has rows is `shares` items, and the rest are empty."""
    matrix, part = runs.busy(k, item // shares), item % shares
    panels = (outputs.count + (panel - 1)) // panel
    padded = (outputs.count + (PANEL_MULTIPLE - 1)) // PANEL_MULTIPLE * PANEL_MULTIPLE
    with k.when(matrix < runs.matrices):
        start, end = runs.start(matrix), runs.start(matrix + 1)
        height = tile_height(k, end - start)
        with k.loop(panels * part // shares, panels * (part + 1) // shares) as index:
            output = index * panel
            yield Share(runs, outputs, panel, matrix, output, matrix * padded + output, start, end, height)


def multiply(
    k: Tracer,
    item: Value,
    inputs: Tiles,
    weight: Pointer,
    shares: Value,
    runs: Runs,
    outputs: Outputs,
) -> None:
    """This item's share of one matrix's panels, against every tile of the rows that meet that matrix."""
    panel, height, depth = k.isa.panel, k.isa.tile_rows, inputs.depth
    sums = k.array(height * panel)
    with (
        share_of(k, item, shares, runs, outputs, panel) as share,
        k.loop(share.start, share.end, share.height) as first,
    ):
        count = (share.end - first).at_most(share.height)
        operands = (inputs.words + first * depth, weight + share.top * depth)
        k.specialise(count, height, lambda known: _tile(k, known, *operands, depth, sums))
        share.write(k, sums, first, count)


def _tile(k: Tracer, rows: int, x: Pointer, weight: Pointer, depth: Value, out: Pointer) -> None:
    panel, lanes, step = k.isa.panel, k.isa.lanes, columns_per_step(weight.dtype)
    item_bytes = DTYPE_BYTES[weight.dtype]
    sums = [[k.variable(0.0, lanes) for _ in range(0, panel, lanes)] for _ in range(rows)]
    with k.loop(0, depth, BLOCK_COLUMNS) as block, k.loop(0, BLOCK_COLUMNS, step) as column:
        weights = weight + (block + column) * panel
        inputs = x + block * rows + column
        for line in range(0, panel * step * item_bytes, 64):
            (weights + (PREFETCH_BYTES + line) // item_bytes).prefetch()
        if x.dtype == "bfloat16":
            words = [(weights.viewed_as("int32") + at).load(lanes) for at in range(0, panel, lanes)]
            for row, totals in enumerate(sums):
                pair = (inputs + row * BLOCK_COLUMNS).viewed_as("int32").load(1).shuffle([0] * lanes)
                for total, word in zip(totals, words, strict=True):
                    total.set(dots.bfloat_pairs(total.get(), word, pair))
        else:
            for half in range(step):
                if half and (rows + 2) * len(sums[0]) >= k.isa.registers:  # or the words would push a sum out
                    k.forget_loads()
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
