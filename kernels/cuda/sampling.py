"""Sampling (penalties, masks, top-k, top-p, min-p) without sorting the vocabulary. See `SamplingBatch`.

One program takes a row, and passes over it a few times while it sits in the GPU's L2 cache. Its threads read
what others wrote, hence the barriers.
"""

import triton
import triton.language as tl

from ..layouts import MAX_TOP_LOGPROBS

_COLUMNS = tl.constexpr(1 + MAX_TOP_LOGPROBS)
_ONE = tl.constexpr(0x3F800000)  # 1.0. Weights lie in [0, 1], where floats sort as their bits do.


@triton.jit
def sample(
    logits: tl.tensor,
    scratch: tl.tensor,
    width: tl.tensor,
    temperature: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    min_p: tl.tensor,
    uniform: tl.tensor,
    top_count: tl.tensor,
    edit_starts: tl.tensor,
    edits: tl.tensor,
    mask_starts: tl.tensor,
    masks: tl.tensor,
    ids: tl.tensor,
    logprobs: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    raw, work = logits + row * width, scratch + row * width
    raw_top, token = _next_best(raw, width, float("inf"), -1, BLOCK)
    log_total = tl.log(_total(raw, width, raw_top, BLOCK))

    value, listed = tl.full((), float("inf"), tl.float32), tl.full((), -1, tl.int32)
    for rank in range(1, 1 + tl.load(top_count + row)):
        value, listed = _next_best(raw, width, value, listed, BLOCK)
        tl.store(ids + row * _COLUMNS + rank, listed)
        tl.store(logprobs + row * _COLUMNS + rank, value - raw_top - log_total)

    edited, top = raw, raw_top
    first_edit, end_edit = tl.load(edit_starts + row), tl.load(edit_starts + row + 1)
    mask_start = tl.load(mask_starts + row)
    if (first_edit < end_edit) | (mask_start >= 0):
        _edit(raw, work, width, edits + first_edit.to(tl.int64) * 3, end_edit - first_edit, BLOCK)
        if mask_start >= 0:
            _mask(work, width, masks + mask_start, BLOCK)
        top, token = _next_best(work, width, float("inf"), -1, BLOCK)
        edited = work

    temp = tl.load(temperature + row)
    if temp > 0:
        _weigh(edited, work, width, top, temp, BLOCK)
        floor, most, share = tl.full((), 0, tl.int32), tl.load(top_k + row), tl.load(top_p + row)
        if most > 0:
            floor = _highest_floor(work, width, floor, most.to(tl.float32), True, BLOCK)
        if share < 1:
            floor = _highest_floor(work, width, floor, share * _mass(work, width, floor, BLOCK), False, BLOCK)
        floor = tl.maximum(floor, tl.load(min_p + row).to(tl.int32, bitcast=True))
        token = _sample(work, width, floor, tl.load(uniform + row), BLOCK)

    tl.store(ids + row * _COLUMNS, token)
    tl.store(logprobs + row * _COLUMNS, tl.load(raw + token) - raw_top - log_total)


@triton.jit
def _next_best(
    row: tl.tensor, width: tl.tensor, previous: tl.tensor, previous_id: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """What comes after `previous`, by falling value and then rising id. A valid id even if all are NaN."""
    best, best_start = tl.full((BLOCK,), -float("inf"), tl.float32), tl.zeros((BLOCK,), tl.int32)
    for start in range(0, width, BLOCK):
        at = start + tl.arange(0, BLOCK)
        value = tl.load(row + at, at < width, -float("inf"))
        better = (value > best) & ((value < previous) | ((value == previous) & (at > previous_id)))
        best, best_start = tl.where(better, value, best), tl.where(better, start, best_start)
    top = tl.max(best)
    return top, tl.min(tl.where(best == top, best_start + tl.arange(0, BLOCK), width - 1))


@triton.jit
def _total(row: tl.tensor, width: tl.tensor, top: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    sums = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, width, BLOCK):
        at = start + tl.arange(0, BLOCK)
        sums += tl.exp(tl.load(row + at, at < width, -float("inf")) - top)
    return tl.sum(sums)


@triton.jit
def _edit(
    raw: tl.tensor, work: tl.tensor, width: tl.tensor, edits: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr
) -> None:
    for start in range(0, width, BLOCK):
        at = start + tl.arange(0, BLOCK)
        tl.store(work + at, tl.load(raw + at, at < width), at < width)
    tl.debug_barrier()
    for start in range(0, count, BLOCK // 8):
        edit = start + tl.arange(0, BLOCK // 8)
        token = tl.load(edits + 3 * edit, edit < count, 0.0).to(tl.int32)
        penalty = tl.load(edits + 3 * edit + 1, edit < count, 1.0)
        offset = tl.load(edits + 3 * edit + 2, edit < count, 0.0)
        logit = tl.load(raw + token)
        logit = tl.where(logit > 0, tl.div_rn(logit, penalty), logit * penalty) + offset
        tl.store(work + token, logit, edit < count)
    tl.debug_barrier()


@triton.jit
def _mask(work: tl.tensor, width: tl.tensor, words: tl.tensor, BLOCK: tl.constexpr) -> None:
    for start in range(0, width, BLOCK):
        at = start + tl.arange(0, BLOCK)
        bits = tl.load(words + at // 32, at < width, -1) >> (at % 32)
        tl.store(work + at, -float("inf"), (bits & 1) == 0)
    tl.debug_barrier()


@triton.jit
def _weigh(
    logits: tl.tensor, out: tl.tensor, width: tl.tensor, top: tl.tensor, temp: tl.tensor, BLOCK: tl.constexpr
) -> None:
    for start in range(0, width, BLOCK):
        at = start + tl.arange(0, BLOCK)
        weight = tl.exp((tl.load(logits + at, at < width, 0.0) - top) / temp)
        tl.store(out + at, tl.where(weight <= 1, weight, 0.0), at < width)  # which NaN is not
    tl.debug_barrier()


@triton.jit
def _kept(weights: tl.tensor, at: tl.tensor, width: tl.tensor, floor: tl.tensor) -> tl.tensor:
    weight = tl.load(weights + at, at < width, 0.0)
    return tl.where(weight.to(tl.int32, bitcast=True) >= floor, weight, 0.0)


@triton.jit
def _mass(weights: tl.tensor, width: tl.tensor, floor: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    sums = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, width, BLOCK):
        sums += _kept(weights, start + tl.arange(0, BLOCK), width, floor)
    return tl.sum(sums)


@triton.jit
def _highest_floor(
    weights: tl.tensor,
    width: tl.tensor,
    low: tl.tensor,
    goal: tl.tensor,
    BY_COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The highest floor, from `low` up, that leaves at least `goal` in mass or in count.

    A bisection, which takes a few passes rather than 30: it first comes down from 1 in growing strides,
    since cuts are usually high, and each bound moves on to the nearest weight that exists.
    """
    high, stride = tl.full((), _ONE, tl.int32), tl.full((), 1 << 24, tl.int32)
    while low < high:
        candidate = tl.maximum(high - stride, (low + high + 1) // 2)
        sums = tl.zeros((BLOCK,), tl.float32)
        least_kept, most_dropped = tl.full((BLOCK,), _ONE, tl.int32), tl.zeros((BLOCK,), tl.int32)
        for start in range(0, width, BLOCK):
            at = start + tl.arange(0, BLOCK)
            weight = tl.load(weights + at, at < width, 0.0)
            bits = weight.to(tl.int32, bitcast=True)
            sums += tl.where(bits >= candidate, 1.0 if BY_COUNT else weight, 0.0)
            least_kept = tl.minimum(least_kept, tl.where(bits >= candidate, bits, _ONE))
            most_dropped = tl.maximum(most_dropped, tl.where(bits >= candidate, 0, bits))
        if tl.sum(sums) >= goal:
            low = tl.min(least_kept)
        else:
            high = tl.max(most_dropped)
        stride = tl.minimum(2 * stride, 1 << 29)
    return low


@triton.jit
def _sample(
    weights: tl.tensor, width: tl.tensor, floor: tl.tensor, uniform: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """Find the block where `uniform` falls, then the token. Only a survivor is chosen, however sums round."""
    left = uniform * _mass(weights, width, floor, BLOCK)
    found, rest = tl.full((), 0, tl.int32), left
    for start in range(0, width, BLOCK):
        mass = tl.sum(_kept(weights, start + tl.arange(0, BLOCK), width, floor))
        reached = (left >= 0) & (mass > 0)
        found, rest = tl.where(reached, start, found), tl.where(reached, left, rest)
        left -= mass
    at = found + tl.arange(0, BLOCK)
    kept = _kept(weights, at, width, floor)
    last = tl.max(tl.where(kept > 0, at, 0))
    return tl.min(tl.where((kept > 0) & (tl.cumsum(kept, 0) > rest), at, last))
