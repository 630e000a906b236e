"""Quantising a weight as it is loaded. In torch, the temporaries would take twelve times a piece's memory."""

import triton
import triton.language as tl

_ROUNDER = tl.constexpr(1.5 * 2**23)  # near which float32 numbers are 1 apart


@triton.jit
def _rounded(ratios: tl.tensor, ZERO: tl.constexpr) -> tl.tensor:
    """To the nearest code, with ties to even. NaN, as from a group of zeros, becomes 0."""
    clamped = tl.minimum(tl.maximum(tl.where(ratios == ratios, ratios, 0.0), -ZERO), ZERO - 1)
    return clamped + _ROUNDER - _ROUNDER


@triton.jit(do_not_specialize=["count", "rows", "columns", "stride", "first_row", "size"])
def quantise(
    source: tl.tensor,
    count: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    stride: tl.tensor,
    first_row: tl.tensor,
    size: tl.tensor,
    BITS: tl.constexpr,
    STEPS: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """As `quantising.quantise`, for `count` rows. A program takes `GROUPS` groups of `size` columns."""
    ZERO: tl.constexpr = 1 << (BITS - 1)
    index, within = tl.program_id(0) * GROUPS + tl.arange(0, GROUPS), tl.arange(0, BLOCK)[None, :]
    row, group = index // tl.cdiv(columns, size), index % tl.cdiv(columns, size)
    length = tl.where(row < count, tl.minimum(size, columns - group * size), 0)[:, None]
    first = source + row.to(tl.int64) * columns + group * size
    weights = tl.load(first[:, None] + within, within < length, 0.0).to(tl.float32)
    low, high = tl.min(weights, 1), tl.max(weights, 1)
    inverse = tl.div_rn(tl.full((GROUPS,), 1.0, tl.float32), tl.where(high + low > 0, high, low))

    best, best_fit = tl.zeros((GROUPS,), tl.float32), tl.zeros((GROUPS,), tl.float32)
    for tried in tl.static_range(len(STEPS)):
        codes = _rounded(weights * (inverse * -STEPS[tried])[:, None], ZERO)
        weighted = codes * tl.abs(weights)
        along = tl.sum(weighted * weights, 1)
        scale = tl.div_rn(along, tl.sum(weighted * codes, 1))
        better = scale * along > best_fit
        best, best_fit = tl.where(better, scale, best), tl.where(better, scale * along, best_fit)
    best = best.to(scales.dtype.element_ty)
    tl.store(scales + group * rows + first_row + row, best, row < count)

    ratios = tl.div_rn(weights, tl.broadcast_to(best.to(tl.float32)[:, None], (GROUPS, BLOCK)))
    held = tl.where(within < length, _rounded(ratios, ZERO) + ZERO, 0.0).to(tl.int32)
    if BITS == 4:
        even, odd = tl.split(tl.reshape(held, (GROUPS, BLOCK // 2, 2)))
        held = even | odd << 4
    byte = tl.arange(0, BLOCK * BITS // 8)[None, :]
    target = data + (first_row + row).to(tl.int64) * stride + group * size * BITS // 8
    tl.store(target[:, None] + byte, held.to(tl.uint8), byte * (8 // BITS) < length)
