"""Quantised matrices in plain torch, in the base layout: how weights are rounded, packed and read back.

A row's quantised values (codes) lie in order; with 4 bits, the earlier of two is in the byte's low half.
"""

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
    codes = pad(codes, (0, row_bytes * 8 // quant.bits - codes.shape[1]))
    return codes if quant.bits == 8 else codes[:, 0::2] | codes[:, 1::2] << 4


def weights_of(matrix: Matrix, rows: slice | Tensor) -> Tensor:
    """Dequantise some rows, leaving the columns in their stored order."""
    codes, quant = matrix.data[rows], matrix.quant
    if quant is None or matrix.scales is None:
        return codes  # type: ignore[no-any-return]
    if quant.bits == 4:
        codes = torch.stack((codes & 15, codes >> 4), -1).flatten(1)
    weights = (codes.view(torch.float8_e4m3fn) if quant.kind == "fp8" else codes).float()
    size = quant.group or weights.shape[1]
    weights = pad(weights, (0, -weights.shape[1] % size)).view(len(weights), -1, size)
    if quant.kind != "fp8":
        weights -= 1 << quant.bits - 1 if matrix.zeros is None else matrix.zeros[rows][..., None]
    return weights.mul_(matrix.scales[rows][..., None]).flatten(1)[:, : matrix.columns]
