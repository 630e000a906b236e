"""The stand-in's search for races, and the fused kernels in it. The full GPU check puts all through it."""

from contextlib import closing

import pytest

triton = pytest.importorskip("triton", reason="Triton is for Linux alone")

import torch  # noqa: E402
import triton.language as tl  # noqa: E402

from gpucheck.races import Race  # noqa: E402
from snugllm.kernels.cuda.checks import attention, matmul  # noqa: E402
from snugllm.kernels.cuda.checks.comparer import Comparer  # noqa: E402
from snugllm.kernels.gpu import Gpu  # noqa: E402
from snugllm.kernels.layouts import QuantFormat  # noqa: E402
from snugllm.kernels.self_test import AttentionShape, MatrixShape, SelfTest  # noqa: E402


@triton.jit
def summed(x, FAULT: tl.constexpr):
    """Split-K in little: x is an input, two partial results, a counter, a shared copy and the sum."""
    own = tl.program_id(0)
    tl.store(x + 4, tl.load(x) + (own if FAULT == "other bits" else 0))
    if FAULT != "own store":
        tl.debug_barrier()
    tl.store(x + 1 + own, tl.load(x + 4))
    if FAULT != "no barrier":
        tl.debug_barrier()
    if tl.atomic_add(x + 3, 1, sem="relaxed" if FAULT == "relaxed" else "acq_rel") == 1:
        tl.store(x + (0 if FAULT == "in place" else 5), tl.sum(tl.load(x + 1 + tl.arange(0, 2))))


def run(fault):
    gpu = Gpu("cuda:0", "")
    with gpu.active():
        x = torch.tensor([7, 0, 0, 0, 0, 0], dtype=torch.int32).to("cuda:0")
        summed[(2,)](x, FAULT=fault)
        return x.tolist()


def test_a_sum_that_waits_for_its_parts_has_no_race(machine):
    machine(finds_races=True)
    assert run("")[5] == 14


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("other bits", "stores other bits"),
        ("own store", "its own store"),
        ("no barrier", "without waiting"),
        ("relaxed", "without waiting"),
        ("in place", "what another program reads"),
    ],
)
def test_each_kind_of_race_is_found(machine, fault, words):
    machine(finds_races=True)
    with pytest.raises(Race, match=words):
        run(fault)


def test_a_lone_tokens_fused_kernels_have_no_race(machine, monkeypatch):
    """With split-K, gathered inputs and a gate; and with RoPE, split-KV and splits that see nothing."""
    machine(finds_races=True)
    monkeypatch.setattr(attention, "_STEPS", [([(0, 0, 70)], 0, None), ([(0, 70, 71)], 0, None)])
    quant = QuantFormat("int4", 32, "float16", reordered=True)
    with closing(Comparer(SelfTest("cuda:0", "", "float16", "float16", False, 8, 64))) as on:
        matmul.check_matrix(on, matmul.shrunk(MatrixShape("logits", 96, 544, quant, gated="both")))
        attention.check_attention(on, AttentionShape(2, 1, 16, True))
    assert {"linear_and_gate", "rope_and_attend"} <= {*on.worst}
