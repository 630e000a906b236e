"""Reductions and elementary functions for kernels."""

import math
from collections.abc import Callable

from .jit.tracer import Span, Tracer
from .jit.values import Pointer, Value, magnitude, suffix

LOWEST, NEG_INF = -3.0e38, float("-inf")
# Adding this rounds to the nearest integer, ties to even, and leaves it in the low bits.
ROUNDER = 1.5 * 2**23
# Of x, x**2 and so on, in the polynomial that comes closest to 2**x between -0.5 and 0.5.
_POWERS_OF_TWO = (0.693146978, 0.240222421, 0.0555073374, 0.00967151265, 0.00132647271)
# Of x, x**2 and so on, in a polynomial for -log2 of the normal distribution's tail beyond x, up to the end.
_TAIL_BITS = (1.15112185, 0.459041475, 0.0530277523, -7.82357821e-3, 6.89368343e-4, -2.38650757e-5)
_TAIL_END = 6.0


def fold(vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Reduce a vector whose lanes are a power of two, always in the same order."""
    while vector.lanes and vector.lanes > 1:
        half = vector.lanes // 2
        vector = combine(vector.shuffle(range(half)), vector.shuffle(range(half, 2 * half)))
    return vector.lane(0)


def row_fold(
    k: Tracer,
    width: Value | int,
    term: Callable[[Span], Value],
    combine: Callable[[Value, Value], Value] = Value.__add__,
    first: Value | float = 0.0,
) -> Value:
    """Reduce `term` over a row: a sum, by default. Two registers at a time hide the adder's latency."""
    lanes = 2 * k.isa.lanes
    running = k.variable(first, lanes)
    k.across(width, lambda span: running.set(combine(term(span), running.get())), lanes)
    return fold(running.get(), combine)


def row_max(k: Tracer, row: Pointer, width: Value) -> Value:
    return row_fold(k, width, lambda span: span.load(row, NEG_INF), Value.at_least, NEG_INF)


def exp(x: Value) -> Value:
    """Within two units in the last place. Exactly 1 at 0, and 0 below -87."""
    bounded = x.where(x <= 88.0, 88.0).at_least(-87.0)
    magic = x.code.value(ROUNDER)
    shifted = magic.plus_product(bounded, 1 / math.log(2))
    n = shifted - magic
    # x - n ln 2, with ln 2 in two parts so that the first product is exact.
    rest = bounded.plus_product(n, -0.693359375).plus_product(n, 0.693359375 - math.log(2))
    series = x.code.value(1 / math.factorial(7))
    for power in range(6, -1, -1):
        series = x.code.value(1 / math.factorial(power)).plus_product(rest, series)
    # Clamping lost any NaN; `x - x` is NaN only for NaN or infinity, and 0 otherwise.
    result = series * ((shifted.bits() + 127) << 23).from_bits() + (x - x)
    return x.code.value(0.0).where(x < -87.0, result)


def sigmoid(x: Value) -> Value:
    return x.code.value(1.0) / (exp(x * -1.0) + 1.0)


def tanh(x: Value) -> Value:
    # Near 0, subtracting from a sigmoid would lose the low digits, so the series serves there.
    series = x.code.value(-17 / 315)
    for coefficient in (2 / 15, -1 / 3, 1.0):
        series = x.code.value(coefficient).plus_product(x * x, series)
    return (x * series).where(magnitude(x) < 0.2, sigmoid(x * 2.0) * 2.0 - 1.0)


def gelu(x: Value) -> Value:
    """`x` times the normal distribution's CDF, within 3e-7 of `x`."""
    size = magnitude(x)
    bounded, series = size.at_most(_TAIL_END), x.code.value(_TAIL_BITS[-1])
    for coefficient in (*_TAIL_BITS[-2::-1], 1.0):
        series = x.code.value(coefficient).plus_product(bounded, series)
    return x.at_least(0.0) - size * power_of_half(series).where(size < _TAIL_END, 0.0)


def power_of_half(x: Value) -> Value:
    """`2 ** -x` for x of 0 or more, within 3e-7 and cheaper than `exp`. Exactly 1 at 0, and 0 from 127."""
    bounded = x.code.value(127.0).where(x > 127.0, x)  # which keeps NaN
    shifted = x.code.value(ROUNDER + 127) - bounded
    rest = x.code.value(ROUNDER + 127) - shifted - bounded
    series = x.code.value(_POWERS_OF_TWO[-1])
    for coefficient in (*_POWERS_OF_TWO[-2::-1], 1.0):
        series = x.code.value(coefficient).plus_product(rest, series)
    return series * (shifted.bits() << 23).from_bits()


def log(x: Value) -> Value:
    """Of a scalar that is at least 1."""
    exponent = (x.bits() >> 23) - 127
    mantissa = (x.bits() - (exponent << 23)).from_bits()
    # ln m = 2 atanh(s), where s = (m - 1) / (m + 1) is at most 1/3.
    s = (mantissa - 1.0) / (mantissa + 1.0)
    series = x.code.value(2 / 15)
    for power in range(13, 0, -2):
        series = x.code.value(2 / power).plus_product(s * s, series)
    return (series * s).plus_product(exponent.real(), math.log(2)) + (x - x)


def sqrt(x: Value) -> Value:
    return Value(x.code, x.code.call(f"llvm.sqrt.{suffix(x.raw.type)}", x.raw.type, x.raw))


def transposed(square: list[Value]) -> list[Value]:
    """Interleaving the first half of the vectors with the second, once for each bit of an index."""
    lanes, half = len(square), len(square) // 2
    orders = [
        [at + side * lanes for at in range(start, start + half) for side in (0, 1)] for start in (0, half)
    ]
    for _ in range(half.bit_length()):
        square = [square[at].shuffle(order, square[at + half]) for at in range(half) for order in orders]
    return square
