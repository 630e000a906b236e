"""Gated DeltaNet (linear attention): its causal conv1d and delta rule, as `DeltaNetLayer` defines them.

A program keeps its part of one sequence's state in registers, and takes all of the step's tokens in turn. So
a prompt reads and writes the state once for each step, not for each token. `recur` takes a token at a time,
and `recur_chunks` a chunk of them, on tensor cores.
"""

import triton
import triton.language as tl

CHUNK_TOKENS = 16
_CHUNK, _LEVELS = tl.constexpr(CHUNK_TOKENS), tl.constexpr(CHUNK_TOKENS.bit_length() - 1)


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


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    return tl.maximum(x, 0.0) + tl.log(1 + tl.exp(-tl.abs(x)))


@triton.jit(do_not_specialize=["key_heads", "heads", "most"])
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
    most: tl.tensor,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEYS: tl.constexpr,
    TILED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program takes `BLOCK` of the values of one head, if its sequence has at `most` so many tokens."""
    sequence, head = tl.program_id(0), tl.program_id(1)
    start, end = tl.load(query_starts + sequence), tl.load(query_starts + sequence + 1)
    if (start == end) | (end - start > most):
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
        held *= tl.exp(-speed * _softplus(push))
        change = (value - tl.sum(held * key[:, None], 0)) * rate
        held += key[:, None] * change[None, :]
        tl.store(result, tl.sum(held * query[:, None], 0), column < VALUE_DIM)
        channels += width
        result += heads * VALUE_DIM
    tl.debug_barrier()  # the two slots may be one
    tl.store(cell + target * slot_size, held, real)


@triton.jit
def _parts(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    high = x.to(tl.float32).to(tl.bfloat16)
    return high, (x.to(tl.float32) - high.to(tl.float32)).to(tl.bfloat16)


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor, sums: tl.tensor = None) -> tl.tensor:
    """To 16 bits of mantissa, with each operand as the sum of two bfloat16. TF32 would keep only ten."""
    high, low = _parts(left)
    if right.dtype != tl.bfloat16:
        right, rest = _parts(right)
        sums = tl.dot(high, rest, sums)
    return tl.dot(high, right, tl.dot(low, right, sums))


@triton.jit
def _gains(vectors: tl.tensor) -> tl.tensor:
    """What scales each row to unit length."""
    wide = vectors.to(tl.float32)
    return tl.rsqrt(tl.sum(wide * wide, 1) + 1e-6)


@triton.jit
def _inverse(upper: tl.tensor) -> tl.tensor:
    """Of the identity plus `upper`, which is strictly upper triangular.

    Blocks on the diagonal double in size: [[A, C], [0, B]] has the inverse [[A', -A' C B'], [0, B']]. A power
    series takes as many matmuls, but its terms reach thousands and cancel when a prompt repeats a token.
    """
    apart = tl.arange(0, _CHUNK)[:, None] ^ tl.arange(0, _CHUNK)[None, :]
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -upper, 0.0))
    for level in tl.static_range(1, _LEVELS):
        inverse -= _dot(_dot(inverse, tl.where(apart >> level == 1, upper, 0.0)), inverse)
    return inverse


@triton.jit(do_not_specialize=["key_heads", "heads", "most"])
def recur_chunks(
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
    most: tl.tensor,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEYS: tl.constexpr,
    TILED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """As `recur`, for the sequences that it leaves.

    Token i adds `outer(key[i], change[i])` to the state. Its change depends on those of the chunk's earlier
    tokens, through `key[i] @ key[j]` and the decay in between, so the changes solve a triangular system.
    The state is held transposed, with tokens along the second axis, so that it is always the left operand.
    """
    sequence, head = tl.program_id(0), tl.program_id(1)
    start, end = tl.load(query_starts + sequence), tl.load(query_starts + sequence + 1)
    if end - start <= most:
        return
    source = tl.load(slots + 2 * sequence).to(tl.int64)
    target = tl.load(slots + 2 * sequence + 1).to(tl.int64)
    row, column = tl.arange(0, KEYS), tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    cell = state + (head * KEY_DIM + row[None, :]) * VALUE_DIM + column[:, None]
    real, slot_size = (row[None, :] < KEY_DIM) & (column[:, None] < VALUE_DIM), heads * (KEY_DIM * VALUE_DIM)
    held = tl.load(cell + source * slot_size, real & (row[None, :] < tl.where(source >= 0, KEY_DIM, 0)), 0.0)

    speed, bias = tl.exp(tl.load(log_decay + head)), tl.load(decay_bias + head)
    key_head = head % key_heads if TILED else head // (heads // key_heads)
    keys_width, place = key_heads * KEY_DIM, tl.arange(0, _CHUNK)
    width, later = 2 * keys_width + heads * VALUE_DIM, place[None, :] - place[:, None]
    for first in range(start, end, _CHUNK):
        token, live = first + place, first + place < end
        channels = x + tl.cast(first, tl.int64) * width
        own = place[:, None] * width + key_head * KEY_DIM + row[None, :]
        has_key, has_value = (
            live[:, None] & (row < KEY_DIM)[None, :],
            live[None, :] & (column < VALUE_DIM)[:, None],
        )
        query, key = tl.load(channels + own, has_key, 0.0), tl.load(channels + keys_width + own, has_key, 0.0)
        push = tl.load(rates + (2 * token + 1) * heads + head, live, 0.0).to(tl.float32) + bias
        rate = tl.sigmoid(tl.load(rates + 2 * token * heads + head, live, 0.0).to(tl.float32))
        faded = tl.cumsum(tl.where(live, -speed * _softplus(push), 0.0), 0)

        # Queries and keys are scaled after their products, which are then exact. Those come first, and
        # together, so that their operands do not stay in registers.
        query_gain = _gains(query)
        asked, matches = _dot(held, tl.trans(query)), tl.dot(key, tl.trans(query))
        recalled, overlap = _dot(held, tl.trans(key)), tl.dot(key, tl.trans(key))
        key_gain, kept = _gains(key), tl.exp(faded)
        between = tl.where(later >= 0, tl.exp(faded[None, :] - faded[:, None]), 0.0) * key_gain[:, None]
        inverse = _inverse(tl.where(later > 0, overlap * between * (rate * key_gain)[None, :], 0.0))
        values = channels + 2 * keys_width + head * VALUE_DIM
        value = tl.load(values + (place[None, :] * width + column[:, None]), has_value, 0.0).to(tl.float32)
        change = _dot((value - recalled * (key_gain * kept)[None, :]) * rate[None, :], inverse)
        result = _dot(change, matches * between, asked * kept[None, :])
        results = out + (tl.cast(first, tl.int64) * heads + head) * VALUE_DIM
        at = place[None, :] * heads * VALUE_DIM + column[:, None]
        tl.store(results + at, result * (query_gain * KEY_DIM**-0.5)[None, :], has_value)
        in_all = tl.sum(tl.where(place == _CHUNK - 1, faded, 0.0))
        held = _dot(change * (key_gain * tl.exp(in_all - faded))[None, :], key, held * tl.exp(in_all))
    tl.debug_barrier()  # the two slots may be one
    tl.store(cell + target * slot_size, held, real)
