"""The block types that no kernel reads, widened without loss. The decoders are as in `block_decoders.py`.

IQ1 to IQ3 store indices into a fixed grid of vectors. Here each weight gets a 4-bit code: the rank of its
number among the grid's, plus 8 if it is negated (or in IQ1, shifted down).
"""

from collections.abc import Callable
from functools import cache

import numpy as np

from .block_fields import real, split, spread
from .coded import Coded
from .tensor_reader import Numbers

_EACH_BYTE = 0x0101010101010101


@cache
def _grid(name: str) -> Numbers:
    """Each vector's ranks, as the bytes of one integer."""
    from gguf import quants

    block_type = getattr(quants, name)
    block_type.init_grid()
    ranks = np.searchsorted(block_type.grid_map, block_type.grid).astype(np.uint8)
    return np.asarray(ranks.view(f"<u{ranks.shape[-1]}").ravel())


def _vectors(name: str, indices: Numbers) -> Numbers:
    return np.asarray(_grid(name).take(indices).view(np.uint8).reshape(len(indices), -1))


def _wide(low: Numbers, high: Numbers) -> Numbers:
    return np.asarray(high.astype(np.uint16) << 8 | low)


def _pieces(words: Numbers, bits: int) -> Numbers:
    """The four lowest fields of each word."""
    fields = [(words >> at * bits).astype(np.uint8) for at in range(4)]
    return np.stack(fields, -1).reshape(len(words), -1) & (1 << bits) - 1


def _with_parity(signs: Numbers) -> Numbers:
    """From seven signs. The eighth makes the number of negative ones even."""
    return np.array([seven | seven.bit_count() % 2 << 7 for seven in range(128)], np.uint8).take(signs)


def _signed(name: str, indices: Numbers, signs: Numbers, scale: Numbers, groups: Numbers) -> Coded:
    codes = _vectors(name, indices) | spread(signs, 1, 1, 3)
    return Coded(codes, scale, scale_codes=2 * groups.astype(np.uint8) + 1)


def _iq2_xxs(blocks: Numbers) -> Coded:
    scale, groups = split(blocks, 2, 64)
    indices, words = (each.reshape(len(blocks), -1) for each in split(groups, 4, 4))
    words = words.view("<u4")
    return _signed("IQ2_XXS", indices, _with_parity(_pieces(words, 7)), real(scale) / 8, words >> 28)


def _iq2_xs(blocks: Numbers) -> Coded:
    scale, words, groups = split(blocks, 2, 64, 8)
    words = words.view("<u2")
    return _signed("IQ2_XS", words & 511, _with_parity(words >> 9), real(scale) / 8, spread(groups, 4, 1))


def _iq2_s(blocks: Numbers) -> Coded:
    scale, low, signs, high, groups = split(blocks, 2, 32, 32, 8, 8)
    return _signed("IQ2_S", _wide(low, spread(high, 2, 1)), signs, real(scale) / 8, spread(groups, 4, 1))


def _iq3_xxs(blocks: Numbers) -> Coded:
    scale, indices, words = split(blocks, 2, 64, 32)
    words = words.view("<u4")
    return _signed("IQ3_XXS", indices, _with_parity(_pieces(words, 7)), real(scale) / 4, words >> 28)


def _iq3_s(blocks: Numbers) -> Coded:
    scale, low, high, signs, groups = split(blocks, 2, 64, 8, 32, 4)
    return _signed("IQ3_S", _wide(low, spread(high, 1, 1)), signs, real(scale), spread(groups, 4, 1))


def _shifted(indices: Numbers, down: Numbers, scale: Numbers, groups: Numbers) -> Coded:
    """`down` has a bit for each vector."""
    codes = _vectors("IQ1_S", indices) | (down.astype(np.uint64) * (8 * _EACH_BYTE)).view(np.uint8)
    return Coded(codes, real(scale) / 8, scale_codes=2 * groups.astype(np.uint8) + 1)


def _iq1_s(blocks: Numbers) -> Coded:
    scale, low, words = split(blocks, 2, 32, 16)
    words = words.view("<u2")
    return _shifted(_wide(low, _pieces(words, 3)), (words >> 15).repeat(4, 1), scale, words >> 12 & 7)


def _iq1_m(blocks: Numbers) -> Coded:
    low, high, words = split(blocks, 32, 16, 8)
    high, words = spread(high, 4, 1), words.view("<u2")
    scale = (words >> 12) @ np.array([[1], [1 << 4], [1 << 8], [1 << 12]], np.uint16)  # a nibble in each word
    return _shifted(_wide(low, high & 7), high >> 3, scale, _pieces(words, 3))


def _less_one(values: Numbers, scale: Numbers) -> Coded:
    """For weights of `(value - 1) * scale`. That reaches 2 where int2 reaches -2, so both are negated."""
    if (groups := values.shape[1] // 32) < 8:
        return Coded(3 - values, -real(scale).repeat(groups, 1))
    return Coded(3 - values, -real(scale), scale_codes=np.ones((len(values), groups), np.uint8))


def _tq1_0(blocks: Numbers) -> Coded:
    """A byte is a fraction of 256, whose first digits in base 3 are the values."""
    *runs, scale = split(blocks, 32, 16, 4, 2)
    rests = [run * 3**digit for run, digits in zip(runs, (5, 5, 4), strict=True) for digit in range(digits)]
    fractions = np.hstack(rests)
    return _less_one((fractions > 85).view(np.uint8) + (fractions > 170), scale)


def _tq2_0(blocks: Numbers) -> Coded:
    values, scale = split(blocks, 64, 2)
    return _less_one(spread(values, 2, 32), scale)


def _q1_0(blocks: Numbers) -> Coded:
    scale, signs = split(blocks, 2, 16)
    return _less_one(spread(signs, 1, 1, 1), scale)


def _q2_0(blocks: Numbers) -> Coded:
    scale, values = split(blocks, 2, 16)
    return _less_one(spread(values, 2, 1), scale)


DECODERS: dict[str, Callable[[Numbers], Coded]] = {
    "IQ1_S": _iq1_s,
    "IQ1_M": _iq1_m,
    "IQ2_XXS": _iq2_xxs,
    "IQ2_XS": _iq2_xs,
    "IQ2_S": _iq2_s,
    "IQ3_XXS": _iq3_xxs,
    "IQ3_S": _iq3_s,
    "TQ1_0": _tq1_0,
    "TQ2_0": _tq2_0,
    "Q1_0": _q1_0,
    "Q2_0": _q2_0,
}
