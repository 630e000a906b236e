"""x86 dot products (VNNI, AVX-512 BF16): multiply the narrow numbers in a 32-bit lane, and add to its sum.

The integer ones are exact, so every instruction set gives the same sums.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from llvmlite import ir

from ..jit.isa import Isa
from ..jit.values import I8, I32, Value, shaped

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
# By the feature that it needs: a byte shuffle, and the bytes that it takes.
_SHUFFLES = {
    "avx512bw": ("llvm.x86.avx512.pshuf.b.512", 64),
    "avx2": ("llvm.x86.avx2.pshuf.b", 32),
    "neon": ("llvm.aarch64.neon.tbl1.v16i8", 16),
}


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


def products_that_fit(isa: Isa, per_word: int, largest_code: int) -> int:
    """How many words `add_products` can take before the sum must be `settled`."""
    return 0x7FFF // (2 * 127 * largest_code) if sums_in_halves(isa, per_word) else 1 << 8


def looked_up(codes: Value, table: Sequence[int]) -> Value:
    """Each byte, which is below 16, becomes its entry of the table."""
    code, indices = codes.code, split(codes, I8)
    name, lanes = next((_SHUFFLES[each] for each in _SHUFFLES if each in code.isa.features), ("", 0))
    if not name:
        result = indices
        for index, value in enumerate(table):
            result = indices.beside(value)[1].where(indices.equals(index), result)
        return split(result, I32)
    kind = shaped(I8, lanes)
    entries = ir.Constant(kind, [*table] * (lanes // len(table)))
    found = _by_register(
        lambda part: Value(code, code.call(name, kind, entries, part.raw)), indices, lanes=lanes
    )
    return split(found, I32)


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


def _by_register(operation: Callable[..., Value], *operands: Value, lanes: int = 0) -> Value:
    lanes = lanes or operands[0].code.isa.lanes
    parts = [
        operation(*(operand.shuffle(range(at, at + lanes)) for operand in operands))
        for at in range(0, operands[0].lanes or 0, lanes)
    ]
    while len(parts) > 1:
        lanes *= 2
        parts = [low.shuffle(range(lanes), high) for low, high in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]
