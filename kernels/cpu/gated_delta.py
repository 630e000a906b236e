"""Gated DeltaNet (linear attention): its causal conv1d and delta rule, as `DeltaNetLayer` defines them.

Tokens are taken one at a time, in prefill too. A strip of the state stays in L1 for all of them, and how a
sequence is cut into steps changes no bit.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from .arithmetic import exp, log, row_fold, sigmoid, sqrt
from .jit.tracer import Span, Tracer
from .jit.values import Pointer, Value

CONVOLVED_CHANNELS = 512  # in one item
_STRIP = 32


@dataclass(frozen=True)
class Sequences:
    query_starts: Pointer
    slots: Pointer

    @contextmanager
    def one(self, k: Tracer, sequence: Value) -> Iterator[tuple[Value, Value, Value, Value]]:
        """Runs the body if the sequence has tokens: their start and end, the slot to read, and to write."""
        start, end = self.query_starts[sequence], self.query_starts[sequence + 1]
        source, target = self.slots[sequence * 2], self.slots[sequence * 2 + 1]
        with k.when((start < end) & (source.at_least(target) >= 0)):
            yield start, end, source, target


def convolve(
    k: Tracer,
    item: Value,
    x: Pointer,
    weights: Pointer,
    conv_state: Pointer,
    batch: Sequences,
    out: Pointer,
    channels: Value,
    *,
    kernel_size: int,
) -> None:
    parts = (channels + (CONVOLVED_CHANNELS - 1)) // CONVOLVED_CHANNELS
    first, rounded = item % parts * CONVOLVED_CHANNELS, k.array(_STRIP, conv_state.dtype)
    with batch.one(k, item // parts) as (start, end, source, target):

        def strip(span: Span) -> None:
            rows = (source.at_least(0) * kernel_size + tap for tap in range(kernel_size))
            earlier = (span.load(conv_state + row * channels + first) for row in rows)
            held = [k.variable(values.where(source >= 0, 0.0)) for values in earlier]
            with k.loop(start, end) as token:
                rounded.store(span.load(x + token * channels + first))
                window, total = [*(each.get() for each in held[1:]), rounded.load(_STRIP)], k.constant(0.0)
                for tap, (variable, values) in enumerate(zip(held, window, strict=True)):
                    variable.set(values)
                    total = total.plus_product(values, span.load(weights + channels * tap + first))
                span.store(out + token * channels + first, total * sigmoid(total))
            with k.when(target >= 0):
                for tap, variable in enumerate(held):
                    span.store(conv_state + (target * kernel_size + tap) * channels + first, variable.get())

        k.across((channels - first).at_most(CONVOLVED_CHANNELS), strip, _STRIP)


def recur(
    k: Tracer,
    item: Value,
    x: Pointer,
    rates: Pointer,
    log_decay: Pointer,
    decay_bias: Pointer,
    state: Pointer,
    batch: Sequences,
    out: Pointer,
    key_heads: Value,
    heads: Value,
    value_dim: Value,
    *,
    key_dim: int,
    tiled: bool,
) -> None:
    """An item is one value head of one sequence."""
    head, held = item % heads, k.array(key_dim * _STRIP)
    key_head = head % key_heads if tiled else head // (heads // key_heads)
    keys_width, own_keys = key_heads * key_dim, key_head * key_dim

    def inverse_length(vector: Pointer) -> Value:
        squares = row_fold(k, key_dim, lambda span: span.load(vector) * span.load(vector))
        return k.constant(1.0) / sqrt(squares + 1e-6)

    with batch.one(k, item // heads) as (start, end, source, target):

        def strip(span: Span) -> None:
            with k.loop(0, key_dim) as row:
                earlier = span.load(state + ((source.at_least(0) * heads + head) * key_dim + row) * value_dim)
                (held + row * _STRIP).store(earlier.where(source >= 0, 0.0))
            with k.loop(start, end) as token:
                channels = x + token * (keys_width * 2 + heads * value_dim)
                query, key = channels + own_keys, channels + keys_width + own_keys
                push = rates[token * heads * 2 + heads + head] + decay_bias[head]
                decay = exp(exp(log_decay[head]) * push.where(push > 20.0, log(exp(push) + 1.0)) * -1.0)
                recalled, result = k.variable(0.0, _STRIP), k.variable(0.0, _STRIP)
                key_gain = inverse_length(key)
                with k.loop(0, key_dim) as row:
                    recalled.set(recalled.get().plus_product((held + row * _STRIP).load(_STRIP), key[row]))
                value = span.load(channels + keys_width * 2 + head * value_dim)
                error = value - recalled.get() * (decay * key_gain)
                change = error * (sigmoid(rates[token * heads * 2 + head]) * key_gain)
                with k.loop(0, key_dim) as row:
                    changed = ((held + row * _STRIP).load(_STRIP) * decay).plus_product(change, key[row])
                    (held + row * _STRIP).store(changed)
                    result.set(result.get().plus_product(changed, query[row]))
                output = out + (token * heads + head) * value_dim
                span.store(output, result.get() * (inverse_length(query) * key_dim**-0.5))
            with k.when(target >= 0), k.loop(0, key_dim) as row:
                new_state = state + ((target * heads + head) * key_dim + row) * value_dim
                span.store(new_state, (held + row * _STRIP).load(_STRIP))

        k.across(value_dim, strip, _STRIP)
