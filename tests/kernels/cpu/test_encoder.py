"""The operations of encoders against torch's own, on every instruction set."""

from itertools import accumulate, pairwise

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from snugllm.kernels.interface import LayerNorm


def attended(side, qkv, lengths, heads):
    ids = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths)).int()
    starts, out = (
        torch.tensor([0, *accumulate(lengths)]).int(),
        torch.full((len(qkv) + 1, qkv.shape[1] // 3), 7.0),
    )
    side.run("attend_both_ways", qkv, heads, 0.4, ids, starts, out=out[:-1])
    assert (out[-1] == 7).all()
    return out[:-1]


def test_attention_matches_torch_and_does_not_depend_on_the_batch(cpu, reference):
    lengths, heads = [1, 17, 200, 3, 64, 35], 2
    qkv = torch.randn(sum(lengths), 3 * heads * 20)
    ours = attended(cpu, qkv, lengths, heads)
    assert_close(attended(reference, qkv, lengths, heads), ours, atol=1e-5, rtol=0)
    for start, end in pairwise(accumulate(lengths, initial=0)):
        parts = qkv[start:end].view(end - start, 3, heads, -1).permute(1, 2, 0, 3)
        theirs = functional.scaled_dot_product_attention(*parts, scale=0.4).transpose(0, 1).flatten(1)
        assert_close(ours[start:end], theirs, atol=1e-5, rtol=0)
        assert torch.equal(ours[start:end], attended(cpu, qkv[start:end], [end - start], heads))


@pytest.mark.parametrize("post", [False, True])
def test_layer_norm_matches_torch(cpu, post):
    residual, update, (weight, bias) = torch.randn(19, 45) + 5, torch.randn(19, 45), torch.randn(2, 45)
    theirs = functional.layer_norm(total := residual + update, [45], weight, bias, 1e-3)
    cpu.run("add_layer_norm", residual, update, LayerNorm(weight, bias, 1e-3), post=post, out=update)
    assert_close(update, theirs)
    assert_close(residual, theirs if post else total)


def test_gelu_is_the_exact_one(cpu):
    x = torch.cat((torch.linspace(-9, 9, 40_001), torch.tensor([-1e30, 1e30, torch.nan])))[None]
    theirs = functional.gelu(x.double()).float()
    cpu.run("activate", x, "gelu")
    assert_close(x, theirs, atol=3e-7, rtol=3e-7, equal_nan=True)
