"""QK norm and RoPE, fused with the write to the paged KV cache (vLLM's `reshape_and_cache`)."""

import triton
import triton.language as tl

from ..layouts import PAGE_TOKENS
from .dequantise import to_fp8

PAGE = tl.constexpr(PAGE_TOKENS)


@triton.jit
def slot(kv: tl.tensor, pages: tl.tensor, page: tl.tensor, position: tl.tensor) -> tl.tensor:
    """A token's slot in the KV cache, in 64 bits: one layer's keys may hold more than 2**31 numbers."""
    return (kv.to(tl.int64) * pages + page) * PAGE + position % PAGE


@triton.jit(do_not_specialize=["table_width", "pages", "query_heads", "kv_heads"])
def rope_and_cache(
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
    rope_positions: tl.tensor,
    rope: tl.tensor,
    query_gains: tl.tensor,
    query_norm: tl.tensor,
    query_epsilon: tl.tensor,
    key_norm: tl.tensor,
    key_epsilon: tl.tensor,
    value_epsilon: tl.tensor,
    SHARES_KV: tl.constexpr,
    HALF: tl.constexpr,
    HALF_CHANNELS: tl.constexpr,
    NOPE_DIM: tl.constexpr,
    NOPE_CHANNELS: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    """A program takes `HEADS` heads of one token, whether they are queries, keys or values."""
    token = tl.program_id(0).to(tl.int64)
    position = tl.load(positions + token)
    if position < 0:
        return
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    rotate_heads(
        qkv, qkv, token, position, head, keys, values, sequence_ids, page_table, table_width, pages,
        query_heads, kv_heads, rope_positions, rope, query_gains, query_norm, query_epsilon, key_norm,
        key_epsilon, value_epsilon, SHARES_KV, HALF, HALF_CHANNELS, NOPE_DIM, NOPE_CHANNELS,
    )  # fmt: skip


@triton.jit
def rotate_heads(
    qkv: tl.tensor,
    rotated: tl.tensor,
    token: tl.tensor,
    position: tl.tensor,
    head: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    sequence_ids: tl.tensor,
    page_table: tl.tensor,
    table_width: tl.tensor,
    pages: tl.tensor,
    query_heads: tl.tensor,
    kv_heads: tl.tensor,
    rope_positions: tl.tensor,
    rope: tl.tensor,
    query_gains: tl.tensor,
    query_norm: tl.tensor,
    query_epsilon: tl.tensor,
    key_norm: tl.tensor,
    key_epsilon: tl.tensor,
    value_epsilon: tl.tensor,
    SHARES_KV: tl.constexpr,
    HALF: tl.constexpr,
    HALF_CHANNELS: tl.constexpr,
    NOPE_DIM: tl.constexpr,
    NOPE_CHANNELS: tl.constexpr,
) -> None:
    """From `qkv` to `rotated` and the KV cache, for a column of heads. Those past the last are left out.

    A head is two halves that RoPE rotates, and `NOPE_DIM` other channels: its last, or with MLA its first.
    """
    MLA: tl.constexpr = values is None
    HEAD_DIM: tl.constexpr = 2 * HALF + NOPE_DIM
    heads = query_heads + (1 if MLA else 2) * kv_heads
    wanted = head < (query_heads if SHARES_KV else heads)
    is_query, is_value = head < query_heads, head >= query_heads + kv_heads
    is_key = ~is_query & ~is_value

    at, pair = qkv + (token * heads + head) * HEAD_DIM, tl.arange(0, HALF_CHANNELS)[None, :]
    channel, real = pair + (NOPE_DIM if MLA else 0), (pair < HALF) & wanted
    low = tl.load(at + channel, real, 0.0).to(tl.float32)
    high = tl.load(at + channel + HALF, real, 0.0).to(tl.float32)
    squares = tl.sum(low * low + high * high, 1)[:, None]
    if NOPE_DIM > 0:
        other = tl.arange(0, NOPE_CHANNELS)[None, :]
        nope_channel, nope_real = other + (0 if MLA else 2 * HALF), (other < NOPE_DIM) & wanted
        nope = tl.load(at + nope_channel, nope_real, 0.0).to(tl.float32)
        squares = tl.sum(nope * nope, 1)[:, None] + (0.0 if MLA else squares)
    mean = squares / (NOPE_DIM if MLA else HEAD_DIM)

    rope_position, gain = tl.load(rope_positions + token).to(tl.int64), 1.0
    if query_gains is not None:
        gain = tl.where(is_query, tl.load(query_gains + rope_position), 1.0)
    value_gain = 1.0 if value_epsilon is None else tl.rsqrt(mean + value_epsilon)
    if not MLA:
        low = _normalised(low, mean, is_query, query_norm, query_epsilon, pair, pair < HALF)
        low = _normalised(low, mean, is_key, key_norm, key_epsilon, pair, pair < HALF)
        high = _normalised(high, mean, is_query, query_norm, query_epsilon, pair + HALF, pair < HALF)
        high = _normalised(high, mean, is_key, key_norm, key_epsilon, pair + HALF, pair < HALF)
    angles = rope + rope_position * (2 * HALF) + pair
    cos, sin = tl.load(angles, pair < HALF, 0.0), tl.load(angles + HALF, pair < HALF, 0.0)
    new_low = tl.where(is_value, low * value_gain, (low * cos - high * sin) * gain)
    new_high = tl.where(is_value, high * value_gain, (high * cos + low * sin) * gain)
    page = tl.load(page_table + tl.load(sequence_ids + token).to(tl.int64) * table_width + position // PAGE)
    cached = slot(head - query_heads - tl.where(is_key, 0, kv_heads), pages, page, position) * HEAD_DIM

    at = rotated + (token * heads + head) * HEAD_DIM
    tl.debug_barrier()  # the thread that writes a number need not be the only one that read it
    _write(new_low, at, keys, values, cached, channel, real, is_key, is_value)
    _write(new_high, at, keys, values, cached, channel + HALF, real, is_key, is_value)
    if NOPE_DIM > 0:
        nope = _normalised(nope, mean, is_query, query_norm, query_epsilon, nope_channel, other < NOPE_DIM)
        nope = _normalised(nope, mean, is_key, key_norm, key_epsilon, nope_channel, other < NOPE_DIM)
        nope = tl.where(is_value, nope * value_gain, nope * gain)
        _write(nope, at, keys, values, cached, nope_channel, nope_real, is_key, is_value)


@triton.jit
def _normalised(
    part: tl.tensor,
    mean_square: tl.tensor,
    chosen: tl.tensor,
    weight: tl.tensor,
    epsilon: tl.tensor,
    channel: tl.tensor,
    real: tl.tensor,
) -> tl.tensor:
    if weight is not None:
        gains = tl.load(weight + channel, real, 0.0).to(tl.float32)
        part = tl.where(chosen, part * tl.rsqrt(mean_square + epsilon) * gains, part)
    return part


@triton.jit
def _write(
    part: tl.tensor,
    at: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    cached: tl.tensor,
    channel: tl.tensor,
    real: tl.tensor,
    is_key: tl.tensor,
    is_value: tl.tensor,
) -> None:
    part = part.to(at.dtype.element_ty)
    tl.store(at + channel, part, real)
    if keys.dtype.element_ty == tl.uint8:
        part = to_fp8(part)
    tl.store(keys + cached + channel, part, real & is_key)
    if values is not None:
        tl.store(values + cached + channel, part, real & is_value)
