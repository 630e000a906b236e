"""What the Triton kernels do by bit operations, against torch, for every input that there is."""

from contextlib import closing
from dataclasses import replace

import pytest
import torch

from snugllm.kernels.cuda.checks.comparer import Comparer, poison
from snugllm.kernels.cuda.checks.rowwise import check_routes
from snugllm.kernels.interface import AttentionLayer, Batch, Matrix, Routing
from snugllm.kernels.layouts import QuantFormat
from snugllm.kernels.self_test import RouteShape, SelfTest

SELF_TEST = SelfTest("cuda:0", "", "float32", "float32", False, 8, 64, (8,), ())


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("kind", ["int4", "int8", "fp8"])
def test_every_code_is_decoded_exactly_with_every_zero(machine, kind, dtype):
    machine()
    quant = QuantFormat(kind, 0, "float32", has_zeros=kind != "fp8")
    count = 1 << quant.bits
    codes, zeros = torch.arange(count, dtype=torch.uint8), torch.arange(count, dtype=torch.uint8)[None]
    if kind == "fp8":
        codes[codes & 127 == 127] = 0  # NaN
        expected, zeros = codes.view(torch.float8_e4m3fn).float()[:, None].expand(-1, count), None
    else:
        expected = codes[:, None].float() - zeros
    row = codes if quant.bits == 8 else (codes[::2] | codes[1::2] << 4).repeat(2)
    weight = Matrix(row.repeat(count, 1), count, count, None, quant, torch.ones(1, count), zeros)
    with closing(Comparer(replace(SELF_TEST, dtype=dtype))) as on:
        x, out = torch.eye(count, dtype=on.dtype), poison(count, count)
        scratch = torch.zeros(16, dtype=torch.uint8)
        on.compare("linear", 1e-9, lambda: out.copy_(expected), x=x, weight=weight, scratch=scratch, out=out)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_number_is_cached_as_torch_rounds_it_to_fp8(machine, dtype):
    machine()
    numbers = torch.arange(-(1 << 15), 1 << 15).short().view(dtype).nan_to_num(0, torch.inf, -torch.inf)
    tokens, size = 16, 4096
    qkv = torch.cat((torch.zeros(tokens, 2 * size, dtype=dtype), numbers.view(tokens, size)), 1)
    keys, values = (poison(1, 1, tokens, size, dtype=torch.float8_e4m3fn) for _ in range(2))
    heads = AttentionLayer(1, 1, size, 1.0, None, torch.ones(1, 2), keys, values)
    positions, zeros = torch.arange(tokens).int(), torch.zeros(tokens).int()
    batch = Batch(positions, zeros, torch.tensor([0, tokens]).int(), torch.zeros(1, 1).int(), zeros)
    with closing(Comparer(SELF_TEST)) as on:
        on.compare("rope_and_cache", 1e-9, qkv=qkv, layer=heads, batch=batch)
        expected = numbers.float().clamp(-448, 448).to(torch.float8_e4m3fn)
        assert torch.equal(on.found(values).view(torch.uint8).flatten(), expected.view(torch.uint8))


def test_pairs_are_sorted_across_blocks(machine, monkeypatch):
    machine()
    monkeypatch.setattr("snugllm.kernels.cuda.backend.ROW_BLOCK", 4)
    with closing(Comparer(SELF_TEST)) as on:
        check_routes(on, RouteShape(5, 3, Routing(renormalise=True), shared=False))
        assert on.worst["route"] < 0.1
