"""The stand-in's search for races. test_gpu_check.py puts the real kernels through it."""

import pytest

triton = pytest.importorskip("triton", reason="Triton is for Linux alone")

import torch  # noqa: E402
import triton.language as tl  # noqa: E402

from gpucheck.races import Race  # noqa: E402
from snugllm.kernels.gpu import Gpu  # noqa: E402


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
