"""Paged attention over the KV cache: FlashAttention's online softmax, with split-KV as in Flash-Decoding.

Sizes that vary between steps or plans are not specialised on, so all is compiled before the first request.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..interface import AttentionLayer
from .dequantise import from_fp8
from .kv_cache import PAGE, rotate_heads, slot
from .matmul import is_last
from .tiles import MOST_SPLITS

_ROTATED_HEADS = tl.constexpr(16)  # by one program of `attend`: its queries, a key and a value
_LOG2_E = tl.constexpr(1.4426950408889634)


def can_rotate(layer: AttentionLayer) -> bool:
    """Whether `attend` can do a lone token's `rope_and_cache`."""
    return not layer.kv_lora_rank and layer.query_heads // layer.kv_heads + 2 <= _ROTATED_HEADS.value


def rotated_row(scratch: Tensor, qkv: Tensor) -> Tensor:
    """Where it then puts the token's heads: past the partial results, of which one token has few."""
    first = 4 * MOST_SPLITS * qkv.shape[1]
    return scratch[first : first + qkv.nbytes].view(qkv.dtype).view(qkv.shape)


@triton.jit
def _cached(at: tl.tensor, held: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    numbers = tl.load(at, held, 0)
    if numbers.dtype == tl.uint8:
        numbers = from_fp8(numbers, dtype)
    return numbers.to(dtype)


@triton.jit
def _merge_rows(
    partials: tl.tensor,
    log_weights: tl.tensor,
    out: tl.tensor,
    first_result: tl.tensor,
    rows: tl.tensor,
    group: tl.tensor,
    query_heads: tl.tensor,
    used: tl.tensor,
    V_DIM: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """`merge` for a tile's rows, over the `used` splits, in a fixed order whichever program does it.

    A turn reads up to 32 KiB at once, and passes by L1, since other multiprocessors wrote them.
    """
    ROWS: tl.constexpr = 4
    SPLITS: tl.constexpr = min(16, 2048 // CHANNELS)
    channel = tl.arange(0, CHANNELS)[None, None, :]
    for first_row in range(0, rows, ROWS):
        row = first_row + tl.arange(0, ROWS)[:, None, None]
        result = first_result + row // group * query_heads + row % group
        top, total = tl.full((ROWS, 1, 1), -1e30, tl.float32), tl.zeros((ROWS, 1, 1), tl.float32)
        mixed = tl.zeros((ROWS, 1, CHANNELS), tl.float32)
        for first_split in range(0, used, SPLITS):
            split = first_split + tl.arange(0, SPLITS)[None, :, None]
            at, held = result * tl.num_programs(2) + split, (row < rows) & (split < used)
            logs = tl.load(log_weights + at, held, -float("inf"), cache_modifier=".cg")
            means = tl.load(
                partials + (at * V_DIM + channel), held & (channel < V_DIM), 0.0, cache_modifier=".cg"
            )
            new_top = tl.maximum(top, tl.max(logs, 1, keep_dims=True))
            weights, rescale = tl.exp2(logs - new_top), tl.exp2(top - new_top)
            total, top = total * rescale + tl.sum(weights, 1, keep_dims=True), new_top
            mixed = mixed * rescale + tl.sum(means * weights, 1, keep_dims=True)
        tl.store(out + (result * V_DIM + channel), mixed / total, (row < rows) & (channel < V_DIM))


@triton.jit(
    do_not_specialize=["table_width", "pages", "query_heads", "kv_heads", "group", "tokens", "window"]
)
def attend(
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    sequence_ids: tl.tensor,
    page_table: tl.tensor,
    table_width: tl.tensor,
    pages: tl.tensor,
    query_heads: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    query_starts: tl.tensor,
    tokens: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    sinks: tl.tensor,
    horizons: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    log_weights: tl.tensor,
    arrivals: tl.tensor,
    rotated: tl.tensor,
    rope_positions: tl.tensor,
    rope: tl.tensor,
    query_gains: tl.tensor,
    query_norm: tl.tensor,
    query_epsilon: tl.tensor,
    key_norm: tl.tensor,
    key_epsilon: tl.tensor,
    value_epsilon: tl.tensor,
    V_DIM: tl.constexpr,
    CHANNELS: tl.constexpr,
    EXTRA: tl.constexpr,
    EXTRA_CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    SHARES_KV: tl.constexpr = False,
    HALF: tl.constexpr = 0,
    HALF_CHANNELS: tl.constexpr = 0,
    NOPE_DIM: tl.constexpr = 0,
    NOPE_CHANNELS: tl.constexpr = 0,
) -> None:
    """A program takes a tile of one sequence's tokens, `group` queries of one KV head, and one split.

    Values have `V_DIM` channels. With MLA, a key is its value and `EXTRA` more, which have RoPE.
    With `arrivals`, the last of a tile's splits to finish merges them. Otherwise `merge` must follow.
    With `rotated`, there is one token, and each program first does `rope_and_cache` for the heads that it
    reads. Programs that share a head write the same numbers there, so none waits for another.

    The batch is cut at every multiple of a tile's tokens, and again where each sequence starts. With tiles
    of 4 and sequences starting at 0, 1 and 8 of 10 tokens, programs 0 to 2 begin at 0, 4 and 8, program 3
    begins at 1, and program 4 finds that 8 is taken. So the grid does not depend on the lengths.
    """
    tile, split, splits = tl.program_id(0), tl.program_id(2), tl.num_programs(2)
    first_head = tl.program_id(1) * group
    kv = first_head // (query_heads // kv_heads)
    tile_tokens = ROWS // group
    sequence = tile - tl.cdiv(tokens, tile_tokens) + 1
    first = tl.where(sequence > 0, tl.load(query_starts + tl.maximum(sequence, 0)), tile * tile_tokens)
    taken = (sequence > 0) & (first % tile_tokens == 0)
    first_position = tl.load(positions + first, (first < tokens) & ~taken, -1)
    if first_position < 0:
        return
    sequence_id = tl.load(sequence_ids + first)
    count = tl.minimum(tile_tokens - first % tile_tokens, tl.load(query_starts + sequence_id + 1) - first)

    # Only what some row can see is ever loaded: the rest may be anything, and 0 * NaN is NaN.
    oldest, end = tl.maximum(first_position - window + 1, 0), first_position + count
    if horizons is not None:
        end = tl.load(horizons + first + count - 1) + 1
    share = tl.cdiv(tl.cdiv(end, BLOCK) - oldest // BLOCK, splits) * BLOCK
    begin = oldest // BLOCK * BLOCK + split * share

    if rotated is not None:
        if begin < end:  # a later split sees nothing, so its queries may be anything
            own = tl.arange(0, _ROTATED_HEADS)[:, None]
            # Only the split that sees the token takes its key and value. The rest are past the last head.
            cached = query_heads + kv + tl.where(end <= begin + share, own - group, 2) * kv_heads
            rotate_heads(
                qkv, rotated, first, first_position, tl.where(own < group, first_head + own, cached), keys,
                values, sequence_ids, page_table, table_width, pages, query_heads, kv_heads, rope_positions,
                rope, query_gains, query_norm, query_epsilon, key_norm, key_epsilon, value_epsilon,
                SHARES_KV, HALF, HALF_CHANNELS, NOPE_DIM, NOPE_CHANNELS,
            )  # fmt: skip
        tl.debug_barrier()
        qkv = rotated

    row, channel = tl.arange(0, ROWS), tl.arange(0, CHANNELS)[None, :]
    token, head = (first + row // group).to(tl.int64), first_head + row % group
    position, live = first_position + row // group, row < count * group
    real = live[:, None] & (channel < V_DIM)
    heads = query_heads + (1 if values is None else 2) * kv_heads
    asking = qkv + (token * heads + head)[:, None] * (V_DIM + EXTRA)
    query = tl.load(asking + channel, real, 0.0)
    if values is None:
        extra = tl.arange(0, EXTRA_CHANNELS)[None, :]
        extra_query = tl.load(asking + V_DIM + extra, live[:, None] & (extra < EXTRA), 0.0)

    nearest = 0 if horizons is None else (position - tl.load(horizons + token, live, 0))[:, None]
    table = page_table + sequence_id.to(tl.int64) * table_width

    top = tl.full((ROWS,), -1e30, tl.float32)
    total, mixed = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, CHANNELS), tl.float32)
    for start in range(begin, tl.minimum(begin + share, end), BLOCK):
        seen = start + tl.arange(0, BLOCK)
        held = (seen >= oldest) & (seen < end)
        at = slot(kv, pages, tl.load(table + seen // PAGE, held, 0), seen)[:, None] * (V_DIM + EXTRA)
        # Offsets are summed before they meet a pointer, which saves 40 registers.
        key = _cached(keys + (at + channel), held[:, None] & (channel < V_DIM), query.dtype)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee")
        if values is None:
            extra_key = _cached(keys + at + V_DIM + extra, held[:, None] & (extra < EXTRA), query.dtype)
            value, scores = key, tl.dot(extra_query, tl.trans(extra_key), scores, input_precision="ieee")
            if keys.dtype.element_ty == tl.uint8:
                # Triton does not prefetch fp8 that feeds two matmuls. The modifier keeps the loads apart.
                codes = tl.load(
                    keys + (at + channel), held[:, None] & (channel < V_DIM), 0, cache_modifier=".cg"
                )
                value = from_fp8(codes, query.dtype)
        else:
            value = _cached(values + (at + channel), held[:, None] & (channel < V_DIM), query.dtype)
        scores *= scale * _LOG2_E
        distance = position[:, None] - seen[None, :]
        scores = tl.where((distance >= nearest) & (distance < window), scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, rescale = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        total, top = total * rescale + tl.sum(weights, 1), new_top
        mixed = tl.dot(weights.to(query.dtype), value, mixed * rescale[:, None], input_precision="ieee")

    if sinks is not None:  # the first split alone counts them
        sink = tl.where(split == 0, tl.load(sinks + head) * _LOG2_E, -float("inf"))
        with_sink = tl.maximum(top, sink)
        shrink = tl.exp2(top - with_sink)
        total, mixed, top = total * shrink + tl.exp2(sink - with_sink), mixed * shrink[:, None], with_sink

    # A row may see nothing of this split. If it sees anything, its largest weight is 1.
    saw = total != 0
    total = tl.where(saw, total, 1.0)
    mixed, result = mixed / total[:, None], token * query_heads + head
    if splits == 1:
        tl.store(out + result[:, None] * V_DIM + channel, mixed, real)
    else:
        result = result * splits + split
        tl.store(log_weights + result, tl.where(saw, top + tl.log2(total), -float("inf")), live)
        if arrivals is None:
            tl.store(partials + result[:, None] * V_DIM + channel, mixed, real & saw[:, None])
        else:  # a row that saw nothing stores zeros, so that reading them need not wait for its weight
            used = tl.cdiv(end - oldest // BLOCK * BLOCK, share)
            if split < used:
                tl.store(partials + result[:, None] * V_DIM + channel, mixed, real)
            if is_last(arrivals):
                _merge_rows(
                    partials, log_weights, out, first * query_heads + first_head, count * group,
                    group, query_heads, used, V_DIM, CHANNELS,
                )  # fmt: skip


@triton.jit(do_not_specialize=["splits"])
def merge(
    partials: tl.tensor,
    log_weights: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    V_DIM: tl.constexpr,
    CHANNELS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """The weighted mean of the splits of one head of one token."""
    if tl.load(positions + tl.program_id(0)) < 0:
        return
    result = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    split, channel = tl.arange(0, SPLITS), tl.arange(0, CHANNELS)
    logs = tl.load(log_weights + result * splits + split, split < splits, -float("inf"))
    written = (logs != -float("inf"))[:, None] & (channel < V_DIM)[None, :]
    means = tl.load(partials + (result * splits + split)[:, None] * V_DIM + channel[None, :], written, 0.0)
    weights = tl.exp2(logs - tl.max(logs))
    mean = tl.sum(means * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + result * V_DIM + channel, mean, channel < V_DIM)
