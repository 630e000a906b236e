"""Matmuls that cuBLAS cannot do: by quantised weights, and the grouped matmul of MoE."""

import triton
import triton.language as tl

from ..expert_cache import SLOT_ALIGNMENT
from .dequantise import load_weights
from .dequantise_blocks import dealt, load_block_weights, load_int4_weights
from .rowwise import modulated

_LINE_BITS = tl.constexpr(8 * SLOT_ALIGNMENT)
_GATHERED = tl.constexpr(2048)


@triton.jit
def _expert_tile(
    starts: tl.tensor, experts: tl.tensor, tile: tl.tensor, TOKENS: tl.constexpr, EXPERTS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The expert, and the span of sorted pairs. With tiles of 16 and experts that have 20, 0 and 3 pairs,
    tiles 0 and 1 are the first's, tile 2 is the last's, and the spans of later ones are empty.
    """
    each = tl.arange(0, EXPERTS)
    begins, ends = tl.load(starts + each, each < experts, 0), tl.load(starts + each + 1, each < experts, 0)
    tiles = tl.cdiv(ends - begins, TOKENS)
    passed = tl.cumsum(tiles, 0) <= tile
    expert = tl.minimum(tl.sum(passed.to(tl.int32)), experts)
    first = tl.load(starts + expert) + (tile - tl.sum(tl.where(passed, tiles, 0))) * TOKENS
    return expert, first, tl.load(starts + tl.minimum(expert + 1, experts))


@triton.jit
def _put_in_order(
    x: tl.tensor, order: tl.tensor, ordered: tl.tensor, first: tl.tensor, end: tl.tensor
) -> None:
    """Every program of a split writes the same numbers, so none waits for another."""
    for start in range(first, end, _GATHERED):
        column = start + tl.arange(0, _GATHERED)
        tl.store(ordered + column, tl.load(x + tl.load(order + column, column < end, 0)), column < end)
    tl.debug_barrier()


@triton.jit
def is_last(arrivals: tl.tensor) -> tl.tensor:
    """Whether the tile's other splits have all been stored. If so, its counter is 0 again."""
    counter = arrivals + tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    tl.debug_barrier()  # one thread counts, and so releases, the stores of all
    last = tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") == tl.num_programs(2) - 1
    tl.store(counter, 0, last)
    return last


@triton.jit
def _sum_of_splits(partials: tl.tensor, size: tl.tensor, at: tl.tensor, written: tl.tensor) -> tl.tensor:
    """In a fixed order, whichever program does it. Other multiprocessors wrote them, so L1 is passed by."""
    AT_ONCE: tl.constexpr = 4 if at.shape[1] <= 16 else 1  # a long tile has no registers for more
    sums, splits = tl.zeros(at.shape, tl.float32), tl.num_programs(2)
    for start in range(0, splits, AT_ONCE):
        for ahead in tl.static_range(AT_ONCE):
            split = start + ahead
            sums += tl.load(
                partials + split * size + at, written & (split < splits), 0.0, cache_modifier=".cg"
            )
    return sums


@triton.jit(do_not_specialize=["count", "slot_lines", "experts", "sharing"])
def multiply(
    x: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    mins: tl.tensor,
    scale_codes: tl.tensor,
    min_codes: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    stride: tl.tensor,
    order: tl.tensor,
    ordered: tl.tensor,
    bias: tl.tensor,
    pairs: tl.tensor,
    starts: tl.tensor,
    slots: tl.tensor,
    slot_lines: tl.tensor,
    experts: tl.tensor,
    sharing: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    out_width: tl.tensor,
    first_output: tl.tensor,
    gated: tl.tensor,
    gated_width: tl.tensor,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TOKENS: tl.constexpr,
    EXPERTS: tl.constexpr,
    BITS: tl.constexpr,
    TABLE: tl.constexpr,
    UNIT: tl.constexpr,
    SCALE_CODES: tl.constexpr,
    SCALE_COLUMNS: tl.constexpr,
    ACTIVATION: tl.constexpr = "",
    HALVES: tl.constexpr = "",
) -> None:
    """A program takes a tile of the `count` results, `ROWS` of the weight, and one split of its columns.

    With `pairs`, the weight is a stack, and `sharing` results in a row have the same input. With `slots`
    too, it is in an expert cache, whose slots are `slot_lines` times `SLOT_ALIGNMENT` bytes apart.
    With `ordered`, there is one token, whose inputs are first copied there in the weight's `order`.
    With `gated`, there is one token, so a tile has one result: gates and then ups. A program also gates those
    that it finishes. If the weight gives "both" `HALVES`, half of its rows are gates and half are their ups.
    The weights are the left operand, which tensor cores take from registers on every GPU.
    """
    tile, split, splits = tl.program_id(0), tl.program_id(2), tl.num_programs(2)
    if pairs is None:
        result = tile * TOKENS + tl.arange(0, TOKENS)
        live, source = result < count, result
    else:
        expert, first, end = _expert_tile(starts, experts, tile, TOKENS, EXPERTS)
        if first >= end:
            return
        live = first + tl.arange(0, TOKENS) < end
        result = tl.load(pairs + first + tl.arange(0, TOKENS), live, 0)
        source, skipped = result // sharing, expert.to(tl.int64) * rows
        if bias is not None:
            bias += skipped
        if slots is None:
            data += (expert.to(tl.int64) * tl.cdiv(columns, 32) if KIND == "blocks" else skipped) * stride
            by_group = skipped * tl.cdiv(columns, GROUP) if GROUP != 0 else skipped
            by_scale = skipped * tl.cdiv(columns, SCALE_COLUMNS) if SCALE_COLUMNS != 0 else skipped
        else:
            lines = tl.load(slots + expert).to(tl.int64) * slot_lines
            data += lines * (_LINE_BITS // data.dtype.element_ty.primitive_bitwidth)
            by_group = lines * (_LINE_BITS // 8)
            if scales is not None:
                by_scale = lines * (_LINE_BITS // scales.dtype.element_ty.primitive_bitwidth)
        if scales is not None:
            scales += by_scale
        if mins is not None:
            mins += by_scale
        if zeros is not None:
            zeros += by_group
        if scale_codes is not None:
            scale_codes += by_group
        if min_codes is not None:
            min_codes += by_group
        if order is not None:
            order += expert * columns

    steps = tl.cdiv(columns, COLUMNS)
    first_step, end_step = split * steps // splits, (split + 1) * steps // splits
    if ordered is not None:
        _put_in_order(x, order, ordered, first_step * COLUMNS, tl.minimum(end_step * COLUMNS, columns))
        x = ordered
    GATES: tl.constexpr = ROWS // 2 if HALVES == "both" else ROWS
    if HALVES == "both":
        row = tl.program_id(1) * GATES + tl.arange(0, ROWS) % GATES
        real, row = row < gated_width, row + tl.arange(0, ROWS) // GATES * gated_width
    else:
        row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
        real = row < rows
    inputs = x + source.to(tl.int64)[None, :] * columns
    sums = tl.zeros((ROWS, TOKENS), tl.float32)
    for step in range(first_step, end_step):
        if KIND == "blocks":
            weights = load_block_weights(
                data, scales, mins, scale_codes, min_codes, rows, columns, row, real, step,
                GROUP, BITS, TABLE, UNIT, SCALE_CODES, SCALE_COLUMNS, COLUMNS, x.dtype.element_ty,
            )  # fmt: skip
            # Triton deals by the narrowest type that was loaded. A wrong guess is slow, but not wrong.
            weights, column = dealt(weights, 4 if scale_codes is None else 8)
        elif KIND == "int4" and x.dtype.element_ty != tl.float32:
            weights = load_int4_weights(
                data, scales if GROUP != 0 else None, zeros, rows, columns, stride, row, real, step,
                GROUP, COLUMNS, x.dtype.element_ty,
            )  # fmt: skip
            weights, column = dealt(weights, 4 if zeros is None else 8)
        else:  # a whole row's scale waits until the end
            weights = load_weights(
                data, scales if GROUP != 0 else None, zeros, rows, columns, stride, row, real, step,
                KIND, GROUP, COLUMNS, x.dtype.element_ty,
            )  # fmt: skip
            column = tl.arange(0, COLUMNS)
        column = step * COLUMNS + column[:, None]
        inside = column < columns
        if order is not None and ordered is None:
            column = tl.load(order + column, inside, 0)
        sums = tl.dot(weights, tl.load(inputs + column, inside & live[None, :], 0.0), sums, "ieee")

    if scales is not None and GROUP == 0:
        sums *= tl.load(scales + row, real, 0.0).to(tl.float32)[:, None]
    if bias is not None:
        sums += tl.where(split == 0, tl.load(bias + row, real, 0.0).to(tl.float32), 0.0)[:, None]
    written = real[:, None] & live[None, :]
    if splits > 1:
        at = result[None, :] * rows + row[:, None]  # in 32 bits, which saves registers
        tl.store(partials + split * count * rows + at, sums, written)
        if not is_last(arrivals):
            return
        sums = _sum_of_splits(partials, count * rows, at, written)
    tl.store(out + result.to(tl.int64)[None, :] * out_width + first_output + row[:, None], sums, written)
    if gated is not None:
        tl.debug_barrier()  # other threads stored them
        lone = 0 if pairs is None else tl.load(pairs + first)
        channel = tl.program_id(1) * GATES + tl.arange(0, GATES)
        gates, kept = out + lone * out_width + channel, channel < gated_width
        gate, up = tl.load(gates, kept, 0.0), tl.load(gates + gated_width, kept, 0.0)
        product = modulated(up.to(tl.float32), gate.to(tl.float32), ACTIVATION)
        tl.store(gated + lone * gated_width + channel, product, kept)


@triton.jit(do_not_specialize=["first_row", "count"])
def unpack(
    data: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    mins: tl.tensor,
    scale_codes: tl.tensor,
    min_codes: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    stride: tl.tensor,
    ids: tl.tensor,
    first_row: tl.tensor,
    gain: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BITS: tl.constexpr,
    TABLE: tl.constexpr,
    UNIT: tl.constexpr,
    SCALE_CODES: tl.constexpr,
    SCALE_COLUMNS: tl.constexpr,
) -> None:
    """Dequantise `count` rows of a matrix: those in `ids`, or else those from `first_row` on."""
    result, step = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    real = result < count
    row = first_row + result if ids is None else tl.load(ids + result, real, 0)
    if KIND == "blocks":
        weights = load_block_weights(
            data, scales, mins, scale_codes, min_codes, rows, columns, row, real, step,
            GROUP, BITS, TABLE, UNIT, SCALE_CODES, SCALE_COLUMNS, COLUMNS, tl.float32,
        )  # fmt: skip
    else:
        weights = load_weights(
            data, scales, zeros, rows, columns, stride, row, real, step, KIND, GROUP, COLUMNS, tl.float32
        )
    column = step * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    tl.store(out + result[:, None] * columns + column, weights * gain, real[:, None] & (column < columns))


@triton.jit
def reorder(x: tl.tensor, order: tl.tensor, out: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr) -> None:
    start, column = tl.program_id(0).to(tl.int64) * width, tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + start + tl.load(order + column, column < width, 0))
    tl.store(out + start + column, values, column < width)
