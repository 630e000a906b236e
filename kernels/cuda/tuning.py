"""How the tiles of `tiles.py` are changed for one GPU, once `llm doctor --tune` has timed them there."""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeGuard

from ..layouts import QuantFormat
from .tiles import MatmulTile, Tile


class Variation(NamedTuple):
    splits: float = 1  # multiplies the programs that split-K or split-KV aims for
    stages: int = 0  # is added to the software pipeline's
    size: int = 1  # multiplies a matmul tile's rows, or an attention tile's KV cache tokens

    def of_matmul(self, tile: MatmulTile, *, may_add_warps: bool) -> MatmulTile:
        size = self.size if may_add_warps and tile.warps * self.size <= 8 else 1
        return tile._replace(
            rows=tile.rows * size, warps=tile.warps * size, stages=max(1, tile.stages + self.stages)
        )

    def of_attention(self, tile: Tile) -> Tile:
        return tile._replace(block=tile.block * self.size, stages=max(1, tile.stages + self.stages))


# The values to try. Splits come first, because they need no compiling.
CHOICES: dict[str, tuple[Any, ...]] = {"splits": (0.5, 2), "stages": (-1, 1), "size": (2,)}


class Tuning:
    """While a `trial` is set, it applies to every launch, or only to those with the `tried_tile`."""

    def __init__(self, remembered: Mapping[str, object]) -> None:
        self._winners = {key: Variation(*value) for key, value in remembered.items() if _is_choice(value)}
        self.trial: Variation | None = None
        self.tried_tile: Tile | MatmulTile | None = None
        self.last: tuple[str, Tile | MatmulTile] | None = None  # the latest launch's key and usual tile

    def for_matmul(
        self, rows: int, columns: int, quant: QuantFormat | None, tokens: int, usual: MatmulTile
    ) -> Variation:
        """`tokens` is how many meet one matrix."""
        return self._find(f"matmul {rows} {columns} {quant} {usual} {tokens < usual.tokens}", usual)

    def for_attention(self, query_heads: int, kv_heads: int, head_dim: int, usual: Tile) -> Variation:
        return self._find(f"attention {query_heads} {kv_heads} {head_dim} {usual}", usual)

    def _find(self, key: str, usual: Tile | MatmulTile) -> Variation:
        self.last = key, usual
        if self.trial and self.tried_tile in (None, usual):
            return self.trial
        return self._winners.get(key, Variation())


def _is_choice(value: object) -> TypeGuard[list[Any]]:
    """A note may have been damaged."""
    allowed = [(usual, *CHOICES[name]) for name, usual in Variation()._asdict().items()]
    if not isinstance(value, list) or len(value) != len(allowed):
        return False
    return all(map(tuple.__contains__, allowed, value)) and type(value[1]) is type(value[2]) is int
