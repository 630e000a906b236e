"""Some columns of a panel, unpacked once for many rows of inputs. A slab is read as a panel is."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ..jit.tracer import Tracer
from ..jit.values import Pointer, Value
from ..layout import PANEL
from .blocks import BlockPanel
from .inputs import BLOCK_COLUMNS, Tiles
from .panels import Panel


@dataclass(frozen=True)
class Slab:
    """The columns of one chunk of the inputs, which begins at `start`."""

    all_words: Pointer  # [word, row]
    all_scales: Pointer | None  # [group, row]
    all_zeros: Pointer | None
    start: Value
    per_word: int
    lanes: int
    group: int  # the columns for an entry of those two
    row: Value | int = 0

    @classmethod
    def filled(cls, k: Tracer, panel: Panel | BlockPanel, inputs: Tiles, start: Value, end: Value) -> "Slab":
        per_word, group = panel.per_word, BLOCK_COLUMNS // inputs.sums
        words = k.array(inputs.chunk // per_word * PANEL, "int32" if per_word > 1 else "float32")
        room = inputs.chunk // group * PANEL
        scales, zeros = (side and k.array(room) for side in panel.sides)
        slab = cls(words, scales, zeros, start, per_word, panel.lanes, group)
        with k.loop(0, PANEL, panel.lanes) as row:
            replace(slab, row=row)._fill(k, replace(panel, row=row), end, inputs.span // inputs.sums)
        return slab

    def _fill(self, k: Tracer, panel: Panel | BlockPanel, end: Value, span: int) -> None:
        with (
            k.loop(self.start, end, BLOCK_COLUMNS) as block,
            k.loop(0, BLOCK_COLUMNS, panel.stride) as within,
        ):
            for index, word in enumerate(panel.words(block, within)):
                (self._at(self.all_words, block + within, self.per_word) + index * PANEL).store(word)
        with k.loop(self.start, end, span) as column:
            scales, zeros = panel.scales(column), panel.zeros(column)
            for array, values in ((self.all_scales, scales), (self.all_zeros, zeros)):
                if array is not None and values is not None:
                    self._at(array, column, self.group).store(values)

    @property
    def stride(self) -> int:
        return self.group if self.per_word == 4 else 4 * self.per_word

    def _at(self, array: Pointer, column: Value, every: int) -> Pointer:
        return array + (column - self.start) * (PANEL // every) + self.row

    def words(self, block: Value, within: Value) -> Iterator[Value]:
        first = self._at(self.all_words, block + within, self.per_word)
        return ((first + word * PANEL).load(self.lanes) for word in range(self.stride // self.per_word))

    def scales(self, column: Value) -> Value | None:
        return self._of_block(self.all_scales, column)

    def zeros(self, column: Value) -> Value | None:
        return self._of_block(self.all_zeros, column)

    def _of_block(self, array: Pointer | None, column: Value) -> Value | None:
        return None if array is None else self._at(array, column, self.group).load(self.lanes)
