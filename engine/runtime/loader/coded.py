"""Quantised rows in the one form that backends are given, and the numbers that they stand for."""

from functools import cache
from typing import NamedTuple

import numpy as np

from ....kernels.layouts import QuantFormat
from .tensor_reader import Numbers


class Coded(NamedTuple):
    """Some rows, as `Backend.store_codes` takes them. `QuantFormat` says what each part means."""

    codes: Numbers
    scales: Numbers
    zeros: Numbers | None = None
    mins: Numbers | None = None
    scale_codes: Numbers | None = None
    min_codes: Numbers | None = None


def dequantised(coded: Coded, quant: QuantFormat) -> Numbers:
    codes, scales, zeros, mins, scale_codes, min_codes = coded
    (rows, columns), size = codes.shape, quant.group or codes.shape[1]
    if quant.scale_codes == "nibbles" and scale_codes is not None:
        scale_codes, min_codes = scale_codes & 15, scale_codes >> 4
    if short := -columns % size:
        codes = np.pad(codes, ((0, 0), (0, short)))
    if quant.table or quant.kind == "fp8":
        values = (np.array(quant.table, np.float32) if quant.table else _byte_values("e4m3")).take(codes)
    else:
        values = codes.astype(np.float32)
    groups = values.reshape(rows, -1, size)
    if not (quant.table or quant.kind == "fp8" or quant.has_mins):
        groups -= 1 << quant.bits - 1 if zeros is None else zeros[..., None]
    groups *= _by_group(scales, scale_codes, quant)
    if mins is not None:
        groups -= _by_group(mins, min_codes, quant)
    return np.asarray(groups.reshape(rows, -1)[:, :columns])


def _by_group(reals: Numbers, codes: Numbers | None, quant: QuantFormat) -> Numbers:
    if codes is None:
        return reals[..., None]
    factors = _byte_values(quant.scale_codes).take(codes).reshape(*reals.shape, -1)
    return np.asarray(factors * reals[..., None]).reshape(len(reals), -1, 1)


@cache
def _byte_values(coding: str) -> Numbers:
    """What each byte means. e4m3 has a bias of 7, no infinities, and NaN only where seven bits are set."""
    bits = np.arange(256)
    exponent, mantissa = bits >> 3 & 15, bits & 7
    if coding == "e8m0":
        values = np.where(bits < 255, 2.0 ** (bits - 127), np.nan)
    elif coding == "e4m3":
        values = np.where(exponent > 0, (8 + mantissa) * 2.0 ** (exponent - 10), mantissa * 2.0**-9)
        values = np.where(bits & 127 == 127, np.nan, values) * np.where(bits < 128, 1, -1)
    else:
        values = bits.astype(np.int8)
    return values.astype(np.float32)
