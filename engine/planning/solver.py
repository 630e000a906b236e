"""Context, batch size, KV cache and placement, solved together. A value that the user set never changes."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from itertools import combinations
from typing import NamedTuple

from ...kernels.layouts import PAGE_TOKENS, round_up
from ..models.vision.finding import Vision
from .placement import Placer
from .plan import Capacity, Plan, pages_for
from .problem import Problem

_Spare = Callable[[Capacity], int]


class Tier(NamedTuple):
    """A batch size to try, where the user set none."""

    sequences: int
    step_tokens: int
    most_context_tokens: int = 1 << 30  # the longest context that is worth giving up the tier above for


_LEAN_TIERS = (Tier(4, 128, 4096), Tier(1, 32, 2048))
_CPU_TIERS = (Tier(16, 256), *_LEAN_TIERS)
_GPU_TIERS = (Tier(32, 1024), Tier(16, 512), *_LEAN_TIERS)
_CACHED_SEQUENCES = {"chat": 1, "serve": 4}
USEFUL_CONTEXT = 8192  # below this, more GPUs are used
SHORT_CONTEXT = 4096  # below this, weights are offloaded
_CACHING_STEPS, _OFFLOADED_SEQUENCES = (4096, 2048, 1024, 512, 128, 32), 4
_MOST_SLOWDOWN = 1.5
_MOST_SNAPSHOTS = 3  # for the system prompt, the last turn and the one before it


def tiers(problem: Problem) -> tuple[Tier, ...]:
    """Largest first."""
    return _CPU_TIERS if problem.device.kind == "cpu" else _GPU_TIERS


def least_capacity(problem: Problem) -> Capacity:
    """If this does not fit, nothing under the settings does."""
    shortest = min(problem.execution.least_context, problem.options.longest_model_len)
    context = problem.options.max_model_len or shortest
    return _one_sequence(problem, context, tiers(problem)[-1])


def solve(problem: Problem) -> Plan:
    """The best plan under the settings. If none fits, the nearest: ask `problem.fits`."""
    return problem.plan(_with_extras(problem))


def _with_extras(problem: Problem) -> Capacity:
    """None may cost a context that was asked for or is useful, or make the model spread further."""
    possible, plain = problem.possible_extras, cache(partial(best_capacity, problem))
    wanted = 1 << 30 if problem.settings.max_model_len == "auto" else _wanted_context(problem, USEFUL_CONTEXT)
    for extras in (
        chosen for count in range(len(possible), 0, -1) for chosen in combinations(possible, count)
    ):
        if not problem.holds(capacity := best_capacity(replace(problem, extras=frozenset(extras)))):
            if not problem.holds(plain()):
                break
            continue
        if capacity.context_tokens >= wanted and not capacity.stages:
            return capacity
        keeps_context = capacity.context_tokens >= min(wanted, plain().context_tokens)
        if keeps_context and _spread(capacity) <= _spread(plain()):
            return capacity
    return plain()


def _spread(capacity: Capacity) -> int:
    return len(capacity.stages) + any(stage.offloaded for stage in capacity.stages)


def best_capacity(problem: Problem) -> Capacity:
    """One device if that is enough, then several GPUs, and only then offloading."""
    fitting: list[Capacity] = []
    for devices in problem.device_sets:
        if problem.holds(capacity := _resident(problem, devices)):
            if capacity.context_tokens >= _wanted_context(problem, USEFUL_CONTEXT):
                return capacity
            fitting.append(capacity)
    longest = max(fitting, key=lambda each: each.context_tokens, default=capacity)
    if not problem.offloads or (
        fitting and longest.context_tokens >= _wanted_context(problem, SHORT_CONTEXT)
    ):
        return longest
    offloaded = _offloaded(problem)
    is_better = problem.holds(offloaded) and offloaded.context_tokens > longest.context_tokens
    return offloaded if is_better or not fitting else longest


def could_fit(problem: Problem) -> bool:
    """Whether `solve` would find a plan that fits. With over two GPUs, it may miss one that barely does."""
    least = least_capacity(problem)
    if problem.decoder.weights_bytes > sum(problem.budgets.values()):
        return False
    for devices in problem.device_sets:
        if not devices[1:] and problem.holds(least):
            return True
        placer = Placer(problem, devices, least)
        if problem.offloads and (problem.holds(placer.leanest()) or (len(devices) <= 2 and placer.fastest())):
            return True
        if devices[1:] and placer.resident_spare_bytes() >= 0 and problem.holds(placer.resident()):
            return True
    return False


def _wanted_context(problem: Problem, otherwise: int) -> int:
    return problem.options.max_model_len or min(otherwise, problem.spec.max_model_len)


def _resident(problem: Problem, devices: list[str]) -> Capacity:
    """With nothing offloaded."""

    def spare(capacity: Capacity) -> int:
        if devices[1:]:
            return Placer(problem, devices, capacity).resident_spare_bytes()
        return problem.budget_bytes - problem.decoder.total_bytes(capacity)

    worth_trying = tiers(problem) * (problem.decoder.weights_bytes < sum(problem.budgets[d] for d in devices))
    context = problem.options.max_model_len or _longest_context(problem, worth_trying, spare)
    candidates = (_one_sequence(problem, context, tier) for tier in worth_trying)
    capacity = next((each for each in candidates if spare(each) >= 0), None)
    capacity = capacity or _one_sequence(problem, context, _LEAN_TIERS[-1])
    if problem.execution.keeps_kv_cache and not problem.execution.one_sequence:
        capacity = _with_more_kv_cache(problem, _with_more_snapshots(capacity, spare), spare)
    return Placer(problem, devices, capacity).resident() if devices[1:] else capacity


def _offloaded(problem: Problem) -> Capacity:
    """With a KV cache for one sequence, since all other memory buys speed.

    A longer context is taken only if it costs little. Only `auto` or experts on a GPU pass the useful one.
    """
    context, limit = _wanted_context(problem, SHORT_CONTEXT), problem.options.longest_model_len
    while not (found := _fastest(problem, context)):
        if (
            problem.options.max_model_len
            or context <= problem.execution.least_context
            or not could_fit(problem)
        ):
            return Placer(problem, problem.device_sets[-1], least_capacity(problem)).leanest()
        context //= 2
    if not (problem.settings.max_model_len == "auto" or (problem.spec.moes and problem.host)):
        limit = min(limit, USEFUL_CONTEXT)
    while not problem.options.max_model_len and limit > context:
        if (longer := _fastest(problem, limit)) and longer[0] <= _MOST_SLOWDOWN * found[0]:
            return longer[1]
        limit = 1 << (limit - 1).bit_length() - 1
    return found[1]


def _fastest(problem: Problem, context: int) -> tuple[float, Capacity] | None:
    """A longer step shares each copy of the experts among more tokens, but takes room from their cache."""
    caches = bool(problem.spec.moes and problem.caches_experts)
    steps = (_CACHING_STEPS if problem.host else _CACHING_STEPS[2:]) if caches else _CACHING_STEPS[3:]
    for sequences in (_OFFLOADED_SEQUENCES, 1):
        best: tuple[float, Capacity] | None = None
        for capacity in dict.fromkeys(
            _one_sequence(problem, context, Tier(sequences, step)) for step in steps
        ):
            found = _on_the_best_devices(problem, capacity)
            if best and found and found[0] >= best[0]:
                break
            best = found or best
        if best:
            return best
    return None


def _on_the_best_devices(problem: Problem, capacity: Capacity) -> tuple[float, Capacity] | None:
    """A slow second GPU may be no help. Of more than two, as many are used as can be."""
    found: list[tuple[float, Capacity]] = []
    for devices in reversed(problem.device_sets):
        found += filter(None, [Placer(problem, devices, capacity).fastest()])
        if found and len(devices) > 2:
            break
    return min(found[::-1], key=lambda each: each[0], default=None)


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
    vision = problem.model.vision if "vision" in problem.extras else None
    if isinstance(vision, Vision) and vision.tower.both_ways:  # a whole picture, beside those that decode
        step = options.max_num_batched_tokens or max(step, round_up(vision.tower.tile_tokens + sequences, 32))
        sequences = min(sequences, step - vision.tower.tile_tokens)
    usual = Capacity(
        context,
        sequences,
        step,
        pages_for(context),
        windows=int(window > 0),
        window_tokens=window,
        short_tokens=problem.spec.short_tokens,
        draft_tokens=(draft_tokens := min(options.draft_tokens, step - 1, context - 1)),
        mtp="mtp" in problem.extras and draft_tokens > 0,
        pictures=vision.most_pictures if isinstance(vision, Vision) else 0,
        whole_tiles=isinstance(vision, Vision) and bool(vision.tower.both_ways),
        picture_rope_rows=step * bool(isinstance(vision, Vision) and vision.tower.mrope_sections),
        prefix_caching=options.prefix_caching,
        snapshots=int(options.prefix_caching) if problem.spec.delta_nets else None,
    )
    return problem.execution.fitted(usual, problem.settings)


def _longest_context(problem: Problem, among: tuple[Tier, ...], spare: _Spare) -> int:
    """Unless `auto` asks for the longest, the batch shrinks only to gain a short context."""
    limit, at_any_cost = problem.options.longest_model_len, problem.settings.max_model_len == "auto"

    def tokens(pages: int) -> int:
        return min(pages * PAGE_TOKENS, limit)

    def spare_with(tier: Tier, pages: int) -> int:
        return spare(_one_sequence(problem, tokens(pages), tier))

    pages = pages_for(problem.execution.least_context)
    for tier in among:
        most = limit if at_any_cost and not problem.keeps_batch else min(limit, tier.most_context_tokens)
        pages = _largest(pages, pages_for(most), partial(spare_with, tier))
    return tokens(pages)


def _with_more_snapshots(least: Capacity, spare: _Spare) -> Capacity:
    """Linear-attention states for prefix caching may take half of what is to spare."""
    if not least.snapshots:
        return least
    kept_bytes = max(0, spare(least) // 2)
    count = _largest(1, _MOST_SNAPSHOTS, lambda n: spare(replace(least, snapshots=n)) - kept_bytes)
    return replace(least, snapshots=count)


def _with_more_kv_cache(problem: Problem, least: Capacity, spare: _Spare) -> Capacity:
    """Sizes the KV cache. It fills a budget that was set; sliding windows may take half of what is spare."""
    page_bytes = problem.decoder.kv_bytes_per_token(windowed=False) * PAGE_TOKENS
    unset, extra_bytes = problem.options.budget_bytes is None, spare(least)
    most_pages = min(_CACHED_SEQUENCES[problem.purpose], least.sequences) * least.pages if unset else 1 << 40
    extra_bytes = min(extra_bytes, problem.decoder.weights_bytes) if unset else extra_bytes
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
        capacity = with_windows(_largest(1, most, lambda count: spare(with_windows(count))))
        extra_bytes -= (capacity.windows - 1) * window_bytes
    if not page_bytes:
        return capacity
    most = min(most_pages, least.pages + extra_bytes // page_bytes)
    pages = _largest(least.pages, most, lambda pages: spare(replace(capacity, pages=pages)))
    return replace(capacity, pages=pages)
