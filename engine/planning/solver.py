"""Context, batch size and KV cache, solved together. A value that the user set is never changed here."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from ...kernels.layouts import PAGE_TOKENS
from .plan import MOST_DRAFT_TOKENS, Capacity, Plan, pages_for
from .problem import Problem


class Tier(NamedTuple):
    """A batch size to try, where the user set none."""

    sequences: int
    step_tokens: int
    most_context_tokens: int = 1 << 30  # the longest context that is worth giving up the tier above for


_LEAN_TIERS = (Tier(4, 128, 4096), Tier(1, 32, 2048))
_CPU_TIERS = (Tier(16, 256), *_LEAN_TIERS)
_GPU_TIERS = (Tier(32, 1024), Tier(16, 512), *_LEAN_TIERS)
_LEAST_CONTEXT = 256
_CACHED_SEQUENCES = {"chat": 1, "serve": 4}
_MOST_SNAPSHOTS = 3  # for the system prompt, the last turn and the one before it


def tiers(problem: Problem) -> tuple[Tier, ...]:
    """Largest first."""
    return _CPU_TIERS if problem.device.kind == "cpu" else _GPU_TIERS


def least_capacity(problem: Problem) -> Capacity:
    """If this does not fit, nothing under the settings does."""
    context = problem.options.max_model_len or min(_LEAST_CONTEXT, problem.spec.max_model_len)
    return _one_sequence(problem, context, tiers(problem)[-1])


def solve(problem: Problem) -> Plan:
    """The best plan under the settings. If none fits, the smallest: ask `problem.fits`."""
    context = problem.options.max_model_len or _longest_context(problem)
    candidates = [_one_sequence(problem, context, tier) for tier in tiers(problem)]
    within_budget = (each for each in candidates if _weights_fit(problem) and problem.spare_bytes(each) >= 0)
    capacity = next(within_budget, candidates[-1])
    if not problem.execution.one_sequence:
        capacity = _with_more_kv_cache(problem, _with_more_snapshots(problem, capacity))
    return problem.plan(capacity)


def _weights_fit(problem: Problem) -> bool:
    return problem.decoder.footprint.size_bytes < problem.budget_bytes


def _largest(least: int, most: int, spare: Callable[[int], int]) -> int:
    """The last of `least..most` that leaves no less than nothing to `spare`, or `least` if there is none.

    What is spare falls nearly in a line, so interpolating takes a few tries. Every third halves the range.
    """
    if most <= least or (lack := -spare(most)) <= 0:
        return max(least, most)
    if (room := spare(least)) < 0:
        return least
    tries = 0
    while most - least > 1:
        tries += 1
        middle = least + max(1, (most - least) * room // (room + lack) if tries % 3 else (most - least) // 2)
        if (left := spare(middle)) >= 0:
            least, room = middle, left
        else:
            most, lack = middle, -left
    return least


def _one_sequence(problem: Problem, context: int, tier: Tier) -> Capacity:
    """With a KV cache for one sequence of that length."""
    options, window = problem.options, problem.spec.sliding_window
    step, alone = options.max_num_batched_tokens, problem.purpose == "chat" or problem.execution.one_sequence
    sequences = options.max_num_seqs or (1 if alone else min(tier.sequences, step or tier.sequences))
    step = step or max(sequences, tier.step_tokens)
    return Capacity(
        context,
        sequences,
        step,
        pages_for(context),
        windows=int(window > 0),
        window_tokens=window,
        short_tokens=problem.spec.short_tokens,
        draft_tokens=min(MOST_DRAFT_TOKENS, step - 1, context - 1) * options.speculation,
        prefix_caching=options.prefix_caching,
        snapshots=int(options.prefix_caching) if problem.spec.delta_nets else None,
    )


def _longest_context(problem: Problem) -> int:
    limit = problem.options.longest_model_len

    def tokens(pages: int) -> int:
        return min(pages * PAGE_TOKENS, limit)

    def spare(tier: Tier, pages: int) -> int:
        return problem.spare_bytes(_one_sequence(problem, tokens(pages), tier))

    pages = pages_for(_LEAST_CONTEXT)
    for tier in tiers(problem) if _weights_fit(problem) else ():
        pages = _largest(pages, pages_for(min(limit, tier.most_context_tokens)), partial(spare, tier))
    return tokens(pages)


def _with_more_snapshots(problem: Problem, least: Capacity) -> Capacity:
    """Linear-attention states for prefix caching may take half of what is to spare."""
    if not least.snapshots:
        return least
    kept_bytes = max(0, problem.spare_bytes(least) // 2)
    count = _largest(
        1, _MOST_SNAPSHOTS, lambda n: problem.spare_bytes(replace(least, snapshots=n)) - kept_bytes
    )
    return replace(least, snapshots=count)


def _with_more_kv_cache(problem: Problem, least: Capacity) -> Capacity:
    """Sizes the KV cache. It fills a budget that was set; sliding windows may take half of what is spare."""
    page_bytes = problem.decoder.kv_bytes_per_token(windowed=False) * PAGE_TOKENS
    unset, extra_bytes = problem.options.budget_bytes is None, problem.spare_bytes(least)
    most_pages = min(_CACHED_SEQUENCES[problem.purpose], least.sequences) * least.pages if unset else 1 << 40
    extra_bytes = min(extra_bytes, problem.decoder.footprint.size_bytes) if unset else extra_bytes
    capacity = least
    if (
        window_bytes := problem.decoder.kv_bytes_per_token(windowed=True)
        * PAGE_TOKENS
        * least.pages_per_window
    ):

        def with_windows(count: int) -> Capacity:  # if no layer uses the other pages, they only keep count
            return replace(least, windows=count, pages=least.pages * (1 if page_bytes else count))

        # One more than the sequences keeps the end of a prompt, for a next turn that changes the reply.
        affordable = 1 + extra_bytes // (2 if page_bytes else 1) // window_bytes
        most = min(affordable, least.sequences + 1, -(-most_pages // least.pages_per_window))
        capacity = with_windows(_largest(1, most, lambda count: problem.spare_bytes(with_windows(count))))
        extra_bytes -= (capacity.windows - 1) * window_bytes
    if not page_bytes:
        return capacity
    most = min(most_pages, least.pages + extra_bytes // page_bytes)
    pages = _largest(least.pages, most, lambda pages: problem.spare_bytes(replace(capacity, pages=pages)))
    return replace(capacity, pages=pages)
