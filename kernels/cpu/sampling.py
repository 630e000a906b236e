"""Sampling (penalties, masks, top-k, top-p, min-p) without sorting the vocabulary. See `SamplingBatch`."""

from collections.abc import Callable

from ..interface import SamplingBatch
from ..layouts import MAX_TOP_LOGPROBS
from .arithmetic import NEG_INF, exp, log, row_fold, row_max
from .jit.tracer import Span, Tracer
from .jit.values import Pointer, Value


def sample(
    k: Tracer,
    row: Value,
    logits: Pointer,
    scratch: Pointer,
    width: Value,
    batch: SamplingBatch,
    ids: Pointer,
    logprobs: Pointer,
) -> None:
    raw, work = logits + row * width, scratch + row * width
    ids, logprobs = ids + row * (1 + MAX_TOP_LOGPROBS), logprobs + row * (1 + MAX_TOP_LOGPROBS)

    k.across(width, lambda span: span.store(work, span.load(raw)))
    with k.loop(1, batch.top_count[row] + 1) as rank:
        ids[rank] = best = _argmax(k, work, width)
        work[best] = NEG_INF
    with k.loop(1, batch.top_count[row] + 1) as rank:
        work[ids[rank]] = raw[ids[rank]]

    with k.loop(batch.edit_starts[row], batch.edit_starts[row + 1]) as index:
        edit = batch.edits + index * 3
        token, penalty = edit[0].convert("fptosi", width.element), edit[1]
        logit = work[token]
        work[token] = (logit / penalty).where(logit > 0.0, logit * penalty) + edit[2]
    with k.when(batch.mask_starts[row] >= 0):
        _mask(k, work, width, batch.masks + batch.mask_starts[row])

    ids[0] = _argmax(k, work, width)
    with k.when(batch.temperature[row] > 0.0):
        best, temperature = work[ids[0]], batch.temperature[row]
        k.across(width, lambda span: span.store(work, exp((span.load(work) - best) / temperature)))
        floor = k.variable(0.0)
        with k.when(batch.top_k[row] > 0):
            floor.set(_highest_floor(k, lambda cut: _count(k, work, width, cut) >= batch.top_k[row].real()))
        with k.when(batch.top_p[row] < 1.0):
            wanted = _mass(k, work, width, floor.get()) * batch.top_p[row]
            nucleus = _highest_floor(k, lambda cut: _mass(k, work, width, cut) >= wanted)
            floor.set(nucleus.at_least(floor.get()))
        _sample(k, work, width, floor.get().at_least(batch.min_p[row]).at_most(1.0), batch.uniform[row], ids)

    top = row_max(k, raw, width)
    normaliser = log(row_fold(k, width, lambda span: exp(span.load(raw, NEG_INF) - top)))
    with k.loop(0, batch.top_count[row] + 1) as rank:
        logprobs[rank] = raw[ids[rank]] - top - normaliser


def _mask(k: Tracer, row: Pointer, width: Value, words: Pointer) -> None:
    def rule_out(span: Span) -> None:
        """Lanes divide 32, so one word covers a span."""
        bits = k.narrow(words[span.start // 32]) >> k.indices(span.start % 32, span.lanes)
        span.store(row, span.load(row).where((bits & 1).equals(1), NEG_INF))

    k.across(width, rule_out)


def _argmax(k: Tracer, row: Pointer, width: Value) -> Value:
    """The first of the largest values. A valid index even if all are NaN."""
    top, last = row_max(k, row, width), k.narrow(width - 1)

    def candidates(span: Span) -> Value:
        return k.indices(span.start, span.lanes).where(span.load(row, NEG_INF).equals(top), last)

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


def _sample(k: Tracer, weights: Pointer, width: Value, floor: Value, uniform: Value, out: Pointer) -> None:
    """Find the stretch of the row where `uniform` falls, then walk it. Only a survivor is ever chosen."""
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
