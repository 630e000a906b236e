"""A part's buffers as the backend's operations take them."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, Self

from ...kernels.interface import (
    MATRIX_PARTS,
    Activation,
    Array,
    Backend,
    Batch,
    LayerNorm,
    Matrix,
    Norm,
    Routes,
)
from ..models.spec import View, Views
from ..models.weights import Weight


def matrix_of(weight: Weight, buffers: dict[str, Array]) -> Matrix:
    parts = {part: buffers.get(f"{weight.name}.{part}") for part in MATRIX_PARTS}
    columns = weight.columns or 0
    return Matrix(
        rows=weight.rows, columns=columns, quant=weight.quant, first_output=weight.first_output, **parts
    )


class WeightViews:
    """Weights by name. A projection is one matrix, or several that fill a row of its output between them."""

    def __init__(self, weights: Iterable[Weight], buffers: dict[str, Array], backend: Backend[Any]) -> None:
        self.buffers, self.backend, self._prefix = buffers, backend, ""
        self._matrices: dict[str, list[Matrix]] = {}
        for weight in weights:
            if weight.columns and weight.role != "plain":
                self._matrices.setdefault(weight.operation, []).append(matrix_of(weight, buffers))

    def within(self, name: object) -> Self:
        """For names that begin with this one and a dot. `buffers` still takes whole names."""
        inner = copy.copy(self)
        inner._prefix += f"{name}."
        return inner

    def get(self, name: str) -> Array | None:
        return self.buffers.get(self._prefix + name)

    def norm(self, name: str, epsilon: float) -> Norm | None:
        return None if (weight := self.get(name)) is None else Norm(weight, epsilon)

    def layer_norm(self, name: str, epsilon: float) -> LayerNorm:
        return LayerNorm(self.get(name), self.get(f"{name}.bias"), epsilon)

    def has(self, name: str) -> bool:
        return self._prefix + name in self._matrices

    def table(self, name: str) -> Matrix:
        [matrix] = self._matrices[self._prefix + name]
        return matrix

    def projection(
        self, name: str, operation: Callable[..., None] | None = None, *, further: int = 0
    ) -> Callable[..., None]:
        """A function of the input and of `operation`'s own arguments. By default that is `linear`.

        Its results land so much `further` along the row than the weights say.
        """
        matrices = [
            replace(matrix, first_output=matrix.first_output + further)
            for matrix in self._matrices[self._prefix + name]
        ]
        scratch, multiply = self.buffers["scratch"], operation or self.backend.linear

        def project(x: Array, *arguments: object, out: Array) -> None:
            for matrix in matrices:
                multiply(x, matrix, *arguments, scratch=scratch, out=out)

        return project

    def gated_projection(self, name: str, activation: Activation) -> Callable[..., None]:
        """A projection to `gate_up`, by experts if there are `routes`, and then its gate."""
        matrices, scratch = self._matrices[self._prefix + name], self.buffers["scratch"]

        def project(x: Array, routes: Routes | None = None, *, gate_up: Array, out: Array) -> None:
            self.backend.linear_and_gate(
                x, matrices, routes, activation, scratch=scratch, gate_up=gate_up, out=out
            )

        return project


class Workspace:
    """The workspace buffers of a step of so many tokens."""

    def __init__(self, buffers: dict[str, Array], tokens: int) -> None:
        self._buffers, self.tokens = buffers, tokens
        self._arrays: dict[View, Array] = {}

    def rows_of(self, name: str) -> Array:
        return self._buffers[name][: self.tokens]

    def bind(self, views: Views) -> SimpleNamespace:
        """An array for each of the activations that a layer declares, under its name."""
        return SimpleNamespace(**{name: self._array(view) for name, view in views.items()})

    def _array(self, view: View) -> Array:
        if view not in self._arrays:
            rows = self.tokens * view.rows
            self._arrays[view] = self._buffers[view.buffer][: rows * view.width].reshape(rows, view.width)
        return self._arrays[view]


class Activations(Workspace):
    """With the step's inputs."""

    def __init__(self, buffers: dict[str, Array], tokens: int) -> None:
        super().__init__(buffers, tokens)
        self.hidden, self.residual, self.ids, self.positions, sequence_ids, rope_positions = map(
            self.rows_of, ("hidden", "residual", "ids", "positions", "sequence_ids", "rope_positions")
        )
        starts, slots = buffers["query_starts"], buffers.get("slots")
        self.batch = Batch(self.positions, sequence_ids, starts, buffers["page_table"], rope_positions, slots)
        self.batch = replace(self.batch, horizons=buffers.get("horizons"))
        window = {"page_table": buffers.get("window_table"), "horizons": buffers.get("window_horizons")}
        self.sliding_window_batch = replace(self.batch, **window)


Block = Callable[
    [Activations], None
]  # attention, an MLP or a MoE replaces `hidden` by its update to the residual


@dataclass(frozen=True)
class Handover:
    """A pause in a GPU's step, while the CPU replaces `handed` by the output of this layer's experts."""

    layer: int
