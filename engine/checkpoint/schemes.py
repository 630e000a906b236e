"""How a quantised checkpoint stores one matrix: which tensors, in what shapes."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from ...kernels.layouts import DTYPE_BYTES, QUANT_BITS, QuantFormat
from .block_types import BY_NAME, MXFP4, NVFP4
from .formats.interface import FLOAT_TYPES, StoredTensor

Tensors = Mapping[str, StoredTensor]
# The types and the shape that a tensor may have.
Expected = dict[str, tuple[tuple[str, ...], tuple[int, ...]]]

FLOATS = tuple(FLOAT_TYPES)
_WORDS = ("I32", "U32")
_NAMES = {  # of the codes, the scales, the zeros, and each column's group
    "plain": ("weight", "weight_scale", "weight_zero_point", "weight_g_idx"),
    "packed": ("weight_packed", "weight_scale", "weight_zero_point", "weight_g_idx"),
    "gptq": ("qweight", "scales", "qzeros", "g_idx"),
    "awq": ("qweight", "scales", "qzeros", "g_idx"),
    "gguf": ("weight", "scale", "", ""),
}


@dataclass(frozen=True)
class Scheme:
    """`plain` is a byte a code, signed. The others fill 32-bit words with unsigned codes, lowest bits first.

    - `packed`: `[rows, words]`. Its zeros are packed down the rows.
    - `gptq`: all transposed. Codes are packed along a row, and zeros down the rows.
    - `awq`: all transposed, and both are packed down the rows, in the order 0, 2, 4, 6, 1, 3, 5, 7.
    - `fp4` and `gguf`: see the subclasses.
    """

    packing: Literal["plain", "packed", "gptq", "awq", "fp4", "gguf"]
    kind: str
    group: int = 0  # columns that share a scale, or 0 for all
    block_rows: int = 1  # likewise
    has_zeros: bool = False
    reordered: bool = False
    zeros_less_one: bool = False
    scale_dtype: str = ""  # until the headers say, the model's own
    scale_name: str = ""  # where it is not the packing's usual

    @property
    def bits(self) -> int:
        return QUANT_BITS[self.kind]

    @property
    def transposed(self) -> bool:
        return self.packing in ("gptq", "awq")

    @property
    def names(self) -> tuple[str, str, str, str]:
        codes, scales, zeros, groups = _NAMES[self.packing]
        return codes, self.scale_name or scales, zeros, groups

    @property
    def label(self) -> str:
        """What a user calls it."""
        return self.kind

    def quant(self, columns: int, model_dtype: str) -> QuantFormat:
        group = self.group if self.group < columns else 0
        return QuantFormat(
            self.kind, group, self.scale_dtype or model_dtype, self.has_zeros, self.reordered and group > 0
        )

    def stored_bytes(self, rows: int, columns: int, model_dtype: str) -> int:
        scales = -(-columns // (self.group or columns)) * -(-rows // (self.block_rows or rows))
        scale_bits = 8 * DTYPE_BYTES[self.scale_dtype or model_dtype]
        zero_bits = self.bits * (self.has_zeros or self.transposed)
        return (rows * columns * self.bits + scales * (scale_bits + zero_bits)) // 8

    def as_stored(self, module: str, tensors: Tensors) -> "Scheme":
        """With what only the headers can say."""
        scheme = self
        if self.kind == "fp8" and f"{module}.weight_scale_inv" in tensors:  # which multiplies all the same
            scheme = replace(scheme, scale_name="weight_scale_inv")
        if not self.transposed:
            scheme = replace(scheme, reordered=f"{module}.weight_g_idx" in tensors)
        scales = tensors.get(f"{module}.{scheme.names[1]}")
        return replace(scheme, scale_dtype=FLOAT_TYPES.get(scales.dtype, "")) if scales else scheme

    def expected(self, module: str, rows: int, columns: int, tensors: Tensors) -> Expected:
        codes, scales, zeros, order = (f"{module}.{name}" for name in self.names)
        groups, blocks = -(-columns // (self.group or columns)), -(-rows // (self.block_rows or rows))

        def words(count: int) -> int:
            return -(-count * self.bits // 32)

        found: Expected = {
            codes: {
                "plain": (("F8_E4M3" if self.kind == "fp8" else "I8",), (rows, columns)),
                "packed": (_WORDS, (rows, words(columns))),
                "gptq": (_WORDS, (words(columns), rows)),
                "awq": (_WORDS, (columns, words(rows))),
            }[self.packing],
            scales: (FLOATS, (groups, rows) if self.transposed else (blocks, groups)),
        }
        if self.transposed:
            found[zeros] = (_WORDS, (groups, words(rows)))
        elif self.has_zeros or zeros in tensors:  # older files have them unpacked, or needlessly
            packed = zeros in tensors and tensors[zeros].dtype in _WORDS
            unpacked = (("F8_E4M3" if self.kind == "fp8" else "I8",), (blocks, groups))
            found[zeros] = (_WORDS, (words(rows), groups)) if packed else unpacked
        if self.reordered or order in tensors:
            found[order] = (_WORDS, (columns,))
        return found


@dataclass(frozen=True)
class Fp4Scheme(Scheme):
    """Two codes a byte, the earlier one low, and a byte of scale for each group.

    MXFP4 has groups of 32. NVFP4 has groups of 16, and a number that multiplies or divides the whole matrix.
    """

    codes_name: str = "weight_packed"
    factor_name: str = ""
    divides: bool = False

    @property
    def label(self) -> str:
        return "nvfp4" if self.factor_name else "mxfp4"

    @property
    def names(self) -> tuple[str, str, str, str]:
        return self.codes_name, "weight_scale", self.factor_name, ""

    def quant(self, columns: int, model_dtype: str) -> QuantFormat:
        return NVFP4 if self.factor_name else MXFP4

    def stored_bytes(self, rows: int, columns: int, model_dtype: str) -> int:
        return rows * (columns // 2 + columns // self.group)

    def as_stored(self, module: str, tensors: Tensors) -> Scheme:
        return self

    def expected(self, module: str, rows: int, columns: int, tensors: Tensors) -> Expected:
        codes, scales, factor, _ = (f"{module}.{name}" for name in self.names)
        found: Expected = {
            codes: (("U8",), (rows, -(-columns // 2))),
            scales: (("F8_E4M3" if self.factor_name else "U8",), (rows, -(-columns // self.group))),
        }
        if self.factor_name:
            found[factor] = (FLOATS, (1,))
        if unused := tensors.get(name := f"{module}.input_global_scale"):  # of the activations
            found[name] = (FLOATS, unused.shape)
        return found


MXFP4_SCHEME = Fp4Scheme("fp4", "int4", MXFP4.group)
COMPRESSED_NVFP4 = Fp4Scheme("fp4", "int4", NVFP4.group, factor_name="weight_global_scale", divides=True)
MODELOPT_NVFP4 = Fp4Scheme("fp4", "int4", NVFP4.group, codes_name="weight", factor_name="weight_scale_2")


@dataclass(frozen=True)
class GgufScheme(Scheme):
    """One tensor holds whole blocks. Beside NVFP4's there may be a factor for the whole matrix."""

    block_type: str = ""

    @property
    def label(self) -> str:
        return self.block_type

    def quant(self, columns: int, model_dtype: str) -> QuantFormat:
        quant = BY_NAME[self.block_type].quant
        assert quant
        return quant

    def stored_bytes(self, rows: int, columns: int, model_dtype: str) -> int:
        block = BY_NAME[self.block_type]
        return rows * columns // block.weights * block.size_bytes

    def expected(self, module: str, rows: int, columns: int, tensors: Tensors) -> Expected:
        found: Expected = {f"{module}.weight": ((self.block_type,), (rows, columns))}
        if self.block_type == "NVFP4" and f"{module}.scale" in tensors:
            found[f"{module}.scale"] = (FLOATS, (1,))
        return found


GGUF_SCHEMES = {
    name: GgufScheme("gguf", each.quant.kind, block_type=name) for name, each in BY_NAME.items() if each.quant
}
