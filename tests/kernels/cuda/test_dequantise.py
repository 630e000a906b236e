"""What the Triton kernels do by bit operations, against torch, for every input that there is."""

from contextlib import closing
from dataclasses import replace

import pytest
import torch

from snugllm.kernels.cuda import matmul
from snugllm.kernels.cuda.checks.comparer import Comparer, poison
from snugllm.kernels.cuda.checks.rowwise import check_routes
from snugllm.kernels.cuda.dequantise import load_weights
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


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("has_zeros", [False, True])
def test_int4_in_pairs_is_its_plain_twin_to_the_bit(machine, monkeypatch, dtype, has_zeros):
    machine()
    rows, columns, quant = 16, 288, QuantFormat("int4", 32, "float16", has_zeros)
    with closing(Comparer(replace(SELF_TEST, dtype=dtype))) as on:
        data = torch.randint(256, (rows, columns // 2), generator=on.generator).byte()
        zeros = torch.randint(16, (9, rows), generator=on.generator).byte() if has_zeros else None
        weight = Matrix(data, rows, columns, None, quant, on.random(9, rows, dtype=torch.float16), zeros)
        x, scratch = torch.eye(columns, dtype=on.dtype)[::9].contiguous(), torch.zeros(16, dtype=torch.uint8)
        with on.backend.gpu.active():
            moved = {
                part: getattr(weight, part).to("cuda:0")
                for part in ("data", "scales", "zeros")[: 2 + has_zeros]
            }
            inputs, plain = x.to("cuda:0"), poison(len(x), rows).to("cuda:0")
            with monkeypatch.context() as patch:
                patch.setattr(
                    matmul, "load_int4_weights", lambda *given: load_weights(*given[:9], "int4", *given[9:])
                )
                on.backend.linear(inputs, replace(weight, **moved), scratch=scratch.to("cuda:0"), out=plain)
                expected = plain.cpu()
        out = poison(len(x), rows)
        on.compare("linear", 1e-9, lambda: out.copy_(expected), x=x, weight=weight, scratch=scratch, out=out)
