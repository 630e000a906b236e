"""Attention's tile sizes, by card. A table, so that no start waits for tuning."""

from typing import NamedTuple

from .layout import PARTIAL_TOKENS

MOST_SPLITS = 64


class Tile(NamedTuple):
    rows: int  # tokens times the queries of one KV head
    block: int  # cached tokens at a time
    warps: int
    stages: int


# For heads of up to so many channels: the tiles for decoding and for prefill. Shared memory sets the limits.
_Table = dict[int, tuple[Tile, Tile]]
_HOPPER: _Table = {  # 227 KiB, and matmuls that read it directly
    64: (Tile(16, 64, 4, 3), Tile(128, 64, 8, 3)),
    128: (Tile(16, 64, 4, 3), Tile(128, 64, 8, 3)),
    256: (Tile(16, 32, 4, 3), Tile(64, 32, 8, 2)),
}
_AMPERE: _Table = {  # 99 KiB on consumer cards; an A100 or a B200 has more, but would spill registers
    64: (Tile(16, 64, 4, 3), Tile(128, 64, 8, 3)),
    128: (Tile(16, 64, 4, 3), Tile(128, 32, 8, 3)),
    256: (Tile(16, 32, 4, 3), Tile(64, 32, 8, 2)),
}
_B200: _Table = _AMPERE | {64: (Tile(16, 64, 4, 3), Tile(128, 32, 8, 3))}  # Triton 3.6 spills with 64
# Without tensor cores: for float32, and for cards before Ampere, on which Triton does not use them.
_PLAIN: _Table = {
    128: (Tile(16, 16, 4, 1), Tile(32, 16, 8, 1)),
}
_LAST_RESORT = (Tile(16, 16, 8, 1), Tile(16, 16, 8, 1))


def attention_tile(capability: tuple[int, int], size: int, group: int, *, wide: bool, decoding: bool) -> Tile:
    """`wide` says that queries or the cache are float32."""
    table = {9: _HOPPER, 10: _B200}.get(capability[0], _AMPERE)
    table = _PLAIN if wide or capability < (8, 0) else table
    tile = next((tiles for most, tiles in table.items() if size <= most), _LAST_RESORT)[not decoding]
    return tile._replace(rows=max(tile.rows, 1 << (group - 1).bit_length()))


def attention_splits(processors: int, programs: int, tokens: int, *, decoding: bool) -> int:
    """Into how many parts to cut each context, so that a small batch still fills the card.

    Decoding waits on memory, so it wants several programs on each multiprocessor.
    """
    wanted = processors * (4 if decoding else 1) // programs
    return max(1, min(wanted, MOST_SPLITS, PARTIAL_TOKENS // tokens))
