"""RMSNorm, gated activations, logit softcapping and other row-wise operations. All compute in float32."""

import triton
import triton.language as tl

from ..interface import SWIGLU_ALPHA, SWIGLU_LIMIT

_LIMIT, _ALPHA = tl.constexpr(SWIGLU_LIMIT), tl.constexpr(SWIGLU_ALPHA)


@triton.jit
def gather(
    source: tl.tensor, rows: tl.tensor, out: tl.tensor, width: tl.tensor, gain: tl.tensor, BLOCK: tl.constexpr
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(source + tl.load(rows + row).to(tl.int64) * width + column, column < width)
    tl.store(out + row * width + column, values.to(tl.float32) * gain, column < width)


@triton.jit
def add_norm(
    residual: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    epsilon: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    column = tl.arange(0, BLOCK)
    at, real = tl.program_id(0).to(tl.int64) * width + column, column < width
    total = tl.load(residual + at, real, 0.0).to(tl.float32)
    gain = tl.load(weight + column, real, 0.0).to(tl.float32)
    if update is not None:
        total += tl.load(update + at, real, 0.0).to(tl.float32)
    tl.debug_barrier()  # either may be overwritten, and several threads may read one number
    if update is not None:
        tl.store(residual + at, total, real)
    tl.store(out + at, total * tl.rsqrt(tl.sum(total * total) / width + epsilon) * gain, real)


@triton.jit
def modulated(values: tl.tensor, gate: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    # (1 + tanh(y)) / 2 is sigmoid(2 * y), and the constant is 2 * sqrt(2 / pi).
    odds = 1.5957691216057308 * gate * (1 + 0.044715 * gate * gate) if ACTIVATION == "gelu_tanh" else gate
    if ACTIVATION == "clamped_swiglu":  # by comparisons, which keep NaN
        gate = tl.where(gate > _LIMIT, _LIMIT, gate)
        values = tl.where(values > _LIMIT, _LIMIT, tl.where(values < -_LIMIT, -_LIMIT, values)) + 1
        odds = gate * _ALPHA
    return values * (tl.sigmoid(odds) if ACTIVATION == "sigmoid" else gate * tl.sigmoid(odds))


@triton.jit
def modulate(
    x: tl.tensor,
    stride: tl.tensor,
    first: tl.tensor,
    gates: tl.tensor,
    gate_stride: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    ACTIVATION: tl.constexpr,
    LONE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """With `LONE`, a row has one gate."""
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at = gates + row * gate_stride + column * (0 if LONE else 1)
    gate = tl.load(at, column < width, 0.0).to(tl.float32)
    values = tl.load(x + row * stride + first + column, column < width, 0.0).to(tl.float32)
    values = modulated(values, gate, ACTIVATION)
    tl.debug_barrier()  # either may be `out`
    tl.store(out + row * width + column, values, column < width)


@triton.jit
def add(
    x: tl.tensor, update: tl.tensor, gain: tl.tensor, out: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr
) -> None:
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, real = tl.program_id(0).to(tl.int64) * width + column, column < width
    total = tl.load(x + at, real, 0.0).to(tl.float32)
    if update is not None:
        total += tl.load(update + at, real, 0.0).to(tl.float32)
    if gain is not None:
        total *= tl.load(gain)
    tl.debug_barrier()  # either may be `out`
    tl.store(out + at, total, real)


@triton.jit
def cap(x: tl.tensor, width: tl.tensor, limit: tl.tensor, BLOCK: tl.constexpr) -> None:
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at = x + tl.program_id(0).to(tl.int64) * width + column
    tl.store(at, (2 * tl.sigmoid(2 * tl.load(at, column < width, 0.0) / limit) - 1) * limit, column < width)
