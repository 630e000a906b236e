"""Checks the operations that read a matrix, which each backend stores in its own way."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...expert_cache import SLOT_ALIGNMENT
from ...interface import MATRIX_PARTS, Matrix, Routing
from ...layouts import TRIED_STEPS, Layout, QuantFormat, round_up
from ...quantising import packed
from ...self_test import MatrixShape
from ...torch_backend import torch_dtype
from ..layout import CudaLayout
from ..matmul_dispatch import UNPACKED_TOKENS
from ..tiles import expert_lanes
from .comparer import TOLERANCES, Comparer, poison
from .rowwise import empty_routes

_ROOMY_BYTES = 1 << 20
# The range of bytes that is tried, and about how large a number they then stand for.
SCALE_CODES = {
    "": (0, 0, 1),
    "int8": (0, 256, 64),
    "nibbles": (0, 256, 8),
    "e8m0": (118, 126, 1 / 8),
    "e4m3": (0, 127, 128),
}


def shrunk(shape: MatrixShape) -> MatrixShape:
    """Small, but with the same variants: Triton specialises a kernel on which sizes are multiples of 16.

    The columns are enough to split, and end in part of a tile and of a group, unless blocks must be whole.
    """

    def cut(size: int, most: int) -> int:
        return min(size, most + size % 16)

    stack = min(shape.stack, 5) if expert_lanes(shape.stack) == expert_lanes(1) else shape.stack
    rows, first = cut(shape.rows, 80), cut(shape.first_output, 16)
    if shape.gated:
        half = cut(shape.rows // (2 if shape.gated == "both" else 1), 48 if shape.gated == "both" else 80)
        rows, first = (2 * half, 0) if shape.gated == "both" else (half, half)
    filled = first + rows * (stack if shape.use == "linear_by_head" else 1)
    width = (
        round_up(filled, 16) + shape.output_width % 16 if shape.output_width and not shape.gated else filled
    )
    columns = cut(shape.columns, 576)
    if shape.quant and shape.quant.block:
        columns = round_up(columns, shape.quant.block)
    return replace(shape, rows=rows, columns=columns, first_output=first, output_width=width, stack=stack)


def check_matrix(on: Comparer, shape: MatrixShape) -> None:
    """`shape` has its `output_width`, as one from `shrunk` does."""
    ours, theirs = _stored(on, shape)
    if (quant := shape.quant) and quant.family in TRIED_STEPS and not (quant.has_zeros or quant.reordered):
        _quantising(on, quant)  # it may have been asked for, rather than stored
    if shape.use == "embed":
        ids = torch.tensor([shape.rows - 1, 0, 3, 3], dtype=torch.int32) % shape.rows
        out = poison(len(ids), shape.columns)
        oracle = partial(on.reference.embed, ids, theirs, 1.7, out=out)
        on.compare("embed", 1e-9, oracle, ids=ids, table=ours, scale=1.7, out=out)
    elif shape.use == "linear_by_expert":
        _by_expert(on, shape, ours, theirs)
    else:
        _dense(on, shape, ours, theirs)
    if shape.gated:
        _gated(on, shape, ours, theirs)
        if shape.stack and on.self_test.caches_experts:
            _gated(on, shape, _in_slots(on, ours), theirs, torch.arange(shape.stack).flip(0).int())


def _scratch(size_bytes: int) -> Tensor:
    return torch.full((size_bytes,), 255, dtype=torch.uint8)


def _quantising(on: Comparer, quant: QuantFormat) -> None:
    """Weights that the format holds exactly, so that rounding cannot change which scale fits best."""
    rows, size, zero = 3, quant.group or 64, 1 << quant.bits - 1
    columns, most = size * (2 if quant.group else 1), min(zero, int(max(TRIED_STEPS[quant.kind])))
    codes = torch.randint(1 - most, most, (rows, columns // size, size), generator=on.generator)
    codes[..., 5] = -most
    scales = on.random(*codes.shape[:2], dtype=torch.float32).sign() / 64
    data = torch.zeros(1 + rows, columns * quant.bits // 8, dtype=torch.uint8)
    held = poison(columns // size, 1 + rows, dtype=torch_dtype(quant.scale_dtype))

    def oracle() -> None:
        data[1:], held[:, 1:] = packed((codes + zero).flatten(1).byte(), quant, data.shape[1]), scales.T

    matrix, weights = Matrix(data, 1 + rows, columns, None, quant, held), codes * scales[..., None]
    on.compare("store", 1e-9, oracle, matrix=matrix, first_row=1, rows=weights.flatten(1).to(on.dtype))


def _dense(on: Comparer, shape: MatrixShape, ours: Matrix, theirs: Matrix) -> None:
    # The steps: split-K; unsplit, for want of room; long tiles; dequantised or reordered in several chunks.
    row_bytes = round_up(shape.columns * on.dtype.itemsize, 16)
    steps = [(1, _ROOMY_BYTES), (19, 32 * row_bytes if ours.order is not None else 16)]
    if shape.quant and shape.use == "linear":
        steps += [(70, 136 * row_bytes)] + [(UNPACKED_TOKENS, 64 * row_bytes)] * (ours.order is None)
    elif shape.bias and shape.use == "logits":  # a router, which cuBLAS does not take
        steps += [(70, 16)]
    operation, name = ("linear_by_head", "stack") if shape.stack else ("linear", "weight")
    for tokens, scratch_bytes in steps:
        x = on.random(tokens, shape.columns * max(1, shape.stack))
        out = poison(tokens, shape.output_width, dtype=torch.float32 if shape.use == "logits" else on.dtype)
        tolerance = on.tolerance
        if not shape.quant or tokens == UNPACKED_TOKENS:  # cuBLAS may round partial sums, or use TF32
            tolerance = 2 * max(tolerance, TOLERANCES[torch.float16])
        reference = getattr(on.reference, operation)
        exact = partial(reference, x.float(), theirs, scratch=_scratch(_ROOMY_BYTES), out=out)
        on.compare(operation, tolerance, exact, x=x, **{name: ours}, scratch=_scratch(scratch_bytes), out=out)


def _by_expert(on: Comparer, shape: MatrixShape, ours: Matrix, theirs: Matrix) -> None:
    experts, top_k = shape.stack, min(2, shape.stack)
    # Tokens, of which padding, inputs for each, and scratch. The last gives an expert several long tiles.
    steps = [(2, 1, 1, _ROOMY_BYTES), (19, 2, top_k, 16), (17 * experts, 0, 1, 16)]
    for tokens, padding, inputs, scratch_bytes in steps:
        logits = on.random(tokens, experts, dtype=torch.float32)
        logits[:, -1] += 9
        logits[:, experts // 2 - 1] -= 9
        positions = torch.tensor([0] * (tokens - padding) + [-1] * padding)
        routes = empty_routes(tokens, experts, top_k)
        on.reference.route(logits, positions, Routing(renormalise=True), out=routes)
        x = on.random(tokens * inputs, shape.columns)
        x[(tokens - padding) * inputs :] = torch.nan
        out = poison(tokens * top_k, shape.output_width, dtype=on.dtype)

        def exact(x: Tensor = x, out: Tensor = out, routes: Any = routes) -> None:
            wide = out.float()
            on.reference.linear_by_expert(x.float(), theirs, routes, scratch=_scratch(_ROOMY_BYTES), out=wide)
            out.copy_(wide)

        arguments = {"x": x, "stack": ours, "routes": routes, "scratch": _scratch(scratch_bytes)}
        on.compare("linear_by_expert", on.tolerance, exact, **arguments, out=out)


def _in_slots(on: Comparer, stack: Matrix) -> Matrix:
    """As an expert cache would hold it, with the last expert first."""
    names = (name for name in MATRIX_PARTS if name not in ("bias", "order"))
    parts = {name: part for name in names if (part := getattr(stack, name)) is not None}
    with on.backend.gpu.active():
        raw = [part.cpu().flatten(1).view(torch.uint8).flip(0) for part in parts.values()]
        padded = [torch.nn.functional.pad(each, (0, -each.shape[1] % SLOT_ALIGNMENT)) for each in raw]
        slots, first = torch.cat(padded, 1).to(on.backend.gpu.device), 0
        for (name, part), each in zip([*parts.items()], padded, strict=True):
            parts[name] = (
                slots[:, first : first + part[0].nbytes].view(part.dtype).unflatten(1, part.shape[1:])
            )
            first += each.shape[1]
    return replace(stack, **parts)


def _gated(
    on: Comparer, shape: MatrixShape, ours: Matrix, theirs: Matrix, slots: Tensor | None = None
) -> None:
    """One token, with split-K and without. The product is of the GPU's own gates and ups, as rounded."""
    routes, top_k = None, min(2, max(1, shape.stack))
    if shape.stack:
        routes, logits = empty_routes(1, shape.stack, top_k), on.random(1, shape.stack, dtype=torch.float32)
        on.reference.route(logits, torch.tensor([0]), Routing(renormalise=True), out=routes)
    activation, row_bytes = on.self_test.activation, round_up(shape.columns * on.dtype.itemsize, 256)

    def exact(x: Tensor, gate_up: Tensor, out: Tensor) -> None:
        wide, roomy = gate_up.float(), _scratch(_ROOMY_BYTES)
        on.reference.linear_and_gate(
            x.float(), [theirs], routes, activation, scratch=roomy, gate_up=wide, out=out.float()
        )
        gate_up.copy_(wide)
        on.reference.gate(on.found(gate_up), activation, out=out)

    for scratch_bytes in (_ROOMY_BYTES, 2 * row_bytes if ours.order is not None else 16):
        x, gate_up = on.random(1, shape.columns), on.random(top_k, shape.output_width)
        gate_up[:, shape.first_output :] = torch.nan
        out = poison(top_k, shape.output_width // 2, dtype=on.dtype)
        if not on.backend.gates_in_matmul(x, ours, routes, out):
            return
        arguments = {
            "x": x,
            "weights": [ours],
            "routes": routes and replace(routes, slots=slots),
            "activation": activation,
            "gate_up": gate_up,
        }
        oracle = partial(exact, x, gate_up, out)
        on.compare(
            "linear_and_gate", on.tolerance, oracle, **arguments, scratch=_scratch(scratch_bytes), out=out
        )


def _stored(on: Comparer, shape: MatrixShape) -> tuple[Matrix, Matrix]:
    """The same random weights on the GPU and in the reference."""
    rows, columns, quant = shape.rows, shape.columns, shape.quant
    stack = (shape.stack,) * bool(shape.stack)
    bias = on.random(*stack, rows) if shape.bias else None

    def empty(layout: Layout, device: Any) -> Matrix:
        parts = {
            name: torch.zeros((*stack, *size), dtype=torch_dtype(dtype)).to(device)
            for name, (size, dtype) in layout.matrix_parts(rows, columns, on.self_test.dtype, quant).items()
        }
        return Matrix(
            rows=rows, columns=columns, bias=bias, quant=quant, first_output=shape.first_output, **parts
        )

    with on.backend.gpu.active():
        ours, theirs = empty(CudaLayout(), on.backend.gpu.device), empty(Layout(), "cpu")
    for index in range(max(1, shape.stack)):
        values, order = _values(on, shape), torch.randperm(columns, generator=on.generator).int()
        for backend, whole in ((on.backend, ours), (on.reference, theirs)):
            matrix = whole.at(index) if stack else whole
            (backend.store_codes if quant else backend.store)(matrix, 0, **values)
            if matrix.order is not None:
                backend.copy(order, out=matrix.order)
    return ours, theirs


def _values(on: Comparer, shape: MatrixShape) -> dict[str, Any]:
    """Weights of about 1 / 8, as `store` or `store_codes` takes them."""
    if (quant := shape.quant) is None:
        return {"rows": on.random(shape.rows, shape.columns) / 8}
    groups = quant.groups(shape.columns)
    codes, zeros = (
        torch.randint(1 << quant.bits, (shape.rows, count), generator=on.generator, dtype=torch.uint8)
        for count in (shape.columns, groups)
    )
    if quant.kind == "fp8":
        codes[codes & 127 == 127] = 0  # NaN
    if quant.family == "blocks":
        return {"codes": codes, "zeros": None, **_block_parts(on, shape, quant)}
    scales = on.random(shape.rows, groups, dtype=torch.float32) / (4 << quant.bits)
    return {"codes": codes, "scales": scales, "zeros": zeros if quant.has_zeros else None}


def _block_parts(on: Comparer, shape: MatrixShape, quant: QuantFormat) -> dict[str, Tensor]:
    """Scales are alike in size, since every row's error is measured against the largest output."""
    least, end, usual = SCALE_CODES[quant.scale_codes]
    spans = {"scales": 2 * max(quant.table) if quant.table else 1 << quant.bits, "mins": 2}
    parts = {}
    for name, (count, _) in quant.row_parts(shape.columns).items():
        if name in spans:
            noise = on.random(shape.rows, count, dtype=torch.float32)
            parts[name] = (noise.sign() + noise / 4) / (4 * spans[name] * usual)
        else:
            parts[name] = torch.randint(least, end, (shape.rows, count), generator=on.generator).byte()
    return parts
