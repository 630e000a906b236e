"""How a matmul's panels are shared between threads, and where their results go."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ..jit.tracer import Tracer
from ..jit.values import Pointer, Value
from ..layout import PANEL
from .inputs import Runs, tile_height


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
    matrix: Value
    output: Value  # the panel's first row
    start: Value
    end: Value
    height: Value  # of their tiles

    def _first_result(self, place: Value) -> Value:
        outputs = self.outputs
        if self.runs.pairs is not None:
            return self.runs.pairs[place] * outputs.stride + outputs.first
        return (place - self.start) * outputs.stride + outputs.first + self.matrix * outputs.count

    def write(self, k: Tracer, sums: Pointer, first: Value, count: Value) -> None:
        """`sums` is `[place, PANEL]`, for `count` places from `first` on."""
        outputs = self.outputs

        def rows(mask: Value | None) -> None:
            with k.loop(0, count) as row:
                total = (sums + row * PANEL).load(PANEL)
                if outputs.bias is not None:
                    total += (outputs.bias + self.matrix * outputs.count + self.output).load(PANEL, mask)
                (outputs.out + self._first_result(first + row) + self.output).store(total, mask)

        with k.when(self.output + PANEL <= outputs.count):
            rows(None)
        with k.when(self.output + PANEL > outputs.count):
            rows(k.indices(self.output, PANEL) < k.narrow(outputs.count))


def shares_of(panels: int, threads: int) -> int:
    """How many work items a matrix is cut into, when that many threads are to share it."""
    return threads * (-(-panels // threads)).bit_length()


@contextmanager
def share_of(
    k: Tracer, item: Value, threads: Value, shares: Value, runs: Runs, outputs: Outputs
) -> Iterator[Share]:
    """A loop over an item's panels. Each matrix that has rows is `shares` items, and the rest are empty.

    Memory is read fastest in long runs, but short ones make up best for a slow thread. So the first `threads`
    items are half of the matrix, the next a half of the rest, and so on; the last take all that is left.
    """
    matrix, part = runs.busy(k, item // shares), item % shares
    panels, halvings = (outputs.count + (PANEL - 1)) // PANEL, part // threads
    left, later = panels >> halvings, (panels >> halvings + 1).where(part + threads < shares, 0)
    first, end = (panels - left + (left - later) * (part % threads + side) // threads for side in (0, 1))
    with k.when(matrix < runs.matrices):
        start, stop = runs.start(matrix), runs.start(matrix + 1)
        height = tile_height(k, stop - start)
        with k.loop(first, end) as index:
            yield Share(runs, outputs, matrix, index * PANEL, start, stop, height)
