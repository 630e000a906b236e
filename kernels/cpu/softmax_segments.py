"""Attention's context in segments, which several threads can share as in FlashDecoding.

Segments begin at fixed positions and are merged from first to last, and one that a query does not see changes
none of its bits. So the result is the same for any number of threads, and for any batch.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from .arithmetic import LOWEST, power_of_half
from .jit.tracer import Span, Tracer
from .jit.values import Pointer, Value

SHORTEST_SEGMENT = 256
_BEFORE_DOUBLING = 8  # so no segment is more than a quarter of the context before it, and there are few


def count_segments(context: int) -> int:
    count, start, size = 0, 0, SHORTEST_SEGMENT
    while start < context:
        count, start = count + 1, start + size
        size *= 1 + (start == _BEFORE_DOUBLING * size)
    return count


@contextmanager
def segments(k: Tracer, first: Value, end: Value) -> Iterator[tuple[Value, Value, Value]]:
    """A loop over those that have any of these positions: each one's index, and its share of them."""
    index, start, size = k.variable(0), k.variable(0), k.variable(SHORTEST_SEGMENT)
    with k.as_long_as(lambda: start.get() < end):
        stop = start.get() + size.get()
        with k.when(stop > first):
            yield index.get(), start.get().at_least(first), stop.at_most(end)
        index.add(1)
        start.set(stop)
        size.add(size.get().where(stop.equals(size.get() * _BEFORE_DOUBLING), 0))


@dataclass(frozen=True)
class Merged:
    """One query's softmax over some segments: its weighted values, its largest score and its weights' sum."""

    mixed: Pointer
    value_dim: int

    @classmethod
    def room(cls, k: Tracer, queries: int, value_dim: int) -> "Merged":
        return cls(k.array(queries * merged_numbers(value_dim)), value_dim)

    @property
    def top(self) -> Pointer:
        return self.mixed + self.value_dim

    @property
    def total(self) -> Pointer:
        return self.top + 1

    def at(self, index: Value) -> "Merged":
        return Merged(self.mixed + index * merged_numbers(self.value_dim), self.value_dim)

    def begin(self, k: Tracer, sink: Value | None) -> None:
        """A sink is the largest score so far, so its weight is 1."""
        k.across(self.value_dim, lambda span: span.store(self.mixed, k.constant(0.0, span.lanes)))
        self.top[0], self.total[0] = (LOWEST, 0.0) if sink is None else (sink, 1.0)

    def set(self, k: Tracer, mixed: Pointer, top: Value, total: Value) -> None:
        k.across(self.value_dim, lambda span: span.store(self.mixed, span.load(mixed)))
        self.top[0], self.total[0] = top, total

    def add(self, k: Tracer, mixed: Pointer, top: Value, total: Value) -> None:
        both = top.at_least(self.top[0])
        earlier, later = power_of_half(both - self.top[0]), power_of_half(both - top)

        def channels(span: Span) -> None:
            span.store(self.mixed, (span.load(self.mixed) * earlier).plus_product(span.load(mixed), later))

        k.across(self.value_dim, channels)
        self.top[0], self.total[0] = both, (self.total[0] * earlier).plus_product(total, later)

    def write(self, k: Tracer, out: Pointer) -> None:
        k.across(self.value_dim, lambda span: span.store(out, span.load(self.mixed) / self.total[0]))


def merged_numbers(value_dim: int) -> int:
    """In whole cache lines, which two threads then never share."""
    return (value_dim + 2 + 15) // 16 * 16


@dataclass(frozen=True)
class Partials:
    """A `Merged` for each token, head and segment."""

    numbers: Pointer
    heads: Value
    segments: Value
    value_dim: int

    def at(self, token: Value, head: Value, segment: Value) -> Merged:
        return Merged(self.numbers, self.value_dim).at((token * self.heads + head) * self.segments + segment)
