"""The kernels' inline PTX, as NVIDIA's ISA defines it, since Triton's interpreter runs none."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton.language as tl
from numpy.typing import NDArray
from triton.runtime.interpreter import TensorHandle

Words = NDArray[np.uint32]


def _permute(low: Words, high: Words, selectors: Words) -> Words:
    """A nibble's low three bits pick a byte. Its fourth asks for that byte's sign in every bit instead."""
    both, result = high.astype(np.uint64) << 32 | low, np.zeros_like(low)
    for at in range(4):
        nibble = selectors >> 4 * at & 15
        byte = (both >> (nibble & 7) * 8 & 255).astype(np.uint32)
        result |= np.where(nibble & 8, (byte >> 7) * 255, byte) << 8 * at
    return result


def _fma_pairs(dtype: torch.dtype, *operands: Words) -> Words:
    a, b, c = (torch.from_numpy(words).view(dtype).float() for words in operands)
    return (a * b + c).to(dtype).view(torch.uint32).numpy()


_INSTRUCTIONS = {
    "prmt.b32 $0, $1, $2, $3;": _permute,
    "lop3.b32 $0, $1, $2, $3, 0xEA;": lambda a, b, c: a & b | c,  # its table is 0xF0 & 0xCC | 0xAA
    "fma.rn.f16x2 $0, $1, $2, $3;": partial(_fma_pairs, torch.float16),
    "fma.rn.bf16x2 $0, $1, $2, $3;": partial(_fma_pairs, torch.bfloat16),
}


def run_inline(text: str, _constraints: str, operands: list[Any], *_: object) -> SimpleNamespace:
    """For the interpreter's `create_inline_asm`."""
    result = _INSTRUCTIONS[text](*(each.data.astype(np.uint32, order="C") for each in operands))
    return SimpleNamespace(get_result=lambda _: TensorHandle(result, tl.uint32))
