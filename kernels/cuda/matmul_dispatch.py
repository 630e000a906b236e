"""Each kind of matmul as calls to cuBLAS, launches of Triton kernels, or both."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..expert_cache import SLOT_ALIGNMENT
from ..gpu import Gpu
from ..interface import Activation, Matrix, Routes
from ..layouts import GROUP_MULTIPLE, TRIED_STEPS
from . import matmul, quantise
from .dequantise_blocks import block_constants
from .tiles import (
    ROW_BLOCK,
    blocks,
    expert_lanes,
    matmul_splits,
    matmul_tile,
    power_of_two,
)
from .tuning import Tuning

# From this many tokens, dequantising the weights for cuBLAS costs less than its faster matmul saves.
UNPACKED_TOKENS = 512
_UNPACK_ROWS, _UNPACK_COLUMNS = 8, 256
_QUANTISED_WEIGHTS = 2048


class Gate(NamedTuple):
    """What a matmul does with its results, besides storing them."""

    activation: Activation
    out: Tensor


class Matmuls:
    def __init__(self, gpu: Gpu, launch: Callable[..., None], arrivals: Tensor, tuning: Tuning) -> None:
        """`arrivals` has `most_split_tiles` counters, which are 0 between launches."""
        self._gpu, self._launch, self._arrivals = gpu, launch, arrivals
        self._tuning = tuning

    def linear(self, x: Tensor, weight: Matrix, scratch: Tensor, out: Tensor) -> None:
        if weight.bias is not None and out.dtype != x.dtype:  # a router's logits, which addmm cannot widen
            self.fused(x, weight, None, scratch, out)
        elif weight.quant is None:
            _cublas(x, weight.data, weight.bias, out.narrow(1, weight.first_output, weight.rows))
        elif weight.order is not None:
            self._reordered(x, weight, scratch, out)
        elif len(x) >= UNPACKED_TOKENS:
            self._unpacked(x, weight, scratch, out)
        else:
            self.fused(x, weight, None, scratch, out)

    def gated(
        self, x: Tensor, weight: Matrix, routes: Routes | None, scratch: Tensor, out: Tensor, gate: Gate
    ) -> None:
        if weight.order is not None and routes is None:
            self._reordered(x, weight, scratch, out, gate)
        else:
            self.fused(x, weight, routes, scratch, out, gate=gate)

    def by_head(self, x: Tensor, stack: Matrix, out: Tensor) -> None:
        heads = len(stack.data)
        parts = out.narrow(1, stack.first_output, heads * stack.rows).unflatten(1, (heads, -1))
        # cuBLAS takes these strides as they are, so nothing is copied.
        torch.bmm(x.unflatten(1, (heads, -1)).transpose(0, 1), stack.data.mT, out=parts.transpose(0, 1))

    def fused(
        self,
        x: Tensor,
        weight: Matrix,
        routes: Routes | None,
        scratch: Tensor,
        out: Tensor,
        ordered: Tensor | None = None,
        gate: Gate | None = None,
    ) -> None:
        count, width = out.shape
        experts = len(routes.starts) - 1 if routes else 1
        as_read = weight if ordered is None else replace(weight, order=None)
        tile = matmul_tile(self._gpu.capability, as_read, count // experts, wide=x.dtype == torch.float32)
        variation = self._tuning.for_matmul(weight.rows, weight.columns, weight.quant, count // experts, tile)
        # Four warps would make a wgmma, which `matmul_tile` avoids.
        tile = variation.of_matmul(tile, may_add_warps=self._gpu.capability[0] != 9 or not weight.quant)
        # An expert's last tile may be nearly empty, but each tile has a pair.
        tiles = min(count, blocks(count, tile.tokens) + experts - 1)
        room = len(scratch) // (4 * count * weight.rows)
        splits = matmul_splits(
            int(self._gpu.processors * variation.splits), tiles, weight.rows, weight.columns, room
        )
        partials, place = scratch.view(torch.float32), (width, weight.first_output)
        self._launch(
            matmul.multiply,
            (tiles, blocks(weight.rows, tile.rows), splits),
            *(x, *_held(weight), weight.order, ordered, weight.bias),
            *((routes.pairs, routes.starts, routes.slots) if routes else (None, None, None)),
            weight.data.stride(0) * weight.data.itemsize // SLOT_ALIGNMENT,
            *(experts, count // len(x), partials, self._arrivals, out, count, *place),
            *((gate.out, width // 2) if gate else (None, None)),
            **_format(weight, x.dtype),
            **({"ACTIVATION": gate.activation, "HALVES": weight.halves(width // 2)} if gate else {}),
            ROWS=tile.rows,
            COLUMNS=tile.columns,
            TOKENS=tile.tokens,
            EXPERTS=expert_lanes(experts),
            num_warps=tile.warps,
            num_stages=tile.stages,
            maxnreg=255 if gate and not weight.quant else None,  # or ptxas spills on sm_120, to keep to 48
        )

    def quantise(self, rows: Tensor, weight: Matrix, first_row: int) -> None:
        quant = weight.quant
        assert quant is not None
        size = quant.group or weight.columns
        groups = max(1, _QUANTISED_WEIGHTS // power_of_two(size, GROUP_MULTIPLE))
        self._launch(
            quantise.quantise,
            (blocks(len(rows) * quant.groups(weight.columns), groups),),
            *(rows, len(rows), weight.data, weight.scales, weight.rows, weight.columns, weight.data.shape[1]),
            *(first_row, size),
            BITS=quant.bits,
            STEPS=TRIED_STEPS[quant.kind],
            GROUPS=groups,
            BLOCK=power_of_two(size, GROUP_MULTIPLE),
            num_warps=8,
        )

    def unpack(self, weight: Matrix, ids: Tensor | None, first_row: int, gain: float, out: Tensor) -> None:
        self._launch(
            matmul.unpack,
            (blocks(len(out), _UNPACK_ROWS), blocks(weight.columns, _UNPACK_COLUMNS)),
            *(*_held(weight), ids, first_row, gain, out, len(out)),
            **_format(weight, torch.float32),
            ROWS=_UNPACK_ROWS,
            COLUMNS=_UNPACK_COLUMNS,
        )

    def _unpacked(self, x: Tensor, weight: Matrix, scratch: Tensor, out: Tensor) -> None:
        room = _rows_in(scratch, x)
        for first in range(0, weight.rows, len(room)):
            tile = room[: weight.rows - first]
            self.unpack(weight, None, first, 1.0, tile)
            bias = None if weight.bias is None else weight.bias[first : first + len(tile)]
            _cublas(x, tile, bias, out.narrow(1, weight.first_output + first, len(tile)))

    def _reordered(
        self, x: Tensor, weight: Matrix, scratch: Tensor, out: Tensor, gate: Gate | None = None
    ) -> None:
        """The inputs are put in order once, since every program of the matmul reads them."""
        half = len(scratch) // 512 * 256
        room = _rows_in(scratch[half : 2 * half], x)
        if len(x) == 1:  # so few that each program can do it for itself, which saves a launch
            self.fused(x, weight, None, scratch[:half], out, room, gate)
            return
        for first in range(0, len(x), len(room)):
            chunk, ordered = slice(first, first + len(room)), room[: len(x) - first]
            grid = (len(ordered), blocks(weight.columns, ROW_BLOCK))
            arguments = (x[chunk], weight.order, ordered, weight.columns)
            self._launch(matmul.reorder, grid, *arguments, BLOCK=ROW_BLOCK)
            self.fused(ordered, replace(weight, order=None), None, scratch[:half], out[chunk])


def _cublas(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    if bias is not None:
        torch.addmm(bias, x, weight.T, out=out)
    elif out.dtype == x.dtype:
        torch.mm(x, weight.T, out=out)
    else:  # logits: in 16 bits, the likeliest tokens would often tie
        torch.mm(x, weight.T, out_dtype=out.dtype, out=out)


def _rows_in(scratch: Tensor, like: Tensor) -> Tensor:
    """`scratch` as a power of two of rows, so that each chunk fills whole tiles and is aligned."""
    numbers, width = scratch.view(like.dtype), like.shape[1]
    rows = 1 << (len(numbers) // width).bit_length() - 1
    return numbers[: rows * width].view(rows, width)


def _held(weight: Matrix) -> tuple[object, ...]:
    sides = (weight.scales, weight.zeros, weight.mins, weight.scale_codes, weight.min_codes)
    return weight.data, *sides, weight.rows, weight.columns, weight.data.shape[-1]


def _format(weight: Matrix, dtype: torch.dtype) -> dict[str, str | int]:
    quant = weight.quant
    kind, group = (quant.family, quant.group) if quant else ("float", 0)
    plain: dict[str, str | int] = {
        "BITS": 0,
        "TABLE": 0,
        "UNIT": 0,
        "SCALE_CODES": "",
        "SCALE_COLUMNS": group,
    }
    return {
        "KIND": kind,
        "GROUP": group,
        **(block_constants(quant, dtype) if quant and kind == "blocks" else plain),
    }
