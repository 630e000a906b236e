"""The expert cache on the CPU, where the kernels' own threads read the misses from a file."""

import ctypes
from functools import cache, reduce

from ..expert_cache import (
    CLOCK,
    FAILURES,
    LAST_CLOCK,
    LOOKUPS,
    MISSES,
    PROMPT_USE,
    SLOT_ALIGNMENT,
    ExpertCache,
    StoredExperts,
)
from .jit.tracer import Tracer
from .jit.values import I64, Pointer, Value

_ODD = 0x2C9277B5


@cache
def pread_address() -> int:
    return ctypes.cast(ctypes.CDLL(None).pread, ctypes.c_void_p).value or 0


def assign(
    k: Tracer,
    _: Value,
    held: ExpertCache,
    slots: Value,
    stride: Value,
    layer: Value,
    starts: Pointer,
    experts: Value,
    prompt: Value,
) -> None:
    """Gives each expert in use a slot, and lists the misses. A row of the table is `stride` long."""
    counters, first, missed = held.counters, layer * stride, k.variable(0)
    with k.when(layer.equals(0)):
        counters[CLOCK] = counters[CLOCK].at_most(LAST_CLOCK) + 1
    with k.loop(0, experts) as expert, k.when(starts[expert + 1] > starts[expert]):
        entry = first + expert
        with k.when(held.owners[held.table[entry]].equals(entry + 1).equals(0)):
            held.table[entry] = slot = _oldest(k, held, slots, first, first + stride)
            held.owners[slot], held.last_used[slot] = entry + 1, PROMPT_USE
            missed.add(1)
            held.misses[missed.get()] = expert
        with k.when(prompt.equals(0)):
            held.last_used[held.table[entry]] = counters[CLOCK] + 1
            counters[LOOKUPS] += 1
    held.misses[0] = missed.get()
    counters[MISSES] += missed.get().where(prompt.equals(0), 0)


def _oldest(k: Tracer, held: ExpertCache, slots: Value, first: Value, end: Value) -> Value:
    """Among the slots whose experts are not from `first` to `end` in the table."""
    oldest, used = k.variable(0), k.variable(1 << 32)
    with k.loop(0, slots) as slot, k.when(held.last_used[slot] < used.get()):
        owner = held.owners[slot]
        with k.when((owner <= first) | (owner > end)):
            oldest.set(slot)
            used.set(held.last_used[slot])
    return oldest.get()


def read(
    k: Tracer,
    item: Value,
    held: ExpertCache,
    slot_bytes: Value,
    slot_of: Pointer,
    home: StoredExperts,
    pread: Value,
) -> None:
    """One miss. If it fails, its slot is left empty."""
    with k.when(item < held.misses[0]):
        expert, size = held.misses[item + 1], k.constant(home.expert_bytes)
        slot, done, got = slot_of[expert], k.variable(0), k.variable(1)
        start = held.slots + slot * slot_bytes
        with k.as_long_as(lambda: (done.get() < size) & (got.get() > 0)):
            address = Value(k.code, (start + done.get()).raw)
            offset = expert * size + done.get() + home.offset
            got.set(k.call_address(pread, k.narrow(home.descriptor[0]), address, size - done.get(), offset))
            done.add(got.get().at_least(0))
        with k.when(
            (done.get().equals(size) & _checksum(k, start, size).equals(home.checksums[expert])).equals(0)
        ):
            held.owners[slot] = held.last_used[slot] = 0
            held.counters[FAILURES] += 1  # threads may race, but the count changes


def checksums(k: Tracer, slot: Value, slots: Pointer, slot_bytes: Value, size: Value, out: Pointer) -> None:
    out[slot] = _checksum(k, slots + slot * slot_bytes, size)


def _checksum(k: Tracer, start: Pointer, size_bytes: Value) -> Value:
    """Every step can be undone, so a change to any one word shows."""
    lanes = SLOT_ALIGNMENT // 4
    state = k.variable(k.indices(1, lanes))
    with k.loop(0, size_bytes, SLOT_ALIGNMENT) as at:
        mixed = (state.get() + (start + at).viewed_as("int32").load(lanes)) * _ODD
        state.set(mixed << 13 | mixed >> 19)
    words = state.get()
    return reduce(lambda total, lane: total * _ODD + lane, map(words.lane, range(lanes))).convert("sext", I64)
