"""Checks the operations of encoders and of pooling."""

import torch

from ...interface import LayerNorm, Ungated
from .comparer import Comparer, poison


def check_both_ways(on: Comparer, shape: tuple[int, int]) -> None:
    """Sequences that start inside tiles and at their edges, one token long and longer than a tile."""
    heads, head_dim = min(2, shape[0]), shape[1]
    lengths = torch.tensor([1, 127, 131, 5])
    starts = torch.cat((lengths[:1] * 0, lengths.cumsum(0), lengths.sum().repeat(2))).int()
    ids = torch.arange(len(lengths)).repeat_interleave(lengths).int()
    qkv, out = on.random(len(ids), 3 * heads * head_dim), poison(len(ids), heads * head_dim, dtype=on.dtype)
    arguments = {"heads": heads, "scale": 2 * head_dim**-0.5, "sequence_ids": ids, "starts": starts}
    on.compare("attend_both_ways", on.tolerance, qkv=qkv, **arguments, out=out)


def check_layer_norm(on: Comparer, shape: tuple[int, bool]) -> None:
    width, post = shape
    weight, bias = (on.random(width, dtype=torch.float32) for _ in range(2))
    norm, update = LayerNorm(weight, bias, 1e-2), on.random(3, width)
    for added, out in ((None, poison(3, width, dtype=on.dtype)), (update, update)):
        residual = on.random(3, width, dtype=torch.float32) + 3
        on.compare(
            "add_layer_norm", on.tolerance, residual=residual, update=added, norm=norm, post=post, out=out
        )


def check_ungated(on: Comparer, shape: tuple[int, Ungated]) -> None:
    x = on.random(3, shape[0]) * torch.tensor([[8], [1], [3]])
    on.compare("activate", on.tolerance, x=x, activation=shape[1])


def check_pool(on: Comparer, shape: tuple[int, bool]) -> None:
    width, into_float32 = shape
    spans = torch.tensor([[0, 1], [1, 70], [69, 70]], dtype=torch.int32)
    out = poison(len(spans), width, dtype=torch.float32 if into_float32 else on.dtype)
    on.compare("pool", on.tolerance, x=on.random(70, width), spans=spans, out=out)
