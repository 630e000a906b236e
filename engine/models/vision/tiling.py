"""The sizes to which a picture is scaled, as each family's own processor scales it."""

import math
from typing import NamedTuple

from .spec import Tower

Size = tuple[int, int]  # height and width


class Tiling(NamedTuple):
    resizes: tuple[Size, ...]  # in turn
    tile: Size
    grid: Size = (0, 0)  # of tiles, if it is cut up. A last tile then shows the whole

    @property
    def tiles(self) -> int:
        return self.grid[0] * self.grid[1] + 1


def tiling_of(tower: Tower, height: int, width: int) -> Tiling:
    if tower.family == "smolvlm":
        return _split(tower, height, width)
    size = (tower.tile_side,) * 2 if tower.tile_side else _scaled(tower, height, width)
    return Tiling((size,), size)


def _scaled(tower: Tower, height: int, width: int) -> Size:
    """To whole tokens. Gemma 4 takes as many as it may, and Qwen about as many as there are pixels for."""
    side, most_pixels = tower.token_side, tower.most_tokens * tower.token_side**2
    rows, columns = round(height / side), round(width / side)
    if rows * columns * side**2 < tower.least_pixels:
        gain = math.sqrt(tower.least_pixels / (height * width))
        rows, columns = math.ceil(height * gain / side), math.ceil(width * gain / side)
    if tower.family == "gemma4":
        gain = math.sqrt(most_pixels / (height * width))
        rows, columns = math.floor(height * gain / side), math.floor(width * gain / side)
    elif rows * columns > tower.most_tokens:  # the same but for its rounding, which decides a square's size
        loss = math.sqrt(height * width / most_pixels)
        rows, columns = math.floor(height / loss / side), math.floor(width / loss / side)
    rows = max(1, min(rows, tower.most_tokens))
    return rows * side, max(1, min(columns, tower.most_tokens // rows)) * side


def _split(tower: Tower, height: int, width: int) -> Tiling:
    side = tower.tile_side
    longest = side * max(1, math.isqrt(tower.most_tokens // tower.tile_tokens - 1))
    ratio = width / height
    shorter = int(longest / ratio) if width >= height else int(longest * ratio)
    shorter = max(1, shorter + shorter % 2)
    first = (shorter, longest) if width >= height else (longest, shorter)
    ratio = first[1] / first[0]
    shorter = side * max(1, math.ceil((int(longest / ratio) if ratio >= 1 else int(longest * ratio)) / side))
    second = (shorter, longest) if ratio >= 1 else (longest, shorter)
    grid = (second[0] // side, second[1] // side) if longest > side else (0, 0)
    return Tiling((first, second), (side, side), grid)
