"""Dequantising int4, int8 and fp8 values (codes), and rounding to fp8, inside other kernels.

All is done with bit operations. Only recent GPUs convert fp8, and every GPU converts an integer to a float
at an eighth of the rate at which it adds, which is slower than memory delivers 4-bit weights.
"""

import triton
import triton.language as tl


@triton.jit
def from_fp8(codes: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Exact, except that NaN becomes 480.

    The exponent and mantissa go to the low end of a wider exponent, and a product corrects its bias.
    """
    bits = codes.to(tl.int8, bitcast=True).to(tl.int16)
    if dtype == tl.bfloat16:
        numbers = ((bits << 4) & ~0x780F).to(tl.bfloat16, bitcast=True) * 2.0**120
    else:
        numbers = ((bits << 7) & ~0x407F).to(tl.float16, bitcast=True).to(dtype) * 2.0**8
    return numbers


@triton.jit
def to_fp8(numbers: tl.tensor) -> tl.tensor:
    """To the nearest, with ties to even, saturating at 448."""
    bits = numbers.to(tl.float32).to(tl.int32, bitcast=True)
    size = tl.minimum(bits & 0x7FFFFFFF, 0x43E00000)
    normal = ((size + 0x7FFFF + ((size >> 20) & 1)) >> 20) - (120 << 3)
    # Below 2**-6 the codes are 2**-9 apart, as float32 numbers are above 2**14, so a sum rounds to one.
    small = (size.to(tl.float32, bitcast=True) + 2.0**14).to(tl.int32, bitcast=True) & 15
    return (tl.where(size < 0x3C800000, small, normal) | ((bits >> 24) & 128)).to(tl.uint8)


@triton.jit
def _raised(codes: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Each code plus the power of two at which the type's numbers are 1 apart. A difference is exact."""
    if dtype == tl.bfloat16:
        numbers = (codes.to(tl.uint16) | 0x4300).to(dtype, bitcast=True)
    elif dtype == tl.float16:
        numbers = (codes.to(tl.uint16) | 0x6400).to(dtype, bitcast=True)
    else:
        numbers = (codes.to(tl.uint32) | 0x4B000000).to(dtype, bitcast=True)
    return numbers


@triton.jit
def load_runs(
    values: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    row: tl.tensor,
    real: tl.tensor,
    step: tl.tensor,
    GROUP: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Scales or zero points: one for each run of a tile's columns that is within a group."""
    if GROUP == 0:
        loaded = tl.load(values + row[:, None], real[:, None], 0)
    else:
        # Triton prefetches only loads of 4 bytes a thread, so a wide group is read several times over.
        RUN: tl.constexpr = min(GROUP & -GROUP, COLUMNS * values.dtype.element_ty.primitive_bitwidth // 64)
        column = step * COLUMNS + tl.arange(0, COLUMNS // RUN)[None, :] * RUN
        loaded = tl.load(
            values + column // GROUP * rows + row[:, None], real[:, None] & (column < columns), 0
        )
    return loaded


@triton.jit
def spread(values: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    """From a value for each run of columns to one for each column."""
    ROWS: tl.constexpr = values.shape[0]
    RUNS: tl.constexpr = values.shape[1]
    return tl.reshape(tl.broadcast_to(values[:, :, None], (ROWS, RUNS, COLUMNS // RUNS)), (ROWS, COLUMNS))


@triton.jit
def load_weights(
    data: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    stride: tl.tensor,
    row: tl.tensor,
    real: tl.tensor,
    step: tl.tensor,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    COLUMNS: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    """Dequantise a tile: some rows' columns from `step * COLUMNS` on. Those past the end are finite.

    Triton decodes in the registers that a tensor core reads only if the result is made of nothing but loads
    and literals. Otherwise each tile goes through shared memory a second time.
    """
    HELD: tl.constexpr = COLUMNS // 2 if KIND == "int4" else COLUMNS
    at = step * HELD + tl.arange(0, HELD)[None, :]
    codes = tl.load(data + row.to(tl.int64)[:, None] * stride + at, real[:, None] & (at < stride), 0)
    if KIND == "float":
        weights = codes.to(dtype)
    elif KIND == "fp8":
        weights = from_fp8(codes, dtype)
    else:
        # bfloat16 has room for a code of only 7 bits.
        exact: tl.constexpr = tl.float32 if KIND == "int8" and dtype == tl.bfloat16 else dtype
        if KIND == "int4":
            weights = tl.interleave(_raised(codes & 15, exact), _raised(codes >> 4, exact))
        else:
            weights = _raised(codes, exact)
        if zeros is None:
            weights -= 2.0**exact.fp_mantissa_width + (8 if KIND == "int4" else 128)
        else:
            zero = load_runs(zeros, rows, columns, row, real, step, GROUP, COLUMNS)
            weights -= spread(_raised(zero, exact), COLUMNS)
        weights = weights.to(dtype)
    if scales is not None:
        scale = load_runs(scales, rows, columns, row, real, step, GROUP, COLUMNS)
        weights *= spread(scale.to(tl.float32).to(dtype), COLUMNS)
    return weights
