"""Tile sizes, by GPU. Tables, so that no start waits for tuning. `tuning.py` may vary them."""

from typing import NamedTuple

from ..interface import Matrix
from .layout import PARTIAL_TOKENS

ROW_BLOCK = 1024
MOST_SPLITS = 64
MOST_MATMUL_SPLITS = 16


def blocks(size: int, block: int) -> int:
    return -(-size // block)


def power_of_two(size: int, least: int = 16) -> int:
    return max(least, 1 << (size - 1).bit_length())


def expert_lanes(experts: int) -> int:
    """At least one a thread, so that most models share a variant."""
    return power_of_two(experts, 128)


class Tile(NamedTuple):
    rows: int  # tokens times the queries of one KV head
    block: int  # KV cache tokens at a time
    warps: int
    stages: int


# For heads of up to so many channels: the tiles for decoding and for prefill. Shared memory sets the limits.
_Table = dict[int, tuple[Tile, Tile]]
_HOPPER: _Table = {  # 227 KiB, and matmuls that read it directly
    64: (Tile(16, 64, 4, 3), Tile(128, 64, 8, 3)),
    128: (Tile(16, 64, 4, 3), Tile(128, 64, 8, 3)),
    256: (Tile(16, 32, 4, 3), Tile(64, 32, 8, 2)),
    512: (Tile(16, 32, 8, 3), Tile(32, 32, 8, 2)),
}
_AMPERE: _Table = {  # 99 KiB on consumer GPUs; an A100 or a B200 has more, but would spill registers
    64: (Tile(16, 64, 4, 3), Tile(128, 64, 8, 3)),
    128: (Tile(16, 64, 4, 3), Tile(128, 32, 8, 3)),
    256: (Tile(16, 32, 4, 3), Tile(64, 32, 8, 2)),
    512: (Tile(16, 32, 8, 2), Tile(32, 32, 8, 2)),
}
_B200: _Table = _AMPERE | {64: (Tile(16, 64, 4, 3), Tile(128, 32, 8, 3))}  # Triton 3.6 spills with 64
# Without tensor cores: for float32, and for GPUs before Ampere, on which Triton does not use them.
_PLAIN: _Table = {
    128: (Tile(16, 16, 4, 1), Tile(32, 16, 8, 1)),
    256: (Tile(16, 16, 8, 1), Tile(16, 16, 8, 1)),
}
_LAST_RESORT = (Tile(8, 16, 8, 1), Tile(8, 16, 8, 1))  # an MLA head in 64 KiB


def attention_tile(capability: tuple[int, int], size: int, *, wide: bool, decoding: bool) -> Tile:
    """`wide` says that queries or the KV cache are float32."""
    table = {9: _HOPPER, 10: _B200}.get(capability[0], _AMPERE)
    table = _PLAIN if wide or capability < (8, 0) else table
    return next((tiles for most, tiles in table.items() if size <= most), _LAST_RESORT)[not decoding]


def attention_group(queries: int, tile: Tile) -> int:
    """How many of a KV head's `queries` share a tile: all, or the most that fit and divide them."""
    return next(group for group in range(min(queries, tile.rows), 0, -1) if queries % group == 0)


def attention_splits(processors: int, programs: int, tokens: int, *, decoding: bool) -> int:
    """Split-KV: into how many parts to cut each context, so that a small batch still fills the GPU.

    Decoding waits on memory, so it wants several programs on each multiprocessor.
    """
    wanted = processors * (4 if decoding else 1) // programs
    return max(1, min(wanted, MOST_SPLITS, PARTIAL_TOKENS // tokens))


def merges_splits(group: int, value_dim: int, *, decoding: bool) -> bool:
    """Whether attention's last program merges a tile's splits, rather than a kernel with one for each head.

    It then reads up to 256 KiB, which should take about as long as a launch.
    """
    return decoding and group * value_dim <= 1024


class MatmulTile(NamedTuple):
    rows: int  # of the weight
    columns: int
    tokens: int
    warps: int
    stages: int


def matmul_tile(capability: tuple[int, int], weight: Matrix, tokens: int, *, wide: bool) -> MatmulTile:
    """`tokens` is how many are likely to meet one matrix. `wide` says that they are float32."""
    quant = weight.quant
    if wide or capability < (8, 0):
        return MatmulTile(64, 32, 16, 4, 2)
    # A wide tile shares the loop's own instructions among more weights.
    family = quant.family if quant else "float"
    if (family == "blocks" and tokens <= 16) or (family == "int4" and weight.order is None and tokens <= 32):
        return MatmulTile(32, 256, 16, 2, 3) if capability[0] in (9, 10) else MatmulTile(64, 256, 16, 4, 3)
    # Two warps are too few for sm_90's wgmma, whose registers ptxas before 13.3 may overwrite.
    if quant and family != "blocks" and capability[0] == 9:
        stages = 2 if family == "int4" and quant.has_zeros else 3  # or their experts spill
        return MatmulTile(32, 128, 16, 2, 4) if tokens <= 32 else MatmulTile(64, 64, 64, 2, stages)
    if family == "blocks":  # with 64 tokens, two warps would decode each weight
        spills = quant and quant.bits == 2 and capability[0] == 12  # with three stages
        return MatmulTile(64, 128, 32, 2, 2 if spills else 3)
    if tokens <= 32:  # waits on memory: small, so that many programs are resident, each reading far ahead
        return MatmulTile(64, 128 if quant else 64, 16, 4, 4 if quant and quant.bits == 4 else 3)
    if not quant and capability[0] == 12:  # with 64 columns, ptxas spills to stay within 128 registers
        return MatmulTile(128, 32, 64, 8, 4)
    if family == "fp8" and quant and quant.group and capability == (8, 0):  # Triton 3.6 spills with 4 warps
        return MatmulTile(128, 64, 64, 8, 3)
    # Wide weights and a gather each take more registers than four warps have.
    return MatmulTile(128, 64, 64, 4 if quant and weight.order is None else 8, 3)


def matmul_splits(processors: int, token_tiles: int, rows: int, columns: int, room: int) -> int:
    """Split-K: into how many parts to cut the columns, so that a small batch still fills the GPU.

    There is `room` for so many partial results. The tile has no say, so more tokens never mean more splits.
    """
    wanted = 4 * processors // (token_tiles * blocks(rows, 64))
    return max(1, min(wanted, columns // 256, room, MOST_MATMUL_SPLITS))


def most_split_tiles(processors: int) -> int:
    """`matmul_splits` splits at most two tiles of 64 rows for each multiprocessor, and a tile may have 32.

    `attention_splits` splits as many, in a grid of up to twice that size. Tuning may double the splits.
    """
    return 8 * processors
