"""The numbers and pointers that a kernel handles. Using one emits the LLVM instruction for it.

Integers are 64-bit and reals are float32, as scalars or vectors. No fast-math flag is ever set, so
LLVM keeps the order of every sum: that is what makes results independent of the batch.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from llvmlite import ir

from ...layouts import DTYPE_BYTES
from .isa import Isa

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32, VOID, ADDRESS = ir.FloatType(), ir.VoidType(), ir.PointerType()
_TYPES = {"float32": F32, "bfloat16": I16, "float16": I16, "fp8": I8, "int32": I32, "int64": I64, "uint8": I8}
_ITEM_BYTES = DTYPE_BYTES | {"int64": 8}
FP8_SHORTFALL = 256.0  # the exponent of an e4m3 is biased by 7, and that of a float16 by 15


@cache
def shaped(element: Any, lanes: int | None) -> Any:
    return ir.VectorType(element, lanes) if lanes else element


@cache
def _shuffle_mask(order: tuple[int, ...]) -> Any:
    """A kernel uses a few of these thousands of times, and llvmlite is slow to build and print one."""
    return ir.Constant(shaped(I32, len(order)), list(order))


@cache
def _splat(constant: Any, lanes: int) -> Any:
    return ir.Constant(shaped(constant.type, lanes), [constant] * lanes)


def suffix(kind: Any) -> str:
    """How LLVM spells a type in the name of an intrinsic: `v16f32`."""
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{suffix(kind.element)}"
    return str(kind.intrinsic_name)


@dataclass(frozen=True)
class Code:
    """Where instructions go."""

    builder: Any
    isa: Isa

    def call(self, name: str, result: Any, *arguments: Any) -> Any:
        module = self.builder.module
        if name not in module.globals:
            ir.Function(module, ir.FunctionType(result, [argument.type for argument in arguments]), name)
        return self.builder.call(module.globals[name], arguments)

    def value(self, number: Number) -> Value:
        if isinstance(number, Value):
            return number
        return Value(self, ir.Constant(F32 if isinstance(number, float) else I64, number))


class Value:
    def __init__(self, code: Code, raw: Any) -> None:
        self.code, self.raw = code, raw
        self.lanes: int | None = raw.type.count if isinstance(raw.type, ir.VectorType) else None
        self.element = raw.type.element if self.lanes else raw.type

    def __bool__(self) -> bool:
        raise TypeError("A traced value has no truth until the kernel runs: use `when` or `where`.")

    def emit(self, instruction: str, *arguments: Any) -> Value:
        return Value(self.code, getattr(self.code.builder, instruction)(self.raw, *arguments))

    def convert(self, instruction: str, element: Any) -> Value:
        return self.emit(instruction, shaped(element, self.lanes))

    def shuffle(self, order: Sequence[int], second: Value | None = None) -> Value:
        """The lanes of `second` are numbered after this vector's."""
        other = self if second is None else second
        return self.emit("shuffle_vector", other.raw, _shuffle_mask(tuple(order)))

    def spread(self, lanes: int | None) -> Value:
        """A scalar in every lane. A vector stays as it is."""
        if self.lanes or not lanes:
            return self
        if isinstance(self.raw, ir.Constant):
            return Value(self.code, _splat(self.raw, lanes))
        empty = Value(self.code, ir.Constant(shaped(self.element, lanes), ir.Undefined))
        return empty.emit("insert_element", self.raw, I32(0)).shuffle([0] * lanes)

    def lane(self, index: int) -> Value:
        return self.emit("extract_element", I32(index))

    def beside(self, other: Number) -> tuple[Value, Value]:
        """Both operands in one shape. A Python number takes this value's type."""
        if not isinstance(other, Value):
            other = Value(self.code, ir.Constant(self.element, other))
        return self.spread(other.lanes), other.spread(self.lanes)

    def _binary(self, other: Number, integer: str, real: str = "") -> Value:
        left, right = self.beside(other)
        return left.emit(real if self.element == F32 else integer, right.raw)

    def _compare(self, other: Number, operator: str) -> Value:
        left, right = self.beside(other)
        builder = self.code.builder
        compare = builder.fcmp_ordered if self.element == F32 else builder.icmp_signed
        return Value(self.code, compare(operator, left.raw, right.raw))

    def __add__(self, other: Number) -> Value:
        return self._binary(other, "add", "fadd")

    def __sub__(self, other: Number) -> Value:
        return self._binary(other, "sub", "fsub")

    def __mul__(self, other: Number) -> Value:
        return self._binary(other, "mul", "fmul")

    def __truediv__(self, other: Number) -> Value:
        return self._binary(other, "", "fdiv")

    def __floordiv__(self, other: Number) -> Value:
        """Of integers that are not negative, like `%`."""
        return self._binary(other, "udiv")

    def __mod__(self, other: Number) -> Value:
        return self._binary(other, "urem")

    def __and__(self, other: Number) -> Value:
        return self._binary(other, "and_")

    def __or__(self, other: Number) -> Value:
        return self._binary(other, "or_")

    def __lshift__(self, other: Number) -> Value:
        return self._binary(other, "shl")

    def __rshift__(self, other: Number) -> Value:
        return self._binary(other, "lshr")

    def __lt__(self, other: Number) -> Value:
        return self._compare(other, "<")

    def __le__(self, other: Number) -> Value:
        return self._compare(other, "<=")

    def __gt__(self, other: Number) -> Value:
        return self._compare(other, ">")

    def __ge__(self, other: Number) -> Value:
        return self._compare(other, ">=")

    def equals(self, other: Number) -> Value:
        return self._compare(other, "==")

    def where(self, condition: Value, otherwise: Number) -> Value:
        kept, other = self.spread(condition.lanes).beside(otherwise)
        return condition.emit("select", kept.raw, other.raw)

    def at_least(self, other: Number) -> Value:
        return self.where(self > other, other)

    def at_most(self, other: Number) -> Value:
        return self.where(self < other, other)

    def plus_product(self, left: Value, right: Number) -> Value:
        """`self + left * right`, rounded once where the CPU can."""
        left, right = left.spread(self.lanes).beside(right)
        total, kind = self.spread(left.lanes), left.raw.type
        name = f"llvm.fmuladd.{suffix(kind)}"
        return Value(self.code, self.code.call(name, kind, left.raw, right.raw, total.raw))

    def bits(self) -> Value:
        return self.convert("bitcast", I32)

    def from_bits(self) -> Value:
        return self.convert("bitcast", F32)

    def real(self) -> Value:
        return self.convert("sitofp", F32)


Number = Value | int | float


@dataclass(frozen=True)
class Pointer:
    """Reals of any stored type are read and written as float32, and lone integers as 64-bit."""

    code: Code
    raw: Any
    dtype: str

    def __add__(self, items: Value | int) -> Pointer:
        offset = self.code.value(items) * _ITEM_BYTES[self.dtype]
        return Pointer(self.code, self.code.builder.gep(self.raw, [offset.raw], source_etype=I8), self.dtype)

    def __getitem__(self, index: Value | int) -> Value:
        return (self + index).load()

    def __setitem__(self, index: Value | int, value: Number) -> None:
        (self + index).store(self.code.value(value))

    def viewed_as(self, dtype: str) -> Pointer:
        return Pointer(self.code, self.raw, dtype)

    def load(self, lanes: int | None = None, mask: Value | None = None) -> Value:
        """Lanes outside `mask` are not read, and come back as zero."""
        kind = shaped(_TYPES[self.dtype], lanes)
        if mask is None:
            raw = self.code.builder.load(self.raw, align=1, typ=kind)
        else:
            name, zeros = f"llvm.masked.load.{suffix(kind)}.p0", ir.Constant(kind, None)
            raw = self.code.call(name, kind, self.raw, I32(1), mask.raw, zeros)
        stored = Value(self.code, raw)
        if self.dtype == "bfloat16":
            return (stored.convert("zext", I32) << 16).from_bits()
        if self.dtype == "float16":
            return _from_half(stored)
        if self.dtype == "fp8":
            return from_fp8(stored) * FP8_SHORTFALL
        return stored.convert("sext", I64) if self.dtype == "int32" and not lanes else stored

    def store(self, value: Value, mask: Value | None = None) -> None:
        if self.dtype == "bfloat16":
            value = _to_bfloat(value)
        elif self.dtype == "float16":
            value = _to_half(value)
        elif self.dtype == "fp8":
            value = _to_fp8(value)
        elif self.dtype == "int32":
            value = value.convert("trunc", I32)
        if mask is None:
            self.code.builder.store(value.raw, self.raw, align=1)
        else:
            name = f"llvm.masked.store.{suffix(value.raw.type)}.p0"
            self.code.call(name, VOID, value.raw, self.raw, I32(1), mask.raw)

    def copy_item(self, source: Pointer) -> None:
        """Write one item of the same type here, bit for bit."""
        builder = self.code.builder
        builder.store(builder.load(source.raw, typ=_TYPES[self.dtype]), self.raw)

    def prefetch(self) -> None:
        """Ask for this cache line. An address outside any buffer is harmless."""
        self.code.call("llvm.prefetch.p0", VOID, self.raw, I32(0), I32(3), I32(1))


def magnitude(value: Value) -> Value:
    return (value.bits() & 0x7FFFFFFF).from_bits()


def _without_low_bits(bits: Value, count: int) -> Value:
    """Shift right, rounding to the nearest and ties to even."""
    return (bits + ((1 << count - 1) - 1) + ((bits >> count) & 1)) >> count


def _to_bfloat(value: Value) -> Value:
    return _without_low_bits(value.bits(), 16).where(value.equals(value), 0x7FC0).convert("trunc", I16)


def _from_half(stored: Value) -> Value:
    if stored.code.isa.converts_half:
        return stored.convert("bitcast", ir.HalfType()).convert("fpext", F32)
    bits = stored.convert("zext", I32)
    moved = (bits & 0x7FFF) << 13
    # The exponents' biases differ by 112; multiplying also handles subnormals.
    unsigned = (moved.from_bits() * 2.0**112).bits().where(moved < 0x7C00 << 13, moved | 0x7F800000)
    return (unsigned | ((bits >> 15) << 31)).from_bits()


def from_fp8(stored: Value) -> Value:
    """Too small by FP8_SHORTFALL, since its bits are read as a float16's. NaN is read as 480."""
    return _from_half((stored.convert("sext", I16) << 7) & ~0x4000)


def _to_fp8(value: Value) -> Value:
    size = magnitude(value).at_most(448.0)
    normal = _without_low_bits(size.bits(), 20) - (127 - 7 << 3)
    # Subnormals are 2**-9 apart, as float32 is at 2**14: so adding that rounds, and counts the steps.
    code = normal.where(size >= 2.0**-6, (size + 2.0**14).bits() & 15)
    return (code.where(value.equals(value), 0x7F) | ((value.bits() >> 31) << 7)).convert("trunc", I8)


def _to_half(value: Value) -> Value:
    if value.code.isa.converts_half:
        return value.convert("fptrunc", ir.HalfType()).convert("bitcast", I16)
    narrowed = _without_low_bits((magnitude(value) * 2.0**-112).bits(), 13).at_most(0x7C00)
    return (narrowed.where(value.equals(value), 0x7E00) | ((value.bits() >> 31) << 15)).convert("trunc", I16)
