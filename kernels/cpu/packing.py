"""The order in which a weight is held: writing it, and reading rows back as embeddings.

A weight is stored as panels of output rows, and a panel as `[step, row]`, so that a thread reads one unbroken
stream and each lane sums one output. A step is one column, or the neighbours that share a 32-bit word: two
of bfloat16, four of int8 or eight of int4, with the first in the lowest bits.

A panel of reals has `isa.panel` rows. One of codes has CODED_PANEL, and its scales and zeros are
`[group, row]`.
"""

from dataclasses import dataclass

from ..layouts import CODE_BITS
from .inputs import BLOCK_COLUMNS
from .layout import PANEL_MULTIPLE
from .tracer import Span, Tracer
from .values import I8, I16, I32, Pointer, Value, shaped

# Wider than some tiles: reading codes takes fewer cycles than one sum's latency, so more sums must overlap.
CODED_PANEL = PANEL_MULTIPLE
_STEP_COLUMNS = {"bfloat16": 2, "int8": 4, "int4": 8}


def columns_per_step(kind: str) -> int:
    return _STEP_COLUMNS.get(kind, 1)


@dataclass(frozen=True)
class Coded:
    """A quantised matrix, or a stack of them taken as one tall matrix."""

    data: Pointer
    scales: Pointer
    zeros: Pointer | None
    depth: Value
    groups: Value
    kind: str
    group: int

    def codes_at(self, row: Value, column: Value) -> Pointer:
        """The step that begins at `column`."""
        bits, within = CODE_BITS[self.kind], row % CODED_PANEL
        before = (row - within) * self.depth + column * CODED_PANEL + within * columns_per_step(self.kind)
        return self.data + before // (8 // bits)

    def group_at(self, row: Value, column: Value) -> Value:
        """An index into `scales` and `zeros`."""
        first = (row - row % CODED_PANEL) * self.groups + row % CODED_PANEL
        return first + column // self.group * CODED_PANEL if self.group else first

    def put(self, row: Value, column: Value, codes: Value) -> None:
        """One block of a row, given as bytes."""
        if self.kind == "int4":
            both = codes.emit("bitcast", shaped(I16, BLOCK_COLUMNS // 2))
            codes = (both | (both >> 4)).convert("trunc", I8)
        steps, target = BLOCK_COLUMNS // columns_per_step(self.kind), self.codes_at(row, column)
        if steps < BLOCK_COLUMNS:
            codes, target = codes.emit("bitcast", shaped(I32, steps)), target.viewed_as("int32")
        for index in range(steps):
            (target + index * CODED_PANEL).store(codes.lane(index))


def rows_in_panel(item: Value, first: Value, count: Value, panel: int) -> tuple[Value, Value]:
    """Of `count` rows from `first` on, the range in the panel numbered `item` among those that they touch."""
    top = (first // panel + item) * panel
    return top.at_least(first), (top + panel).at_most(first + count)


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
        with k.loop(*rows_in_panel(item, first, count, panel)) as row:
            converted.store(span.load(rows + (row - first) * width))
            target = (out + top * depth + span.start * panel + (row - top) * step).viewed_as(unit)
            for index in range(BLOCK_COLUMNS // step):
                (target + index * panel).copy_item(converted.viewed_as(unit) + index)

    k.across(width, block, BLOCK_COLUMNS)


def pack_codes(
    k: Tracer,
    item: Value,
    codes: Pointer,
    scales: Pointer,
    zeros: Pointer | None,
    first: Value,
    count: Value,
    width: Value,
    matrix: Coded,
) -> None:
    rows = rows_in_panel(item, first, count, CODED_PANEL)

    def block(span: Span) -> None:
        with k.loop(*rows) as row:
            matrix.put(row, span.start, span.load(codes + (row - first) * width))

    k.across(width, block, BLOCK_COLUMNS)
    with k.loop(0, matrix.groups) as group, k.loop(*rows) as row:
        source, target = (row - first) * matrix.groups + group, matrix.group_at(row, group * matrix.group)
        matrix.scales[target] = scales[source]
        if matrix.zeros is not None and zeros is not None:
            matrix.zeros[target] = zeros[source]


def embed(
    k: Tracer,
    row: Value,
    ids: Pointer,
    out: Pointer,
    width: Value,
    scale: Value,
    table: Pointer,
    depth: Value,
) -> None:
    panel, step, token = k.isa.panel, columns_per_step(table.dtype), ids[row]
    first = table + token // panel * panel * depth + token % panel * step
    with k.loop(0, width) as column:
        out[row * width + column] = first[column // step * step * panel + column % step] * scale


def embed_codes(
    k: Tracer, row: Value, ids: Pointer, out: Pointer, width: Value, scale: Value, table: Coded
) -> None:
    step, token = columns_per_step("int8"), ids[row]
    with k.loop(0, width) as column:
        code = table.codes_at(token, column - column % step)[column % step].convert("zext", I32)
        out[row * width + column] = (code - 128).real() * table.scales[table.group_at(token, column)] * scale
