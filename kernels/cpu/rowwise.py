"""RMSNorm, gated activations, logit softcapping and other small operations. Each item is one row."""

import math

from ..interface import SWIGLU_ALPHA, SWIGLU_LIMIT
from .arithmetic import exp, row_fold, sigmoid, sqrt
from .jit.tracer import Span, Tracer
from .jit.values import Pointer, Value, magnitude


def normalise(
    k: Tracer, x: Pointer, weight: Pointer | None, out: Pointer, width: Value | int, epsilon: Value
) -> None:
    squares = row_fold(k, width, lambda span: span.load(x) * span.load(x))
    scale = k.constant(1.0) / sqrt(squares / k.constant(width).real() + epsilon)
    k.across(
        width, lambda span: span.store(out, span.load(x) * scale * (span.load(weight) if weight else 1.0))
    )


def add_norm(
    k: Tracer,
    row: Value,
    residual: Pointer,
    update: Pointer | None,
    weight: Pointer,
    out: Pointer,
    width: Value,
    epsilon: Value,
) -> None:
    total = residual + row * width
    if update is not None:
        added = update + row * width
        k.across(width, lambda span: span.store(total, span.load(total) + span.load(added)))
    normalise(k, total, weight, out + row * width, width, epsilon)


def _at_most_limit(x: Value) -> Value:
    """NaN stays NaN."""
    return x.code.value(SWIGLU_LIMIT).where(x > SWIGLU_LIMIT, x)


def _activated(x: Value, activation: str) -> Value:
    argument = x
    if activation == "clamped_swiglu":
        x = _at_most_limit(x)
        argument = x * SWIGLU_ALPHA
    if activation == "gelu_tanh":  # (1 + tanh(y)) / 2 is the sigmoid of 2y
        argument = x.plus_product(x * x * x, 0.044715) * math.sqrt(8 / math.pi)
    return sigmoid(x) if activation == "sigmoid" else x / (exp(argument * -1.0) + 1.0)


def modulate(
    k: Tracer,
    row: Value,
    x: Pointer,
    stride: Value,
    gates: Pointer,
    gate_stride: Value,
    out: Pointer,
    width: Value,
    *,
    activation: str,
    lone: bool,
) -> None:
    """With `lone`, a row has one gate."""
    x, gates, out = x + row * stride, gates + row * gate_stride, out + row * width

    def one(span: Span) -> None:
        values = span.load(x)
        if activation == "clamped_swiglu":
            values = _at_most_limit(_at_most_limit(values * -1.0) * -1.0) + 1.0
        span.store(out, values * _activated(gates[0] if lone else span.load(gates), activation))

    k.across(width, one)


def add(
    k: Tracer,
    row: Value,
    x: Pointer,
    update: Pointer | None,
    gain: Pointer | None,
    out: Pointer,
    width: Value,
) -> None:
    def one(span: Span) -> None:
        total = span.load(x + row * width) + (span.load(update + row * width) if update else 0.0)
        span.store(out + row * width, total * gain[0] if gain else total)

    k.across(width, one)


def cap(k: Tracer, row: Value, x: Pointer, width: Value, limit: Value) -> None:
    def one(span: Span) -> None:
        ratio = span.load(x + row * width) / limit
        # Near 0, subtracting from a sigmoid would lose the low digits, so the series serves there.
        series = k.constant(-17 / 315)
        for coefficient in (2 / 15, -1 / 3, 1.0):
            series = k.constant(coefficient).plus_product(ratio * ratio, series)
        tanh = (ratio * series).where(magnitude(ratio) < 0.2, sigmoid(ratio * 2.0) * 2.0 - 1.0)
        span.store(x + row * width, tanh * limit)

    k.across(width, one)


def copy(k: Tracer, _: Value, x: Pointer, out: Pointer, count: Value) -> None:
    k.across(count, lambda span: span.store(out, span.load(x)))


def select(k: Tracer, row: Value, x: Pointer, rows: Pointer, out: Pointer, width: Value) -> None:
    source = x + rows[row] * width
    k.across(width, lambda span: span.store(out + row * width, span.load(source)))
