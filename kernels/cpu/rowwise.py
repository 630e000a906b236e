"""The small fused operations. Each item is one row."""

import math

from .arithmetic import exp, row_fold, sqrt
from .tracer import Span, Tracer
from .values import Pointer, Value


def normalise(
    k: Tracer, x: Pointer, weight: Pointer, out: Pointer, width: Value | int, epsilon: Value
) -> None:
    squares = row_fold(k, width, lambda span: span.load(x) * span.load(x))
    scale = k.constant(1.0) / sqrt(squares / k.constant(width).real() + epsilon)
    k.across(width, lambda span: span.store(out, span.load(x) * scale * span.load(weight)))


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


def gate(k: Tracer, row: Value, x: Pointer, out: Pointer, width: Value, *, activation: str) -> None:
    gates = x + row * width * 2

    def activate(span: Span) -> None:
        value = argument = span.load(gates)
        if activation == "gelu_tanh":  # (1 + tanh(y)) / 2 is the sigmoid of 2y
            argument = value.plus_product(value * value * value, 0.044715) * math.sqrt(8 / math.pi)
        span.store(out + row * width, value / (exp(argument * -1.0) + 1.0) * span.load(gates + width))

    k.across(width, activate)


def copy(k: Tracer, _: Value, x: Pointer, out: Pointer, count: Value) -> None:
    k.across(count, lambda span: span.store(out, span.load(x)))


def select(k: Tracer, row: Value, x: Pointer, rows: Pointer, out: Pointer, width: Value) -> None:
    source = x + rows[row] * width
    k.across(width, lambda span: span.store(out + row * width, span.load(source)))
