"""GGUF's tensor types, and the format in which the kernels hold each without loss."""

from dataclasses import dataclass
from functools import partial

from ...kernels.layouts import DTYPE_BYTES, QuantFormat
from ..errors import Unsupported

_NL = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_FP4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  # twice the values, so that they are whole

_by_32 = partial(QuantFormat, group=32, scale_dtype="float16")
_by_256 = partial(QuantFormat, scale_dtype="float16", scale_codes="int8", block=256)
MXFP4 = QuantFormat("int4", 32, "float32", table=_FP4, scale_codes="e8m0")
NVFP4 = QuantFormat("int4", 16, "float32", table=_FP4, scale_codes="e4m3")


def _grid_format(group: int, plain: tuple[int, ...], flagged: tuple[int, ...] = ()) -> QuantFormat:
    """Codes from 8 on are the `flagged` values, by default the negatives."""
    padding = (0,) * (8 - len(plain))
    table = (*plain, *padding, *(flagged or (-value for value in plain)), *padding)
    # The scale is the stored one divided by up to 8, which may underflow float16.
    return _by_256("int4", group, scale_dtype="float32", table=table)


_iq1 = partial(_grid_format, plain=(-7, 1, 9), flagged=(-9, -1, 7))
_iq2 = partial(_grid_format, plain=(8, 25, 43))


@dataclass(frozen=True)
class BlockType:
    """A block is a run of one row."""

    name: str
    weights: int
    size_bytes: int
    quant: QuantFormat | None = None  # None for plain numbers
    widened: bool = False  # whether `quant` has more bits, because no kernel reads the type's own

    def held_bytes(self, rows: int, columns: int) -> int:
        """Without a backend's padding."""
        if not self.quant:
            return rows * columns * self.size_bytes
        sides = sum(count * DTYPE_BYTES[kind] for count, kind in self.quant.row_parts(columns).values())
        return rows * (columns * self.quant.bits // 8 + sides)


BLOCK_TYPES = {  # by their ids in a file
    0: BlockType("F32", 1, 4),
    1: BlockType("F16", 1, 2),
    30: BlockType("BF16", 1, 2),
    8: BlockType("Q8_0", 32, 34, _by_32("int8")),
    2: BlockType("Q4_0", 32, 18, _by_32("int4")),
    3: BlockType("Q4_1", 32, 20, _by_32("int4", has_mins=True)),
    6: BlockType("Q5_0", 32, 22, _by_32("int5")),
    7: BlockType("Q5_1", 32, 24, _by_32("int5", has_mins=True)),
    10: BlockType("Q2_K", 256, 84, _by_256("int2", 16, has_mins=True, scale_codes="nibbles")),
    11: BlockType("Q3_K", 256, 110, _by_256("int3", 16)),
    12: BlockType("Q4_K", 256, 144, _by_256("int4", 32, has_mins=True)),
    13: BlockType("Q5_K", 256, 176, _by_256("int5", 32, has_mins=True)),
    14: BlockType("Q6_K", 256, 210, _by_256("int6", 16)),
    20: BlockType("IQ4_NL", 32, 18, _by_32("int4", table=_NL)),
    23: BlockType("IQ4_XS", 256, 136, _by_256("int4", 32, table=_NL)),
    39: BlockType("MXFP4", 32, 17, MXFP4),
    40: BlockType("NVFP4", 64, 36, NVFP4),
    19: BlockType("IQ1_S", 256, 50, _iq1(32), widened=True),
    29: BlockType("IQ1_M", 256, 56, _iq1(16), widened=True),
    16: BlockType("IQ2_XXS", 256, 66, _iq2(32), widened=True),
    17: BlockType("IQ2_XS", 256, 74, _iq2(16), widened=True),
    22: BlockType("IQ2_S", 256, 82, _iq2(16), widened=True),
    18: BlockType("IQ3_XXS", 256, 98, _grid_format(32, (*range(4, 53, 8), 62)), widened=True),
    21: BlockType("IQ3_S", 256, 110, _grid_format(32, (*range(1, 16, 2),)), widened=True),
    34: BlockType("TQ1_0", 256, 54, _by_256("int2", 32), widened=True),
    35: BlockType("TQ2_0", 256, 66, _by_256("int2", 32), widened=True),
    41: BlockType("Q1_0", 128, 18, _by_32("int2"), widened=True),
    42: BlockType("Q2_0", 64, 18, _by_32("int2"), widened=True),
}
BY_NAME = {each.name: each for each in BLOCK_TYPES.values()}

_WITHDRAWN = {5: "Q4_3", 31: "Q4_0_4_4", 32: "Q4_0_4_8", 33: "Q4_0_8_8"}
_WITHDRAWN |= {36: "IQ4_NL_4_4", 37: "IQ4_NL_4_8", 38: "IQ4_NL_8_8"}
_UNREAD = {9: "Q8_1", 15: "Q8_K", 24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64", 43: "F8_E4M3"}
_IK_LLAMA_IDS = range(133, 400)


def unknown_type(tensor: str, type_id: int) -> Unsupported:
    """For an id that is not in BLOCK_TYPES. `tensor` begins the sentence."""
    fix = "Use another quantisation of the model, such as Q4_K_M."
    if type_id == 4:
        found = "4: the withdrawn Q4_2, or MXFP4 as Ollama wrote it in August 2025"
        fix = "Download the model again; for Ollama, run `ollama pull`."
    elif type_id in _WITHDRAWN:
        found = f"{_WITHDRAWN[type_id]}, which llama.cpp has withdrawn"
    elif type_id in _UNREAD:
        found = f"{_UNREAD[type_id]}, which snugllm does not read"
    elif type_id in _IK_LLAMA_IDS:
        found = f"{type_id}, which only ik_llama.cpp reads"
    else:
        found = f"{type_id}, which snugllm does not know"
    return Unsupported(f"{tensor} has the tensor type {found}.", fix)
