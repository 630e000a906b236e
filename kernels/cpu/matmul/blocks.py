"""Matrices in a block format: GGUF's K-quants and their kin, MXFP4 and NVFP4.

As in `packing.py`, each lane has a row. A row's 32 columns of b-bit codes fill b words, which go to b
streams: `[strip of a panel, stream, panel, block, row]`. Columns 4v to 4v + 3 are quad v, and lie in the four
bytes of a word, so one shift and one mask give a quad as bytes. A 2-bit plane's first word has quads 0 to 3,
from its low bits up. All that a row has beside its codes is `[panel, entry, row]`.

Every format is read as `code * scale - min`, with unsigned codes: a zero point z is a min of `z * scale`.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce
from operator import or_

from ...layouts import QuantFormat
from ..jit.tracer import Span, Tracer
from ..jit.values import I32, Pointer, Value
from ..layout import PANEL
from .dots import looked_up, split
from .inputs import BLOCK_COLUMNS
from .packing import rows_in_panel
from .panels import words_of_bytes

_EACH_BYTE = 0x01010101
_SIDES = ("scales", "mins", "scale_codes", "min_codes")


def zero_point(quant: QuantFormat) -> int:
    """A table's values are raised by this, so that none is negative."""
    return -min(quant.table) if quant.table else 0 if quant.has_mins else 1 << quant.bits - 1


def largest_code(quant: QuantFormat) -> int:
    return max(quant.table) + zero_point(quant) if quant.table else (1 << quant.bits) - 1


@dataclass(frozen=True)
class Blocks:
    """A matrix, or the first of a stack. Its `rows` and `depth` include their padding."""

    data: Pointer
    scales: Pointer
    mins: Pointer | None
    scale_codes: Pointer | None
    min_codes: Pointer | None
    rows: Value
    depth: Value
    scale_count: Value  # in a row, of `scales` and `mins`
    groups: Value
    quant: QuantFormat

    def count(self, side: str) -> Value:
        return self.groups if side.endswith("codes") else self.scale_count

    def one(self, index: Value) -> "Blocks":
        rows = index * self.rows
        sides = {name: side + rows * self.count(name) for name in _SIDES if (side := getattr(self, name))}
        return replace(self, data=self.data + rows * (self.depth // 8) * self.quant.bits, **sides)

    def word(self, strip: Value, block: Value, stream: Value | int) -> Pointer:
        """Of the rows from `strip` on, for the block that begins at the column `block`."""
        lanes, blocks = strip.code.isa.tile_lanes, self.depth // BLOCK_COLUMNS
        stream_cells = self.rows // PANEL * blocks
        first = stream_cells * (strip % PANEL // lanes * self.quant.bits) + strip // PANEL * blocks
        words = self.data.viewed_as("int32") + first * lanes
        return words + stream_cells * stream * lanes + block // BLOCK_COLUMNS * lanes

    def side(self, name: str, row: Value, entry: Value | int) -> Pointer:
        start: Pointer = getattr(self, name)
        return start + ((row - row % PANEL) * self.count(name) + row % PANEL) + row.code.value(entry) * PANEL


@dataclass(frozen=True)
class BlockPanel:
    """As `Panel` is for the other formats."""

    matrix: Blocks
    top: Value
    per_word: int
    lanes: int
    row: Value | int = 0

    @property
    def stride(self) -> int:
        return self.matrix.quant.group if self.per_word == 4 else 8

    @property
    def sides(self) -> tuple[Pointer, Pointer]:
        return self.matrix.scales, self.matrix.scales  # it always has mins

    def words(self, block: Value, within: Value) -> Iterator[Value]:
        quant = self.matrix.quant
        planes = [self._quads(block, within // 4, plane) for plane in range(len(quant.planes))]
        for pieces in zip(*planes, strict=True):
            codes = reduce(or_, pieces)
            if quant.table:
                codes = looked_up(codes, [value + zero_point(quant) for value in quant.table])
            yield from words_of_bytes(codes, self.per_word)

    def _quads(self, block: Value, first: Value, plane: int) -> Iterator[Value]:
        """One plane's bits of each quad of a stride, in their places in the codes."""
        planes = self.matrix.quant.planes
        bits, below = planes[plane], sum(planes[:plane])
        in_word, quads = 8 // bits, self.stride // 4
        for index in range(-(-quads // in_word)):
            address = self.matrix.word(self.top + self.row, block, first // in_word + (below + index))
            for line in range(0, 4 * self.lanes, 64):
                (address.viewed_as("uint8") + (address.code.isa.prefetch_bytes + line)).prefetch()
            word = address.load(self.lanes)
            if quads < in_word:
                word >>= (first % in_word * bits).convert("trunc", I32)
            for shift in range(-below, bits * min(quads, in_word) - below, bits):
                yield (word >> shift if shift >= 0 else word << -shift) & _EACH_BYTE * (
                    (1 << bits) - 1 << below
                )

    def scales(self, column: Value) -> Value:
        return self._of_group("scales", "scale_codes", column)

    def zeros(self, column: Value) -> Value:
        """The mins."""
        quant = self.matrix.quant
        if not quant.has_mins:
            return self.scales(column) * float(zero_point(quant))
        return self._of_group("mins", "min_codes" if self.matrix.min_codes else "scale_codes", column)

    def _of_group(self, name: str, codes_name: str, column: Value) -> Value:
        matrix, quant = self.matrix, self.matrix.quant
        entry = column // quant.scale_columns if quant.scale_columns else 0
        reals = (matrix.side(name, self.top, entry) + self.row).load(self.lanes)
        if not quant.scale_codes:
            return reals
        # A row's last block may have only one group of 16, and then the other's inputs are zeros.
        group = (
            (column // quant.group).at_most(matrix.groups - 1) if not quant.block else column // quant.group
        )
        address = matrix.side(codes_name, self.top, group) + self.row
        if quant.scale_codes == "e4m3":
            return reals * address.viewed_as("fp8").load(self.lanes)
        codes = address.load(self.lanes).convert("sext" if quant.scale_codes == "int8" else "zext", I32)
        if quant.scale_codes == "e8m0":
            return reals * (codes << 23).from_bits()
        if quant.scale_codes == "nibbles":
            codes = codes >> 4 if name == "mins" else codes & 15
        return reals * codes.real()


def pack(
    k: Tracer, item: Value, given: Blocks, first: Value, count: Value, width: Value, matrix: Blocks
) -> None:
    """Pack one panel's share of rows that begin at row `first`. `given` has them plainly, a byte a code."""
    ours, planes = rows_in_panel(item, first, count), matrix.quant.planes

    def block(span: Span) -> None:
        with k.loop(*ours) as row:
            quads, lane = split(span.load(given.data + (row - first) * width), I32), row % k.isa.tile_lanes
            for plane, bits in enumerate(planes):
                below, in_word = sum(planes[:plane]), 8 // bits
                pieces = quads >> below & _EACH_BYTE * ((1 << bits) - 1)
                for index in range(bits):
                    word = reduce(
                        or_, (pieces.lane(index * in_word + at) << at * bits for at in range(in_word))
                    )
                    (matrix.word(row - lane, span.start, below + index) + lane).store(word)

    k.across(width, block, BLOCK_COLUMNS)
    for name in _SIDES:
        if source := getattr(given, name):
            with k.loop(0, matrix.count(name)) as entry, k.loop(*ours) as row:
                matrix.side(name, row, entry).store(source[(row - first) * matrix.count(name) + entry])


def embed(
    k: Tracer, row: Value, ids: Pointer, out: Pointer, width: Value, scale: Value, table: Blocks
) -> None:
    """Dequantises the token's whole strip, and keeps its lane."""
    token, lanes, room = ids[row], k.isa.tile_lanes, k.array(PANEL)
    panel = BlockPanel(table, token - token % PANEL, 4, lanes, token % PANEL - token % lanes)
    with k.loop(0, width, panel.stride) as column:
        scales, mins = panel.scales(column), panel.zeros(column)
        within = column % BLOCK_COLUMNS
        room.store(scales)
        factor = room[token % lanes]
        room.store(mins)
        offset = room[token % lanes]
        for index, quad in enumerate(panel.words(column - within, within)):
            room.viewed_as("int32").store(quad)
            codes = (room.viewed_as("uint8") + token % lanes * 4).load(4).convert("zext", I32).real()
            (out + row * width + column + 4 * index).store((codes * factor - offset) * scale)
