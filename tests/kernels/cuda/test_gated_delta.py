"""The chunked form of the gated delta rule, against the reference's scan."""

from contextlib import closing

import pytest
import torch

from snugllm.kernels.cuda.checks.comparer import TOLERANCES, Comparer, poison
from snugllm.kernels.interface import Batch, DeltaNetLayer
from snugllm.kernels.self_test import SelfTest


# Repeated keys that are fully written and never fade make the triangular system hardest. At the other end,
# the state fades by far more in a chunk than float32 can hold.
@pytest.mark.parametrize(
    ("log_decay", "repeats", "tiled"),
    [(-20.0, True, False), (-2.0, False, True), (3.0, False, False)],
)
def test_chunks_give_what_a_scan_does(machine, log_decay, repeats, tiled):
    cuda, heads, key_dim, value_dim = machine().cuda, 4, 24, 20
    with closing(Comparer(SelfTest("cuda:0", "", "bfloat16", "bfloat16", False, 8, 64, (8,), ()))) as on:
        starts, slots = torch.tensor([0, 15, 65, 81]).int(), torch.tensor([[0, 1], [0, 2], [-1, 3]]).int()
        x, rates = on.random(83, 4 * key_dim + heads * value_dim), on.random(83, 2 * heads) * 3
        if repeats:
            x[:, : 4 * key_dim], rates[:, :heads] = x[0, : 4 * key_dim].clone(), 20
        state = on.random(4, heads, key_dim, value_dim, dtype=torch.float32)
        layer = DeltaNetLayer(
            2, None, torch.full((heads,), log_decay), torch.zeros(heads), None, state, tiled
        )
        batch, out = Batch(None, None, starts, None, None, slots), poison(83, heads * value_dim)
        # The results are float32 here, so that no rounding to 16 bits hides an error.
        on.compare(
            "recur", 10 * TOLERANCES[torch.float32], x=x, rates=rates, layer=layer, batch=batch, out=out
        )
    assert "recur_chunks" in cuda.log
