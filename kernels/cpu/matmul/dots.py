"""x86 dot products (VNNI, AVX-512 BF16): multiply the narrow numbers in a 32-bit lane, and add to its sum.

The integer ones are exact, so every instruction set gives the same sums.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir

from ..jit.isa import Isa
from ..jit.values import Value, shaped

# Assembly, since LLVM is free to regroup integer sums, and spills a tile's registers to do it.
# $0 is the new sum, $1 a spare register, $2 the quantised weights, $3 the inputs and $4 the old sum.
# The keys are `fused_dot` and the columns in a word.
_PRODUCTS = {
    (False, 2): "vpmaddwd $3, $2, $1; vpaddd $1, $4, $0",
    (False, 4): "vpmaddubsw $3, $2, $1; vpaddw $1, $4, $0",
    (True, 2): "vpdpwssd $3, $2, $0",
    (True, 4): "vpdpbusd $3, $2, $0",
}
_HALVES = "vpmaddwd $3, $4, $0"


class _BFloat(ir.Type):  # type: ignore[misc]
    """LLVM's `bfloat`, which llvmlite does not name."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, _BFloat)

    def __hash__(self) -> int:
        return hash(_BFloat)


def bfloat_pairs(total: Value, left: Value, right: Value) -> Value:
    return _by_register(_bfloat_pairs, total, left, right.spread(total.lanes))


def _bfloat_pairs(total: Value, left: Value, right: Value) -> Value:
    pairs = [side.emit("bitcast", ir.VectorType(_BFloat(), 32)).raw for side in (left, right)]
    name = "llvm.x86.avx512bf16.dpbf16ps.512"
    return Value(total.code, total.code.call(name, total.raw.type, total.raw, *pairs))


def split(words: Value, element: Any) -> Value:
    """The same bits, in lanes of another width."""
    return words.emit("bitcast", shaped(element, (words.lanes or 1) * words.element.width // element.width))


def add_products(total: Value, codes: Value, inputs: Value, per_word: int) -> Value:
    """A word holds two int16, or four bytes: unsigned in `codes` and signed in `inputs`.

    Without VNNI, the sum of bytes' products is kept as two int16, which `settled` adds up. That is room
    for 32 columns of 4-bit codes.
    """
    fused = total.code.isa.fused_dot
    operation = partial(_assembled, _PRODUCTS[fused, per_word])
    return _by_register(operation, total, codes, inputs.spread(total.lanes))


def sums_in_halves(isa: Isa, per_word: int) -> bool:
    return per_word == 4 and not isa.fused_dot


def settled(total: Value, per_word: int) -> Value:
    """What `add_products` has summed, as one int32 a lane."""
    if not sums_in_halves(total.code.isa, per_word):
        return total
    return _by_register(partial(_assembled, _HALVES), total, *[total.beside(0x10001)[1]] * 2)


def _assembled(lines: str, total: Value, codes: Value, inputs: Value) -> Value:
    vector, code = total.raw.type, total.code
    kind = ir.FunctionType(ir.LiteralStructType([vector] * 2), [vector] * 3)
    if code.isa.lanes == 8:  # or it would be encoded for AVX-512
        lines = lines.replace("vpdp", "{vex} vpdp")
    registers = "=v,=&v,v,v," + ("0" if code.isa.fused_dot else "v")  # VNNI adds in place
    both = code.builder.asm(kind, lines, registers, [codes.raw, inputs.raw, total.raw], side_effect=True)
    return Value(code, both).emit("extract_value", 0)


def _by_register(operation: Callable[..., Value], *operands: Value) -> Value:
    lanes = operands[0].code.isa.lanes
    parts = [
        operation(*(operand.shuffle(range(at, at + lanes)) for operand in operands))
        for at in range(0, operands[0].lanes or 0, lanes)
    ]
    while len(parts) > 1:
        lanes *= 2
        parts = [low.shuffle(range(lanes), high) for low, high in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]
