"""How the GPU holds quantised values (codes): as the base layout does, except for the block formats.

Their `data` is `[runs, bytes]`. A run is 32 columns, and has its first plane for every row, then its second.
So a tile reads whole cache lines of even a 1-bit plane, and no width of matrix needs padding to align them.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..layouts import GROUP_MULTIPLE, QuantFormat


def store_packed(data: Tensor, quant: QuantFormat, first_row: int, codes: Tensor) -> None:
    rows = slice(first_row, first_row + len(codes))
    if short := -codes.shape[1] % GROUP_MULTIPLE:
        codes = pad(codes, (0, short))
    if quant.family != "blocks":
        packed = codes if quant.bits == 8 else _plane(codes, quant.bits, 0, 1)
        data[rows, : packed.shape[1]].copy_(packed)
        return
    # Byte j of a word has the word's columns j, j + 4 and so on, so a shift and a mask give four neighbours.
    # With a table the nibbles are in order, since each one selects a byte of the result.
    apart = 1 if quant.table else 4
    planes = data.split([data.shape[1] * bits // quant.bits for bits in quant.planes], 1)
    for plane, bits, below in zip(planes, quant.planes, (0, quant.planes[0]), strict=False):
        target = plane.unflatten(1, (-1, GROUP_MULTIPLE * bits // 8)).transpose(0, 1)[rows]
        target.copy_(_plane(codes, bits, below, apart).view(target.shape))


def _plane(codes: Tensor, bits: int, below: int, apart: int) -> Tensor:
    """`bits` of each code, from above its lowest `below`. A byte's codes are `apart` columns from each other.

    It takes one field at a time, so that the temporaries together are no larger than `codes`.
    """
    fields = codes.unflatten(1, (-1, 8 // bits, apart)).unbind(2)
    plane = torch.zeros_like(fields[0], memory_format=torch.contiguous_format)
    for at, field in enumerate(fields):
        plane |= (field >> below).bitwise_and_((1 << bits) - 1).bitwise_left_shift_(at * bits)
    return plane.flatten(1)
