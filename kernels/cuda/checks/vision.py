"""Checks the operations that only vision towers use."""

import torch

from ...interface import HeadRotation, Norm, Routes
from ...self_test import TowerShape
from .comparer import Comparer, poison


def check_tower(on: Comparer, shape: TowerShape) -> None:
    def exact(*sizes: int) -> torch.Tensor:
        return on.random(*sizes, dtype=torch.float32)

    width, text_width = shape.heads * shape.head_dim, on.self_test.hidden_size
    rows = torch.tensor([-1, 4, 0, -1], dtype=torch.int32)
    on.compare("splice", 1e-9, x=on.random(5, text_width), rows=rows, out=exact(4, text_width))
    out, routes = on.random(3, width), Routes(None, exact(3, shape.taps), None, None)
    on.compare(
        "combine", on.tolerance, x=on.random(3 * shape.taps, width), routes=routes, shared=out, out=out
    )
    if shape.gap:
        angles, norms = exact(3, shape.head_dim // 2), (Norm(exact(shape.head_dim), 0.1) for _ in range(2))
        rope = torch.cat((angles.cos(), angles.sin()), 1)
        rotation = HeadRotation(shape.heads, shape.gap, rope, *(norms if shape.normalised else ()))
        on.compare("rotate", on.tolerance, qkv=on.random(3, 3 * width), rotation=rotation)
    if shape.normalised:
        low, high, out = torch.tensor([-0.5]), torch.tensor([1.0]), poison(3, 3 * width, dtype=on.dtype)
        x = on.random(3, 3 * width)
        on.compare("clamp", 1e-9, x=x, low=low, high=high, first=width, count=width, out=out)
        on.compare("standardise", 2e-5, x=exact(3, width), gain=7.0, shift=exact(width), scale=exact(width))
        spans = torch.tensor([[0, 9], [9, 18]], dtype=torch.int32)
        on.compare("pool", 2e-5, x=exact(18, width), spans=spans, out=poison(2, width))
