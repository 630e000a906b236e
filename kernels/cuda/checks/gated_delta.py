"""Checks a Gated DeltaNet layer through steps that start, go on, branch from one state, and are padded."""

from functools import partial
from itertools import accumulate

import torch

from ...interface import Batch, DeltaNetLayer
from ...self_test import DeltaNetShape
from .comparer import Comparer, poison

# For each sequence: its tokens, the slot that it reads, and the one that it writes. Then the padding.
_STEPS = [
    ([(19, -1, 2), (1, -1, 0)], 0),
    ([(1, 0, 0), (2, 2, 3), (5, 2, 1)], 0),
    ([(1, 3, 3)], 3),
    ([(16, 1, 1)], 0),
    ([(3, 1, -1), (2, -1, -1), (1, 0, 0)], 0),
]
_SLOTS = 5


def check_delta_net(on: Comparer, shape: DeltaNetShape) -> None:
    random, heads = partial(on.random, dtype=torch.float32), shape.value_heads
    channels = 2 * shape.key_heads * shape.key_dim + heads * shape.value_dim
    conv_state = poison(_SLOTS, shape.conv_kernel_size, channels, dtype=on.dtype)
    state = poison(_SLOTS, heads, shape.key_dim, shape.value_dim)
    conv_weight = random(shape.conv_kernel_size, channels)
    decay = (random(heads) - 2, random(heads))
    layer = DeltaNetLayer(shape.key_heads, conv_weight, *decay, conv_state, state, shape.tiled)
    for sequences, padding in _STEPS:
        ends, unused = [*accumulate(count for count, *_ in sequences)], 4 - len(sequences)
        starts = torch.tensor([0, *ends] + ends[-1:] * unused, dtype=torch.int32)
        slots = torch.tensor([slots for _, *slots in sequences] + [[4, 4]] * unused, dtype=torch.int32)
        shared = {"layer": layer, "batch": Batch(None, None, starts, None, None, slots)}
        x = on.random(ends[-1] + padding, channels)
        on.compare("convolve", on.tolerance, None, x=x, **shared, out=poison(*x.shape, dtype=on.dtype))
        rates = on.random(len(x), 2 * heads) * 3
        out = poison(len(x), heads * shape.value_dim, dtype=on.dtype)
        on.compare("recur", on.tolerance, None, x=x, rates=rates, **shared, out=out)
