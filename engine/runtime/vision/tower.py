"""A vision tower as calls to a backend, over the plan's buffers."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from ....kernels.interface import Array, Backend, HeadRotation, Norm, Routes
from ...models.vision.finding import Vision
from ...models.vision.weights import BOUNDS
from ..views import WeightViews


class TowerLayers:
    """The patches come in `narrow`. A block leaves its update in `hidden`, for the next norm to add."""

    def __init__(self, vision: Vision, buffers: dict[str, Array], backend: Backend[Any]) -> None:
        self._tower, self._backend = vision.tower, backend
        own = {
            name.removeprefix("vision."): each for name, each in buffers.items() if name.startswith("vision.")
        }
        weights = (replace(each, name=each.name.removeprefix("vision.")) for each in vision.weights)
        self._weights, self.buffers = WeightViews(weights, own, backend), own

    def by_layer(self, patches: int) -> list[Callable[[], None]]:
        layer = self._gemma_layer if self._tower.gated else self._plain_layer
        layers = (partial(layer, self._weights.within(index), patches) for index in range(self._tower.layers))
        return [partial(self._embed, patches), *layers]

    def rows(self, name: str, count: int, width: int) -> Array:
        return self.buffers[name][: count * width].reshape(count, width)

    def merge(self, patches: int, out: Array) -> None:
        """From the last layer's patches to the language model's embeddings."""
        tower, weights, backend, buffers = self._tower, self._weights, self._backend, self.buffers
        tokens, (residual, hidden) = patches // tower.merge**2, self._states(patches)
        merged = self.rows("narrow", tokens, tower.hidden_size)
        if tower.gated:
            pooled = buffers["pooled"][:tokens]
            backend.add(residual, hidden, out=residual)
            backend.pool(residual, buffers["spans"], out=pooled)
            # This takes the place of a gain of the size's root, which the norm would undo.
            epsilon = tower.epsilon / tower.hidden_size
            if tower.standardises:
                backend.standardise(pooled, tower.hidden_size**0.5, buffers["std_bias"], buffers["std_scale"])
                epsilon = tower.epsilon
            backend.add_norm(pooled, None, Norm(buffers["ones"], epsilon), out=merged)
        else:
            backend.add_layer_norm(
                residual, hidden, weights.layer_norm("post_ln", tower.epsilon), post=False, out=hidden
            )
            if norm := weights.norm("merger_norm", tower.epsilon):
                backend.pool(hidden, buffers["spans"], out=merged)
                backend.add_norm(merged, None, norm, out=merged)
            else:
                merged = hidden.reshape(tokens, -1)
        if weights.has("merger_in"):
            joined, merged = merged, self.rows("wide", tokens, merged.shape[1])
            weights.projection("merger_in")(joined, out=merged)
            backend.activate(merged, "gelu")
        weights.projection("merger_out")(merged, out=out)

    def _states(self, patches: int) -> tuple[Array, Array]:
        return self.buffers["residual"][:patches], self.buffers["hidden"][:patches]

    def _embed(self, patches: int) -> None:
        tower, weights, backend, buffers = self._tower, self._weights, self._backend, self.buffers
        pixels, (residual, hidden) = self.rows("narrow", patches, tower.patch_width), self._states(patches)
        weights.projection("patch_embd")(pixels, out=hidden)
        backend.add(hidden, None, out=residual)
        looked_up = self.rows("wide", patches * tower.taps, tower.hidden_size)
        backend.embed(
            buffers["taps"][: patches * tower.taps], weights.table("position_embd"), 1.0, out=looked_up
        )
        if tower.frames_apart:
            weights.projection("patch_embd_1")(pixels, out=hidden)
        taps = Routes(None, buffers["tap_weights"][:patches], None, None)
        backend.combine(looked_up, taps, hidden if tower.frames_apart else None, out=hidden)

    def _attend(self, own: WeightViews, qkv: Array, scale: float) -> Array:
        tower, buffers, patches = self._tower, self.buffers, qkv.shape[0]
        if tower.rope_theta:
            norms = (own.norm(f"attn_{part}_norm", tower.epsilon) for part in "qk")
            self._backend.rotate(
                qkv, HeadRotation(tower.heads, tower.rope_gap, buffers["rope"][:patches], *norms)
            )
        sequences = buffers["sequence_ids"][:patches], buffers["starts"]
        out = self.rows("narrow", patches, tower.hidden_size)
        self._backend.attend_both_ways(qkv, tower.heads, scale, *sequences, out=out)
        return out

    def _plain_layer(self, own: WeightViews, patches: int) -> None:
        tower, backend, (residual, hidden) = self._tower, self._backend, self._states(patches)
        qkv, up = (
            self.rows("wide", patches, width) for width in (3 * tower.hidden_size, tower.intermediate_size)
        )
        backend.add_layer_norm(residual, hidden, own.layer_norm("ln1", tower.epsilon), post=False, out=hidden)
        own.projection("attn_qkv")(hidden, out=qkv)
        own.projection("attn_out")(self._attend(own, qkv, tower.head_dim**-0.5), out=hidden)
        backend.add_layer_norm(residual, hidden, own.layer_norm("ln2", tower.epsilon), post=False, out=hidden)
        own.projection("ffn_up")(hidden, out=up)
        backend.activate(up, tower.activation)
        own.projection("ffn_down")(up, out=hidden)

    def _gemma_layer(self, own: WeightViews, patches: int) -> None:
        tower, backend, (residual, hidden) = self._tower, self._backend, self._states(patches)
        size, inner = tower.hidden_size, tower.intermediate_size
        qkv, gate_up, gated = (
            self.rows(name, patches, width)
            for name, width in (("wide", 3 * size), ("wide", 2 * inner), ("narrow", inner))
        )

        def normalise(name: str, x: Array, update: Array | None) -> None:
            backend.add_norm(x, update, Norm(own.get(name), tower.epsilon), out=hidden)

        def project(name: str, x: Array, out: Array) -> None:
            matrix, (low, high, least, most) = own.table(name), (own.get(f"{name}.{each}") for each in BOUNDS)
            if tower.clamps:  # `hidden` has other readers, and the rest are in `narrow` already
                given, x = x, self.rows("narrow", patches, matrix.columns)
                backend.clamp(given, low, high, 0, matrix.columns, out=x)
            own.projection(name)(x, out=out)
            if tower.clamps:
                backend.clamp(out, least, most, matrix.first_output, matrix.rows, out=out)

        normalise("ln1", residual, hidden)
        for part in "qkv":
            project(f"attn_{part}", hidden, qkv)
        project("attn_out", self._attend(own, qkv, 1.0), hidden)
        normalise("attn_post_norm", hidden, None)
        normalise("ln2", residual, hidden)
        for name in ("ffn_gate", "ffn_up"):
            project(name, hidden, gate_up)
        backend.gate(gate_up, "gelu_tanh", out=gated)
        project("ffn_down", gated, hidden)
        normalise("ffn_post_norm", hidden, None)
