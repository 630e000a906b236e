"""The one decoder: a spec's layers as calls to a backend, over the plan's buffers."""

from collections.abc import Iterable, Iterator
from typing import Any

from ...kernels.interface import Array, Backend, Norm, SamplerOutput, SamplingBatch
from ..models.spec import MLA, Attention, GatedDeltaNet, ModelSpec, MoE
from ..models.weights import Weight
from .layers.attention import attention
from .layers.gated_delta import gated_delta
from .layers.layer_inputs import embed_layer_inputs, layer_input
from .layers.mla import mla
from .layers.mlp import mlp
from .layers.moe import moe
from .sampler import SAMPLING_FIELDS
from .views import Activations, Block, WeightViews


def _blocks(spec: ModelSpec, index: int, weights: WeightViews) -> Iterator[tuple[str, Block]]:
    """Of one layer, each with the name that its norms go under."""
    layer = spec.layers[index]
    match layer.mixer:
        case Attention():
            yield "mixer", attention(layer.mixer, spec, index, weights.within("mixer"))
        case MLA():
            yield "mixer", mla(layer.mixer, spec, index, weights.within("mixer"))
        case GatedDeltaNet():
            yield "mixer", gated_delta(layer.mixer, spec, index, weights.within("mixer"))
    kind = layer.feed_forward
    yield "mlp", moe(kind, spec, weights) if isinstance(kind, MoE) else mlp(kind, spec, weights)
    if spec.layer_inputs:
        yield "input", layer_input(spec.layer_inputs, spec, index, weights)


class Decoder:
    def __init__(
        self, spec: ModelSpec, listed: Iterable[Weight], buffers: dict[str, Array], backend: Backend[Any]
    ) -> None:
        self._spec, self._buffers, self._backend = spec, buffers, backend
        edits = buffers["edits"]
        self._masks = backend.view(edits, "int32", (3 * edits.shape[0],))  # they share one buffer
        weights, epsilon = WeightViews(listed, buffers, backend), spec.norm_epsilon
        self._embedding, self._norm = weights.table("embedding"), Norm(buffers["norm"], epsilon)
        self._lm_head = weights.projection("embedding" if spec.tied_embeddings else "lm_head")
        self._layer_inputs = spec.layer_inputs and embed_layer_inputs(spec.layer_inputs, spec, weights)
        self._layers = []
        for index in range(len(spec.layers)):
            own = weights.within(index)
            blocks = [
                (own.norm(f"{name}.norm", epsilon), block, own.norm(f"{name}.output_norm", epsilon))
                for name, block in _blocks(spec, index, own)
            ]
            self._layers.append((blocks, own.get("scale")))

    def forward(self, tokens: int, depth: int | None = None) -> None:
        """From `ids` to each token's final state in `hidden`, through the first `depth` layers or all."""
        backend, step = self._backend, Activations(self._buffers, tokens)
        residual, hidden, update = step.residual, step.hidden, None
        backend.embed(step.ids, self._embedding, self._spec.embedding_scale, out=residual)
        if self._layer_inputs:
            self._layer_inputs(step)
        for blocks, scale in self._layers[:depth]:
            for norm, block, output_norm in blocks:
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

    def sample(self, count: int) -> None:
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
            sampled = SamplerOutput(buffers["sampled_ids"][turn], buffers["sampled_logprobs"][turn])
            backend.select(buffers["hidden"], buffers["last_rows"][turn], out=hidden)
            self._lm_head(hidden, out=logits)
            if self._spec.logit_softcap:
                backend.cap(logits, self._spec.logit_softcap)
            backend.sample(logits, batch, scratch=scratch, out=sampled)
