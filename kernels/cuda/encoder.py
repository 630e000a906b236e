"""What encoders add: bidirectional attention, LayerNorm, ungated activations and pooling."""

import math

import triton
import triton.language as tl

from .rowwise import modulated

_LOG2_E, _ROOT_OF_HALF = tl.constexpr(math.log2(math.e)), tl.constexpr(math.sqrt(0.5))


@triton.jit(do_not_specialize=["tokens", "heads"])
def attend_both_ways(
    qkv: tl.tensor,
    sequence_ids: tl.tensor,
    starts: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    scale: tl.tensor,
    HEAD_DIM: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program takes one head of a tile of one sequence's tokens. Tiles are cut as in `attention.attend`."""
    tile, head = tl.program_id(0), tl.program_id(1)
    sequence = tile - tl.cdiv(tokens, ROWS) + 1
    first = tl.where(sequence > 0, tl.load(starts + tl.maximum(sequence, 0)), tile * ROWS)
    if (first >= tokens) | ((sequence > 0) & (first % ROWS == 0)):
        return
    sequence = tl.load(sequence_ids + first)
    start, end = tl.load(starts + sequence), tl.load(starts + sequence + 1)
    token, channel = first + tl.arange(0, ROWS)[:, None], tl.arange(0, CHANNELS)[None, :]
    real = (token < tl.minimum(end, first - first % ROWS + ROWS)) & (channel < HEAD_DIM)
    query = tl.load(qkv + ((token.to(tl.int64) * 3 * heads + head) * HEAD_DIM + channel), real, 0.0)

    top = tl.full((ROWS,), -1e30, tl.float32)
    total, mixed = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, CHANNELS), tl.float32)
    for block in range(start, end, BLOCK):
        seen = block + tl.arange(0, BLOCK)
        held = (seen < end)[:, None] & (channel < HEAD_DIM)
        at = ((seen.to(tl.int64) * 3 + 1) * heads + head)[:, None] * HEAD_DIM + channel
        scores = tl.dot(query, tl.trans(tl.load(qkv + at, held, 0.0)), input_precision="ieee")
        scores = tl.where((seen < end)[None, :], scores * (scale * _LOG2_E), -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, rescale = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        total, top = total * rescale + tl.sum(weights, 1), new_top
        value = tl.load(qkv + heads * HEAD_DIM + at, held, 0.0)
        mixed = tl.dot(weights.to(query.dtype), value, mixed * rescale[:, None], input_precision="ieee")
    tl.store(out + ((token.to(tl.int64) * heads + head) * HEAD_DIM + channel), mixed / total[:, None], real)


@triton.jit
def add_layer_norm(
    residual: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    epsilon: tl.tensor,
    POST: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    column = tl.arange(0, BLOCK)
    at, real = tl.program_id(0).to(tl.int64) * width + column, column < width
    total = tl.load(residual + at, real, 0.0)
    if update is not None:
        total += tl.load(update + at, real, 0.0).to(tl.float32)
    centred = tl.where(real, total - tl.sum(total) / width, 0.0)
    result = centred * tl.rsqrt(tl.sum(centred * centred) / width + epsilon)
    result = result * tl.load(weight + column, real, 0.0) + tl.load(bias + column, real, 0.0)
    tl.debug_barrier()  # either may be overwritten, and several threads may read one number
    tl.store(residual + at, result if POST else total, real)
    tl.store(out + at, result, real)


@triton.jit
def activate(x: tl.tensor, width: tl.tensor, ACTIVATION: tl.constexpr, BLOCK: tl.constexpr) -> None:
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at = x + tl.program_id(0).to(tl.int64) * width + column
    values = tl.load(at, column < width, 0.0).to(tl.float32)
    if ACTIVATION == "gelu":
        values = 0.5 * values * (1 + tl.erf(values * _ROOT_OF_HALF))
    elif ACTIVATION == "tanh":
        values = 2 * tl.sigmoid(2 * values) - 1
    else:
        values = modulated(1.0, values, ACTIVATION)
    tl.store(at, values, column < width)


@triton.jit
def pool(
    x: tl.tensor, spans: tl.tensor, out: tl.tensor, width: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row, column = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    start, end = tl.load(spans + 2 * row), tl.load(spans + 2 * row + 1)
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for first in range(start, end, ROWS):
        token = first + tl.arange(0, ROWS)[:, None]
        real = (token < end) & (column < width)[None, :]
        total += tl.load(x + token.to(tl.int64) * width + column[None, :], real, 0.0).to(tl.float32)
    tl.store(out + row * width + column, tl.sum(total, 0) / (end - start), column < width)
