"""The paged cache and attention over it.

A page of keys is `[channel, token]`, so one vector holds a channel of several tokens and scores need
no sum across lanes. A page of values is `[token, channel]`.

The softmax advances over blocks that start at multiples of BLOCK_TOKENS, and a block that a query may
not see changes none of its bits. So its result is the same whichever queries share its tile.
"""

from collections.abc import Callable
from dataclasses import dataclass

from ..layouts import DTYPE_BYTES, PAGE_TOKENS
from .arithmetic import LOWEST, exp, fold
from .rowwise import normalise
from .tracer import Span, Tracer, Variable
from .values import Pointer, Value

BLOCK_TOKENS = 64
_BLOCK_PAGES = BLOCK_TOKENS // PAGE_TOKENS
_ITEM_QUERIES = 48  # share each block of the cache while it is in L1


def rotate_and_cache(
    k: Tracer,
    token: Value,
    qkv: Pointer,
    keys: Pointer,
    values: Pointer,
    positions: Pointer,
    owners: Pointer,
    page_table: Pointer,
    table_width: Value,
    pages: Value,
    kv_heads: Value,
    rotary: Pointer,
    query_norm: Pointer | None,
    query_epsilon: Value,
    key_norm: Pointer | None,
    key_epsilon: Value,
    *,
    size: int,
    group: int,
) -> None:
    position, half = positions[token], size // 2
    queries = qkv + token * kv_heads * ((group + 2) * size)
    new_keys = queries + kv_heads * (group * size)
    cosines = rotary + position * size

    def rotate(head: Pointer, norm: Pointer | None, epsilon: Value) -> None:
        def turn(span: Span) -> None:
            low, high = span.load(head), span.load(head + half)
            cos, sin = span.load(cosines), span.load(cosines + half)
            span.store(head, low * cos - high * sin)
            span.store(head + half, high * cos + low * sin)

        if norm is not None:
            normalise(k, head, norm, head, size, epsilon)
        k.across(half, turn)

    with k.loop(0, kv_heads * group) as head:
        rotate(queries + head * size, query_norm, query_epsilon)
    page, slot = page_table[owners[token] * table_width + position // PAGE_TOKENS], position % PAGE_TOKENS
    converted = k.array(size, keys.dtype)
    with k.loop(0, kv_heads) as head:
        key, value = new_keys + head * size, new_keys + (kv_heads + head) * size
        rotate(key, key_norm, key_epsilon)
        start = (head * pages + page) * (PAGE_TOKENS * size)
        k.across(size, lambda span: span.store(values + start + slot * size, span.load(value)))
        k.across(size, lambda span: span.store(converted, span.load(key)))
        with k.loop(0, size) as channel:
            (keys + start + channel * PAGE_TOKENS + slot).copy_item(converted + channel)


@dataclass(frozen=True)
class _Queries:
    """The running softmax of each query in an item."""

    size: int
    scaled: Pointer  # [query, channel]
    mixed: Pointer  # [query, channel]: the weighted values so far
    top: Pointer  # the largest score so far
    total: Pointer  # the weights so far
    position: Pointer


@dataclass(frozen=True)
class _Block:
    keys: Pointer
    values: Pointer
    offsets: Pointer  # where this block's pages start, then the next block's
    first: Value  # the tokens that some query may see, counted from the block's start
    end: Value
    weights: Pointer  # [query of the tile, token]
    fades: Pointer  # what each query's earlier sums shrink by


def attend(
    k: Tracer,
    item: Value,
    qkv: Pointer,
    keys: Pointer,
    values: Pointer,
    positions: Pointer,
    owners: Pointer,
    page_table: Pointer,
    table_width: Value,
    pages: Value,
    kv_heads: Value,
    starts: Pointer,
    out: Pointer,
    tokens: Value,
    scale: Value,
    window: Value,
    *,
    size: int,
    group: int,
) -> None:
    """An item is a KV head and a token. Every few tokens, one takes its followers along; theirs are empty."""
    head, token = item // tokens, item % tokens
    owner, most_tokens = owners[token], max(1, _ITEM_QUERIES // group)
    most = most_tokens * group
    with k.when(((token - starts[owner]) % most_tokens).equals(0)):
        count = (starts[owner + 1] - token).at_most(most_tokens)
        rows = count * group
        queries = _Queries(
            size,
            k.array(most * size),
            k.array(most * size),
            k.array(most),
            k.array(most),
            k.array(most, "int32"),
        )
        with k.loop(0, rows) as row:
            source = (
                qkv + ((token + row // group) * kv_heads * (group + 2) + head * group + row % group) * size
            )

            def begin(span: Span) -> None:
                span.store(queries.scaled + row * size, span.load(source) * scale)
                span.store(queries.mixed + row * size, k.constant(0.0, span.lanes))

            k.across(size, begin)
            queries.top[row], queries.total[row] = LOWEST, 0.0
            queries.position[row] = positions[token] + row // group

        first, end = (positions[token] - window + 1).at_least(0), positions[token] + count
        table = page_table + owner * table_width
        offsets, height = k.array(2 * _BLOCK_PAGES, "int64"), _tile_height(k)
        weights, fades = k.array(height * BLOCK_TOKENS), k.array(height)
        with k.loop(first - first % BLOCK_TOKENS, end, BLOCK_TOKENS) as start:
            for index in range(2 * _BLOCK_PAGES):
                # Outside the context, read a page that exists; its scores are masked.
                inside = (start + index * PAGE_TOKENS).at_least(first).at_most(end - 1)
                offsets[index] = (head * pages + table[inside // PAGE_TOKENS]) * (PAGE_TOKENS * size)
            seen = ((first - start).at_least(0), (end - start).at_most(BLOCK_TOKENS))
            block = _Block(keys, values, offsets, *seen, weights, fades)
            with k.loop(0, rows, height) as row:
                tile = (rows - row).at_most(height)
                k.specialise(tile, height, lambda known: _score(k, queries, row, known, block))
                with k.loop(0, tile) as member:
                    _soften(k, queries, row + member, member, block, start, window)
                k.specialise(tile, height, lambda known: _mix(k, queries, row, known, block))

        with k.loop(0, rows) as row:
            target = out + (((token + row // group) * kv_heads + head) * group + row % group) * size
            total = queries.total[row]
            k.across(size, lambda span: span.store(target, span.load(queries.mixed + row * size) / total))


def _tile_height(k: Tracer) -> int:
    return min(6, k.isa.tile_rows)


def _accumulate(sums: list[list[Variable]], vectors: list[Value], factor: Callable[[int], Value]) -> None:
    for row, totals in enumerate(sums):
        scalar = factor(row)
        for total, vector in zip(totals, vectors, strict=True):
            total.set(total.get().plus_product(vector, scalar))


def _score(k: Tracer, queries: _Queries, first: Value, rows: int, block: _Block) -> None:
    lanes, size = k.isa.lanes, queries.size
    reach = lanes * k.isa.vectors
    with k.loop(0, block.end, reach) as token:
        tokens = [token + offset for offset in range(0, reach, lanes)]
        starts = [block.offsets[at // PAGE_TOKENS] + at % PAGE_TOKENS for at in tokens]
        sums = [[k.variable(0.0, lanes) for _ in tokens] for _ in range(rows)]
        with k.loop(0, size) as channel:
            vectors = [(block.keys + start + channel * PAGE_TOKENS).load(lanes) for start in starts]
            for start in starts[:: PAGE_TOKENS // lanes]:
                (block.values + start + channel * PAGE_TOKENS).prefetch()
            _accumulate(sums, vectors, lambda row: queries.scaled[(first + row) * size + channel])
        for row, totals in enumerate(sums):
            for at, total in zip(tokens, totals, strict=True):
                (block.weights + row * BLOCK_TOKENS + at).store(total.get())


def _soften(
    k: Tracer, queries: _Queries, row: Value, member: Value, block: _Block, start: Value, window: Value
) -> None:
    """Turn one query's scores into weights, relative to the largest score that it has met."""
    lanes, weights = k.isa.lanes, block.weights + member * BLOCK_TOKENS
    last = queries.position[row] - start
    largest, total = k.variable(LOWEST, lanes), k.variable(0.0, lanes)
    with k.loop(0, BLOCK_TOKENS, lanes) as at:
        tokens = k.indices(at, lanes)
        visible = (tokens <= k.narrow(last)) & (tokens > k.narrow(last - window))
        scores = (weights + at).load(lanes).where(visible, float("-inf"))
        (weights + at).store(scores)
        largest.set(scores.at_least(largest.get()))
    top = fold(largest.get(), Value.at_least).at_least(queries.top[row])
    with k.loop(0, BLOCK_TOKENS, lanes) as at:
        weight = exp((weights + at).load(lanes) - top)
        (weights + at).store(weight)
        total.add(weight)
    fade = exp(queries.top[row] - top)
    block.fades[member], queries.top[row] = fade, top
    queries.total[row] = queries.total[row] * fade + fold(total.get(), Value.__add__)


def _mix(k: Tracer, queries: _Queries, first: Value, rows: int, block: _Block) -> None:
    lanes, size = k.isa.lanes, queries.size
    reach = lanes * k.isa.vectors

    def channels(start: Value, count: int) -> None:
        parts = [(start + offset, min(lanes, count - offset)) for offset in range(0, count, lanes)]
        mixed = [queries.mixed + (first + row) * size for row in range(rows)]
        sums = [
            [k.variable((mixed[row] + at).load(width) * block.fades[row]) for at, width in parts]
            for row in range(rows)
        ]
        with k.loop(block.first, block.end) as token:
            page, within = token // PAGE_TOKENS, token % PAGE_TOKENS * size
            vectors = [(block.values + block.offsets[page] + within + at).load(width) for at, width in parts]
            upcoming = block.keys + block.offsets[page + _BLOCK_PAGES] + within + start
            for offset in range(0, count, 64 // DTYPE_BYTES[block.keys.dtype]):
                (upcoming + offset).prefetch()
            _accumulate(sums, vectors, lambda row: block.weights[token + row * BLOCK_TOKENS])
        for target, totals in zip(mixed, sums, strict=True):
            for (at, _), total in zip(parts, totals, strict=True):
                (target + at).store(total.get())

    whole = size - size % reach
    with k.loop(0, whole, reach) as start:
        channels(start, reach)
    if whole < size:
        channels(k.constant(whole), size - whole)
