"""Takes the fields of GGUF's blocks apart. All arrays are `[blocks, bytes]`.

numpy is slow along an axis of 16 or 32 bytes. So arithmetic is done on whole contiguous arrays, and a run of
bytes is moved as one element.
"""

import numpy as np

from .tensor_reader import Numbers


def split(blocks: Numbers, *sizes: int) -> list[Numbers]:
    """Into fields of so many bytes, each contiguous."""
    records = blocks.reshape(-1).view([(f"f{at}", f"V{size}") for at, size in enumerate(sizes)])
    return [records[f"f{at}"].copy().view(np.uint8).reshape(-1, size) for at, size in enumerate(sizes)]


def spread(packed: Numbers, bits: int, run: int, shift: int = 0) -> Numbers:
    """A byte for each code, moved `shift` bits up.

    The lowest bits of `run` bytes hold as many codes in a row, the next bits the following codes, and so on.
    """
    if (bits, run) == (1, 1):
        return np.unpackbits(packed, bitorder="little").reshape(len(packed), -1) * np.uint8(1 << shift)
    flat = packed.reshape(-1)
    codes = np.empty((len(flat) // run, 8 // bits), f"V{run}")
    for index in range(8 // bits):
        down = index * bits - shift
        field = flat >> down if down >= 0 else flat * np.uint8(1 << -down)
        field &= (1 << bits) - 1 << shift
        codes[:, index] = field.view(codes.dtype)
    return codes.view(np.uint8).reshape(len(packed), -1)


def real(half: Numbers) -> Numbers:
    """From the bytes of a float16."""
    return half.view("<f2").astype(np.float32)
