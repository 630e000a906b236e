"""Quantised matrices in plain torch, in the base layout: how weights are rounded, packed and read back.

A row's quantised values (codes) lie in order, the earliest in a byte's lowest bits. If a format has two
planes, the row has all of the first and then all of the second.
"""

from functools import reduce
from operator import or_

import torch
from torch import Tensor
from torch.nn.functional import pad

from .interface import Matrix
from .layouts import TRIED_STEPS, QuantFormat


def quantise(rows: Tensor, quant: QuantFormat) -> tuple[Tensor, Tensor]:
    """Quantised values and scales. A scale may be negative, so that the largest weight can use -8 or -128.

    Each is fitted by least squares, with each error weighted by its weight's magnitude: large weights matter
    more to a model's output.
    """
    count, columns = rows.shape
    size, zero = quant.group or columns, 1 << quant.bits - 1
    groups = pad(rows.float(), (0, -columns % size)).view(count, -1, size)
    magnitudes, (low, high) = groups.abs(), groups.aminmax(dim=-1, keepdim=True)
    inverse = high.where(high + low > 0, low).reciprocal()

    def rounded(ratios: Tensor) -> Tensor:
        return ratios.nan_to_num_(0).round_().clamp_(-zero, zero - 1)

    best, best_fit = torch.zeros_like(inverse), torch.zeros_like(inverse)
    for steps in TRIED_STEPS[quant.kind]:
        codes = rounded(groups * (inverse * -steps))
        weighted = codes * magnitudes
        along = (weighted * groups).sum(-1, keepdim=True)
        scale = (along / (weighted * codes).sum(-1, keepdim=True)).nan_to_num_(0)
        best, best_fit = scale.where(scale * along > best_fit, best), best_fit.maximum(scale * along)
    best = best.to(getattr(torch, quant.scale_dtype)).float()
    return (rounded(groups / best) + zero).flatten(1)[:, :columns].to(torch.uint8), best.squeeze(-1)


def packed(codes: Tensor, quant: QuantFormat, row_bytes: int) -> Tensor:
    codes, planes = pad(codes, (0, row_bytes * 8 // quant.bits - codes.shape[1])), []
    for bits in quant.planes:
        fields, codes = (codes & (1 << bits) - 1).view(len(codes), -1, 8 // bits), codes >> bits % 8
        planes.append(reduce(or_, (fields[..., at] << at * bits for at in range(8 // bits))))
    return torch.cat(planes, 1)


def _unpacked(data: Tensor, quant: QuantFormat) -> Tensor:
    if quant.bits == 8:
        return data
    planes = data.split([data.shape[1] * bits // quant.bits for bits in quant.planes], 1)
    low, *high = (
        torch.stack([plane >> at & (1 << bits) - 1 for at in range(0, 8, bits)], -1).flatten(1)
        for plane, bits in zip(planes, quant.planes, strict=True)
    )
    return low | high[0] << quant.planes[0] if high else low


def _multiplier(codes: Tensor, coding: str) -> Tensor:
    if coding == "e8m0":
        return torch.exp2(codes.float() - 127)
    return codes.view(torch.float8_e4m3fn if coding == "e4m3" else torch.int8).float()


def _by_group(matrix: Matrix, quant: QuantFormat, rows: slice | Tensor) -> tuple[Tensor, Tensor | None]:
    """Each group's scale and min."""
    scales, mins, scale_codes, min_codes = (
        None if part is None else part[rows]
        for part in (matrix.scales, matrix.mins, matrix.scale_codes, matrix.min_codes)
    )
    assert scales is not None
    if scale_codes is None:
        return scales, mins
    if quant.scale_codes == "nibbles":
        scale_codes, min_codes = scale_codes & 15, scale_codes >> 4

    def times(reals: Tensor, codes: Tensor) -> Tensor:
        by_block = _multiplier(codes, quant.scale_codes).view(*reals.shape, -1)
        return (by_block * reals.float()[..., None]).flatten(1)

    return times(scales, scale_codes), None if mins is None or min_codes is None else times(mins, min_codes)


def weights_of(matrix: Matrix, rows: slice | Tensor) -> Tensor:
    """Dequantise some rows, leaving the columns in their stored order."""
    if (quant := matrix.quant) is None:
        return matrix.data[rows]  # type: ignore[no-any-return]
    codes, (scales, mins) = _unpacked(matrix.data[rows], quant), _by_group(matrix, quant, rows)
    if quant.table:
        codes = torch.tensor(quant.table, dtype=torch.int8, device=codes.device)[codes.int()]
    weights = (codes.view(torch.float8_e4m3fn) if quant.kind == "fp8" else codes).float()
    size = quant.group or weights.shape[1]
    weights = pad(weights, (0, size * scales.shape[1] - weights.shape[1])).view(len(weights), -1, size)
    if quant.kind != "fp8" and not (quant.table or quant.has_mins):
        weights -= 1 << quant.bits - 1 if matrix.zeros is None else matrix.zeros[rows][..., None]
    weights.mul_(scales[..., None])
    return (weights if mins is None else weights.sub_(mins[..., None])).flatten(1)[:, : matrix.columns]
