"""The one decoder: a spec's layers as calls to a backend, over the plan's buffers."""

from collections.abc import Iterable
from typing import Any

from ...kernels.interface import Array, Backend, Norm, SamplerOutput, SamplingBatch
from ..models.spec import ModelSpec
from ..models.weights import Weight
from . import blocks
from .sampler import SAMPLING_FIELDS
from .views import Activations, WeightViews


class Decoder:
    def __init__(
        self, spec: ModelSpec, weights: Iterable[Weight], buffers: dict[str, Array], backend: Backend[Any]
    ) -> None:
        self._buffers, self._backend, self._embedding_scale = buffers, backend, spec.embedding_scale
        edits = buffers["edits"]
        self._masks = backend.view(edits, "int32", (3 * edits.shape[0],))  # they share one buffer
        held, epsilon = WeightViews(weights, buffers, backend), spec.norm_epsilon
        [self._embedding], self._norm = held.projections["embedding"], Norm(buffers["norm"], epsilon)
        self._head = held.projection("embedding" if spec.tied_embeddings else "head")
        inputs, self._logit_cap = spec.layer_inputs, spec.logit_softcap
        self._layer_inputs = inputs and blocks.layer_inputs(spec, inputs.hidden_size, held)
        self._layers = []
        for index in range(len(spec.layers)):
            named = {"mixer": blocks.mixer(spec, index, held), "mlp": blocks.feed_forward(spec, index, held)}
            if inputs:
                named["input"] = blocks.layer_input(spec, inputs.hidden_size, index, held)
            # Each block with any norm before it, and any after it.
            parts = [
                (
                    held.norm(f"{index}.{name}.norm", epsilon),
                    block,
                    held.norm(f"{index}.{name}.output_norm", epsilon),
                )
                for name, block in named.items()
            ]
            self._layers.append((parts, buffers.get(f"{index}.scale")))

    def forward(self, tokens: int, depth: int | None = None) -> None:
        """From `ids` to each token's final state in `hidden`, through the first `depth` layers or all."""
        backend, step = self._backend, Activations(self._buffers, tokens)
        residual, hidden, update = step.residual, step.hidden, None
        backend.embed(step.ids, self._embedding, self._embedding_scale, out=residual)
        if self._layer_inputs:
            self._layer_inputs(step)
        for parts, scale in self._layers[:depth]:
            for norm, block, output_norm in parts:
                if norm:
                    backend.add_norm(residual, update, norm, out=hidden)
                else:
                    backend.add(residual, update, out=residual)
                    backend.add(residual, None, out=hidden)
                block(step)
                if output_norm:
                    backend.add_norm(hidden, None, output_norm, out=hidden)
                update = hidden
            if scale is not None:
                backend.add(residual, update, scale, out=residual)
                update = None
        backend.add_norm(residual, update, self._norm, out=hidden)

    def pick(self, count: int) -> None:
        """Sample from the first `count` of `last_rows`, a bounded number of rows of logits at a time."""
        buffers, backend = self._buffers, self._backend
        most = buffers["logits"].shape[0]
        for first in range(0, count, most):
            turn = slice(first, min(count, first + most))
            hidden, logits, scratch = (
                buffers[n][: turn.stop - first] for n in ("last_hidden", "logits", "sampler")
            )
            batch = SamplingBatch(
                **{name: buffers[name][turn] for name in (*SAMPLING_FIELDS, "mask_starts")},
                edit_starts=buffers["edit_starts"][first : turn.stop + 1],
                edits=buffers["edits"],
                masks=self._masks,
            )
            picks = SamplerOutput(buffers["picked_ids"][turn], buffers["picked_logprobs"][turn])
            backend.select(buffers["hidden"], buffers["last_rows"][turn], out=hidden)
            self._head(hidden, out=logits)
            if self._logit_cap:
                backend.cap(logits, self._logit_cap)
            backend.sample(logits, batch, scratch=scratch, out=picks)
