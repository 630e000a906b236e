"""The small fused operations. Each item is one row."""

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


def gate(k: Tracer, row: Value, x: Pointer, out: Pointer, width: Value) -> None:
    gates = x + row * width * 2

    def activate(span: Span) -> None:
        value = span.load(gates)
        span.store(out + row * width, value / (exp(value * -1.0) + 1.0) * span.load(gates + width))

    k.across(width, activate)


def copy(k: Tracer, _: Value, x: Pointer, out: Pointer, count: Value) -> None:
    k.across(count, lambda span: span.store(out, span.load(x)))


def select(k: Tracer, row: Value, x: Pointer, rows: Pointer, out: Pointer, width: Value) -> None:
    source = x + rows[row] * width
    k.across(width, lambda span: span.store(out + row * width, span.load(source)))
