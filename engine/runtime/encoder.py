"""A BERT's layers as calls to a backend, over the plan's buffers."""

from collections.abc import Callable
from functools import partial

from ..models.spec import Attention, ModelSpec
from .views import WeightViews, Workspace


class EncoderLayers:
    """A step starts from `ids`, and leaves the final states in `hidden`."""

    def __init__(self, spec: ModelSpec, weights: WeightViews) -> None:
        assert spec.encoder
        self._spec, self._weights, self._activation = spec, weights, spec.encoder.activation

    def by_layer(self, tokens: int) -> list[Callable[[], None]]:
        step = Workspace(self._weights.buffers, tokens)
        return [partial(self._layer, index, step) for index in range(len(self._spec.layers))]

    def _embed(self, step: Workspace) -> None:
        weights, backend = self._weights, self._weights.backend
        residual, looked_up = step.rows_of("residual"), step.rows_of("looked_up")
        backend.embed(step.rows_of("ids"), weights.table("embedding"), 1.0, out=residual)
        for table, ids in (("token_types", "token_type_ids"), ("positions", "rope_positions")):
            backend.embed(step.rows_of(ids), weights.table(table), 1.0, out=looked_up)
            backend.add(residual, looked_up, out=residual)
        norm = weights.layer_norm("norm", self._spec.norm_epsilon)
        backend.add_layer_norm(residual, None, norm, post=True, out=step.rows_of("hidden"))

    def _layer(self, index: int, step: Workspace) -> None:
        if index == 0:
            self._embed(step)
        spec, own, backend = self._spec, self._weights.within(index), self._weights.backend
        layer, hidden, residual = spec.layers[index], step.rows_of("hidden"), step.rows_of("residual")
        attention = layer.mixer
        assert isinstance(attention, Attention)
        x = step.bind(
            attention.activations(spec.hidden_size) | layer.feed_forward.activations(spec.hidden_size)
        )
        sequences = step.rows_of("sequence_ids"), own.buffers["query_starts"]

        def add_and_normalise(block: str) -> None:
            norm = own.layer_norm(f"{block}.norm", spec.norm_epsilon)
            backend.add_layer_norm(residual, hidden, norm, post=True, out=hidden)

        own.projection("mixer.in")(hidden, out=x.qkv)
        backend.attend_both_ways(x.qkv, attention.query_heads, attention.scale, *sequences, out=x.attended)
        own.projection("mixer.out")(x.attended, out=hidden)
        add_and_normalise("mixer")
        own.projection("mlp.in")(hidden, out=x.up)
        backend.activate(x.up, self._activation)
        own.projection("mlp.out")(x.up, out=hidden)
        add_and_normalise("mlp")
