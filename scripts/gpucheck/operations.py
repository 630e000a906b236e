"""Each kernel against the reference, with sizes that are more awkward than any model's."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import torch

from snugllm.engine.checkpoint.block_types import BY_NAME
from snugllm.kernels.cuda.checks.comparer import Comparer
from snugllm.kernels.cuda.checks.run import checks
from snugllm.kernels.interface import AttentionLayer, Batch, Matrix, Routes, Routing, Unavailable
from snugllm.kernels.layouts import QuantFormat
from snugllm.kernels.self_test import (
    AttentionShape,
    DeltaNetShape,
    GateShape,
    MatrixShape,
    RouteShape,
    SelfTest,
    SumShape,
)

from .device import gpu_dtypes, open_gpu, the_gpu
from .report import Row, checked

HEAD_SIZES, GROUPS = (64, 80, 96, 128, 256), (1, 3, 4, 7)
PARTIAL = AttentionShape(6, 2, 64, True, nope_dim=24, query_gains=True, value_norm=True)
BORROWING = AttentionShape(4, 1, 512, True, shares_kv=True)
LATENT = AttentionShape(3, 1, 104, True, nope_dim=80, mla=True, query_gains=True)
SINKS = AttentionShape(6, 2, 64, False, sinks=True)
# More queries than a tile has rows, and a real latent.
CROWDED = AttentionShape(18, 1, 576, True, nope_dim=512, mla=True)
# For a quick check, each size and each group in one type. An fp8 cache adds PARTIAL or LATENT to each.
QUICK_HEADS = {
    "float16": (AttentionShape(2, 2, 256, False), CROWDED),
    "bfloat16": (AttentionShape(8, 2, 128, True), AttentionShape(6, 2, 80, False, sinks=True)),
    "float32": (AttentionShape(7, 1, 64, True), AttentionShape(2, 2, 96, False)),
}

_ASIDE = {"bias": True, "first_output": 7, "output_width": 101}
# Every type takes the first of these lists, since the bit operations differ by type.
MATRICES = (
    MatrixShape("embed", 7, 1001),
    MatrixShape("embed", 75, 583, QuantFormat("int8", 0, "float32")),
    MatrixShape("linear", 75, 583, **_ASIDE),
    MatrixShape("logits", 75, 256),
    MatrixShape("linear", 75, 583, QuantFormat("int4", 32, "float16", has_zeros=True), **_ASIDE),
    MatrixShape("logits", 80, 576, QuantFormat("int8", 0, "bfloat16", has_zeros=True)),
    MatrixShape("logits", 80, 576, QuantFormat("fp8", 128, "float32")),
    MatrixShape("linear_by_head", 24, 40, first_output=3, output_width=91, stack=3),
    MatrixShape("linear_by_expert", 37, 290, bias=True, stack=5),
    MatrixShape("linear", 74, 583, bias=True, gated="both"),
)
MORE_MATRICES = (
    MatrixShape("logits", 32, 96, bias=True),
    MatrixShape("embed", 9, 160, QuantFormat("int8", 64, "bfloat16")),
    MatrixShape("linear", 80, 576, QuantFormat("int4", 128, "bfloat16", reordered=True), **_ASIDE),
    MatrixShape("linear", 33, 577, QuantFormat("int8", 96, "float16", has_zeros=True)),
    MatrixShape("linear", 80, 40, QuantFormat("int4", 0, "float32")),
    MatrixShape("linear", 17, 576, QuantFormat("fp8", 0, "bfloat16")),
    MatrixShape("linear_by_expert", 75, 583, QuantFormat("int4", 256, "float16", True, True), stack=5),
    MatrixShape("linear_by_expert", 32, 96, QuantFormat("int8", 0, "float16", True), True, 5, 64, stack=3),
    MatrixShape("linear", 33, 544, QuantFormat("int4", 32, "float16", reordered=True), gated="up"),
    MatrixShape("linear_by_expert", 74, 96, QuantFormat("fp8", 32, "float32"), True, stack=2, gated="both"),
)
# For a quick check, every plane, table and coding of scales once. float32 differs only in its last steps.
QUICK_BLOCKS = {
    "float16": (
        ("Q5_K", "linear_by_expert"),
        ("Q3_K", "linear"),
        ("Q4_K", "gated"),
        ("NVFP4", "logits"),
        ("Q4_0", "embed"),
    ),
    "bfloat16": (("MXFP4", "linear_by_expert"), ("Q2_K", "logits"), ("Q5_1", "logits"), ("IQ4_XS", "logits")),
    "float32": (("Q6_K", "logits"), ("Q4_K", "embed"), ("IQ4_NL", "embed"), ("Q8_0", "embed")),
}
# The full check adds every format, with this use.
BLOCK_USES = {"float16": "linear", "bfloat16": "linear_by_expert", "float32": "embed"}
GATES = (GateShape("sigmoid", 1101, lone=True), GateShape("silu", 40), GateShape("gelu_tanh", 7, parts=3))
TILED = DeltaNetShape(2, 4, 24, 20, 3, tiled=True)
SUMS = (
    SumShape(1101, of_residual=True, into_residual=True, gain=True),
    SumShape(7, of_residual=True, update=False),
    SumShape(48),
)
ROUTES = (
    RouteShape(6, 2, Routing(renormalise=True), shared=False, gains=True),
    RouteShape(160, 6, Routing(renormalise=False, scale=16.0, groups=8, kept_groups=3), shared=True),
    RouteShape(
        24, 3, Routing(renormalise=True, scale=2.5, groups=4, kept_groups=2, sigmoid=True), shared=True
    ),
    RouteShape(5, 2, Routing(renormalise=False, sigmoid=True), shared=False),
)


def block_matrix(name: str, use: Any) -> MatrixShape:
    """Its columns end in part of a tile, if its blocks are shorter than one."""
    quant = BY_NAME[name].quant
    shape = MatrixShape(use, 75, 768 if quant.block else 576, quant)
    if use == "linear_by_expert":  # with aligned rows, as real ones have, which are read in wider pieces
        return replace(shape, rows=48, bias=True, stack=3)
    if use == "gated":
        return replace(shape, use="linear", rows=74, gated="both")
    return replace(shape, **_ASIDE) if use == "linear" else shape


def kernels(dtype: str, quick: bool, _: Path) -> Iterator[Row]:
    device = the_gpu()
    if dtype not in gpu_dtypes():
        yield Row(f"Kernels, {dtype}", "The GPU does not have this type")
        return
    heads = [AttentionShape(2 * group, 2, size, group > 3) for size, group in product(HEAD_SIZES, GROUPS)]
    self_test = SelfTest(device.label, device.uuid, dtype, dtype, False, 1001, 20_011, (101, 2048), ())
    self_test = replace(self_test, matrices=MATRICES, routes=ROUTES[:1], inner_norm_widths=(72,))
    self_test = replace(
        self_test, delta_nets=(DeltaNetShape(1, 2, 24, 40, 3),), gates=GATES, sums=SUMS, logit_softcap=30.0
    )
    # The indexing is the same in every type, so the others take each size and each group once.
    if dtype == "float16":
        self_test = replace(
            self_test,
            attentions=(*heads, PARTIAL, CROWDED, BORROWING, SINKS),
            matrices=MATRICES + MORE_MATRICES,
            routes=ROUTES,
        )
    else:
        self_test = replace(self_test, attentions=tuple(heads[at] for at in (3, 6, 9, 12, 19)))
        self_test = replace(self_test, activation="gelu_tanh", norm_dtype="float32")
    if dtype == "float32":
        self_test = replace(self_test, activation="clamped_swiglu", delta_nets=(TILED,))
    if quick:
        self_test = replace(self_test, attentions=QUICK_HEADS[dtype])
    others = [(name, BLOCK_USES[dtype]) for name, each in BY_NAME.items() if each.quant and not quick]
    blocks = dict.fromkeys(block_matrix(*each) for each in (*QUICK_BLOCKS[dtype], *others))
    self_test = replace(self_test, matrices=(*self_test.matrices, *blocks))
    worst, failures = dict[str, float](), 0
    in_fp8 = replace(self_test, cache_dtype="fp8", attentions=(PARTIAL if dtype == "bfloat16" else LATENT,))
    for asked in (self_test, in_fp8):
        with closing(Comparer(asked)) as on:
            for subject, run in (
                each for each in checks(on) if asked is self_test or each[0] in asked.attentions
            ):
                try:
                    run()
                except Unavailable as failure:
                    failures += 1
                    yield Row(
                        f"Kernels, {dtype}: failure {failures}", f"{failure.cause} For {subject}", "FAIL"
                    )
            worst |= {name: max(share, worst.get(name, 0)) for name, share in on.worst.items()}
    name, share = max(worst.items(), key=lambda item: item[1])
    shapes = f"{len(self_test.attentions) + 1} head shapes, {len(self_test.matrices)} matrices"
    result = f"{failures} checks failed" if failures else f"worst: {name}, {share:.0%} of its tolerance"
    yield checked(f"Kernels, {dtype}", f"{len(worst)} operations, {shapes}; {result}", not failures)


def far_offsets(_: Path) -> Iterator[Row]:
    if the_gpu().spare_bytes < 5 << 30:
        yield Row("64-bit offsets", "Not run: it takes 5 GiB of the GPU")
        return
    for check_far in (_far_pages, _far_experts):
        with open_gpu() as backend, backend.gpu.active():
            yield check_far(backend)


def _far_pages(backend: Any) -> Row:
    """The same three tokens through the first page and the last of a cache of more than 2**31 numbers."""
    pages, size = (1 << 19) + 8, 128
    count = 2 * pages * 16 * size
    cache = backend.allocate(2 * (count + 16 * size), sparse=True).view(torch.float16)
    # To halve the memory, the values are the keys' buffer moved on by a page.
    keys, values = (cache[skip : skip + count].view(2, pages, 16, size) for skip in (0, 16 * size))
    scratch, outputs = backend.allocate(1 << 20, sparse=False), []
    qkv, rope = (torch.randn(3, width).to(backend.gpu.device) for width in (6 * size, size))
    heads = AttentionLayer(2, 2, size, 0.1, None, rope, keys, values)
    for page in (0, pages - 2):
        numbers = ([0, 1, 2], [0, 0, 0], [0, 3], [[page]], [0, 1, 2])
        batch = Batch(*(torch.tensor(n, dtype=torch.int32, device=backend.gpu.device) for n in numbers))
        rows, out = qkv.half(), qkv[:, : 2 * size].half() * torch.nan
        backend.rope_and_cache(rows, heads, batch)
        backend.attend(rows, heads, batch, scratch=scratch.zero_(), out=out)
        outputs.append(torch.cat((out.flatten(), keys[1, page].flatten(), values[1, page].flatten())).cpu())
    alone = rows[0, -2 * size :].cpu()  # the first token sees only itself, so it gets its own values
    holds = torch.equal(*outputs) and torch.equal(outputs[1][: 2 * size], alone)
    return checked("64-bit offsets", f"The last page of {count:,} numbers gives what the first does", holds)


def _far_experts(backend: Any) -> Row:
    """One token through the first expert and the last of a stack of more than 2**31 codes."""
    experts, rows, columns, device = 66, 32, 256, backend.gpu.device
    # Rows are mostly padding, so that the stack is large and the work small.
    data = backend.allocate(experts * rows << 20, sparse=True).view(experts, rows, -1)
    scales = backend.allocate(2 * experts * rows, sparse=True).view(torch.float16).view(experts, 1, rows)
    stack = Matrix(data, rows, columns, quant=QuantFormat("int8", 0, "float16"), scales=scales)
    x, codes = torch.randint(-2, 3, (1, columns)), torch.randint(126, 131, (rows, columns))
    for expert in (0, experts - 1):
        backend.store_codes(stack.at(expert), 0, codes.byte(), torch.ones(rows, 1), None)
    chosen, pairs, starts = (
        torch.tensor(n, dtype=torch.int32, device=device)
        for n in ([[0, experts - 1]], [0, 1], [0, *[1] * (experts - 1), 2])
    )
    out, scratch = torch.zeros(2, rows, device=device).half(), backend.allocate(1 << 20, sparse=False)
    routes = Routes(chosen, None, pairs, starts)
    backend.linear_by_expert(x.half().to(device), stack, routes, scratch=scratch, out=out)
    holds = torch.equal(out.cpu().long(), (x @ (codes - 128).T).expand(2, -1))  # small integers are exact
    return checked("64-bit offsets, experts", f"The last matrix of {data.numel():,} codes is read", holds)
