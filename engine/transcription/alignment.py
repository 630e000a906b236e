"""When each token was spoken: the cheapest path through the cross-attention of a few heads."""

import numpy as np
import torch
from torch import Tensor

_FILTER_WIDTH = 7


class Alignment:
    """Of `rows` of the tokens with the first `positions` of the window, which are 20 ms each."""

    def __init__(self, rows: slice, positions: int) -> None:
        self._rows, self._positions, self._total = rows, max(positions, _FILTER_WIDTH), torch.zeros(())

    def add(self, scores: Tensor) -> None:
        weights = scores[self._rows, : self._positions].softmax(1)
        deviation, mean = torch.std_mean(weights, 0, correction=0)
        weights = ((weights - mean) / deviation).nan_to_num(0.0)
        padded = torch.nn.functional.pad(weights, (_FILTER_WIDTH // 2,) * 2, mode="reflect")
        self._total = self._total + padded.unfold(1, _FILTER_WIDTH, 1).median(2).values

    def starts(self) -> list[int]:
        """For each row, its first position on the path. This is dynamic time warping, a row at a time."""
        costs = -self._total.double().numpy()
        best = np.cumsum(costs[0])
        entries, diagonals = [], []
        for row in costs[1:]:
            shifted, sums = np.append(np.inf, best[:-1]), np.cumsum(row)
            # Entering the row at k and staying until j costs arrival[k] + sums[j] - sums[k] + row[k].
            entering = np.minimum(best, shifted) - sums + row
            least = np.minimum.accumulate(entering)
            entries.append(np.maximum.accumulate(np.where(entering == least, np.arange(len(row)), 0)))
            diagonals.append(shifted < best)
            best = least + sums
        starts, last = [], len(best) - 1
        for entry, diagonal in zip(entries[::-1], diagonals[::-1], strict=True):
            starts.append(first := int(entry[last]))
            last = first - int(diagonal[first])
        return [0, *starts[::-1]]
