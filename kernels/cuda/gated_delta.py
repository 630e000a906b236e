"""Gated DeltaNet (linear attention): its causal conv1d and delta rule, as `DeltaNetLayer` defines them.

A program keeps its part of one sequence's state in registers, and takes all of the step's tokens in turn. So
a prompt reads and writes the state once for each step, not for each token.
"""

import triton
import triton.language as tl


@triton.jit
def _inputs(
    x: tl.tensor,
    state_end: tl.tensor,
    at: tl.tensor,
    count: tl.tensor,
    channels: tl.tensor,
    real: tl.tensor,
    earliest: tl.tensor,
) -> tl.tensor:
    """`at` counts from the sequence's first token in this step, and is negative for those before it."""
    now = tl.load(x + at * channels, real & (at >= 0) & (at < count), 0.0)
    before = tl.load(state_end + at * channels, real & (at < 0) & (at >= earliest), 0.0)
    return tl.where(at >= 0, now.to(tl.float32), before.to(tl.float32))


@triton.jit
def convolve(
    x: tl.tensor,
    weights: tl.tensor,
    conv_state: tl.tensor,
    query_starts: tl.tensor,
    slots: tl.tensor,
    out: tl.tensor,
    channels: tl.tensor,
    KERNEL_SIZE: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`TOKENS` is at least `KERNEL_SIZE`."""
    sequence = tl.program_id(0)
    start = tl.load(query_starts + sequence)
    count = tl.load(query_starts + sequence + 1) - start
    if count == 0:
        return
    source = tl.load(slots + 2 * sequence).to(tl.int64)
    target = tl.load(slots + 2 * sequence + 1).to(tl.int64)
    channel, row = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :], tl.arange(0, TOKENS)[:, None]
    real, first_row = channel < channels, start.to(tl.int64) * channels + channel
    earliest = tl.where(source >= 0, -KERNEL_SIZE, 0)
    given, state_end = x + first_row, conv_state + (source + 1) * KERNEL_SIZE * channels + channel
    for first in range(0, count, TOKENS):
        total = tl.zeros((TOKENS, BLOCK), tl.float32)
        for tap in tl.static_range(KERNEL_SIZE):
            at = first + row + (tap + 1 - KERNEL_SIZE)
            values = _inputs(given, state_end, at, count, channels, real, earliest)
            total += values * tl.load(weights + tap * channels + channel, real, 0.0)
        result = out + first_row + (first + row) * channels
        tl.store(result, total * tl.sigmoid(total), real & (first + row < count))
    last = _inputs(given, state_end, count - KERNEL_SIZE + row, count, channels, real, earliest)
    tl.debug_barrier()  # the two slots may be one
    tl.store(conv_state + (target * KERNEL_SIZE + row) * channels + channel, last, real & (row < KERNEL_SIZE))


@triton.jit
def _unit(vector: tl.tensor, real: tl.tensor) -> tl.tensor:
    values = tl.load(vector, real, 0.0).to(tl.float32)
    return values * tl.rsqrt(tl.sum(values * values) + 1e-6)


@triton.jit(do_not_specialize=["key_heads", "heads"])
def recur(
    x: tl.tensor,
    rates: tl.tensor,
    log_decay: tl.tensor,
    decay_bias: tl.tensor,
    state: tl.tensor,
    query_starts: tl.tensor,
    slots: tl.tensor,
    out: tl.tensor,
    key_heads: tl.tensor,
    heads: tl.tensor,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEYS: tl.constexpr,
    TILED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program takes `BLOCK` of the values of one head."""
    sequence, head = tl.program_id(0), tl.program_id(1)
    start, end = tl.load(query_starts + sequence), tl.load(query_starts + sequence + 1)
    if start == end:
        return
    source = tl.load(slots + 2 * sequence).to(tl.int64)
    target = tl.load(slots + 2 * sequence + 1).to(tl.int64)
    row, column = tl.arange(0, KEYS), tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    cell = state + (head * KEY_DIM + row[:, None]) * VALUE_DIM + column[None, :]
    real, slot_size = (row[:, None] < KEY_DIM) & (column[None, :] < VALUE_DIM), heads * (KEY_DIM * VALUE_DIM)
    held = tl.load(cell + source * slot_size, real & (row[:, None] < tl.where(source >= 0, KEY_DIM, 0)), 0.0)

    speed, bias = tl.exp(tl.load(log_decay + head)), tl.load(decay_bias + head)
    key_head = head % key_heads if TILED else head // (heads // key_heads)
    keys_width, own_keys = key_heads * KEY_DIM, key_head * KEY_DIM
    width = 2 * keys_width + heads * VALUE_DIM
    channels = x + start.to(tl.int64) * width
    result = out + (start.to(tl.int64) * heads + head) * VALUE_DIM + column
    for token in range(start, end):
        query = _unit(channels + own_keys + row, row < KEY_DIM) * KEY_DIM**-0.5
        key = _unit(channels + keys_width + own_keys + row, row < KEY_DIM)
        values = channels + 2 * keys_width + head * VALUE_DIM
        value = tl.load(values + column, column < VALUE_DIM, 0.0).to(tl.float32)
        push = tl.load(rates + (2 * token + 1) * heads + head).to(tl.float32) + bias
        rate = tl.sigmoid(tl.load(rates + 2 * token * heads + head).to(tl.float32))
        held *= tl.exp(-speed * (tl.maximum(push, 0.0) + tl.log(1 + tl.exp(-tl.abs(push)))))
        change = (value - tl.sum(held * key[:, None], 0)) * rate
        held += key[:, None] * change[None, :]
        tl.store(result, tl.sum(held * query[:, None], 0), column < VALUE_DIM)
        channels += width
        result += heads * VALUE_DIM
    tl.debug_barrier()  # the two slots may be one
    tl.store(cell + target * slot_size, held, real)
