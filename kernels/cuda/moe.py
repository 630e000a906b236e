"""MoE: top-k routing, sorting tokens by expert, and summing the experts' outputs. See `Routes`."""

import triton
import triton.language as tl

from ..interface import LEAST_TOTAL

_LEAST_TOTAL = tl.constexpr(LEAST_TOTAL)


@triton.jit
def _best(scores: tl.tensor, allowed: tl.tensor, expert: tl.tensor) -> tl.tensor:
    top = tl.max(tl.where(allowed, scores, -float("inf")))
    return tl.min(tl.where(allowed & (scores == top), expert, scores.shape[0]))


@triton.jit(do_not_specialize=["experts", "top_k", "group_size", "kept_groups", "renormalise"])
def choose(
    logits: tl.tensor,
    positions: tl.tensor,
    experts: tl.tensor,
    top_k: tl.tensor,
    group_size: tl.tensor,
    kept_groups: tl.tensor,
    renormalise: tl.tensor,
    scale: tl.tensor,
    gains: tl.tensor,
    offsets: tl.tensor,
    out_experts: tl.tensor,
    out_weights: tl.tensor,
    pairs: tl.tensor,
    starts: tl.tensor,
    EXPERTS: tl.constexpr,
) -> None:
    """With `offsets`, the scores are sigmoids. A lone token's pairs are sorted too."""
    token, expert = tl.program_id(0), tl.arange(0, EXPERTS)
    real = expert < experts
    raw = tl.load(logits + token * experts + expert, real, -float("inf")).to(tl.float32)
    scores = raw
    if offsets is not None:
        scores = tl.sigmoid(raw) + tl.load(offsets + expert, real, 0.0)
    scores = tl.where(scores == scores, scores, float("inf"))  # NaN equals nothing, so it could not be found

    ratings = scores  # the highest in a group is the group's
    if offsets is not None:
        for group in range(experts // group_size):
            own = expert // group_size == group
            others = own & (expert != _best(scores, own, expert))
            second = tl.max(tl.where(others, scores, -float("inf")))
            ratings = tl.where(own & (group_size > 1), scores + second, ratings)
    left = real
    for _ in range(kept_groups):
        left &= expert // group_size != _best(ratings, left, expert) // group_size
    scores = tl.where(left, -float("inf"), scores)

    rank = tl.full((EXPERTS,), -1, tl.int32)
    for place in range(top_k):
        rank = tl.where(expert == _best(scores, real & (rank < 0), expert), place, rank)
    if offsets is None:
        shares = tl.exp(raw - tl.max(raw))
        total = tl.sum(tl.where((rank >= 0) | (renormalise == 0), shares, 0.0))
    else:
        shares = tl.sigmoid(raw)
        total = tl.where(renormalise == 0, 1.0, tl.sum(tl.where(rank >= 0, shares, 0.0)) + _LEAST_TOTAL)
    pair = token * top_k + rank
    if gains is not None:
        shares *= tl.load(gains + expert, real, 0.0)
    tl.store(out_weights + pair, shares / total * scale, rank >= 0)
    live = tl.load(positions + token) >= 0
    tl.store(out_experts + pair, tl.where(live, expert, -1), rank >= 0)
    if tl.num_programs(0) == 1:
        chosen = (rank >= 0) & live
        ends = tl.cumsum(chosen.to(tl.int32), 0)
        tl.store(starts, 0)
        tl.store(starts + 1 + expert, ends, real)
        tl.store(pairs + ends - 1, pair, chosen)


@triton.jit(do_not_specialize=["count"])
def sort_pairs(
    experts: tl.tensor, count: tl.tensor, pairs: tl.tensor, starts: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """A program counts the pairs of earlier experts, then lists its own. The last has no expert."""
    expert, earlier = tl.program_id(0), tl.zeros((BLOCK,), tl.int32)
    for first in range(0, count, BLOCK):
        pair = first + tl.arange(0, BLOCK)
        theirs = tl.load(experts + pair, pair < count, -1)
        earlier += ((theirs >= 0) & (theirs < expert)).to(tl.int32)
    start = tl.sum(earlier)
    tl.store(starts + expert, start)
    for first in range(0, count, BLOCK):
        pair = first + tl.arange(0, BLOCK)
        own = (tl.load(experts + pair, pair < count, -1) == expert).to(tl.int32)
        tl.store(pairs + start + tl.cumsum(own, 0) - 1, pair, own != 0)
        start += tl.sum(own)


@triton.jit(do_not_specialize=["top_k"])
def combine(
    x: tl.tensor,
    weights: tl.tensor,
    top_k: tl.tensor,
    shared: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total, real = tl.zeros((BLOCK,), tl.float32), column < width
    for place in range(top_k):
        pair = token * top_k + place
        total += tl.load(x + pair * width + column, real, 0.0).to(tl.float32) * tl.load(weights + pair)
    if shared is not None:
        total += tl.load(shared + token * width + column, real, 0.0).to(tl.float32)
        tl.debug_barrier()  # it may be `out`
    tl.store(out + token * width + column, total, real)
