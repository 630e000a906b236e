"""Loops, branches and variables for kernels.

A kernel is a Python function that runs once, at compile time. A Python `for` in it is unrolled, which
is how register tiles are written; `with k.loop(...)` is a loop in the compiled code.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from .isa import Isa
from .values import ADDRESS, F32, I32, I64, VOID, Code, Number, Pointer, Value, shaped


class Variable:
    """A value that changes in a loop or a branch. LLVM keeps it in a register."""

    def __init__(self, code: Code, slot: Any, first: Value) -> None:
        self._code, self._slot, self._first = code, slot, first
        self.set(first)

    def get(self) -> Value:
        return Value(self._code, self._code.builder.load(self._slot, typ=self._first.raw.type))

    def set(self, value: Number) -> None:
        self._code.builder.store(self._first.beside(value)[1].raw, self._slot)

    def add(self, value: Number) -> None:
        self.set(self.get() + value)


@dataclass(frozen=True)
class Span:
    """One vector's worth of a row. Only the last, when the row ends inside it, has a mask."""

    start: Value
    lanes: int
    mask: Value | None

    def load(self, row: Pointer, padding: float = 0.0) -> Value:
        value = (row + self.start).load(self.lanes, self.mask)
        return value if self.mask is None or padding == 0 else value.where(self.mask, padding)

    def store(self, row: Pointer, value: Value) -> None:
        (row + self.start).store(value, self.mask)


class Tracer:
    """Builds one native function of two 64-bit integers."""

    def __init__(self, name: str, isa: Isa) -> None:
        self.module = ir.Module(name)
        self.module.triple = isa.triple
        function = ir.Function(self.module, ir.FunctionType(VOID, [I64, I64]), name)
        function.attributes.add("nounwind")
        self._stack = ir.IRBuilder(function.append_basic_block())
        self._body = function.append_basic_block()
        self._builder = ir.IRBuilder(self._body)
        self.code, self.isa = Code(self._builder, isa), isa
        self.parameters = [Value(self.code, argument) for argument in function.args]

    def finish(self) -> str:
        self._builder.ret_void()
        self._stack.branch(self._body)
        return str(self.module)

    def constant(self, number: Number, lanes: int | None = None) -> Value:
        return self.code.value(number).spread(lanes)

    def reals(self, numbers: Sequence[float]) -> Value:
        return Value(self.code, ir.Constant(shaped(F32, len(numbers)), list(numbers)))

    def indices(self, start: Value | int, lanes: int) -> Value:
        """`start, start + 1, ...` as 32-bit lanes."""
        return Value(self.code, ir.Constant(shaped(I32, lanes), list(range(lanes)))) + self.narrow(start)

    def narrow(self, number: Value | int) -> Value:
        return self.constant(number).convert("trunc", I32)

    def pointer(self, address: Value, dtype: str) -> Pointer:
        return Pointer(self.code, address.emit("inttoptr", ADDRESS).raw, dtype)

    def variable(self, first: Number, lanes: int | None = None) -> Variable:
        value = self.constant(first, lanes)
        return Variable(self.code, self._allocate(value.raw.type), value)

    def array(self, items: int, dtype: str = "float32") -> Pointer:
        """Uninitialised room on the calling thread's stack."""
        slot = self._allocate(ir.ArrayType(I64 if dtype == "int64" else I32, items))
        slot.align = 64
        return Pointer(self.code, slot, dtype)

    def _allocate(self, kind: Any) -> Any:
        slot = self._stack.alloca(kind)
        slot.type = ADDRESS
        return slot

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self._builder.if_then(condition.raw):
            yield

    @contextmanager
    def as_long_as(self, condition: Callable[[], Value]) -> Iterator[None]:
        test, body, after = (self._builder.append_basic_block() for _ in range(3))
        self._builder.branch(test)
        self._builder.position_at_end(test)
        self._builder.cbranch(condition().raw, body, after)
        self._builder.position_at_end(body)
        yield
        self._builder.branch(test)
        self._builder.position_at_end(after)

    @contextmanager
    def loop(self, start: Value | int, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
        index = self.variable(start)
        with self.as_long_as(lambda: index.get() < stop):
            yield index.get()
            index.add(step)

    def across(self, width: Value | int, body: Callable[[Span], None], lanes: int | None = None) -> None:
        """Run `body` over a row of any width, a vector at a time."""
        lanes = lanes or self.isa.lanes
        width = self.constant(width)
        whole = width - width % lanes
        with self.loop(0, whole, lanes) as start:
            body(Span(start, lanes, None))
        with self.when(whole < width):
            body(Span(whole, lanes, self.indices(whole, lanes) < self.narrow(width)))

    def specialise(self, count: Value, most: int, body: Callable[[int], None]) -> None:
        """Trace `body` for each count from 1 to `most`, and run the one that `count` names."""
        for candidate in range(1, most + 1):
            with self.when(count.equals(candidate)):
                body(candidate)

    def call_address(self, address: Value, *arguments: Value) -> Value:
        """Call a C function that takes integers or pointers. Ignore the result unless it gives 64 bits."""
        kind = ir.FunctionType(I64, [argument.raw.type for argument in arguments])
        function = self._builder.inttoptr(address.raw, kind.as_pointer())
        return Value(self.code, self._builder.call(function, [argument.raw for argument in arguments]))
