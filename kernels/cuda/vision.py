"""What vision towers add to the operations of encoders."""

import triton
import triton.language as tl


@triton.jit
def rotate(
    qkv: tl.tensor,
    rope: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    epsilon: tl.tensor,
    heads: tl.tensor,
    HEAD_DIM: tl.constexpr,
    GAP: tl.constexpr,
    PAIRS: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    """A program takes all of one token's queries, its keys, or its values."""
    token, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    head, pair = tl.arange(0, HEADS)[:, None], tl.arange(0, PAIRS)[None, :]
    channel, paired = pair // GAP * 2 * GAP + pair % GAP, pair < HEAD_DIM // 2
    at, real = qkv + ((token * 3 + part) * heads + head) * HEAD_DIM + channel, (head < heads) & paired
    low, high = tl.load(at, real, 0.0).to(tl.float32), tl.load(at + GAP, real, 0.0).to(tl.float32)
    if key_norm is not None:
        gain = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / HEAD_DIM + epsilon)
        low, high = low * gain, high * gain
        if part == 0:
            low *= tl.load(query_norm + channel, paired, 0.0)
            high *= tl.load(query_norm + channel + GAP, paired, 0.0)
        if part == 1:
            low *= tl.load(key_norm + channel, paired, 0.0)
            high *= tl.load(key_norm + channel + GAP, paired, 0.0)
    cos = tl.load(rope + token * HEAD_DIM + pair, paired & (part < 2), 1.0)
    sin = tl.load(rope + token * HEAD_DIM + HEAD_DIM // 2 + pair, paired & (part < 2), 0.0)
    tl.debug_barrier()  # several threads may read one number
    tl.store(at, low * cos - high * sin, real)
    tl.store(at + GAP, high * cos + low * sin, real)


@triton.jit(do_not_specialize=["first"])
def clamp(
    x: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at = tl.program_id(0).to(tl.int64) * stride + first + column
    values, least, most = tl.load(x + at, column < count, 0.0).to(tl.float32), tl.load(low), tl.load(high)
    tl.store(out + at, tl.where(values < least, least, tl.where(values > most, most, values)), column < count)


@triton.jit
def standardise(
    x: tl.tensor, gain: tl.tensor, shift: tl.tensor, scale: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr
) -> None:
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, real = x + tl.program_id(0).to(tl.int64) * width + column, column < width
    shifted = tl.load(at, real, 0.0) * gain - tl.load(shift + column, real, 0.0)
    tl.store(at, shifted * tl.load(scale + column, real, 0.0), real)


@triton.jit
def splice(x: tl.tensor, rows: tl.tensor, out: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    source = tl.load(rows + row).to(tl.int64)
    if source >= 0:
        values = tl.load(x + source * width + column, column < width)
        tl.store(out + row * width + column, values.to(tl.float32), column < width)
