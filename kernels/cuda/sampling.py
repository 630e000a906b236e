"""Sampling (penalties, masks, top-k, top-p, min-p) without sorting the vocabulary. See `SamplingBatch`.

`survey` shares one pass over a row among many programs, and notes the highest logit in each run of 32 tokens.
In `sample`, one program takes the row. The k-th highest of those peaks is at most the k-th highest logit, so
about k runs hold all that top-k keeps, and it reads only those. Threads read what others wrote, hence the
barriers.
"""

import triton
import triton.language as tl

from ..layouts import MAX_TOP_LOGPROBS

RUN_TOKENS = 32
# A row's notes are its runs' peaks, then these for each chunk that a program surveys: the highest raw logit,
# the sum of exponentials below it, and the same two of the edited logits at the row's temperature.
CHUNK_NOTES = 4

_RUN, _NOTES = tl.constexpr(RUN_TOKENS), tl.constexpr(CHUNK_NOTES)
_COLUMNS = tl.constexpr(1 + MAX_TOP_LOGPROBS)
_ONE = tl.constexpr(0x3F800000)  # 1.0. Weights lie in [0, 1], where floats sort as their bits do.
_LOWEST = tl.constexpr(-3e38)  # stands in for a maximum of -inf, from which nothing can be subtracted

# Logits to be weighed: where they are, a list of runs, how many numbers to read, the row's width, the highest
# logit and the temperature. Only a function that is told `LISTED` goes by the list.
# Annotations quote the name, since Triton refuses a global that is not a constant.
Span = tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]


@triton.jit(do_not_specialize=["first_row", "chunks"])
def survey(
    first_row: tl.tensor,
    logits: tl.tensor,
    scratch: tl.tensor,
    width: tl.tensor,
    notes: tl.tensor,
    chunks: tl.tensor,
    temperature: tl.tensor,
    edit_starts: tl.tensor,
    mask_starts: tl.tensor,
    edits: tl.tensor,
    masks: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """If the row has edits or a mask, its edited logits go to `scratch`."""
    row, chunk, runs = first_row + tl.program_id(0), tl.program_id(1), tl.cdiv(width, _RUN)
    raw, work = logits + row * width, scratch + row * width
    peaks = notes + tl.program_id(0) * (runs + _NOTES * chunks)
    own, at = peaks + runs + _NOTES * chunk, chunk * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(raw + at, at < width, -float("inf"))
    raw_top = tl.max(tl.where(values > _LOWEST, values, _LOWEST))
    tl.store(own, raw_top)
    tl.store(own + 1, tl.sum(tl.exp(values - raw_top)))

    first_edit, end_edit = tl.load(edit_starts + row), tl.load(edit_starts + row + 1)
    mask_start = tl.load(mask_starts + row)
    if first_edit < end_edit:
        tl.store(work + at, values, at < width)
        _edit(raw, work, chunk, edits + first_edit.to(tl.int64) * 3, end_edit - first_edit, BLOCK)
        values = tl.load(work + at, at < width, -float("inf"))
    if mask_start >= 0:
        bits = tl.load(masks + mask_start + at // 32, at < width, -1) >> (at % 32)
        values = tl.where((bits & 1) == 0, -float("inf"), values)
        tl.store(work + at, values, at < width)

    values = tl.where(values == values, values, -float("inf"))
    highest = tl.max(tl.reshape(values, (BLOCK // _RUN, _RUN)), 1)
    run = chunk * (BLOCK // _RUN) + tl.arange(0, BLOCK // _RUN)
    tl.store(peaks + run, highest, run < runs)
    top = tl.max(highest)
    tl.store(own + 2, top)
    tl.store(own + 3, tl.sum(_weight(values, top, tl.load(temperature + row))))


@triton.jit(do_not_specialize=["first_row", "chunks"])
def sample(
    first_row: tl.tensor,
    logits: tl.tensor,
    scratch: tl.tensor,
    width: tl.tensor,
    notes: tl.tensor,
    chunks: tl.tensor,
    temperature: tl.tensor,
    edit_starts: tl.tensor,
    mask_starts: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    min_p: tl.tensor,
    uniform: tl.tensor,
    top_count: tl.tensor,
    lists: tl.tensor,
    ids: tl.tensor,
    logprobs: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row, runs = first_row + tl.program_id(0), tl.cdiv(width, _RUN)
    raw, listed = logits + row * width, lists + tl.program_id(0) * runs
    peaks, chunk = notes + tl.program_id(0) * (runs + _NOTES * chunks), tl.arange(0, BLOCK)
    own, real = peaks + runs + _NOTES * chunk, chunk < chunks
    raw_tops = tl.load(own, real, _LOWEST)
    raw_top = tl.max(raw_tops)
    log_total = tl.log(tl.sum(tl.load(own + 1, real, 0.0) * tl.exp(raw_tops - raw_top)))

    value, token = tl.full((), float("inf"), tl.float32), tl.full((), -1, tl.int32)
    for rank in range(1, 1 + tl.load(top_count + row)):
        value, token = _next_best(raw, width, value, token, BLOCK)
        tl.store(ids + row * _COLUMNS + rank, token)
        tl.store(logprobs + row * _COLUMNS + rank, value - raw_top - log_total)

    edited = raw
    if (tl.load(edit_starts + row) < tl.load(edit_starts + row + 1)) | (tl.load(mask_starts + row) >= 0):
        edited = scratch + row * width
    top, best_run = _next_best(peaks, runs, float("inf"), -1, BLOCK)
    temp = tl.load(temperature + row)
    if temp > 0:
        total = tl.sum(tl.load(own + 3, real, 0.0) * _weight(tl.load(own + 2, real, 0.0), top, temp))
        by_run = (peaks, listed, runs, runs, top, temp)
        floor = _floor(edited, width, by_run, total, tl.load(top_k + row), tl.load(top_p + row), BLOCK)
        floor = tl.maximum(floor, tl.load(min_p + row).to(tl.int32, bitcast=True))
        token = _draw(_reaching(edited, width, by_run, floor, BLOCK), floor, tl.load(uniform + row), BLOCK)
    else:
        first = best_run * _RUN
        token = first + _next_best(edited + first, tl.minimum(_RUN, width - first), float("inf"), -1, _RUN)[1]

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
def _edit(
    raw: tl.tensor, work: tl.tensor, chunk: tl.tensor, edits: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """Those edits that fall in one chunk."""
    tl.debug_barrier()
    for start in range(0, count, BLOCK // 4):
        edit = start + tl.arange(0, BLOCK // 4)
        token = tl.load(edits + 3 * edit, edit < count, 0.0).to(tl.int32)
        own = (edit < count) & (token // BLOCK == chunk)
        penalty, offset = tl.load(edits + 3 * edit + 1, own, 1.0), tl.load(edits + 3 * edit + 2, own, 0.0)
        logit = tl.load(raw + token, own, 0.0)
        tl.store(work + token, tl.where(logit > 0, tl.div_rn(logit, penalty), logit * penalty) + offset, own)
    tl.debug_barrier()


@triton.jit
def _weight(logits: tl.tensor, top: tl.tensor, temp: tl.tensor) -> tl.tensor:
    weight = tl.exp((logits - top) / temp)
    return tl.where(weight <= 1, weight, 0.0)  # which NaN is not


@triton.jit
def _weights(
    span: "Span", start: tl.tensor, LISTED: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A block's weights, which are 0 past the end, and the place of each."""
    logits, listed, size, width, top, temp = span
    index = start + tl.arange(0, BLOCK)
    at = tl.load(listed + index // _RUN, index < size, 0) * _RUN + index % _RUN if LISTED else index
    return _weight(tl.load(logits + at, (index < size) & (at < width), -float("inf")), top, temp), at


@triton.jit
def _kept(
    span: "Span", start: tl.tensor, floor: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    weight, at = _weights(span, start, True, BLOCK)
    return tl.where(weight.to(tl.int32, bitcast=True) >= floor, weight, 0.0), at


@triton.jit
def _mass(span: "Span", floor: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    sums = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, span[2], BLOCK):
        sums += _kept(span, start, floor, BLOCK)[0]
    return tl.sum(sums)


@triton.jit
def _reaching(
    logits: tl.tensor, width: tl.tensor, by_run: "Span", floor: tl.tensor, BLOCK: tl.constexpr
) -> "Span":
    """Lists, in order, the runs that have any weight and whose peak reaches `floor`."""
    _, listed, runs, _, top, temp = by_run
    count = tl.full((), 0, tl.int32)
    tl.debug_barrier()  # an earlier list has been read
    for start in range(0, runs, BLOCK):
        weight, run = _weights(by_run, start, False, BLOCK)
        reaches = (weight.to(tl.int32, bitcast=True) >= tl.maximum(floor, 1)).to(tl.int32)
        tl.store(listed + count + tl.cumsum(reaches, 0) - 1, run, reaches != 0)
        count += tl.sum(reaches)
    tl.debug_barrier()
    return logits, listed, count * _RUN, width, top, temp


@triton.jit
def _floor(
    logits: tl.tensor,
    width: tl.tensor,
    by_run: "Span",
    total: tl.tensor,
    most: tl.tensor,
    share: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The bits of the least weight that top-k and top-p keep. What the peaks alone give is a lower bound."""
    floor, by_count = tl.full((), 0, tl.int32), most > 0
    if by_count | (share < 1):
        # All the weights below this come to less than half of what top-p drops.
        negligible = ((1 - share) * total / (2 * width)).to(tl.int32, bitcast=True)
        floor = tl.where(by_count, 0, negligible)
        goal = tl.where(by_count, most.to(tl.float32), share * total)
        floor = _highest_floor(by_run, floor, goal, by_count, False, BLOCK)
        span = _reaching(logits, width, by_run, floor, BLOCK)
        floor = _highest_floor(span, floor, goal, by_count, True, BLOCK)
        if by_count & (share < 1):
            floor = _highest_floor(span, floor, share * _mass(span, floor, BLOCK), False, True, BLOCK)
    return floor


@triton.jit
def _highest_floor(
    span: "Span",
    low: tl.tensor,
    goal: tl.tensor,
    by_count: tl.tensor,
    LISTED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The highest floor, from `low` up, that leaves at least `goal` in mass or in count. If none does, `low`.

    A bisection, which takes a few turns rather than 30: it first comes down from 1 in growing strides,
    since cuts are usually high, and each bound moves on to the nearest weight that exists.
    """
    high, stride = tl.full((), _ONE, tl.int32), tl.full((), 1 << 24, tl.int32)
    while low < high:
        candidate = tl.maximum(high - stride, (low + high + 1) // 2)
        sums = tl.zeros((BLOCK,), tl.float32)
        least_kept, most_dropped = tl.full((BLOCK,), _ONE, tl.int32), tl.zeros((BLOCK,), tl.int32)
        for start in range(0, span[2], BLOCK):
            weight = _weights(span, start, LISTED, BLOCK)[0]
            bits = weight.to(tl.int32, bitcast=True)
            sums += tl.where(bits >= candidate, tl.where(by_count, 1.0, weight), 0.0)
            least_kept = tl.minimum(least_kept, tl.where(bits >= candidate, bits, _ONE))
            most_dropped = tl.maximum(most_dropped, tl.where(bits >= candidate, 0, bits))
        if tl.sum(sums) >= goal:
            low = tl.min(least_kept)
        else:
            high = tl.max(most_dropped)
        stride = tl.minimum(2 * stride, 1 << 29)
    return low


@triton.jit
def _draw(span: "Span", floor: tl.tensor, uniform: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """Find the block where `uniform` falls, then the token. Only a survivor is chosen, however sums round."""
    left = uniform * _mass(span, floor, BLOCK)
    found, rest = tl.full((), 0, tl.int32), left
    for start in range(0, span[2], BLOCK):
        mass = tl.sum(_kept(span, start, floor, BLOCK)[0])
        reached = (left >= 0) & (mass > 0)
        found, rest = tl.where(reached, start, found), tl.where(reached, left, rest)
        left -= mass
    kept, at = _kept(span, found, floor, BLOCK)
    last = tl.max(tl.where(kept > 0, at, 0))
    return tl.min(tl.where((kept > 0) & (tl.cumsum(kept, 0) > rest), at, last))
