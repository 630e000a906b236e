"""A tile's pixels as a tower's inputs. The patches of each token lie together, so merging is a reshape."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...models.vision.spec import Tower


def tile_inputs(tower: Tower, pixels: NDArray[np.uint8]) -> dict[str, NDArray[Any]]:
    """By the names of their buffers, but for the patches themselves."""
    merge, (high, wide) = tower.merge, (side // tower.patch_size for side in pixels.shape[:2])
    order = np.arange(high * wide).reshape(high // merge, merge, -1, merge).transpose(0, 2, 1, 3).ravel()
    rows, columns = np.divmod(order, wide)
    taps, weights = _position_taps(tower, rows, columns)
    inputs = {"taps": taps.ravel().astype(np.int32), "tap_weights": weights.astype(np.float32)}
    inputs["starts"] = np.array([0, len(order)], np.int32)
    if tower.rope_theta:
        half = tower.head_dim // 2
        frequencies = 1 / np.float32(tower.rope_theta) ** (np.arange(0, half, 2, dtype=np.float32) / half)
        axes = (columns, rows) if tower.family == "gemma4" else (rows, columns)
        angles = np.hstack([np.outer(axis.astype(np.float32), frequencies) for axis in axes])
        inputs["rope"] = np.hstack((np.cos(angles), np.sin(angles)))
    return inputs


def patches_of(tower: Tower, band: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Of one row of tokens, normalised."""
    merge, side = tower.merge, tower.patch_size
    values = (band.astype(np.float32) / 255 - np.array(tower.mean, "f")) / np.array(tower.std, "f")
    patches = (
        values.reshape(merge, side, -1, merge, side, 3).transpose(2, 0, 3, 1, 4, 5).reshape(-1, side**2, 3)
    )
    if not tower.channels_last:
        patches = patches.transpose(0, 2, 1)[:, :, None].repeat(tower.patch_width // (3 * side**2), 2)
    flat: NDArray[np.float32] = patches.reshape(len(patches), -1)
    return flat


def _position_taps(
    tower: Tower, rows: NDArray[Any], columns: NDArray[Any]
) -> tuple[NDArray[Any], NDArray[Any]]:
    """The rows of the table that make each patch's position embedding, and their weights."""
    if tower.family == "gemma4":  # a table for each axis
        return np.stack((columns, rows + tower.table_rows // 2), 1), np.ones((len(rows), 2))
    side = math.isqrt(tower.table_rows)
    if tower.taps == 1:
        return rows * side + columns, np.ones((len(rows), 1))
    # The table is a square, which is stretched over the tile bilinearly.
    places = [axis * (side - 1) / max(1, axis.max()) for axis in (rows, columns)]
    near = [np.minimum(place.astype(int)[:, None] + [0, 1], side - 1) for place in places]
    shares = [np.stack((1 - place % 1, place % 1), 1) for place in places]
    taps, weights = near[0][:, :, None] * side + near[1][:, None], shares[0][:, :, None] * shares[1][:, None]
    return taps, weights.reshape(-1, 4)
