"""Choosing a token without sorting the vocabulary. `SamplingBatch` in the interface states the rules."""

from collections.abc import Callable

from ..layouts import MAX_TOP_LOGPROBS
from .arithmetic import exp, log, row_fold
from .jit.tracer import Span, Tracer
from .jit.values import Pointer, Value

_NOTHING = float("-inf")


def sample(
    k: Tracer,
    row: Value,
    logits: Pointer,
    scratch: Pointer,
    width: Value,
    temperature: Pointer,
    top_k: Pointer,
    top_p: Pointer,
    min_p: Pointer,
    uniform: Pointer,
    top_count: Pointer,
    edit_starts: Pointer,
    edits: Pointer,
    mask_starts: Pointer,
    masks: Pointer,
    ids: Pointer,
    logprobs: Pointer,
) -> None:
    raw, work = logits + row * width, scratch + row * width
    ids, logprobs = ids + row * (1 + MAX_TOP_LOGPROBS), logprobs + row * (1 + MAX_TOP_LOGPROBS)

    k.across(width, lambda span: span.store(work, span.load(raw)))
    with k.loop(1, top_count[row] + 1) as rank:
        ids[rank] = best = _argmax(k, work, width)
        work[best] = _NOTHING
    with k.loop(1, top_count[row] + 1) as rank:
        work[ids[rank]] = raw[ids[rank]]

    with k.loop(edit_starts[row], edit_starts[row + 1]) as index:
        edit = edits + index * 3
        token, penalty = edit[0].convert("fptosi", width.element), edit[1]
        logit = work[token]
        work[token] = (logit / penalty).where(logit > 0.0, logit * penalty) + edit[2]
    with k.when(mask_starts[row] >= 0):
        _mask(k, work, width, masks + mask_starts[row])

    ids[0] = _argmax(k, work, width)
    with k.when(temperature[row] > 0.0):
        best, heat = work[ids[0]], temperature[row]
        k.across(width, lambda span: span.store(work, exp((span.load(work) - best) / heat)))
        floor = k.variable(0.0)
        with k.when(top_k[row] > 0):
            floor.set(_highest_floor(k, lambda cut: _count(k, work, width, cut) >= top_k[row].real()))
        with k.when(top_p[row] < 1.0):
            wanted = _mass(k, work, width, floor.get()) * top_p[row]
            nucleus = _highest_floor(k, lambda cut: _mass(k, work, width, cut) >= wanted)
            floor.set(nucleus.at_least(floor.get()))
        _draw(k, work, width, floor.get().at_least(min_p[row]).at_most(1.0), uniform[row], ids)

    top = _largest(k, raw, width)
    normaliser = log(row_fold(k, width, lambda span: exp(span.load(raw, _NOTHING) - top)))
    with k.loop(0, top_count[row] + 1) as rank:
        logprobs[rank] = raw[ids[rank]] - top - normaliser


def _mask(k: Tracer, row: Pointer, width: Value, words: Pointer) -> None:
    def rule_out(span: Span) -> None:
        """Lanes divide 32, so one word covers a span."""
        bits = k.narrow(words[span.start // 32]) >> k.indices(span.start % 32, span.lanes)
        span.store(row, span.load(row).where((bits & 1).equals(1), _NOTHING))

    k.across(width, rule_out)


def _largest(k: Tracer, row: Pointer, width: Value) -> Value:
    return row_fold(k, width, lambda span: span.load(row, _NOTHING), Value.at_least, _NOTHING)


def _argmax(k: Tracer, row: Pointer, width: Value) -> Value:
    """The first of the largest values. A valid index even if all are NaN."""
    top, last = _largest(k, row, width), k.narrow(width - 1)

    def candidates(span: Span) -> Value:
        return k.indices(span.start, span.lanes).where(span.load(row, _NOTHING).equals(top), last)

    return row_fold(k, width, candidates, Value.at_most, last).convert("sext", width.element)


def _kept(span: Span, weights: Pointer, floor: Value) -> Value:
    weight = span.load(weights)
    return weight.where(weight >= floor, 0.0)


def _mass(k: Tracer, weights: Pointer, width: Value, floor: Value) -> Value:
    return row_fold(k, width, lambda span: _kept(span, weights, floor))


def _count(k: Tracer, weights: Pointer, width: Value, floor: Value) -> Value:
    return row_fold(k, width, lambda span: k.constant(1.0).where(span.load(weights) >= floor, 0.0))


def _highest_floor(k: Tracer, enough: Callable[[Value], Value]) -> Value:
    """Weights are in [0, 1], where floats sort as their low 30 bits do: settle those from the top."""
    bits = k.variable(k.narrow(0))
    with k.loop(0, 30) as index:
        candidate = bits.get() | k.narrow(k.constant(1 << 29) >> index)
        bits.set(candidate.where(enough(candidate.from_bits()), bits.get()))
    return bits.get().from_bits()


def _draw(k: Tracer, weights: Pointer, width: Value, floor: Value, uniform: Value, out: Pointer) -> None:
    """Find the stretch of the row where the draw falls, then walk it. Only a survivor is ever chosen."""
    stretch = 256
    left = k.variable(_mass(k, weights, width, floor) * uniform)
    start, rest = k.variable(0), k.variable(0.0)
    with k.loop(0, width, stretch) as first:
        mass = _mass(k, weights + first, (width - first).at_most(stretch), floor)
        with k.when((left.get() >= 0.0) & (mass > 0.0)):
            start.set(first)
            rest.set(left.get())
        left.set(left.get() - mass)
    with k.loop(start.get(), (start.get() + stretch).at_most(width)) as token:
        weight = weights[token]
        with k.when((rest.get() >= 0.0) & (weight >= floor) & (weight > 0.0)):
            out[0] = token
            rest.set(rest.get() - weight)
