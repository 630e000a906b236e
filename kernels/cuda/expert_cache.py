"""The expert cache on a GPU. A kernel reads the misses from pinned RAM, so all of it fits in a CUDA graph."""

import triton
import triton.language as tl

from .. import expert_cache

_CLOCK, _LOOKUPS, _MISSES = map(tl.constexpr, (expert_cache.CLOCK, expert_cache.LOOKUPS, expert_cache.MISSES))
_PROMPT_USE, _LAST_CLOCK = tl.constexpr(expert_cache.PROMPT_USE), tl.constexpr(expert_cache.LAST_CLOCK)
_LINE_WORDS, _NEVER = tl.constexpr(expert_cache.SLOT_ALIGNMENT // 4), tl.constexpr((1 << 31) - 1)


@triton.jit
def _oldest(
    owners: tl.tensor,
    last_used: tl.tensor,
    slots: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Among the slots whose experts are not from `first` to `end` in the table."""
    least, oldest = tl.full((BLOCK,), _NEVER, tl.int32), tl.zeros((BLOCK,), tl.int32)
    for start in range(0, slots, BLOCK):
        slot = start + tl.arange(0, BLOCK)
        owner, used = tl.load(owners + slot, slot < slots, end), tl.load(last_used + slot, slot < slots, 0)
        older = ((owner <= first) | (owner > end)) & (used < least)
        least, oldest = tl.where(older, used, least), tl.where(older, slot, oldest)
    return tl.min(tl.where(least == tl.min(least), oldest, slots))


@triton.jit(do_not_specialize=["slots", "stride", "layer", "experts", "prompt"])
def assign(
    owners: tl.tensor,
    last_used: tl.tensor,
    table: tl.tensor,
    misses: tl.tensor,
    counters: tl.tensor,
    slots: tl.tensor,
    stride: tl.tensor,
    layer: tl.tensor,
    starts: tl.tensor,
    experts: tl.tensor,
    prompt: tl.tensor,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program gives each expert in use a slot, and lists the misses.

    With no `starts` it takes every expert, and spares the slots of the layer before too, which is running.
    """
    expert, first = tl.arange(0, EXPERTS), layer * stride
    wanted, spared = expert < experts, first
    if starts is None:
        spared = tl.maximum(0, first - stride)
    else:
        wanted &= tl.load(starts + expert + 1, wanted, 0) > tl.load(starts + expert, wanted, 0)
    slot = tl.load(table + first + expert, wanted, 0)
    missing = wanted & (tl.load(owners + slot) != first + expert + 1)
    rank, count = tl.cumsum(missing.to(tl.int32), 0), tl.sum(missing.to(tl.int32))
    clock = tl.load(counters + _CLOCK)
    clock = tl.where(layer == 0, tl.minimum(clock, _LAST_CLOCK) + 1, clock)
    decoding = (prompt == 0).to(tl.int32)
    lookups = tl.load(counters + _LOOKUPS) + decoding * tl.sum(wanted.to(tl.int32))
    missed = tl.load(counters + _MISSES) + decoding * count
    for turn in range(count):
        own = missing & (rank == turn + 1)
        oldest = _oldest(owners, last_used, slots, spared, first + stride, BLOCK)
        slot, owner = tl.where(own, oldest, slot), first + tl.sum(tl.where(own, expert, 0)) + 1
        tl.debug_barrier()  # every thread has read the owners
        tl.store(owners + oldest, owner)
        tl.debug_barrier()
    tl.debug_barrier()
    use = tl.where(prompt == 0, clock + 1, _PROMPT_USE)
    tl.store(last_used + slot, tl.zeros_like(slot) + use, missing | (tl.where(wanted, decoding, 0) > 0))
    tl.store(table + first + expert, slot, missing)
    tl.store(misses + rank, expert, missing)
    tl.store(misses, count)
    tl.store(counters + _CLOCK, clock)
    tl.store(counters + _LOOKUPS, lookups)
    tl.store(counters + _MISSES, missed)


@triton.jit(do_not_specialize=["slot_lines", "expert_lines"])
def copy_misses(
    slots: tl.tensor,
    slot_lines: tl.tensor,
    home: tl.tensor,
    expert_lines: tl.tensor,
    slot_of: tl.tensor,
    misses: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Both arrays are int32, and a line is `SLOT_ALIGNMENT` bytes. Programs share out each miss."""
    words = expert_lines * _LINE_WORDS
    for miss in range(tl.load(misses)):
        expert = tl.load(misses + 1 + miss)
        source = home + expert.to(tl.int64) * expert_lines * _LINE_WORDS
        target = slots + tl.load(slot_of + expert).to(tl.int64) * slot_lines * _LINE_WORDS
        for block in range(tl.program_id(0), tl.cdiv(words, BLOCK), tl.num_programs(0)):
            word = block * BLOCK + tl.arange(0, BLOCK)
            tl.store(target + word, tl.load(source + word, word < words), word < words)
