"""GGUF's tensor types, and the format in which the kernels hold each without loss."""

from dataclasses import dataclass
from functools import partial

from ...kernels.layouts import QuantFormat

_NL = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_FP4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  # twice the values, so that they are whole

_by_32 = partial(QuantFormat, group=32, scale_dtype="float16")
_by_256 = partial(QuantFormat, scale_dtype="float16", scale_codes="int8", block=256)
MXFP4 = QuantFormat("int4", 32, "float32", table=_FP4, scale_codes="e8m0")
NVFP4 = QuantFormat("int4", 16, "float32", table=_FP4, scale_codes="e4m3")


@dataclass(frozen=True)
class BlockType:
    """A block is a run of one row."""

    name: str
    weights: int
    size_bytes: int
    quant: QuantFormat | None = None  # None for plain numbers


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
}
BY_NAME = {each.name: each for each in BLOCK_TYPES.values()}
