"""What vision towers add to the operations of encoders. Each item is one row."""

from .jit.tracer import Span, Tracer
from .jit.values import Pointer, Value
from .rowwise import normalise


def rotate(
    k: Tracer,
    token: Value,
    qkv: Pointer,
    rope: Pointer,
    query_norm: Pointer | None,
    key_norm: Pointer | None,
    epsilon: Value,
    heads: Value,
    *,
    head_dim: int,
    gap: int,
) -> None:
    with k.loop(0, heads) as index:
        query, key, value = (qkv + ((token * 3 + part) * heads + index) * head_dim for part in range(3))
        for head, norm in ((query, query_norm), (key, key_norm)):
            if norm is not None:
                normalise(k, head, norm, head, head_dim, epsilon)
            for first in range(0, head_dim // 2, gap):
                channels, cosines = head + 2 * first, rope + token * head_dim + first

                def pairs(span: Span) -> None:
                    low, high = span.load(channels), span.load(channels + gap)
                    cos, sin = span.load(cosines), span.load(cosines + head_dim // 2)
                    span.store(channels, low * cos - high * sin)
                    span.store(channels + gap, high * cos + low * sin)

                k.across(gap, pairs)
        if key_norm is not None:
            normalise(k, value, None, value, head_dim, epsilon)


def clamp(
    k: Tracer, row: Value, x: Pointer, low: Pointer, high: Pointer, out: Pointer, stride: Value, count: Value
) -> None:
    def one(span: Span) -> None:
        values = span.load(x + row * stride)
        raised = low[0].where(values < low[0], values)  # by comparisons that keep NaN
        span.store(out + row * stride, high[0].where(raised > high[0], raised))

    k.across(count, one)


def standardise(
    k: Tracer, row: Value, x: Pointer, gain: Value, shift: Pointer, scale: Pointer, width: Value
) -> None:
    x += row * width
    k.across(width, lambda span: span.store(x, (span.load(x) * gain - span.load(shift)) * span.load(scale)))


def splice(k: Tracer, row: Value, x: Pointer, rows: Pointer, out: Pointer, width: Value) -> None:
    with k.when(rows[row] >= 0):
        k.across(width, lambda span: span.store(out + row * width, span.load(x + rows[row] * width)))
