"""The plan's buffers as the backend's operations take them."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from ...kernels.interface import Array, Backend, Batch, Matrix, Norm
from ..models.weights import Weight


def matrix_of(weight: Weight, buffers: dict[str, Array]) -> Matrix:
    parts = {
        part: buffers.get(f"{weight.name}.{part}") for part in ("data", "bias", "scales", "zeros", "order")
    }
    columns = weight.columns or 0
    return Matrix(
        rows=weight.rows, columns=columns, quant=weight.quant, first_output=weight.first_output, **parts
    )


class WeightViews:
    """Weights by name. A projection is one matrix, or several that fill a row of its output between them."""

    def __init__(self, weights: Iterable[Weight], buffers: dict[str, Array], backend: Backend[Any]) -> None:
        self.buffers, self.backend = buffers, backend
        self.projections: dict[str, list[Matrix]] = {}
        for weight in weights:
            if weight.columns and weight.role != "plain":
                self.projections.setdefault(weight.operation, []).append(matrix_of(weight, buffers))

    def norm(self, name: str, epsilon: float) -> Norm | None:
        return Norm(self.buffers[name], epsilon) if name in self.buffers else None

    def projection(
        self, name: str, operation: Callable[..., None] | None = None, *, further: int = 0
    ) -> Callable[..., None]:
        """A function of the input and of `operation`'s own arguments. By default that is `linear`.

        Its results land so much `further` along the row than the weights say.
        """
        matrices = [replace(m, first_output=m.first_output + further) for m in self.projections[name]]
        scratch = self.buffers["scratch"]
        multiply = operation or self.backend.linear

        def project(x: Array, *arguments: object, out: Array) -> None:
            for matrix in matrices:
                multiply(x, matrix, *arguments, scratch=scratch, out=out)

        return project


class Activations:
    """The buffers of a step of so many tokens."""

    def __init__(self, buffers: dict[str, Array], tokens: int) -> None:
        self._buffers, self.tokens = buffers, tokens
        self._views: dict[tuple[str, int, int], Array] = {}
        self.hidden, self.positions = buffers["hidden"][:tokens], buffers["positions"][:tokens]
        self.ids, self.residual = buffers["ids"][:tokens], buffers["residual"][:tokens]
        sequence_ids, rope_positions = buffers["sequence_ids"][:tokens], buffers["rope_positions"][:tokens]
        self.batches = {  # by whether the layer has a window
            windowed: Batch(
                self.positions,
                sequence_ids,
                buffers["query_starts"],
                buffers[table],
                rope_positions,
                buffers.get("slots"),
            )
            for windowed, table in ((False, "page_table"), (True, "window_table"))
            if table in buffers
        }

    def rows(self, name: str, width: int, each: int = 1) -> Array:
        """The start of a flat buffer, as `each` rows for every token."""
        key, count = (name, width, each), self.tokens * each
        if key not in self._views:
            self._views[key] = self._buffers[name][: count * width].reshape(count, width)
        return self._views[key]
