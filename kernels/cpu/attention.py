"""Paged attention over the KV cache, with an online softmax as in FlashAttention.

The softmax advances over blocks that start at multiples of BLOCK_TOKENS, and a block that a query may
not see changes none of its bits. So its result is the same whichever queries share its tile. It starts afresh
in each segment of the context, and `softmax_segments.py` merges those.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce

from ..layouts import DTYPE_BYTES, PAGE_TOKENS
from .arithmetic import LOWEST, fold, power_of_half
from .jit.tracer import Span, Tracer, Variable
from .jit.values import Pointer, Value
from .kv_cache import Paged
from .softmax_segments import SHORTEST_SEGMENT, Merged, Partials, segments

_LOG2_E = math.log2(math.e)
BLOCK_TOKENS = 64
_BLOCK_PAGES = BLOCK_TOKENS // PAGE_TOKENS
_ITEM_QUERIES = 48  # share each block of the KV cache while it is in L1
_ITEM_CHANNELS = 24 << 10  # of queries and their sums: 96 KiB of a thread's stack


def item_queries(head_dim: int, value_dim: int) -> int:
    return max(1, min(_ITEM_QUERIES, _ITEM_CHANNELS // (head_dim + value_dim)))


@dataclass(frozen=True)
class _Queries:
    """The running softmax of each query in an item."""

    head_dim: int
    value_dim: int
    scaled: Pointer  # [query, channel], so that scores are logarithms to base 2
    mixed: Pointer  # [query, channel]: the weighted values so far
    top: Pointer  # the largest score so far
    total: Pointer  # [query, lane]: the weights so far
    position: Pointer
    horizon: Pointer  # the last position that it sees


@dataclass(frozen=True)
class _Block:
    keys: Pointer
    values: Pointer
    offsets: Pointer  # where this block's pages start, then the next block's
    first: Value  # the tokens that some query may see, counted from the block's start
    end: Value
    weights: Pointer  # [query of the tile, token]
    rescales: Pointer  # what each query's earlier sums shrink by


def attend(
    k: Tracer,
    item: Value,
    paged: Paged,
    query_starts: Pointer,
    out: Pointer,
    tokens: Value,
    scale: Value,
    window: Value,
    most_heads: Value,
    sinks: Pointer | None,
    horizons: Pointer | None,
    splits: Value,
    partials: Partials,
) -> None:
    """An item is a token, up to `most_heads` queries of a KV head, and one of `splits` shares of context.

    Every few tokens, one item also does the tokens after it, whose own items then do nothing. With several
    shares, the results go to `partials`, and `merge_splits` writes `out`.
    """
    head_dim, value_dim, positions = paged.head_dim, paged.value_dim, paged.positions
    item, split = item // splits, item % splits
    token, parts = item % tokens, (paged.group + most_heads - 1) // most_heads
    kv_head, skipped = item // tokens // parts, item // tokens % parts * most_heads
    first_head, heads = kv_head * paged.group + skipped, (paged.group - skipped).at_most(most_heads)
    most = item_queries(head_dim, value_dim)
    sequence, most_tokens = paged.sequence_ids[token], k.constant(most) // most_heads
    count = (query_starts[sequence + 1] - token).at_most(most_tokens)
    first = (positions[token] - window + 1).at_least(0)
    is_first = ((token - query_starts[sequence]) % most_tokens).equals(0)
    with k.when(is_first):
        end = (horizons or positions)[token + count - 1] + 1
        shares = ((end - first) // SHORTEST_SEGMENT).at_least(1).at_most(splits)
        with k.when(split < shares):
            sizes = (most * head_dim, most * value_dim, most, most * k.isa.lanes)
            places = (k.array(most, "int32") for _ in range(2))
            queries = _Queries(head_dim, value_dim, *map(k.array, sizes), *places)
            room = Merged.room(k, most, value_dim)

            @contextmanager
            def each_query() -> Iterator[tuple[Value, Value, Value]]:
                with k.loop(0, count) as later, k.loop(0, heads) as head:
                    yield later * heads + head, token + later, first_head + head

            with each_query() as (row, own, head):
                source, scaled = paged.head(own, head), queries.scaled + row * head_dim
                k.across(head_dim, lambda span: span.store(scaled, span.load(source) * (scale * _LOG2_E)))
                queries.position[row], queries.horizon[row] = positions[own], (horizons or positions)[own]
                room.at(row).begin(k, _sink(sinks, head))

            with segments(k, first, end) as (index, start, stop):
                owner = ((start + stop) // 2 - first) * shares // (end - first)
                with k.when(owner.equals(split)):
                    _attend_segment(
                        k, paged, queries, count * heads, (kv_head, sequence), start, stop, window
                    )
                    with each_query() as (row, own, head):
                        total = fold((queries.total + row * k.isa.lanes).load(k.isa.lanes), Value.__add__)
                        found = (queries.mixed + row * value_dim, queries.top[row], total)
                        with k.when(splits > 1):
                            partials.at(own, head, index).set(k, *found)
                        with k.when(splits.equals(1)):
                            room.at(row).add(k, *found)

            with k.when(splits.equals(1)), each_query() as (row, own, head):
                room.at(row).write(k, out + (own * partials.heads + head) * value_dim)


def merge_splits(
    k: Tracer,
    item: Value,
    positions: Pointer,
    out: Pointer,
    window: Value,
    sinks: Pointer | None,
    horizons: Pointer | None,
    partials: Partials,
) -> None:
    """An item is a token."""
    merged, first = Merged.room(k, 1, partials.value_dim), (positions[item] - window + 1).at_least(0)
    with k.loop(0, partials.heads) as head:
        merged.begin(k, _sink(sinks, head))
        with segments(k, first, (horizons or positions)[item] + 1) as (index, _, _):
            found = partials.at(item, head, index)
            merged.add(k, found.mixed, found.top[0], found.total[0])
        merged.write(k, out + (item * partials.heads + head) * partials.value_dim)


def _sink(sinks: Pointer | None, head: Value) -> Value | None:
    return None if sinks is None else sinks[head] * _LOG2_E


def _attend_segment(
    k: Tracer,
    paged: Paged,
    queries: _Queries,
    rows: Value,
    cache: tuple[Value, Value],
    first: Value,
    end: Value,
    window: Value,
) -> None:
    """`cache` is the KV head and the sequence."""
    with k.loop(0, rows) as row:
        mixed = queries.mixed + row * queries.value_dim
        k.across(queries.value_dim, lambda span: span.store(mixed, k.constant(0.0, span.lanes)))
        queries.top[row] = LOWEST
        queries.total[row * k.isa.lanes] = k.constant(0.0, k.isa.lanes)
    score = _score_mla if paged.kv_lora_rank else _score
    offsets, height = k.array(2 * _BLOCK_PAGES, "int64"), _tile_height(k)
    weights, rescales = k.array(height * BLOCK_TOKENS), k.array(height)
    last = queries.horizon[rows - 1]  # so the next segment's first block is prefetched too
    with k.loop(first - first % BLOCK_TOKENS, end, BLOCK_TOKENS) as start:
        for index in range(2 * _BLOCK_PAGES):
            # Outside the context or the window, read a page that is ours; its scores are masked.
            offsets[index] = paged.page_start(
                *cache, (start + index * PAGE_TOKENS).at_least(first).at_most(last)
            )
        seen = ((first - start).at_least(0), (end - start).at_most(BLOCK_TOKENS))
        block = _Block(paged.keys, paged.values, offsets, *seen, weights, rescales)
        with k.loop(0, rows, height) as row:
            tile = (rows - row).at_most(height)
            k.specialise(tile, height, lambda known: score(k, queries, row, known, block))
            with k.loop(0, tile) as member:
                _softmax_block(k, queries, row + member, member, block, start, window)
            k.specialise(tile, height, lambda known: _add_values(k, queries, row, known, block))


def _tile_height(k: Tracer) -> int:
    return min(6, k.isa.tile_rows)


def _reach(k: Tracer, rows: int) -> int:
    """A tile's width. A low one is wider, since with few sums each must wait for its own last addition."""
    return min(BLOCK_TOKENS, k.isa.lanes * k.isa.vectors * {1: 4, 2: 2, 3: 2}.get(rows, 1))


def _accumulate(sums: list[list[Variable]], vectors: Iterable[Value], factor: Callable[[int], Value]) -> None:
    """The shorter side of the tile stays in registers, and the longer is loaded as it is needed."""
    if len(sums) < len(sums[0]):
        scalars = [factor(row) for row in range(len(sums))]
        for index, vector in enumerate(vectors):
            for totals, scalar in zip(sums, scalars, strict=True):
                totals[index].set(totals[index].get().plus_product(vector, scalar))
        return
    vectors = list(vectors)
    for row, totals in enumerate(sums):
        scalar = factor(row)
        for total, vector in zip(totals, vectors, strict=True):
            total.set(total.get().plus_product(vector, scalar))


def _score(k: Tracer, queries: _Queries, first: Value, rows: int, block: _Block) -> None:
    lanes, head_dim, reach = k.isa.lanes, queries.head_dim, _reach(k, rows)
    with k.loop(0, block.end, reach) as token:
        tokens = [token + offset for offset in range(0, reach, lanes)]
        starts = [block.offsets[at // PAGE_TOKENS] + at % PAGE_TOKENS for at in tokens]
        sums = [[k.variable(0.0, lanes) for _ in tokens] for _ in range(rows)]
        with k.loop(0, head_dim) as channel:
            vectors = ((block.keys + start + channel * PAGE_TOKENS).load(lanes) for start in starts)
            for start in starts[:: PAGE_TOKENS // lanes]:
                (block.values + start + channel * PAGE_TOKENS).prefetch()
            _accumulate(sums, vectors, lambda row: queries.scaled[(first + row) * head_dim + channel])
        for row, totals in enumerate(sums):
            for at, total in zip(tokens, totals, strict=True):
                (block.weights + row * BLOCK_TOKENS + at).store(total.get())


def _score_mla(k: Tracer, queries: _Queries, first: Value, rows: int, block: _Block) -> None:
    head_dim, reach = queries.head_dim, k.isa.vectors
    with k.loop(block.first - block.first % reach, block.end, reach) as token:
        keys = block.keys + block.offsets[token // PAGE_TOKENS] + token % PAGE_TOKENS * head_dim
        sums = [[k.variable(0.0, k.isa.lanes) for _ in range(reach)] for _ in range(rows)]

        def channels(span: Span) -> None:
            vectors = [span.load(keys + index * head_dim) for index in range(reach)]
            _accumulate(sums, vectors, lambda row: span.load(queries.scaled + (first + row) * head_dim))

        k.across(head_dim, channels)
        for row, totals in enumerate(sums):
            for index, total in enumerate(totals):
                block.weights[token + (row * BLOCK_TOKENS + index)] = fold(total.get(), Value.__add__)


def _softmax_block(
    k: Tracer, queries: _Queries, row: Value, member: Value, block: _Block, start: Value, window: Value
) -> None:
    """Turn one query's scores into weights, relative to the largest score that it has met."""
    lanes, weights = k.isa.lanes, block.weights + member * BLOCK_TOKENS
    last, too_old = queries.horizon[row] - start, queries.position[row] - start - window
    hidden = (last < BLOCK_TOKENS - 1) | (too_old >= 0)
    with k.when(hidden), k.loop(0, BLOCK_TOKENS, lanes) as at:
        tokens = k.indices(at, lanes)
        visible = (tokens <= k.narrow(last)) & (tokens > k.narrow(too_old))
        (weights + at).store((weights + at).load(lanes).where(visible, float("-inf")))
    parts = [weights + at for at in range(0, BLOCK_TOKENS, lanes)]
    top = fold(reduce(Value.at_least, (part.load(lanes) for part in parts)), Value.at_least)
    top = top.at_least(queries.top[row])
    block.rescales[member] = rescale = power_of_half(top - queries.top[row])
    queries.top[row], totals = top, queries.total + row * lanes
    total = totals.load(lanes) * rescale
    for part in parts:
        part.store(weight := power_of_half(top - part.load(lanes)))
        total += weight
    totals.store(total)


def _add_values(k: Tracer, queries: _Queries, first: Value, rows: int, block: _Block) -> None:
    lanes, value_dim, reach = k.isa.lanes, queries.value_dim, _reach(k, rows)

    def channels(start: Value, count: int) -> None:
        parts = [(offset, min(lanes, count - offset)) for offset in range(0, count, lanes)]
        mixed = [queries.mixed + (first + row) * value_dim + start for row in range(rows)]
        sums = [
            [k.variable((mixed[row] + at).load(width) * block.rescales[row]) for at, width in parts]
            for row in range(rows)
        ]
        with k.loop(block.first - block.first % PAGE_TOKENS, block.end, PAGE_TOKENS) as top:
            page, shift = block.offsets + top // PAGE_TOKENS, start - top * queries.head_dim
            values, upcoming = block.values + page[0] + shift, block.keys + page[_BLOCK_PAGES] + shift
            with k.loop(top.at_least(block.first), (top + PAGE_TOKENS).at_most(block.end)) as token:
                within = token * queries.head_dim
                vectors = ((values + within + at).load(width) for at, width in parts)
                for offset in range(0, count, 64 // DTYPE_BYTES[block.keys.dtype]):
                    (upcoming + within + offset).prefetch()
                _accumulate(sums, vectors, lambda row: (block.weights + token)[row * BLOCK_TOKENS])
        for target, totals in zip(mixed, sums, strict=True):
            for (at, _), total in zip(parts, totals, strict=True):
                (target + at).store(total.get())

    whole = value_dim - value_dim % reach
    with k.loop(0, whole, reach) as start:
        channels(start, reach)
    if whole < value_dim:
        channels(k.constant(whole), value_dim - whole)
