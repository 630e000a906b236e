"""Quantised matrices, experts and stacks on the CPU kernels, against the reference."""

from dataclasses import astuple, replace

import pytest
import torch
from torch.testing import assert_close

from snugllm.kernels.cpu.jit import isa
from snugllm.kernels.cpu.matmul import dots
from snugllm.kernels.interface import Routes, Routing
from snugllm.kernels.layouts import QuantFormat, Work
from snugllm.kernels.quantising import weights_of

INT4, INT8 = QuantFormat("int4", 32, "float16"), QuantFormat("int8", 128, "float16")
GPTQ = QuantFormat("int4", 64, "bfloat16", has_zeros=True, reordered=True)
FP8 = QuantFormat("fp8", 0, "float32")


def random_matrices(sides, shape, quant):
    """The same matrix or stack on each side."""
    if quant is None:
        weight = torch.randn(shape) / shape[-1] ** 0.5
        return [side.matrix(weight, "float32") for side in sides]
    groups = (*shape[:-1], quant.groups(shape[-1]))
    codes = torch.randint(1 << quant.bits, shape, dtype=torch.uint8)
    if quant.kind == "fp8":
        codes[codes % 128 == 127] = 1  # NaN
    scales = torch.randn(groups) / 2**quant.bits / shape[-1] ** 0.5
    zeros = torch.randint(1 << quant.bits, groups, dtype=torch.uint8) if quant.has_zeros else None
    order = torch.rand(*shape[:-2], shape[-1]).argsort().int() if quant.reordered else None
    matrices = [
        side.fill("store_codes", side.empty(shape, "float32", quant), codes, scales, zeros) for side in sides
    ]
    return [replace(matrix, order=order) for matrix in matrices]


@pytest.mark.parametrize("quant", [GPTQ, INT8, FP8], ids=lambda quant: quant.kind)
def test_quantised_linear_matches_the_reference_with_the_same_bits_in_any_batch(
    cpu, reference, open_side, quant
):
    for shape in [(1, 1), (70, 33), (97, 555)]:
        ours, theirs = random_matrices((cpu, reference), shape, quant)
        x = torch.randn(307, shape[1])  # more rows than share a slab
        whole = cpu.linear(x, ours)
        assert_close(whole, reference.linear(x, theirs))
        for rows in range(1, 26):
            assert torch.equal(cpu.linear(x[-rows:], ours), whole[-rows:])
    assert torch.equal(open_side("cpu", threads=1).linear(x[:1], ours), whole[:1])


def rounded(x, matrix):
    """As docs/reference/quantisation.md says that the inputs are."""
    span, limit = (32, 127) if matrix.quant.bits == 4 else (matrix.quant.group or 128, 32767)
    order = torch.arange(x.shape[1]) if matrix.order is None else matrix.order.long()
    parts = []
    for part in x[:, order].split(span, 1):
        largest = part.abs().amax(1, keepdim=True).clamp(min=1e-30)
        parts.append((part * torch.tensor(limit).div(largest)).round() * (largest / limit))
    return torch.cat(parts, 1)[:, order.argsort()]


def vnni(lines, total, codes, inputs):
    """From Intel's definitions: the codes of vpdpbusd are unsigned, and all else is signed."""
    bits = {"vpdpbusd $3, $2, $0": 8, "vpdpwssd $3, $2, $0": 16}[lines]

    def field(words, at, signed):
        return (words << 32 - bits - at).emit("ashr" if signed else "lshr", words.beside(32 - bits)[1].raw)

    for at in range(0, 32, bits):
        total += field(codes, at, bits == 16) * field(inputs, at, True)
    return total


SIMULATED = replace(
    isa.available()[0], name="vnni-shaped", lanes=16, registers=32, integer_dot=True, fused_dot=True
)


@pytest.fixture(
    params=[
        *(option for option in isa.available() if option.integer_dot),
        pytest.param(SIMULATED, marks=pytest.mark.slow),
    ],
    ids=lambda option: option.name,
)
def fast(request, monkeypatch, open_side):
    monkeypatch.setattr(isa, "chosen", lambda: request.param)
    if request.param is SIMULATED:
        monkeypatch.setattr(dots, "_assembled", vnni)
    torch.manual_seed(0)
    return open_side("cpu", exact=False)


@pytest.mark.parametrize(
    "quant",
    [INT4, GPTQ, INT8, QuantFormat("int8", 0, "float32", True)],
    ids=["int4", "gptq", "int8", "zeros"],
)
def test_integer_inputs_give_the_references_result_for_rounded_inputs(fast, reference, quant):
    for shape in [(1, 1), (70, 33), (97, 555)]:
        ours, theirs = random_matrices((fast, reference), shape, quant)
        x = torch.randn(307, shape[1])
        x[0], x[1], x[2], x[3, 0] = 1, -1, 0, 3  # the largest sums, none, and an outlier
        whole = fast.linear(x, ours)
        assert_close(whole, reference.linear(rounded(x, theirs), theirs))
        for rows in range(1, 26):
            assert torch.equal(fast.linear(x[-rows:], ours), whole[-rows:])
    x[0, 500] = torch.nan
    assert fast.linear(x[:2], ours).isnan().sum(1).tolist() == [97, 0]


@pytest.mark.parametrize("quant", [INT4, INT8], ids=["int4", "int8"])
def test_the_largest_integer_sums_do_not_overflow(fast, quant):
    x = torch.tensor([[1.0], [-1.0]]).repeat(7, 256)
    codes = torch.tensor([[0], [2**quant.bits - 1]], dtype=torch.uint8).repeat(1, 256)
    empty = fast.empty(codes.shape, "float32", quant)
    matrix = fast.fill("store_codes", empty, codes, torch.ones(2, quant.groups(256)), None)
    assert_close(fast.linear(x, matrix), x @ (codes.float() - 2 ** (quant.bits - 1)).T)


@pytest.mark.parametrize("quant", [None, INT8], ids=["float", "int8"])
def test_a_matrix_writes_only_its_own_part_of_a_wider_row(cpu, reference, quant):
    sides, x = (cpu, reference), torch.randn(9, 40)
    results = [
        side.linear(x, replace(matrix, first_output=5), width=60)
        for side, matrix in zip(sides, random_matrices(sides, (45, 40), quant), strict=True)
    ]
    assert_close(*results, equal_nan=True)
    assert results[0].isnan().sum() == 9 * 15


@pytest.mark.parametrize(
    ("quant", "dtype"), [(INT4, torch.bfloat16), (INT8, torch.float32)], ids=["int4", "int8"]
)
def test_weights_are_rounded_as_the_reference_rounds_them(cpu, reference, quant, dtype):
    weight = (torch.randn(75, 205) * torch.rand(75, 1) * 0.1).to(dtype)
    weight[3], weight[4, :2], weight[5, 7] = 0, torch.tensor([-1.0, 1.0]), 50
    ours, theirs = (side.matrix(weight, "float32", quant=quant) for side in (cpu, reference))
    # Through the identity, a quantised matrix gives its weights exactly.
    found, expected = cpu.linear(torch.eye(205), ours).T, weights_of(theirs, slice(None))
    # Sums in another order can tip a scale to its neighbour, or a near tie between two scales.
    assert (found != expected).any(1).sum() <= 1
    half_step = weight.abs().amax(1) / 2**quant.bits
    assert ((found - weight).square().mean(1).sqrt() <= half_step).all()
    assert ((found - weight).abs().amax(1) <= 4 * half_step).all()  # a better scale may clip the largest


def test_embed_reads_an_int8_table_and_scales(cpu, reference):
    sides, ids = (cpu, reference), torch.tensor([74, 0, 33, 33], dtype=torch.int32)
    for quant in (INT8, None):
        results = torch.empty(2, 4, 141)
        for side, table, out in zip(sides, random_matrices(sides, (75, 141), quant), results, strict=True):
            side.run("embed", ids, table, 11.87, out=out)
        assert torch.equal(*results)


def test_linear_by_head_matches_einsum_in_a_wider_row(cpu):
    weight, x = torch.randn(5, 35, 7), torch.randn(14, 5 * 7)
    work = Work(14, 5 * 7, 5 * 35, query_heads=5, head_dim=3, kv_width=3, vocab_size=1)
    out = cpu.multiply("linear_by_head", (14, 6 * 35), work, x, cpu.matrix(weight, "float32"))
    assert out[:, -35:].isnan().all()
    assert_close(out[:, :-35], torch.einsum("thc,hrc->thr", x.view(14, 5, 7), weight).flatten(1))


def routed(side, logits, chosen, routing):
    tokens, count = logits.shape
    experts, pairs, starts = (
        torch.full(shape, -7, dtype=torch.int32)
        for shape in ((tokens, chosen), (tokens * chosen,), (count + 1,))
    )
    routes = Routes(experts, torch.empty(tokens, chosen), pairs, starts)
    side.run("route", logits, torch.arange(tokens).int(), routing, out=routes)
    return routes


@pytest.mark.parametrize("routing", [Routing(True), Routing(False, 2.5), Routing(False, 1.0, 5, 2)])
def test_routing_matches_the_reference_and_survives_nan(cpu, reference, routing):
    logits = (torch.randn(50, 35) * 2).round()  # with ties
    assert_close(*(astuple(routed(side, logits, 6, routing)) for side in (cpu, reference)))
    logits[0], logits[1, ::2], logits[2] = torch.nan, torch.nan, -torch.inf
    routes = routed(cpu, logits, 6, routing)
    assert all(len(set(row) & set(range(35))) == 6 for row in routes.experts.tolist())
    assert sorted(routes.pairs.tolist()) == list(range(300))


@pytest.mark.parametrize("quant", [None, GPTQ], ids=["float", "gptq"])
def test_experts_match_the_reference_with_the_same_bits_in_any_batch(cpu, reference, quant):
    sides, x, logits = (cpu, reference), torch.randn(40, 75), torch.randn(40, 7)
    logits[:, 2], logits[2:, 4] = -99, -99  # one expert is idle, and one nearly so
    ups, downs = (random_matrices(sides, shape, quant) for shape in ((7, 41, 75), (7, 75, 41)))

    def layer(index, rows):
        side, tokens = sides[index], len(x[rows])
        routes, out = routed(side, logits[rows], 3, Routing(True)), x[rows].clone()
        work = Work(tokens, 1, 1, 1, 1, 1, 1, quant is not None, 7, 3, 75)
        wide = side.multiply("linear_by_expert", (3 * tokens, 41), work, x[rows], ups[index], routes)
        narrow = side.multiply("linear_by_expert", (3 * tokens, 75), work, wide, downs[index], routes)
        side.run("combine", narrow, routes, out if quant else None, out=out)
        return out

    whole = layer(0, slice(None))
    assert_close(whole, layer(1, slice(None)))
    for rows in (slice(0, 1), slice(39, 40), slice(5, 7), slice(1, 18)):
        assert torch.equal(layer(0, rows), whole[rows])
