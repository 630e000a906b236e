"""RMSNorm, gated activations, logit softcapping and other small operations. An item is usually a row."""

import math

from ..interface import SWIGLU_ALPHA, SWIGLU_LIMIT
from .arithmetic import exp, gelu, row_fold, sigmoid, sqrt, tanh
from .jit.tracer import Span, Tracer
from .jit.values import Pointer, Value

# An encoder's rows are narrow, so claiming each as an item would cost as much as doing it.
ITEM_ROWS, ITEM_NUMBERS = 16, 1 << 14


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


def add_layer_norm(
    k: Tracer,
    item: Value,
    residual: Pointer,
    update: Pointer | None,
    weight: Pointer,
    bias: Pointer,
    out: Pointer,
    rows: Value,
    width: Value,
    epsilon: Value,
    *,
    post: bool,
) -> None:
    with k.loop(item * ITEM_ROWS, (item * ITEM_ROWS + ITEM_ROWS).at_most(rows)) as row:
        total = residual + row * width
        if update is not None:
            added = update + row * width
            k.across(width, lambda span: span.store(total, span.load(total) + span.load(added)))
        mean = row_fold(k, width, lambda span: span.load(total)) / width.real()

        def centred(span: Span) -> Value:
            values = span.load(total) - mean
            return values if span.mask is None else values.where(span.mask, 0.0)

        squares = row_fold(k, width, lambda span: centred(span) * centred(span))
        scale = k.constant(1.0) / sqrt(squares / width.real() + epsilon)

        def store(span: Span) -> None:
            values = span.load(bias).plus_product(centred(span) * scale, span.load(weight))
            for target in (out + row * width, total)[: 1 + post]:
                span.store(target, values)

        k.across(width, store)


def _at_most_limit(x: Value) -> Value:
    """NaN stays NaN."""
    return x.code.value(SWIGLU_LIMIT).where(x > SWIGLU_LIMIT, x)


def _activated(x: Value, activation: str) -> Value:
    if activation in ("gelu", "tanh"):
        return gelu(x) if activation == "gelu" else tanh(x)
    argument = x
    if activation == "clamped_swiglu":
        x = _at_most_limit(x)
        argument = x * SWIGLU_ALPHA
    if activation == "gelu_tanh":  # (1 + tanh(y)) / 2 is the sigmoid of 2y
        argument = x.plus_product(x * x * x, 0.044715) * math.sqrt(8 / math.pi)
    return sigmoid(x) if activation == "sigmoid" else x / (exp(argument * -1.0) + 1.0)


def activate(k: Tracer, item: Value, x: Pointer, count: Value, *, activation: str) -> None:
    x, size = x + item * ITEM_NUMBERS, (count - item * ITEM_NUMBERS).at_most(ITEM_NUMBERS)
    k.across(size, lambda span: span.store(x, _activated(span.load(x), activation)), 4 * k.isa.lanes)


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
    x += row * width
    k.across(width, lambda span: span.store(x, tanh(span.load(x) / limit) * limit))


def copy(k: Tracer, _: Value, x: Pointer, out: Pointer, count: Value) -> None:
    k.across(count, lambda span: span.store(out, span.load(x)))


def select(k: Tracer, row: Value, x: Pointer, rows: Pointer, out: Pointer, width: Value) -> None:
    source = x + rows[row] * width
    k.across(width, lambda span: span.store(out + row * width, span.load(source)))


def pool(k: Tracer, row: Value, x: Pointer, spans: Pointer, out: Pointer, width: Value) -> None:
    first, end = spans[row * 2], spans[row * 2 + 1]

    def mean(span: Span) -> None:
        total = k.variable(0.0, span.lanes)
        with k.loop(first, end) as token:
            total.add(span.load(x + token * width))
        span.store(out + row * width, total.get() / (end - first).real())

    k.across(width, mean, 4 * k.isa.lanes)
