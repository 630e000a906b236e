"""Weight packing: writing a matrix in the kernel's order, and reading rows back as embeddings.

A weight is cut into strips of as many output rows as a tile is wide, held as `[step, row]` so that each lane
sums one output. A step is one column, or the neighbours that share a 32-bit word: two of bfloat16, four of
int8 or eight of int4, with the first in the lowest bits. PANEL rows, one strip or several, make a panel.
Scales and zeros are `[panel, group, row]`.

Each block of columns is dealt out to four planes, and the whole is `[strip of a panel, plane, panel, block,
step, row]`. So a tile reads four unbroken streams, which a core's prefetchers serve faster than one or eight.
"""

from dataclasses import dataclass, replace

from ...layouts import DTYPE_BYTES, QUANT_BITS
from ..jit.tracer import Span, Tracer
from ..jit.values import I8, I16, I32, Pointer, Value, shaped
from ..layout import PANEL
from .inputs import BLOCK_COLUMNS

PLANE_COLUMNS = 8
_STEP_COLUMNS = {"bfloat16": 2, "int8": 4, "int4": 8}


def columns_per_step(kind: str) -> int:
    return _STEP_COLUMNS.get(kind, 1)


@dataclass(frozen=True)
class Packed:
    """A matrix, or the first of a stack. Its `rows` and `depth` include their padding."""

    data: Pointer
    scales: Pointer | None
    zeros: Pointer | None
    rows: Value
    depth: Value
    groups: Value
    kind: str  # a real type, or among QUANT_BITS
    group: int

    @property
    def bits(self) -> int:
        return QUANT_BITS.get(self.kind) or 8 * DTYPE_BYTES[self.kind]

    def _after(self, start: Pointer, weights: Value, each: int) -> Pointer:
        """In steps that the compiler keeps apart, so that a loop repeats only its own."""
        return (start.viewed_as("uint8") + weights * (each * self.bits // 8)).viewed_as(start.dtype)

    def one(self, index: Value) -> "Packed":
        data = self._after(self.data, index * self.rows * (self.depth // 8), 8)
        groups = index * self.rows * self.groups
        scales, zeros = (array and array + groups for array in (self.scales, self.zeros))
        return replace(self, data=data, scales=scales, zeros=zeros)

    def at(self, row: Value, block: Value, within: Value | int) -> Pointer:
        """In the strip that begins at `row`, the step that begins at column `block + within`."""
        lanes, blocks = row.code.isa.tile_lanes, self.depth // BLOCK_COLUMNS
        plane, cell = self.rows // PANEL * blocks, lanes * PLANE_COLUMNS
        first_plane = row % PANEL // lanes * (BLOCK_COLUMNS // PLANE_COLUMNS)
        first = self.data
        for cells in (
            plane * first_plane + row // PANEL * blocks,
            block // BLOCK_COLUMNS,
            plane * (within // PLANE_COLUMNS),
        ):
            first = self._after(first, cells, cell)
        step = self._after(first, row.code.value(within % PLANE_COLUMNS), lanes)
        return step.viewed_as("int32") if columns_per_step(self.kind) > 1 else step

    def unit(self, row: Value, block: Value, within: Value | int) -> Pointer:
        """One row's word of that step, or its one weight."""
        lane = row % row.code.isa.tile_lanes
        return self.at(row - lane, block, within) + lane

    def group_at(self, row: Value, column: Value) -> Value:
        """An index into `scales` and `zeros`."""
        first = (row - row % PANEL) * self.groups + row % PANEL
        return first + column // self.group * PANEL if self.group else first

    def put(self, row: Value, block: Value, source: Pointer) -> None:
        """One block of a row, which has the matrix's own type."""
        step = columns_per_step(self.kind)
        for index in range(BLOCK_COLUMNS // step):
            target = self.unit(row, block, index * step)
            target.copy_item(source.viewed_as(target.dtype) + index)


def rows_in_panel(item: Value, first: Value, count: Value) -> tuple[Value, Value]:
    """Of `count` rows from `first` on, the range in the panel numbered `item` among those that they touch."""
    top = (first // PANEL + item) * PANEL
    return top.at_least(first), (top + PANEL).at_most(first + count)


def pack(
    k: Tracer,
    item: Value,
    rows: Pointer,
    scales: Pointer | None,
    zeros: Pointer | None,
    first: Value,
    count: Value,
    width: Value,
    matrix: Packed,
) -> None:
    """Pack one panel's share of `rows`: reals, or quantised values a byte each, beginning at row `first`."""
    ours, converted = rows_in_panel(item, first, count), k.array(BLOCK_COLUMNS, matrix.data.dtype)

    def block(span: Span) -> None:
        with k.loop(*ours) as row:
            values = span.load(rows + (row - first) * width)
            if matrix.kind == "int4":
                both = values.emit("bitcast", shaped(I16, BLOCK_COLUMNS // 2))
                values = (both | (both >> 4)).convert("trunc", I8)
            converted.store(values)
            matrix.put(row, span.start, converted)

    k.across(width, block, BLOCK_COLUMNS)
    for held, given in ((matrix.scales, scales), (matrix.zeros, zeros)):
        if held is not None and given is not None:
            with k.loop(0, matrix.groups) as group, k.loop(*ours) as row:
                value = given[(row - first) * matrix.groups + group]
                held[matrix.group_at(row, group * matrix.group)] = value


def embed(
    k: Tracer, row: Value, ids: Pointer, out: Pointer, width: Value, scale: Value, table: Packed
) -> None:
    step, token, gathered = columns_per_step(table.kind), ids[row], k.array(BLOCK_COLUMNS, table.data.dtype)

    def block(span: Span) -> None:
        for index in range(BLOCK_COLUMNS // step):
            unit = table.unit(token, span.start, index * step)
            (gathered.viewed_as(unit.dtype) + index).copy_item(unit)
        values = gathered.load(BLOCK_COLUMNS // (2 if table.kind == "int4" else 1))
        if table.scales is not None:
            if table.kind == "int4":
                half = BLOCK_COLUMNS // 2
                values = (values & 15).shuffle(
                    [at + side for at in range(half) for side in (0, half)], values >> 4
                )
            codes = values.convert("zext", I32) - (1 << table.bits - 1)
            values = codes.real() * table.scales[table.group_at(token, span.start)]
        span.store(out + row * width, values * scale)

    k.across(width, block, BLOCK_COLUMNS)
