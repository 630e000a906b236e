"""Dequantising the block formats, and int4 for tensor cores, from the layout of `packing.py`.

It works on 32-bit words: of packed codes, then of four one-byte codes, then of a pair of 16-bit numbers.
Triton has no operation that picks bytes or that computes on a pair, so those are inline PTX.
"""

from functools import cache

import torch
import triton
import triton.language as tl

from ..layouts import QuantFormat
from .dequantise import from_fp8, load_runs, spread


@cache
def block_constants(quant: QuantFormat, dtype: torch.dtype) -> dict[str, int | str]:
    """What `load_block_weights` is told of a format, when it decodes to `dtype`.

    It divides codes by `UNIT` and multiplies scales by it. A scale is then about as large as its group's
    weights, and so is a normal float16 number whenever they are.
    """
    unit = 1 << (max(map(abs, quant.table)).bit_length() if quant.table else quant.bits) - 1
    half = torch.bfloat16 if dtype == torch.bfloat16 else torch.float16
    entries = torch.tensor([value / unit for value in quant.table], dtype=half, device="cpu")
    halves = entries.view(torch.uint8).tolist()
    return {
        "BITS": quant.bits,
        "TABLE": int.from_bytes(bytes(halves[::2] + halves[1::2]), "little"),
        "UNIT": unit,
        "SCALE_CODES": quant.scale_codes,
        "SCALE_COLUMNS": quant.scale_columns,
    }


@triton.jit
def _pick(low: tl.tensor, high: tl.tensor, selectors: tl.tensor) -> tl.tensor:
    """Four of the eight bytes of two words, chosen by the low four nibbles of `selectors`."""
    words = [low, high, selectors]
    return tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", words, tl.uint32, True, 1)


@triton.jit
def _fma_pairs(a: tl.tensor, b: tl.tensor, c: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    PTX: tl.constexpr = (
        "fma.rn.bf16x2 $0, $1, $2, $3;" if dtype == tl.bfloat16 else "fma.rn.f16x2 $0, $1, $2, $3;"
    )
    return tl.inline_asm_elementwise(PTX, "=r,r,r,r", [a, b, c], tl.uint32, True, 1)


@triton.jit
def _twice(numbers: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Each number as both of a pair."""
    return numbers.to(dtype).to(tl.uint16, bitcast=True).to(tl.uint32) * 0x10001


@triton.jit
def _halves(pairs: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    low, high = pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)
    return tl.interleave(low.to(dtype, bitcast=True), high.to(dtype, bitcast=True))


@triton.jit
def _load_plane(
    words: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    row: tl.tensor,
    real: tl.tensor,
    step: tl.tensor,
    BITS: tl.constexpr,
    BELOW: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """The plane that has `WIDTH` bits of each code, after those with its `BELOW` lower bits."""
    at = tl.arange(0, COLUMNS // 32 * WIDTH)[None, :]
    within = (at // WIDTH * BITS + BELOW) * rows + row[:, None] * WIDTH + at % WIDTH
    inside = at // WIDTH * 32 < columns - step * COLUMNS
    first = words + tl.cast(step, tl.int64) * rows * (COLUMNS // 32 * BITS)
    return tl.load(first + within, real[:, None] & inside, 0)


@triton.jit
def _field(words: tl.tensor, AT: tl.constexpr, WIDTH: tl.constexpr, TO: tl.constexpr) -> tl.tensor:
    moved = words >> (AT - TO) if AT >= TO else words << (TO - AT)
    return moved & (((1 << WIDTH) - 1 << TO) * 0x01010101)


@triton.jit
def _fields(
    words: tl.tensor, WIDTH: tl.constexpr, TO: tl.constexpr, FIRST: tl.constexpr, APART: tl.constexpr
) -> tl.tensor:
    """A word for each field of a byte: those at bit `FIRST` and every `APART` bits on, moved to bit `TO`."""
    if APART == 8:
        fields = _field(words, FIRST, WIDTH, TO)
    else:
        even = _fields(words, WIDTH, TO, FIRST, 2 * APART)
        fields = tl.interleave(even, _fields(words, WIDTH, TO, FIRST + APART, 2 * APART))
    return fields


@triton.jit
def _table_bytes(places: tl.tensor, sides: tl.tensor, ENTRIES: tl.constexpr) -> tl.tensor:
    """`ENTRIES` is 16 bytes. A code's low three bits are its place among eight, and the fourth its side."""
    WORD: tl.constexpr = 0xFFFFFFFF
    found = _pick(ENTRIES & WORD, ENTRIES >> 32 & WORD, places)
    if ENTRIES >> 64 != ENTRIES & (1 << 64) - 1:
        found = _pick(found, _pick(ENTRIES >> 64 & WORD, ENTRIES >> 96, places), sides)
    return found


@triton.jit
def _looked_up(words: tl.tensor, TABLE: tl.constexpr) -> tl.tensor:
    """`TABLE` is the low bytes of sixteen 16-bit numbers, then their high bytes."""
    places, sides = words & 0x77777777, words >> 1 & 0x44444444 | 0x32103210
    places, sides = tl.interleave(places, places >> 16), tl.interleave(sides, sides >> 16)
    low = _table_bytes(places, sides, TABLE & (1 << 128) - 1)
    high = _table_bytes(places, sides, TABLE >> 128)
    return tl.interleave(_pick(low, high, 0x5140), _pick(low, high, 0x7362))


@triton.jit
def _centred(codes: tl.tensor, BITS: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """`code / 2 ** (BITS - 1) - 1`, exactly. A code first becomes the low end of a mantissa."""
    MANTISSA: tl.constexpr = dtype.fp_mantissa_width
    ONE: tl.constexpr = dtype.exponent_bias << MANTISSA
    RAISED: tl.constexpr = ONE + (MANTISSA << MANTISSA)  # where numbers are 1 apart
    SHRINK: tl.constexpr = (BITS - 1) << MANTISSA
    LESS: tl.constexpr = 0x8000 | (RAISED - SHRINK) | (1 << (BITS - 1))
    raised = tl.interleave(_pick(RAISED, codes, 0x1514), _pick(RAISED, codes, 0x1716))
    return _fma_pairs(raised, (ONE - SHRINK) * 0x10001, LESS * 0x10001, dtype)


@triton.jit
def _load_side(
    values: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    row: tl.tensor,
    real: tl.tensor,
    step: tl.tensor,
    SPAN: tl.constexpr,
    GROUP: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """For each part of a tile's row, its entry in an array that has one for `SPAN` columns, or for the row.

    There are at least eight parts, each within a group. With fewer, Triton does not prefetch them.
    """
    PART: tl.constexpr = min(GROUP, COLUMNS // 8)
    column = step * COLUMNS + tl.arange(0, COLUMNS // PART)[None, :] * PART
    if SPAN == 0:
        loaded = tl.load(values + row[:, None], real[:, None], 0)
    else:
        loaded = tl.load(
            values + (column // SPAN * rows + row[:, None]), real[:, None] & (column < columns), 0
        )
    return loaded


@triton.jit
def _multiplier(codes: tl.tensor, CODING: tl.constexpr) -> tl.tensor:
    wide = codes.to(tl.uint32)
    if CODING == "e8m0":  # 2 ** -127 becomes 0
        numbers = (wide << 23).to(tl.float32, bitcast=True)
    elif CODING == "e4m3":
        numbers = from_fp8(codes, tl.float32)
    else:
        numbers = (wide ^ 0x4B000080).to(tl.float32, bitcast=True) - (2.0**23 + 128)
    return numbers


@triton.jit
def load_block_weights(
    data: tl.tensor,
    scales: tl.tensor,
    mins: tl.tensor,
    scale_codes: tl.tensor,
    min_codes: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    row: tl.tensor,
    real: tl.tensor,
    step: tl.tensor,
    GROUP: tl.constexpr,
    BITS: tl.constexpr,
    TABLE: tl.constexpr,
    UNIT: tl.constexpr,
    SCALE_CODES: tl.constexpr,
    SCALE_COLUMNS: tl.constexpr,
    COLUMNS: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    """As `load_weights`. In float32, normal weights are the reference's to the bit."""
    half: tl.constexpr = tl.bfloat16 if dtype == tl.bfloat16 else tl.float16
    LOW: tl.constexpr = 4 if BITS >= 4 else 2
    words = data.to(tl.pointer_type(tl.uint32))
    codes = _load_plane(words, rows, columns, row, real, step, BITS, 0, LOW, COLUMNS)
    if TABLE != 0:
        pairs = _looked_up(codes, TABLE)
    else:
        codes = _fields(codes, LOW, 0, 0, LOW)
        if BITS != LOW:
            high = _load_plane(words, rows, columns, row, real, step, BITS, LOW, BITS - LOW, COLUMNS)
            codes |= _fields(high, BITS - LOW, LOW, 0, BITS - LOW)
        pairs = _centred(codes, BITS, half)

    scale = _load_side(scales, rows, columns, row, real, step, SCALE_COLUMNS, GROUP, COLUMNS)
    scale = scale.to(tl.float32) * UNIT
    if scale_codes is not None:
        code = _load_side(scale_codes, rows, columns, row, real, step, GROUP, GROUP, COLUMNS)
        scale *= _multiplier(code & 15 if SCALE_CODES == "nibbles" else code, SCALE_CODES)
    if mins is not None:
        least = _load_side(mins, rows, columns, row, real, step, SCALE_COLUMNS, GROUP, COLUMNS).to(tl.float32)
        if min_codes is not None:
            code = _load_side(min_codes, rows, columns, row, real, step, GROUP, GROUP, COLUMNS)
        if scale_codes is not None:
            least *= _multiplier(code >> 4 if SCALE_CODES == "nibbles" else code, SCALE_CODES)

    if dtype == tl.float32:
        weights = _halves(pairs, half).to(dtype)
        if mins is None:
            weights *= spread(scale, COLUMNS)
        else:
            weights = (weights + 1) * spread(scale, COLUMNS) - spread(least, COLUMNS)
    else:
        # A group's middle weight is near 0, so rounding it loses much less than rounding the min would.
        middle = 0 if mins is None else spread(_twice(scale - least, half), COLUMNS // 2)
        weights = _halves(_fma_pairs(pairs, spread(_twice(scale, half), COLUMNS // 2), middle, half), half)
    return weights


@triton.jit
def _pair(words: tl.tensor, BYTE: tl.constexpr, RAISED: tl.constexpr) -> tl.tensor:
    """A byte's two nibbles, each as the low end of a mantissa."""
    operands = [_pick(words, words >> 4, BYTE * 0x101 + 0x400), 0x000F000F, RAISED * 0x10001]
    # This is `a & b | c`, of which the compiler makes two instructions when both are literals.
    return tl.inline_asm_elementwise(
        "lop3.b32 $0, $1, $2, $3, 0xEA;", "=r,r,r,r", operands, tl.uint32, True, 1
    )


@triton.jit
def load_int4_weights(
    data: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    stride: tl.tensor,
    row: tl.tensor,
    real: tl.tensor,
    step: tl.tensor,
    GROUP: tl.constexpr,
    COLUMNS: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    """What `load_weights` gives for int4 in a 16-bit type, to the bit, but decoded two at a time."""
    ONE: tl.constexpr = dtype.exponent_bias << dtype.fp_mantissa_width
    RAISED: tl.constexpr = ONE + (dtype.fp_mantissa_width << dtype.fp_mantissa_width)
    at = step * (COLUMNS // 8) + tl.arange(0, COLUMNS // 8)[None, :]
    first = (data + row.to(tl.int64)[:, None] * stride).to(tl.pointer_type(tl.uint32))
    words = tl.load(first + at, real[:, None] & (at < stride // 16 * 4), 0)
    even = tl.interleave(_pair(words, 0, RAISED), _pair(words, 2, RAISED))
    pairs = tl.interleave(even, tl.interleave(_pair(words, 1, RAISED), _pair(words, 3, RAISED)))
    if zeros is None:
        less = (0x8008 | RAISED) * 0x10001
    else:
        zero = load_runs(zeros, rows, columns, row, real, step, GROUP, COLUMNS).to(tl.uint32)
        less = spread(zero * 0x10001 + (0x8000 | RAISED) * 0x10001, COLUMNS // 2)
    pairs = _fma_pairs(pairs, ONE * 0x10001, less, dtype)
    if scales is not None:
        scale = load_runs(scales, rows, columns, row, real, step, GROUP, COLUMNS).to(tl.float32)
        pairs = _fma_pairs(pairs, spread(_twice(scale, dtype), COLUMNS // 2), 0x80008000, dtype)
    return _halves(pairs, dtype)


@triton.jit
def dealt(weights: tl.tensor, HELD: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A tile with its columns in the order that is cheapest to decode, and which column each one was.

    Tensor cores deal a row to four threads in turn, `HELD` columns at a time. In this order each thread gets
    one unbroken quarter, so it reads whole words, and works out the scales of only its own groups.
    """
    ROWS: tl.constexpr = weights.shape[0]
    COLUMNS: tl.constexpr = weights.shape[1]
    by_thread = tl.reshape(weights, (ROWS, 4, COLUMNS // 4 // HELD, HELD))
    at = tl.arange(0, COLUMNS)
    column = at // HELD % 4 * (COLUMNS // 4) + at // (4 * HELD) * HELD + at % HELD
    weights = tl.reshape(tl.permute(by_thread, (0, 2, 1, 3)), (ROWS, COLUMNS))
    return weights, column
