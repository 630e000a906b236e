"""The threads that run a list of launches in one native call, without the GIL.

The caller leads: it offers one launch's items at a time, and everyone claims items until none is left.
Nobody waits for a thread, only for claimed items, so a worker that wakes late or loses its core to
another program holds nothing up. Between steps the workers sleep on CPython's own locks, whose C
functions need no GIL and exist on every platform.
"""

import ctypes
import sys
import threading
from array import array

from .compiler import Compiler, Variant
from .tracer import Tracer, Variable
from .values import I32, VOID, Pointer, Value

# A launch is the words [its length, kernel, items, arguments...]; a length of 0 ends the list.
HEADER_WORDS = 3

# Words of the shared state. The two that threads fight over have a cache line each.
_UNCLAIMED, _LAUNCH, _UNFINISHED, _MODE, _FIRST_WORKER = 0, 1, 16, 32, 48
_ASLEEP, _LOCK, _WORKER_WORDS = 0, 1, 2
_IDLE, _WORKING, _CLOSED = 0, 1, 2
_SPINS_BEFORE_YIELDING = 2000

_NATIVE = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)


def _read(word: Pointer) -> Value:
    return Value(word.code, word.code.builder.load_atomic(word.raw, "seq_cst", 8, typ=word[0].raw.type))


def _change(word: Pointer, operation: str, value: Value | int) -> Value:
    """Returns what the word held before."""
    raw = word.code.builder.atomic_rmw(operation, word.raw, word.code.value(value).raw, "seq_cst")
    return Value(word.code, raw)


def _address(pointer: Pointer, k: Tracer) -> Value:
    return Value(k.code, pointer.raw).emit("ptrtoint", k.constant(0).raw.type)


def _relax(k: Tracer, spins: Variable, yield_core: Value) -> None:
    if k.isa.triple.startswith("x86"):
        k.code.call("llvm.x86.sse2.pause", VOID)
    spins.add(1)
    with k.when(spins.get() > _SPINS_BEFORE_YIELDING):
        k.call_address(yield_core)


def _drain(k: Tracer, state: Pointer, spins: Variable) -> None:
    with k.as_long_as(lambda: _read(state + _UNCLAIMED) > 0):
        # Losers of a race push the count below zero, and the next offer overwrites it.
        left = _change(state + _UNCLAIMED, "sub", 1)
        with k.when(left > 0):
            # Read only now: the launch cannot change while one of its items is unfinished.
            launch = k.pointer(_read(state + _LAUNCH), "int64")
            k.call_address(launch[1], _address(launch + HEADER_WORDS, k), launch[2] - left)
            _change(state + _UNFINISHED, "sub", 1)
            spins.set(0)


def lead(
    k: Tracer, programs: Value, state: Pointer, workers: Value, _: Value, release: Value, yield_core: Value
) -> None:
    """Run each list of launches that the zero-ended `programs` points to. With none at all, close."""
    closing = programs.equals(0)
    _change(state + _MODE, "xchg", k.constant(_CLOSED).where(closing, _WORKING))
    with k.loop(0, workers) as index:
        worker = state + _FIRST_WORKER + index * _WORKER_WORDS
        with k.when(_change(worker + _ASLEEP, "xchg", 0) > 0):
            k.call_address(release, worker[_LOCK])
    with k.when(programs > 0):
        program, spins = k.variable(programs), k.variable(0)
        with k.as_long_as(lambda: k.pointer(program.get(), "int64")[0] > 0):
            cursor = k.variable(k.pointer(program.get(), "int64")[0])
            with k.as_long_as(lambda: k.pointer(cursor.get(), "int64")[0] > 0):
                _run_launch(k, state, k.pointer(cursor.get(), "int64"), spins, yield_core)
                cursor.add(k.pointer(cursor.get(), "int64")[0] * 8)
            program.add(8)
        _change(state + _MODE, "xchg", _IDLE)


def _run_launch(k: Tracer, state: Pointer, launch: Pointer, spins: Variable, yield_core: Value) -> None:
    items = launch[2]
    with k.when(items.equals(1)):
        k.call_address(launch[1], _address(launch + HEADER_WORDS, k), k.constant(0))
    with k.when(items > 1):
        _change(state + _LAUNCH, "xchg", _address(launch, k))
        _change(state + _UNFINISHED, "xchg", items)
        _change(state + _UNCLAIMED, "xchg", items)
        _drain(k, state, spins)
        with k.as_long_as(lambda: _read(state + _UNFINISHED) > 0):
            _relax(k, spins, yield_core)


def follow(
    k: Tracer, index: Value, state: Pointer, _: Value, acquire: Value, __: Value, yield_core: Value
) -> None:
    worker, spins = state + _FIRST_WORKER + index * _WORKER_WORDS, k.variable(0)
    with k.as_long_as(lambda: _read(state + _MODE) < _CLOSED):
        _drain(k, state, spins)
        _relax(k, spins, yield_core)
        with k.when(_read(state + _MODE).equals(_IDLE)):
            _change(worker + _ASLEEP, "xchg", 1)
            # If a step began meanwhile, take the flag back; if the leader took it, a release is coming.
            sleeping = k.variable(1)
            with k.when(_read(state + _MODE) > _IDLE):
                sleeping.set(k.constant(1) - _change(worker + _ASLEEP, "xchg", 0))
            with k.when(sleeping.get() > 0):
                k.call_address(acquire, worker[_LOCK], Value(k.code, I32(1)))
            spins.set(0)


def _c_address(function: object) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0  # type: ignore[arg-type]


def _yield_address() -> int:
    if sys.platform == "win32":
        return _c_address(ctypes.windll.kernel32.SwitchToThread)
    return _c_address(ctypes.CDLL(None).sched_yield)


def _held_lock() -> int:
    api = ctypes.pythonapi
    lock: int = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", api))()
    ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(("PyThread_acquire_lock", api))(lock, 1)
    return lock


def address_of(words: "array[int]") -> int:
    return words.buffer_info()[0]


class ThreadPool:
    """Used by one thread at a time. Each engine has its own."""

    KINDS = ("int64", "int", "int", "int", "int")

    def __init__(self, compiler: Compiler, threads: int) -> None:
        self._lead = _NATIVE(compiler.address(Variant(lead, self.KINDS)))
        self._follow = _NATIVE(compiler.address(Variant(follow, self.KINDS)))
        self._locks = [_held_lock() for _ in range(threads - 1)]
        self._state = array("q", [0] * _FIRST_WORKER + [word for lock in self._locks for word in (0, lock)])
        api = ctypes.pythonapi
        functions = (_c_address(api.PyThread_acquire_lock), _c_address(api.PyThread_release_lock))
        self._arguments = array("q", [address_of(self._state), threads - 1, *functions, _yield_address()])
        self._workers = [
            threading.Thread(target=self._work, args=(index,), name="snugllm-kernels", daemon=True)
            for index in range(threads - 1)
        ]
        for worker in self._workers:
            worker.start()

    def _work(self, index: int) -> None:
        self._follow(address_of(self._arguments), index)

    def run(self, programs: "list[array[int]]") -> None:
        addresses = array("q", [*map(address_of, programs), 0])
        self._lead(address_of(self._arguments), address_of(addresses))

    def close(self) -> None:
        self._lead(address_of(self._arguments), 0)
        while self._workers:
            self._workers.pop().join()
        while self._locks:
            free = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThread_free_lock", ctypes.pythonapi))
            free(self._locks.pop())
