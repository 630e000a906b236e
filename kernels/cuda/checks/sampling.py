"""Checks the sampler, with each kind of sampling parameter."""

from itertools import accumulate

import torch
from torch import Tensor

from ...interface import SamplerOutput, SamplingBatch
from ...layouts import MAX_TOP_LOGPROBS, mask_words
from .comparer import Comparer, poison


def check_sampling(on: Comparer) -> None:
    """A few tokens hold nearly all the mass, so that rounding cannot change the sampled token."""
    width = on.self_test.vocab_size
    rules = [  # temperature, top-k, top-p, min-p, logprobs, tokens with a penalty and bias
        (0.0, 0, 1.0, 0.0, 0, 0),
        (0.0, 0, 1.0, 0.0, MAX_TOP_LOGPROBS, 30),
        (1.0, 0, 1.0, 0.0, 1, 0),
        (0.7, 9, 1.0, 0.0, 0, 0),
        (2.0, 0, 0.6, 0.0, 0, 5),
        (1.5, 25, 0.9, 0.2, 0, 30),
        (0.0, 0, 1.0, 0.0, 2, 0),  # this and the next have masks
        (1.5, 9, 0.9, 0.0, 0, 30),
    ]
    rows, words = len(rules), mask_words(width)
    masks = torch.randint(-(1 << 31), 1 << 31, (1 + 2 * words,), generator=on.generator).int()
    logits, edits = on.random(rows, width, dtype=torch.float32) - 60, []
    for row, rule in enumerate(rules):
        likely = torch.randperm(width, generator=on.generator)[:40]
        logits[row, likely] = (on.random(len(likely), dtype=torch.float32) * 4).round() / 4  # with ties
        changes = on.random(2, len(likely), dtype=torch.float32)
        edits.append(torch.stack((likely, changes[0].abs() + 0.5, changes[1]), 1)[: rule[5]])
    for row, start in ((-2, 1), (-1, 1 + words)):  # so that a sampler that ignores a mask is always wrong
        logits[row, 1] = 30
        masks[start] = masks[start] & ~2 | 1
    temperature, top_k, top_p, min_p, top_count, _ = map(torch.tensor, zip(*rules, strict=True))
    batch = SamplingBatch(
        *(temperature, top_k.int(), top_p, min_p, torch.rand(rows, generator=on.generator)),
        top_count=top_count.int().clamp(max=width),
        edit_starts=torch.tensor([0, *accumulate(map(len, edits))], dtype=torch.int32),
        edits=torch.cat(edits),
        mask_starts=torch.tensor([-1] * (rows - 2) + [1, 1 + words], dtype=torch.int32),
        masks=masks,
    )
    check_sample(on, logits, batch)


def check_sample(on: Comparer, logits: Tensor, batch: SamplingBatch) -> None:
    shape = (len(logits), 1 + MAX_TOP_LOGPROBS)
    out = SamplerOutput(torch.full(shape, -1, dtype=torch.int32), poison(*shape))
    on.compare("sample", 1e-4, logits=logits, batch=batch, scratch=poison(*logits.shape), out=out)
