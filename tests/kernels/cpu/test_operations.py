"""Each CPU kernel against the reference, on every instruction set that this machine can run."""

import re
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from torch.testing import assert_close

from snugllm.kernels.cpu.jit import compiler, isa
from snugllm.kernels.interface import (
    AttentionLayer,
    Batch,
    DeltaNetLayer,
    Norm,
    Routes,
    Routing,
    SamplerOutput,
)
from snugllm.kernels.layouts import QuantFormat, Work
from snugllm.kernels.torch_backend import torch_dtype
from support import our_logits, random_draws

DTYPES = ["bfloat16", "float16", "float32"]


@pytest.mark.parametrize("dtype", DTYPES)
def test_linear_matches_torch_and_gives_a_row_the_same_bits_in_any_batch(cpu, dtype):
    for outputs, inputs in [(1, 1), (70, 33), (129, 256)]:
        weight, bias = torch.randn(outputs, inputs), torch.randn(outputs).to(getattr(torch, dtype))
        x = torch.randn(27, inputs).bfloat16().float()  # exact in every input type
        matrix = cpu.matrix(weight, dtype, bias)
        whole = cpu.linear(x, matrix)
        expected = x.double() @ weight.to(bias.dtype).double().T + bias
        assert_close(whole, expected.float(), atol=5e-5, rtol=1e-5)
        for rows in range(1, 14):
            assert torch.equal(cpu.linear(x[-rows:], matrix), whole[-rows:])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_conversions_are_torchs_for_every_value(cpu, dtype):
    narrow = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(getattr(torch, dtype))
    wide = torch.empty(len(narrow))
    cpu.backend.copy(cpu.own(narrow), out=cpu.own(wide))
    assert_close(wide, narrow.float(), atol=0, rtol=0, equal_nan=True)
    ties = (wide[:-1] + wide[1:]) / 2
    for values in (wide[1:], ties, torch.randn(len(ties)) * 3e4):
        cpu.backend.copy(cpu.own(values), out=cpu.own(narrow[1:]))
        assert_close(narrow[1:], values.to(narrow.dtype), atol=0, rtol=0, equal_nan=True)


def test_fp8_is_torchs_but_saturates_and_integers_are_copied_whole(cpu):
    narrow = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    values = torch.cat(
        (narrow, (narrow[1:] + narrow[:-1]) / 2, torch.randn(9999).mul(6).exp(), torch.tensor([torch.inf]))
    )
    values = torch.cat((values, -values))
    stored, read = torch.empty_like(values, dtype=torch.float8_e4m3fn), torch.empty_like(values)
    cpu.backend.copy(cpu.own(values), out=cpu.own(stored))
    cpu.backend.copy(cpu.own(stored), out=cpu.own(read))
    assert torch.equal(read, values.clamp(-448, 448).to(stored.dtype).float())
    assert torch.equal(read, stored.float())

    numbers, copied = torch.arange(2**30, 2**30 + 37).int(), torch.zeros(37).int()
    cpu.backend.copy(cpu.own(numbers), out=cpu.own(copied))
    assert torch.equal(copied, numbers)


@pytest.mark.parametrize("dtype", DTYPES)
def test_embed_reads_the_packed_table(cpu, dtype):
    table, ids, out = (
        torch.randn(75, 45),
        torch.tensor([74, 0, 33, 33], dtype=torch.int32),
        torch.empty(4, 45),
    )
    cpu.run("embed", ids, cpu.matrix(table, dtype), out=out)
    assert torch.equal(out, table.to(getattr(torch, dtype)).float()[ids])


@pytest.mark.parametrize("width", [3, 64, 107])
def test_small_operations_match_the_reference(cpu, reference, width):
    residual, update, both = torch.randn(5, width), torch.randn(5, width), torch.randn(5, 2 * width) * 40
    norm, results = Norm(torch.randn(width).bfloat16(), 1e-2), []
    for side in (cpu, reference):
        total, normed, gated, chosen = (
            residual.clone(),
            update.clone(),
            torch.empty(5, width),
            torch.empty(2, width),
        )
        side.run("add_norm", total, normed, norm, out=normed)
        side.run("gate", both, out=gated)
        side.run("select", residual, torch.tensor([4, 1], dtype=torch.int32), out=chosen)
        alone, gelu = residual.clone(), torch.empty(5, width)
        side.run("add_norm", alone, None, replace(norm, weight=norm.weight.float()), out=alone)
        side.run("gate", both / 20, "gelu_tanh", out=gelu)
        results.append((total, normed, gated, chosen, alone, gelu))
    assert_close(*results)


def attention(side, qkv, heads, table, spans, *, read=None):
    """Runs the given (sequence, start, end) spans as one batch. `read` is another KV cache to attend to."""
    positions = torch.cat([torch.arange(start, end) for _, start, end in spans]).int()
    lengths = torch.tensor([end - start for _, start, end in spans])
    sequence_ids = torch.arange(len(spans)).repeat_interleave(lengths).int()
    starts = torch.cat((torch.zeros(1), lengths.cumsum(0))).int()
    table = table[[sequence for sequence, _, _ in spans]]
    for row, (_, start, _) in zip(table, spans, strict=True):
        # Reading through an entry that is behind the window would crash.
        row[: max(0, start - (heads.sliding_window or start + 1) + 1) // 16] = 1 << 30
    batch = Batch(positions, sequence_ids, starts, table, len(heads.rope) - 1 - positions)
    rows = torch.cat([qkv[sequence, start:end] for sequence, start, end in spans])
    out = torch.empty(len(rows), heads.query_heads * heads.value_dim)
    side.run("rope_and_cache", rows, heads, batch)
    side.run("attend", rows, read or heads, batch, scratch=torch.full((1 << 20,), 255).byte(), out=out)
    return out


@pytest.mark.parametrize(
    ("size", "turning", "latent", "group", "window", "dtype", "tolerance"),
    [
        (64, 64, 0, 3, None, "bfloat16", 2e-2),
        (80, 80, 0, 7, 37, "float32", 2e-5),
        (6, 6, 0, 1, 1, "float16", 4e-3),
        (128, 128, 0, 4, 100, "float32", 2e-5),
        (24, 10, 0, 2, 50, "fp8", 2e-5),
        (576, 64, 512, 16, None, "float32", 2e-5),
        (11, 4, 7, 128, None, "float32", 2e-5),
    ],
)
def test_attention_with_ragged_batches_shuffled_pages_and_poisoned_memory(
    cpu, reference, size, turning, latent, group, window, dtype, tolerance
):
    kv, end = (1, 75) if latent else (2, 300)
    qkv, angles = (
        torch.randn(3, end, kv * (group + (1 if latent else 2)) * size),
        torch.randn(300, turning // 2),
    )
    table, gains = torch.randperm(57).view(3, 19).int(), torch.rand(300) + 0.5 if turning < size else None
    norm = Norm(torch.rand(latent or size) + 0.5, 1e-6) if group > 3 else None

    def fresh():
        keys, values = torch.full((2, kv, 57, 16, size), torch.nan).to(torch_dtype(dtype))
        rope = torch.cat((angles.cos(), angles.sin()), 1)
        rest = (None, None, norm, gains, latent) if latent else (values, norm, norm, gains)
        return AttentionLayer(kv * group, kv, size, size**-0.5, window, rope, keys, *rest)

    steps = [
        [(0, 0, 70), (1, 0, 1), (2, 0, 17)],
        [(2, 17, 18), (0, 70, end - 1), (1, 1, 6)],
        [(0, end - 1, end)],
    ]

    def run(side, heads, **named):
        return torch.cat([attention(side, qkv, heads, table, spans, **named) for spans in steps])

    ours, theirs = fresh(), fresh()
    results = run(cpu, ours), run(reference, theirs)
    # A 16-bit cache may round a key either way when the two differ in float32's last bit.
    assert_close(*results, atol=tolerance, rtol=0)
    assert (results[0] - results[1]).abs().median() < 1e-6
    # Nothing else may differ: keys are within a unit in the last place, and the same keys give the same.
    if not latent:  # the CPU's pages hold their keys transposed
        ours = replace(ours, keys=ours.keys.view(kv, 57, size, 16).mT.contiguous())
    unit = torch.finfo(ours.keys.dtype).eps
    assert_close(ours.keys.float(), theirs.keys.float(), atol=1e-5, rtol=unit, equal_nan=True)
    assert_close(results[0], run(reference, fresh(), read=ours), atol=2e-5, rtol=0)

    heads = fresh()
    alone = torch.cat([attention(cpu, qkv, heads, table, [(0, at, at + 1)]) for at in range(end)])
    assert torch.equal(alone, attention(cpu, qkv, fresh(), table, [(1, 0, 9), (0, 0, end)])[9:])


@pytest.mark.parametrize(("window", "has_sinks"), [(None, True), (700, False)])
def test_a_long_context_gives_the_same_bits_however_many_threads_share_it(
    open_side, reference, window, has_sinks
):
    end, sinks = 2700, torch.randn(4) if has_sinks else None
    qkv, table = torch.randn(1, end, 6 * 16), torch.randperm(170).view(1, 170).int()
    rope = torch.cat((torch.ones(end, 8), torch.zeros(end, 8)), 1)

    def run(side, *cuts):
        keys, values = torch.full((2, 1, 170, 16, 16), torch.nan)
        heads = AttentionLayer(4, 1, 16, 0.25, window, rope, keys, values, sinks=sinks)
        return torch.cat(
            [attention(side, qkv, heads, table, [(0, *span)]) for span in pairwise((0, *cuts, end))]
        )

    whole = run(open_side("cpu", threads=1))
    assert_close(whole, run(reference), atol=2e-5, rtol=0)
    for threads in (2, 7):  # one token, or a few, on each side of a segment's end
        assert torch.equal(whole, run(open_side("cpu", threads=threads), 255, 256, 257, 2045, 2051, 2699))


def test_sampling_matches_the_reference(cpu, reference):
    rows = 240
    logits, sampling = random_draws(rows, 1003)
    picks = [SamplerOutput(torch.zeros(rows, 21, dtype=torch.int32), torch.zeros(rows, 21)) for _ in range(2)]
    for side, out in zip((cpu, reference), picks, strict=True):
        side.run("sample", logits, sampling, scratch=torch.empty_like(logits), out=out)
    assert torch.equal(picks[0].ids, picks[1].ids)
    assert_close(picks[0].logprobs, picks[1].logprobs)


@pytest.mark.parametrize("routing", [Routing(True, 2.5, 5, 2, sigmoid=True), Routing(False, sigmoid=True)])
def test_sigmoid_routing_matches_the_reference_with_ties_and_extremes(cpu, reference, routing):
    logits, offsets, found = (torch.randn(40, 35) * 2).round(), torch.randn(35) / 4, []
    logits[0], logits[1], offsets[20:] = -200, torch.nan, 0
    for side in (cpu, reference):
        experts, pairs, starts = (torch.zeros(shape).int() for shape in ((40, 3), 120, 36))
        routes = Routes(experts, torch.empty(40, 3), pairs, starts)
        side.run("route", logits, torch.arange(40).int(), routing, out=routes, offsets=offsets)
        found.append(vars(routes))
    assert_close(*found, equal_nan=True)


def run_what_a_dense_float_model_does_not(cpu):
    x, ids, work = torch.randn(1, 22), torch.zeros(1).int(), Work(1, 22, 1, 1, 1, 1, 1, True, 22, 1, 22)
    routes = Routes(ids[None].clone(), torch.empty(1, 1), ids.clone(), torch.zeros(23).int())
    cpu.run("route", x, ids, Routing(True), out=routes)
    cpu.run("combine", x, routes, None, out=x.clone())
    stack = cpu.empty((22, 1, 22), "float32", QuantFormat("int4", 64, "bfloat16", True, True))
    cpu.multiply("linear_by_expert", (1, 1), work, x, stack, routes)
    cpu.linear(
        x,
        cpu.fill(
            "store_codes",
            cpu.empty(x.shape, "float32", QuantFormat("fp8", 0, "float32")),
            x.byte(),
            x[:, :1],
            None,
        ),
    )
    cpu.run("embed", ids, cpu.matrix(x, "float32", quant=QuantFormat("int8", 128, "float16")), out=x)
    keys = torch.zeros(1, 1, 16, 11).to(torch.float8_e4m3fn)
    heads = AttentionLayer(1, 1, 11, 1.0, None, torch.ones(1, 4), keys, None, kv_lora_rank=7)
    attention(cpu, x[None], heads, ids[None], [(0, 0, 1)])
    layer = DeltaNetLayer(
        1,
        torch.ones(2, 22),
        torch.ones(1),
        torch.ones(1),
        torch.ones(1, 2, 22).half(),
        torch.ones(1, 1, 8, 6),
    )
    batch = Batch(None, None, torch.tensor([0, 1]).int(), None, None, torch.tensor([[-1, 0]]).int())
    cpu.run("convolve", x, layer, batch, out=x.clone())
    cpu.run("recur", x, x[:, :2], layer, batch, out=torch.empty(1, 6))
    cpu.run("cap", x, 30.0)


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        (isa.neon("aarch64-unknown-linux-gnu"), r"fmla\s+v\d+\.4s"),
        (
            isa.Isa("avx2", "x86_64-unknown-linux-gnu", "x86-64", "+avx2,+fma,+f16c", 8, 16),
            r"vfmadd\w+ps.*ymm",
        ),
    ],
    ids=["neon", "avx2"],
)
def test_every_kernel_compiles_to_vectors_for_other_processors(
    target, instruction, tiny, open_side, monkeypatch
):
    variants, address = set(), compiler.Compiler.address

    def noted(self, variant):
        variants.add(variant)
        return address(self, variant)

    monkeypatch.setattr(compiler.Compiler, "address", noted)
    monkeypatch.setattr(isa, "chosen", lambda: isa.available()[-1])  # whose inputs are all float32
    for dtype in DTYPES:
        our_logits(tiny, [5, 6], 1, dtype=dtype)
    run_what_a_dense_float_model_does_not(open_side("cpu"))
    vectorised = {"multiply", "quantise", "attend", "modulate", "sample"}
    assert vectorised <= {variant.function.__name__ for variant in variants}
    machine = compiler.target_machine(target)
    for variant in variants:
        assembly = machine.emit_assembly(compiler.optimised(variant, target, machine))
        assert "zmm" not in assembly
        assert not re.search(r"__(extend|trunc|gnu)|\bfmaf\b", assembly), "calls a compiler's helper library"
        if variant.function.__name__ in vectorised:
            assert re.search(instruction, assembly), variant


@pytest.mark.skipif(not isa.available()[0].integer_dot, reason="needs x86's assembler")
@pytest.mark.parametrize(
    ("name", "instruction"),
    [
        ("avx2-vnni", r"\{vex\}\s*vpdpbusd.*ymm"),
        pytest.param("avx512", "vpmaddubsw.*zmm", marks=pytest.mark.slow),
        ("avx512-bf16", "vpdpbusd.*zmm"),
    ],
)
def test_integer_matmuls_assemble_for_other_processors(name, instruction, open_side):
    side, target = open_side("cpu", exact=False), isa.x86(name, isa.chosen().triple)
    side.linear(torch.ones(1, 1), side.empty((1, 1), "float32", QuantFormat("int4", 32, "float16")))
    variant = next(v for _, v in compiler._LOADED if "('per_word', 4)" in repr(v) and "multiply" in v.name)
    machine = compiler.target_machine(target)
    assert re.search(instruction, machine.emit_assembly(compiler.optimised(variant, target, machine)))


def test_compiled_kernels_are_cached_and_a_damaged_file_is_replaced(tmp_path, monkeypatch, open_side):
    def start():
        compiled, x, out = [], torch.randn(1, 8), torch.empty(1, 4)
        kept.append(compiler._LOADED)
        monkeypatch.setattr(compiler, "_LOADED", {})
        open_side("cpu", folder=tmp_path, on_compile=compiled.append).run("gate", x, out=out)
        assert_close(out, torch.nn.functional.silu(x[:, :4]) * x[:, 4:])
        return compiled

    kept = []
    assert "modulate" in start()
    assert start() == []
    path = next(tmp_path.glob("modulate-*"))
    path.write_bytes(path.read_bytes()[:-40])
    assert start() == ["modulate"]


def test_more_threads_than_cores_lose_no_item(open_side):
    x, rows, side = torch.arange(64.0).view(64, 1), torch.randperm(64).int(), open_side("cpu", threads=9)
    for _ in range(2000):
        out = torch.zeros(64, 1)
        side.run("select", x, rows, out=out)
        assert torch.equal(out, x[rows])
