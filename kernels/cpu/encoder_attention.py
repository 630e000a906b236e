"""Bidirectional attention over packed sequences, with an online softmax and no KV cache.

Each lane has a query of its own. So keys and values are read as they lie, the softmax needs no sum across
lanes, and a query's result does not depend on the others.
"""

import math
from dataclasses import dataclass

from .arithmetic import LOWEST, power_of_half, transposed
from .jit.tracer import Span, Tracer
from .jit.values import Pointer, Value

ITEM_TOKENS = 128
_BLOCK_KEYS = 64
_VECTORS = 2  # of queries in a tile


@dataclass(frozen=True)
class _Tile:
    """The running softmax of some queries. All is held with a query to a lane."""

    lanes: int
    head_dim: int
    queries: Pointer  # [channel, query], scaled so that scores are logarithms to base 2
    mixed: Pointer  # [channel, query]: the weighted values so far
    top: Pointer  # the largest score so far
    total: Pointer


def attend(
    k: Tracer,
    item: Value,
    qkv: Pointer,
    sequence_ids: Pointer,
    starts: Pointer,
    out: Pointer,
    tokens: Value,
    heads: Value,
    scale: Value,
    *,
    head_dim: int,
) -> None:
    """An item is one head of ITEM_TOKENS tokens, which may belong to several sequences."""
    first, head, width = item // heads * ITEM_TOKENS, item % heads, heads * head_dim
    last, reach = (first + ITEM_TOKENS).at_most(tokens), _VECTORS * k.isa.lanes
    size = -(-head_dim // k.isa.lanes) * k.isa.lanes  # whole squares are transposed
    queries, mixed = k.array(ITEM_TOKENS * size), k.array(ITEM_TOKENS * size)
    top, total = k.array(ITEM_TOKENS), k.array(ITEM_TOKENS)
    keys, values, weights = (k.array(_BLOCK_KEYS * side) for side in (head_dim, head_dim, reach))

    def tile(at: Value, lanes: int = reach) -> _Tile:
        return _Tile(lanes, head_dim, queries + at * size, mixed + at * size, top + at, total + at)

    def head_of(token: Value, part: int) -> Pointer:
        return qkv + (token * 3 + part) * width + head * head_dim

    with k.loop(sequence_ids[first], sequence_ids[last - 1] + 1) as sequence:
        start, end = starts[sequence], starts[sequence + 1]
        own = start.at_least(first)
        count = end.at_most(last) - own
        with k.loop(0, count, reach) as at:
            _begin(k, tile(at), head_of(own + at, 0), width * 3, count - at, scale * math.log2(math.e))
        with k.loop(start, end, _BLOCK_KEYS) as block:
            seen, height = (end - block).at_most(_BLOCK_KEYS), _height(k)
            # Copied, because rows that are a multiple of 4 KiB apart would evict each other from L1.
            with k.loop(0, (seen + height - 1) // height * height) as row:
                for part, target in ((1, keys + row * head_dim), (2, values + row * head_dim)):
                    source = head_of(block + row.at_most(seen - 1), part)
                    k.across(head_dim, lambda span: span.store(target, span.load(source)))
            with k.loop(0, count, reach) as at:
                vectors = ((count - at + k.isa.lanes - 1) // k.isa.lanes).at_most(_VECTORS)
                k.specialise(
                    vectors,
                    _VECTORS,
                    lambda known: _advance(k, tile(at, known * k.isa.lanes), keys, values, seen, weights),
                )
        with k.loop(0, count, reach) as at:
            _finish(k, tile(at), out + (own + at) * width + head * head_dim, width, count - at)


def _height(k: Tracer) -> int:
    return k.isa.registers // (2 * _VECTORS)


def _begin(k: Tracer, tile: _Tile, source: Pointer, stride: Value, count: Value, gain: Value) -> None:
    lanes = k.isa.lanes
    with k.loop(0, count.at_most(tile.lanes), lanes) as first:

        def square(span: Span) -> None:
            rows = [span.load(source + (first + row).at_most(count - 1) * stride) for row in range(lanes)]
            for channel, vector in enumerate(transposed(rows)):
                at = (span.start + channel) * tile.lanes + first
                (tile.queries + at).store(vector * gain)
                (tile.mixed + at).store(k.constant(0.0, lanes))

        k.across(tile.head_dim, square)
    tile.top.store(k.constant(LOWEST, tile.lanes))
    tile.total.store(k.constant(0.0, tile.lanes))


def _advance(k: Tracer, tile: _Tile, keys: Pointer, values: Pointer, seen: Value, weights: Pointer) -> None:
    """Over one block of keys. Past `seen`, the last is repeated, which leaves the largest score as it is."""
    lanes, head_dim, height, stride = tile.lanes, tile.head_dim, _height(k), _VECTORS * k.isa.lanes
    top = k.variable(tile.top.load(lanes))
    with k.loop(0, seen, height) as first:
        sums = [k.variable(0.0, lanes) for _ in range(height)]
        with k.loop(0, head_dim) as channel:
            query, key = (tile.queries + channel * stride).load(lanes), keys + first * head_dim + channel
            for index, score in enumerate(sums):
                score.set(score.get().plus_product(query, key[index * head_dim]))
        for index, score in enumerate(sums):
            (weights + (first + index) * stride).store(score.get())
            top.set(score.get().at_least(top.get()))

    rescale = power_of_half(top.get() - tile.top.load(lanes))
    total = k.variable(tile.total.load(lanes) * rescale)
    with k.loop(0, seen) as row:
        weight = power_of_half(top.get() - (weights + row * stride).load(lanes))
        (weights + row * stride).store(weight)
        total.add(weight)
    tile.top.store(top.get())
    tile.total.store(total.get())

    def mix(first: Value, channels: int) -> None:
        targets = [tile.mixed + (first + channel) * stride for channel in range(channels)]
        sums = [k.variable(target.load(lanes) * rescale) for target in targets]
        with k.loop(0, seen) as row:
            weight, value = (weights + row * stride).load(lanes), values + row * head_dim + first
            for channel, mixed in enumerate(sums):
                mixed.set(mixed.get().plus_product(weight, value[channel]))
        for target, mixed in zip(targets, sums, strict=True):
            target.store(mixed.get())

    with k.loop(0, whole := head_dim - head_dim % height, height) as first:
        mix(first, height)
    if whole < head_dim:
        mix(k.constant(whole), head_dim - whole)


def _finish(k: Tracer, tile: _Tile, out: Pointer, stride: Value, count: Value) -> None:
    lanes = k.isa.lanes
    with k.loop(0, count.at_most(tile.lanes), lanes) as first:
        gain = k.constant(1.0) / (tile.total + first).load(lanes)

        def square(span: Span) -> None:
            columns = [
                (tile.mixed + (span.start + at) * tile.lanes + first).load(lanes) for at in range(lanes)
            ]
            for row, vector in enumerate(transposed([column * gain for column in columns])):
                with k.when(first + row < count):
                    span.store(out + (first + row) * stride, vector)

        k.across(tile.head_dim, square)
