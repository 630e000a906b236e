"""The paged cache: writing to it, and attending over it.

Sizes that vary between steps or plans are not specialised on, so all is compiled before the first request.
"""

import triton
import triton.language as tl

from ..layouts import PAGE_TOKENS

_PAGE = tl.constexpr(PAGE_TOKENS)
_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _slot(kv: tl.tensor, pages: tl.tensor, page: tl.tensor, position: tl.tensor) -> tl.tensor:
    """In 64 bits: one layer's keys may hold more than 2**31 numbers."""
    return (kv.to(tl.int64) * pages + page) * _PAGE + position % _PAGE


@triton.jit(do_not_specialize=["table_width", "pages", "query_heads", "kv_heads"])
def rotate_and_cache(
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    owners: tl.tensor,
    page_table: tl.tensor,
    table_width: tl.tensor,
    pages: tl.tensor,
    query_heads: tl.tensor,
    kv_heads: tl.tensor,
    rotary: tl.tensor,
    query_norm: tl.tensor,
    query_epsilon: tl.tensor,
    key_norm: tl.tensor,
    key_epsilon: tl.tensor,
    HALF: tl.constexpr,
    CHANNELS: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    """A program takes `HEADS` heads of one token, whether they are queries, keys or values."""
    token = tl.program_id(0).to(tl.int64)
    position = tl.load(positions + token)
    if position < 0:
        return
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    channel = tl.arange(0, CHANNELS)[None, :]
    heads, real = query_heads + 2 * kv_heads, channel < HALF
    is_query = head < query_heads
    is_key = (head >= query_heads) & (head < query_heads + kv_heads)
    is_value = (head >= query_heads + kv_heads) & (head < heads)

    at = qkv + (token * heads + head) * (2 * HALF) + channel
    raw_low = tl.load(at, real & (head < heads), 0.0)
    raw_high = tl.load(at + HALF, real & (head < heads), 0.0)
    low, high = raw_low.to(tl.float32), raw_high.to(tl.float32)
    if query_norm is not None:
        low, high = _normalised(low, high, is_query, query_norm, query_epsilon, channel, HALF)
    if key_norm is not None:
        low, high = _normalised(low, high, is_key, key_norm, key_epsilon, channel, HALF)
    angles = rotary + position.to(tl.int64) * (2 * HALF) + channel
    cos, sin = tl.load(angles, real, 0.0), tl.load(angles + HALF, real, 0.0)
    new_low, new_high = (low * cos - high * sin).to(raw_low.dtype), (high * cos + low * sin).to(raw_low.dtype)
    page = tl.load(page_table + tl.load(owners + token).to(tl.int64) * table_width + position // _PAGE)

    tl.debug_barrier()  # the thread that writes a number need not be the only one that read it
    tl.store(at, new_low, real & (is_query | is_key))
    tl.store(at + HALF, new_high, real & (is_query | is_key))
    kv = tl.where(is_key, head - query_heads, head - query_heads - kv_heads)
    cached = _slot(kv, pages, page, position) * (2 * HALF) + channel
    tl.store(keys + cached, new_low, real & is_key)
    tl.store(keys + cached + HALF, new_high, real & is_key)
    tl.store(values + cached, raw_low, real & is_value)
    tl.store(values + cached + HALF, raw_high, real & is_value)


@triton.jit
def _normalised(
    low: tl.tensor,
    high: tl.tensor,
    chosen: tl.tensor,
    weight: tl.tensor,
    epsilon: tl.tensor,
    channel: tl.tensor,
    HALF: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    scale = tl.rsqrt(tl.sum(low * low + high * high, 1)[:, None] / (2 * HALF) + epsilon)
    low_weight = tl.load(weight + channel, channel < HALF, 0.0).to(tl.float32)
    high_weight = tl.load(weight + HALF + channel, channel < HALF, 0.0).to(tl.float32)
    return tl.where(chosen, low * scale * low_weight, low), tl.where(chosen, high * scale * high_weight, high)


@triton.jit(do_not_specialize=["table_width", "pages", "query_heads", "kv_heads", "tokens", "window"])
def attend(
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    owners: tl.tensor,
    page_table: tl.tensor,
    table_width: tl.tensor,
    pages: tl.tensor,
    query_heads: tl.tensor,
    kv_heads: tl.tensor,
    starts: tl.tensor,
    tokens: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    log_weights: tl.tensor,
    SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program takes a tile of one sequence's tokens, one KV head with all its queries, and one split.

    The batch is cut at every multiple of a tile's tokens, and again where each sequence starts. With tiles
    of 4 and sequences starting at 0, 1 and 8 of 10 tokens, programs 0 to 2 begin at 0, 4 and 8, program 3
    begins at 1, and program 4 finds that 8 is taken. So the grid does not depend on the lengths.
    """
    tile, kv, split, splits = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    group = query_heads // kv_heads
    tile_tokens = ROWS // group
    sequence = tile - tl.cdiv(tokens, tile_tokens) + 1
    first = tl.where(sequence > 0, tl.load(starts + tl.maximum(sequence, 0)), tile * tile_tokens)
    taken = (sequence > 0) & (first % tile_tokens == 0)
    first_position = tl.load(positions + first, (first < tokens) & ~taken, -1)
    if first_position < 0:
        return
    owner = tl.load(owners + first)
    count = tl.minimum(tile_tokens - first % tile_tokens, tl.load(starts + owner + 1) - first)

    row, channel = tl.arange(0, ROWS), tl.arange(0, CHANNELS)[None, :]
    token, head = (first + row // group).to(tl.int64), kv * group + row % group
    position, live = first_position + row // group, row < count * group
    real = live[:, None] & (channel < SIZE)
    query = tl.load(qkv + (token * (query_heads + 2 * kv_heads) + head)[:, None] * SIZE + channel, real, 0.0)

    # Only what some row can see is ever loaded: the rest may be anything, and 0 * NaN is NaN.
    oldest, end = tl.maximum(first_position - window + 1, 0), first_position + count
    share = tl.cdiv(tl.cdiv(end, BLOCK) - oldest // BLOCK, splits) * BLOCK
    begin = oldest // BLOCK * BLOCK + split * share
    table = page_table + owner.to(tl.int64) * table_width

    top = tl.full((ROWS,), -1e30, tl.float32)
    total, mixed = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, CHANNELS), tl.float32)
    for start in range(begin, tl.minimum(begin + share, end), BLOCK):
        seen = start + tl.arange(0, BLOCK)
        held = (seen >= oldest) & (seen < end)
        at = _slot(kv, pages, tl.load(table + seen // _PAGE, held, 0), seen)[:, None] * SIZE + channel
        key = tl.load(keys + at, held[:, None] & (channel < SIZE), 0.0).to(query.dtype)
        value = tl.load(values + at, held[:, None] & (channel < SIZE), 0.0).to(query.dtype)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * (scale * _LOG2_E)
        distance = position[:, None] - seen[None, :]
        scores = tl.where((distance >= 0) & (distance < window), scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        total, top = total * fade + tl.sum(weights, 1), new_top
        mixed = tl.dot(weights.to(query.dtype), value, mixed * fade[:, None], input_precision="ieee")

    # A row may see nothing of this split. If it sees anything, its largest weight is 1.
    saw = total != 0
    total = tl.where(saw, total, 1.0)
    mixed, result = mixed / total[:, None], token * query_heads + head
    if splits == 1:
        tl.store(out + result[:, None] * SIZE + channel, mixed, real)
    else:
        result = result * splits + split
        tl.store(log_weights + result, tl.where(saw, top + tl.log2(total), -float("inf")), live)
        tl.store(partials + result[:, None] * SIZE + channel, mixed, real & saw[:, None])


@triton.jit(do_not_specialize=["splits"])
def merge(
    partials: tl.tensor,
    log_weights: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """The weighted mean of the splits of one head of one token."""
    if tl.load(positions + tl.program_id(0)) < 0:
        return
    result = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    split, channel = tl.arange(0, SPLITS), tl.arange(0, CHANNELS)
    logs = tl.load(log_weights + result * splits + split, split < splits, -float("inf"))
    written = (logs != -float("inf"))[:, None] & (channel < SIZE)[None, :]
    means = tl.load(partials + (result * splits + split)[:, None] * SIZE + channel[None, :], written, 0.0)
    weights = tl.exp2(logs - tl.max(logs))
    mean = tl.sum(means * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + result * SIZE + channel, mean, channel < SIZE)
