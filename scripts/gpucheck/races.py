"""Finds races in the interpreter, whose programs run in turn and so always give the same answer.

It notes a launch's loads and stores, and then goes through those of each address that was stored to:

- A program may read what it stored itself only after a barrier, since another thread may have stored it.
- It may read another's store only through a counter. The writer passes a barrier and then counts with
  release, and the reader counts later with acquire.
- It may not store to what another has read.
- Programs may store to one address only if they store the same bits.

It goes by each number's first byte. It does not look for a store that overtakes the same program's load.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
from triton.runtime.interpreter import interpreter_builder as builder


class Race(RuntimeError):
    pass


@dataclass
class _Program:
    barriers: int = 0
    has_stored: bool = False
    released: dict[int, int] = field(default_factory=dict)  # by counter: the barriers passed by then
    acquired: frozenset[int] = frozenset()


class _Access(NamedTuple):
    program: int
    barriers: int
    acquired: frozenset[int]
    addresses: np.ndarray
    bits: np.ndarray | None  # of a store


class _Launch:
    def __init__(self, unused: range) -> None:
        self._unused = unused
        self._programs, self._accesses = list[_Program](), list[_Access]()
        self._place: object = None

    def _running(self) -> _Program:
        if builder.grid_idx != self._place:
            self._place = builder.grid_idx
            self._programs.append(_Program())
        return self._programs[-1]

    def load(self, run: Callable[..., Any], at: Any, mask: Any, *rest: object) -> Any:
        loaded = run(at, mask, *rest)
        if not self._running().has_stored and int(at.data.flat[0]) in self._unused:
            loaded.data.view(np.uint8).fill(255)
        else:
            self._note(at, mask, None)
        return loaded

    def store(self, at: Any, values: Any, mask: Any, *_: object) -> None:
        self._running().has_stored = True
        self._note(at, mask, np.broadcast_to(values.data.view(f"u{values.data.itemsize}"), at.data.shape))

    def barrier(self) -> None:
        self._running().barriers += 1

    def count(self, _: object, at: Any, _values: Any, _mask: Any, order: Any, scope: Any) -> None:
        program, counter = self._running(), int(at.data.flat[0])
        if scope.name != "CTA" and "RELEASE" in order.name:
            program.released[counter] = program.barriers
        if scope.name != "CTA" and "ACQUIRE" in order.name:
            program.acquired |= {counter}

    def _note(self, at: Any, mask: Any, bits: np.ndarray | None) -> None:
        program, kept = self._running(), np.broadcast_to(mask.data.astype(bool), at.data.shape)
        when = (len(self._programs) - 1, program.barriers, program.acquired)
        self._accesses.append(_Access(*when, at.data[kept], None if bits is None else bits[kept]))

    def races(self) -> Iterator[str]:
        stores = [each.addresses for each in self._accesses if each.bits is not None]
        stored = np.unique(np.concatenate([np.zeros(1, np.uint64), *stores]))
        # For each address: its latest store, that store's bits, and who has read what the launch found there.
        nobody, several = -1, -2
        latest, readers = (np.full(len(stored), nobody) for _ in range(2))
        held = np.zeros(len(stored), np.uint64)
        owners = np.array([*(each.program for each in self._accesses), nobody])
        for index, access in enumerate(self._accesses):
            at = np.searchsorted(stored, access.addresses).clip(max=len(stored) - 1)
            at = at[stored[at] == access.addresses]
            if access.bits is None:
                for store in {*latest[at].tolist()} - {nobody}:
                    yield from self._unordered(self._accesses[store], access)
                at = at[latest[at] == nobody]
                is_alone = (readers[at] == nobody) | (readers[at] == access.program)
                readers[at] = np.where(is_alone, access.program, several)
                continue
            if ((readers[at] != nobody) & (readers[at] != access.program)).any():
                yield "stores to what another program reads"
            writers = owners[latest[at]]
            if ((writers != nobody) & (writers != access.program) & (held[at] != access.bits)).any():
                yield "stores other bits than another program does"
            latest[at], held[at] = index, access.bits

    def _unordered(self, store: _Access, load: _Access) -> Iterator[str]:
        released = self._programs[store.program].released
        if store.program == load.program:
            if store.barriers == load.barriers:
                yield "reads its own store with no barrier between"
        elif not any(released.get(counter, 0) > store.barriers for counter in load.acquired):
            yield "reads another program's store without waiting for it"


def _noting(note: Callable[..., None], run: Callable[..., object], *arguments: object) -> object:
    note(*arguments)
    return run(*arguments)


@contextmanager
def refusing_races(kernel: str, arguments: dict[str, Any]) -> Iterator[None]:
    """Around one launch.

    One race is meant: a split of `attend` that sees no key loads queries from `rotated` without having put
    them there, and never uses them. It is given NaN, so that any use shows.
    """
    rotated = arguments.get("rotated")
    first, size_bytes = (0, 0) if rotated is None else (rotated.data_ptr(), rotated.nbytes)
    launch = _Launch(range(first, first + size_bytes))
    with (
        patch.object(builder, "create_masked_load", partial(launch.load, builder.create_masked_load)),
        ExitStack() as stack,
    ):
        for name, note in {
            "create_masked_store": launch.store,
            "create_barrier": launch.barrier,
            "create_atomic_rmw": launch.count,
        }.items():
            stack.enter_context(patch.object(builder, name, partial(_noting, note, getattr(builder, name))))
        yield
    for race in launch.races():
        raise Race(f"A program of {kernel} {race}.")
