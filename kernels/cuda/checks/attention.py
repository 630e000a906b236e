"""Checks RoPE, the write to the KV cache and paged attention, through steps of every kind."""

from dataclasses import replace
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from ...interface import AttentionLayer, Batch, Norm
from ...layouts import PAGE_TOKENS, Work
from ...self_test import AttentionShape
from ...torch_backend import torch_dtype
from ..attention import can_rotate, rotated_row
from ..layout import CudaLayout
from .comparer import TOLERANCES, Comparer, poison, require_close

# (sequence, start, end) spans, tokens of padding, and the window. The first is too long to be split, and
# the rest read what it cached: a mixed batch, decoding, a lone stream, a small prompt as it is captured,
# and the lone stream in a window.
_STEPS = [
    ([(0, 0, 230), (1, 0, 1), (2, 0, 33)], 0, None),
    ([(2, 33, 34), (0, 230, 249), (1, 1, 6)], 0, 100),
    ([(1, 6, 7), (0, 249, 250), (2, 34, 35)], 1, 37),
    ([(0, 250, 251)], 0, None),
    ([(2, 35, 38)], 1, None),
    ([(0, 251, 252)], 0, 37),
]
_SEQUENCES, _LONGEST = 4, 256


def check_attention(on: Comparer, shape: AttentionShape) -> None:
    pages = _SEQUENCES * _LONGEST // PAGE_TOKENS
    table = torch.randperm(pages, generator=on.generator).view(_SEQUENCES, -1).int()
    angles = on.random(_LONGEST, (shape.head_dim - shape.nope_dim) // 2, dtype=torch.float32)
    cache_dtype = torch_dtype(on.self_test.cache_dtype)
    keys = poison(shape.kv_heads, pages, PAGE_TOKENS, shape.head_dim, dtype=cache_dtype)
    sharp = 2 * shape.head_dim**-0.5  # so that a key too many or too few shows
    rope = torch.cat((angles.cos(), angles.sin()), 1)
    sizes = (shape.query_heads, shape.kv_heads, shape.head_dim)
    layer = AttentionLayer(*sizes, sharp, None, rope, keys, keys.clone())
    if shape.mla:
        layer = replace(layer, values=None, kv_lora_rank=shape.nope_dim)
    if shape.normalised:
        query_norm, key_norm = (
            Norm(1 + on.random(layer.value_dim, dtype=on.norm_dtype) / 4, epsilon) for epsilon in (1e-6, 0.1)
        )
        layer = replace(layer, query_norm=None if shape.mla else query_norm, key_norm=key_norm)
    if shape.query_gains:
        layer = replace(layer, query_gains=1 + on.random(_LONGEST, dtype=torch.float32) / 4)
    if shape.value_norm:
        layer = replace(layer, value_epsilon=0.2)
    if shape.sinks:  # as large as the largest scores, or they would not show
        layer = replace(layer, sinks=4 + 2 * on.random(shape.query_heads, dtype=torch.float32))
    if shape.shares_kv:
        keys, values = on.random(*keys.shape).to(cache_dtype), on.random(*keys.shape).to(cache_dtype)
        layer = replace(layer, shares_kv=True, keys=keys, values=values)
    for spans, padding, window in _STEPS:
        _step(on, replace(layer, sliding_window=window), table, spans, padding, shape.horizons)


def _step(
    on: Comparer,
    layer: AttentionLayer,
    table: Tensor,
    spans: list[tuple[int, int, int]],
    padding: int,
    looks_ahead: bool = False,
) -> None:
    tokens = [(index, at) for index, (_, start, end) in enumerate(spans) for at in range(start, end)]
    sequence_ids, positions = torch.tensor(tokens + [(0, -1)] * padding, dtype=torch.int32).T.contiguous()
    ends = [*accumulate(end - start for _, start, end in spans)]
    starts = torch.tensor([0, *ends] + ends[-1:] * (_SEQUENCES - len(spans)), dtype=torch.int32)
    rope_positions = positions * 7 % _LONGEST
    page_table = table[[span[0] for span in spans]]
    batch = Batch(positions.clone(), sequence_ids.clone(), starts, page_table, rope_positions)
    real = slice(len(tokens))  # the reference is never given padding
    unpadded = Batch(positions[real], sequence_ids[real], starts, page_table, rope_positions[real])
    if looks_ahead:  # to the end of a block of 100 tokens, or of the step
        lasts = torch.tensor([end - 1 for *_, end in spans], dtype=torch.int32)[sequence_ids]
        horizons = torch.minimum(positions // 100 * 100 + 99, lasts)
        batch, unpadded = replace(batch, horizons=horizons), replace(unpadded, horizons=horizons[real])

    all_heads = layer.query_heads + (1 if layer.kv_lora_rank else 2) * layer.kv_heads
    qkv = on.random(len(positions), all_heads * layer.head_dim)
    out = poison(len(qkv), layer.query_heads * layer.value_dim, dtype=on.dtype)
    work = Work(1, 1, 1, layer.query_heads, layer.head_dim, 1, 1)
    scratch = torch.full((CudaLayout().scratch_bytes(work),), 255, dtype=torch.uint8)
    tolerance = max(on.tolerance, TOLERANCES.get(layer.keys.dtype, 0))

    def rotate() -> None:
        on.reference.rope_and_cache(qkv[real], layer, unpadded)

    def cache_as_rounded(rotated: Tensor) -> None:
        """A last bit can decide between two fp8 values, so the KV cache is made from the GPU's own keys."""
        no_rotation = torch.tensor([1.0, 0.0]).repeat(_LONGEST, 1)
        plain = replace(layer, rope=no_rotation, query_norm=None, key_norm=None, value_epsilon=None)
        on.reference.rope_and_cache(rotated[real], plain, unpadded)

    def rotate_as_rounded() -> None:
        rotate()
        cache_as_rounded(on.found(qkv))

    def fused() -> None:
        """It leaves `qkv` alone, and has its rotated heads in the scratch."""
        before, rotated = qkv.clone(), rotated_row(on.found(scratch), qkv)
        rotate()
        read = slice(layer.query_heads * layer.head_dim if layer.shares_kv else None)
        require_close("rope_and_attend", rotated[:, read], qkv[:, read], tolerance)
        if in_fp8:
            cache_as_rounded(rotated.clone())
        qkv[:, read] = rotated[:, read]
        attend()
        qkv.copy_(before)

    in_fp8 = layer.keys.dtype.itemsize == 1
    attend = partial(on.reference.attend, qkv[real], layer, unpadded, scratch=scratch, out=out[real])
    if len(qkv) == 1 and can_rotate(layer):
        arguments = {"qkv": qkv, "layer": layer, "batch": batch, "scratch": scratch, "out": out}
        on.compare("rope_and_attend", tolerance, fused, **arguments)
        return
    if len(qkv) > _LONGEST:  # it takes each token by itself, so a long step shows nothing more
        rotate()
    else:
        oracle = rotate_as_rounded if in_fp8 else rotate
        on.compare("rope_and_cache", tolerance, oracle, qkv=qkv, layer=layer, batch=batch)
    on.compare("attend", tolerance, attend, qkv=qkv, layer=layer, batch=batch, scratch=scratch, out=out)
