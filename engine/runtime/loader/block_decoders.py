"""Each of GGUF's block types, translated without loss to its format in `BLOCK_TYPES`.

A decoder takes `[blocks, bytes]`, and gives parts that have a row for each block.
"""

from collections.abc import Callable

import numpy as np

from . import widening
from .block_fields import real, split, spread
from .coded import Coded
from .tensor_reader import Numbers


def _q8_0(blocks: Numbers) -> Coded:
    scale, signed = split(blocks, 2, 32)
    return Coded(signed ^ 128, real(scale))


def _q4_0(blocks: Numbers) -> Coded:
    scale, low = split(blocks, 2, 16)
    return Coded(spread(low, 4, 16), real(scale))


def _q4_1(blocks: Numbers) -> Coded:
    scale, offset, low = split(blocks, 2, 2, 16)
    return Coded(spread(low, 4, 16), real(scale), mins=-real(offset))


def _q5_0(blocks: Numbers) -> Coded:
    scale, high, low = split(blocks, 2, 4, 16)
    return Coded(spread(low, 4, 16) | spread(high, 1, 1, 4), real(scale))


def _q5_1(blocks: Numbers) -> Coded:
    scale, offset, high, low = split(blocks, 2, 2, 4, 16)
    return Coded(spread(low, 4, 16) | spread(high, 1, 1, 4), real(scale), mins=-real(offset))


def _q2_k(blocks: Numbers) -> Coded:
    groups, low, scale, least = split(blocks, 16, 64, 2, 2)
    return Coded(spread(low, 2, 32), real(scale), mins=real(least), scale_codes=groups)


def _q3_k(blocks: Numbers) -> Coded:
    high, low, groups_low, groups_high, scale = split(blocks, 32, 64, 8, 4, 2)
    groups = (spread(groups_low, 4, 8) | spread(groups_high, 2, 4, 4)) - 32
    return Coded(spread(low, 2, 32) | spread(high, 1, 32, 2), real(scale), scale_codes=groups)


def _with_six_bit_groups(codes: Numbers, scale: Numbers, least: Numbers, groups: Numbers) -> Coded:
    """Groups 0 to 3 have six bits of a byte each. The other two bits, above a nibble, are for 4 to 7."""
    scales, mins, nibbles = groups.view("<u4").T
    scale_codes, min_codes = (
        np.stack((word & 0x3F3F3F3F, word >> 2 & 0x30303030 | low & 0x0F0F0F0F), 1).view(np.uint8)
        for word, low in ((scales, nibbles), (mins, nibbles >> 4))
    )
    return Coded(codes, real(scale), None, real(least), scale_codes, min_codes)


def _q4_k(blocks: Numbers) -> Coded:
    *sides, low = split(blocks, 2, 2, 12, 128)
    return _with_six_bit_groups(spread(low, 4, 32), *sides)


def _q5_k(blocks: Numbers) -> Coded:
    *sides, high, low = split(blocks, 2, 2, 12, 32, 128)
    return _with_six_bit_groups(spread(low, 4, 32) | spread(high, 1, 32, 4), *sides)


def _q6_k(blocks: Numbers) -> Coded:
    low, high, groups, scale = split(blocks, 128, 64, 16, 2)
    return Coded(spread(low, 4, 64) | spread(high, 2, 32, 4), real(scale), scale_codes=groups)


def _iq4_xs(blocks: Numbers) -> Coded:
    scale, groups_high, groups_low, low = split(blocks, 2, 2, 4, 128)
    groups = (spread(groups_low, 4, 1) | spread(groups_high, 2, 1, 4)) - 32
    return Coded(spread(low, 4, 16), real(scale), scale_codes=groups)


def _mxfp4(blocks: Numbers) -> Coded:
    exponent, low = split(blocks, 1, 16)
    return Coded(spread(low, 4, 16), _no_scales(blocks), scale_codes=exponent)


def _nvfp4(blocks: Numbers) -> Coded:
    groups, low = split(blocks, 4, 32)
    groups &= 127
    groups[groups == 127] = 0  # which is how llama.cpp reads NaN
    return Coded(spread(low, 4, 8), _no_scales(blocks), scale_codes=groups)


def _no_scales(blocks: Numbers) -> Numbers:
    """FP4 has one for a whole row, which is not in the blocks."""
    return np.empty((len(blocks), 0), np.float32)


DECODERS: dict[str, Callable[[Numbers], Coded]] = {
    "Q8_0": _q8_0,
    "Q4_0": _q4_0,
    "Q4_1": _q4_1,
    "Q5_0": _q5_0,
    "Q5_1": _q5_1,
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": _q4_k,
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
    "IQ4_NL": _q4_0,
    "IQ4_XS": _iq4_xs,
    "MXFP4": _mxfp4,
    "NVFP4": _nvfp4,
    **widening.DECODERS,
}
