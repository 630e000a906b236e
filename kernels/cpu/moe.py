"""MoE: top-k routing, sorting tokens by expert, and summing the experts' outputs. See `Routing`."""

from ..interface import LEAST_TOTAL
from .arithmetic import NEG_INF, exp, row_fold, row_max, sigmoid
from .jit.tracer import Span, Tracer
from .jit.values import Pointer, Value


def route(
    k: Tracer,
    token: Value,
    logits: Pointer,
    experts: Pointer,
    weights: Pointer,
    gains: Pointer | None,
    offsets: Pointer | None,
    top_k: Value,
    groups: Value,
    kept_groups: Value,
    scale: Value,
    *,
    count: int,
    renormalise: bool,
) -> None:
    """With `offsets`, the scores are sigmoids."""
    logits, experts, weights = logits + token * count, experts + token * top_k, weights + token * top_k
    scores, maxima, taken = k.array(count), k.array(count), k.array(count, "int32")
    run, ranked = k.constant(count) // groups, scores if offsets else logits
    if offsets:
        k.across(count, lambda span: span.store(scores, sigmoid(span.load(logits)) + span.load(offsets)))
    with k.loop(0, groups) as group:
        maxima[group], taken[group] = (_best_two if offsets else row_max)(k, ranked + group * run, run), 0
    with k.loop(0, kept_groups):
        _take_best(k, maxima, taken, groups)
    with k.loop(0, groups) as group, k.loop(group * run, group * run + run) as expert:
        scores[expert] = ranked[expert].where(taken[group] > 0, NEG_INF)
    with k.loop(0, count) as expert:
        taken[expert] = 0

    top, kept = row_max(k, maxima, groups), k.variable(0.0)
    with k.loop(0, top_k) as rank:
        experts[rank] = best = _take_best(k, scores, taken, k.constant(count))
        weights[rank] = sigmoid(logits[best]) if offsets else exp(logits[best] - top)
        kept.add(weights[rank])
    if offsets:
        total = kept.get() + LEAST_TOTAL if renormalise else k.constant(1.0)
    elif renormalise:
        total = kept.get()
    else:
        total = row_fold(k, count, lambda span: exp(span.load(logits, NEG_INF) - top))
    with k.loop(0, top_k) as rank:
        weights[rank] = weights[rank] / total * scale * (gains[experts[rank]] if gains else 1.0)


def _best_two(k: Tracer, row: Pointer, width: Value) -> Value:
    """Their sum."""
    best, second = k.variable(NEG_INF), k.variable(NEG_INF)
    with k.loop(0, width) as index:
        second.set(best.get().where(row[index] > best.get(), row[index]).at_least(second.get()))
        best.set(row[index].at_least(best.get()))
    return best.get() + second.get()


def _take_best(k: Tracer, scores: Pointer, taken: Pointer, count: Value) -> Value:
    """The first of the highest scores not yet taken. It is one of those even if all are NaN."""
    best, top = k.variable(-1), k.variable(NEG_INF)
    with k.loop(0, count) as index:
        better = (best.get() < 0) | (scores[index] > top.get())
        with k.when(better & taken[index].equals(0)):
            best.set(index)
            top.set(scores[index])
    taken[best.get()] = 1
    return best.get()


def sort_pairs(
    k: Tracer, _: Value, experts: Pointer, pairs: Pointer, starts: Pointer, places: Value, count: Value
) -> None:
    """A counting sort. Each of `starts` begins at its run's end, and the run is filled backwards."""
    with k.loop(0, count + 1) as expert:
        starts[expert] = 0
    with k.loop(0, places) as pair:
        starts[experts[pair]] += 1
    with k.loop(0, count) as expert:
        starts[expert + 1] += starts[expert]
    with k.loop(0, places) as done:
        pair = places - 1 - done
        starts[experts[pair]] -= 1
        pairs[starts[experts[pair]]] = pair


def combine(
    k: Tracer,
    token: Value,
    x: Pointer,
    weights: Pointer,
    shared: Pointer | None,
    out: Pointer,
    top_k: Value,
    width: Value,
) -> None:
    def add(span: Span) -> None:
        total = k.variable(0.0, span.lanes)
        with k.loop(token * top_k, token * top_k + top_k) as pair:
            total.set(total.get().plus_product(span.load(x + pair * width), weights[pair]))
        if shared is not None:
            total.add(span.load(shared + token * width))
        span.store(out + token * width, total.get())

    k.across(width, add)
