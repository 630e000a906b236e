"""The one decoder: a stage's layers as calls to a backend, over the plan's buffers."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from ...kernels.interface import Array, Backend, Norm, SamplerOutput, SamplingBatch
from ..models.spec import MLA, Attention, GatedDeltaNet, ModelSpec, MoE
from ..models.weights import Weight
from ..planning.plan import Stage
from .expert_cache import CachedExperts
from .layers.attention import attention
from .layers.gated_delta import GatedDelta
from .layers.layer_inputs import embed_layer_inputs, layer_input
from .layers.mla import mla
from .layers.mlp import mlp
from .layers.moe import Fetch, moe
from .sampler import SAMPLING_FIELDS
from .views import Activations, Block, Handover, WeightViews

_Operations = list[Block | Handover]


def _blocks(
    spec: ModelSpec, index: int, weights: WeightViews, offloaded: Fetch | Handover | None
) -> Iterator[tuple[str, _Operations]]:
    """Of one layer, each with the name that its norms go under."""
    layer = spec.layers[index]
    match layer.mixer:
        case Attention():
            yield "mixer", [attention(layer.mixer, spec, index, weights.within("mixer"))]
        case MLA():
            yield "mixer", [mla(layer.mixer, spec, index, weights.within("mixer"))]
        case GatedDeltaNet():
            yield "mixer", [GatedDelta(layer.mixer, spec, index, weights.within("mixer"))]
    kind = layer.feed_forward
    yield "mlp", moe(kind, spec, weights, offloaded) if isinstance(kind, MoE) else [mlp(kind, spec, weights)]
    if spec.layer_inputs:
        yield "input", [layer_input(spec.layer_inputs, spec, index, weights)]


def _in_turn(blocks: list[Block], step: Activations) -> None:
    for block in blocks:
        block(step)


def _add_norm(backend: Backend[Any], updates: bool, norm: Norm | None, step: Activations) -> None:
    update = step.hidden if updates else None
    if norm:
        backend.add_norm(step.residual, update, norm, out=step.hidden)
    else:
        backend.add(step.residual, update, out=step.residual)
        backend.add(step.residual, None, out=step.hidden)


def _normalise(backend: Backend[Any], norm: Norm, step: Activations) -> None:
    backend.add_norm(step.hidden, None, norm, out=step.hidden)


def _add_and_scale(backend: Backend[Any], scale: Array, step: Activations) -> None:
    backend.add(step.residual, step.hidden, scale, out=step.residual)


class Decoder:
    """A block leaves its update in `hidden`, and the next norm adds that to the residual."""

    def __init__(
        self,
        spec: ModelSpec,
        stage: Stage,
        listed: Iterable[Weight],
        buffers: dict[str, Array],
        backend: Backend[Any],
        cached: CachedExperts | None = None,
    ) -> None:
        self._spec, self._stage, self._buffers, self._backend, self._cached = (
            spec,
            stage,
            buffers,
            backend,
            cached,
        )
        self.weights = weights = WeightViews(listed, buffers, backend)
        self.samples = stage.end_layer == len(spec.layers)
        if self.samples and not spec.pooling:
            self._lm_head = weights.projection("lm_head" if weights.has("lm_head") else "embedding")
            edits = buffers["edits"]
            self._masks = backend.view(edits, "int32", (3 * edits.shape[0],))  # they share one buffer
        if spec.layer_inputs and stage.embeds:
            self._embed_layer_inputs = embed_layer_inputs(spec.layer_inputs, spec, weights)
        self._layers = [[*self._layer(index)] for index in stage.layers]

    def segments(
        self, tokens: int, depth: int | None = None
    ) -> tuple[list[Callable[[], None]], list[Handover]]:
        """A step through the stage's first `depth` layers or all. A handover comes between each two segments.

        It starts from `ids` or the residual, and ends in the residual or the final states in `hidden`.
        """
        layers, runs, handovers = self._layers[:depth], [list[Block]([self._enter])], []
        for operation in (operation for layer in layers for operation in layer):
            if isinstance(operation, Handover):
                handovers.append(operation)
                runs.append([])
            else:
                runs[-1].append(operation)
        runs[-1].append(partial(self._leave, self._has_update(self._stage.first_layer + len(layers))))
        step = Activations(self._buffers, tokens)
        return [partial(_in_turn, blocks, step) for blocks in runs], handovers

    def roll_back(self, tokens: int) -> None:
        """After a step of that many, gives the linear-attention states the tokens that were accepted."""
        step = Activations(self._buffers, tokens)
        for operation in (operation for layer in self._layers for operation in layer):
            if isinstance(operation, GatedDelta):
                operation.roll_back(step)

    def embed(self, tokens: int) -> None:
        self._enter(Activations(self._buffers, tokens))

    def by_layer(self, tokens: int) -> list[Callable[[], None]]:
        """A whole step of a stage that hands nothing over, in pieces between which it can pause."""
        step = Activations(self._buffers, tokens)
        runs = [[each for each in layer if not isinstance(each, Handover)] for layer in self._layers]
        runs[0].insert(0, self._enter)
        runs[-1].append(partial(self._leave, self._has_update(self._stage.end_layer)))
        return [partial(_in_turn, blocks, step) for blocks in runs]

    def _layer(self, index: int) -> Iterator[Block | Handover]:
        own, epsilon, updates = self.weights.within(index), self._spec.norm_epsilon, self._has_update(index)
        offloaded: Fetch | Handover | None = None
        if index in self._stage.offloaded:
            offloaded = partial(self._cached.fetch, index) if self._cached else Handover(index)
        for name, operations in _blocks(self._spec, index, own, offloaded):
            yield partial(_add_norm, self._backend, updates, own.norm(f"{name}.norm", epsilon))
            yield from operations
            if output_norm := own.norm(f"{name}.output_norm", epsilon):
                yield partial(_normalise, self._backend, output_norm)
            updates = True
        if (scale := own.get("scale")) is not None:
            yield partial(_add_and_scale, self._backend, scale)

    def _has_update(self, layer: int) -> bool:
        """Whether one is waiting in `hidden` before that layer."""
        return layer > self._stage.first_layer and not self._spec.layer_scales

    def _enter(self, step: Activations) -> None:
        spec, backend = self._spec, self._backend
        if self._stage.embeds:
            backend.embed(step.ids, self.weights.table("embedding"), spec.embedding_scale, out=step.residual)
        if (pictures := self._buffers.get("vision.embeddings")) is not None:
            backend.splice(pictures, step.rows_of("picture_rows"), out=step.residual)
        if spec.layer_inputs:
            inputs = step.bind(spec.layer_inputs.activations(spec.hidden_size)).inputs
            if not self._stage.embeds:
                backend.add(step.rows_of("passed_inputs"), None, out=inputs)
                return
            self._embed_layer_inputs(step)
            if not self.samples:
                backend.add(inputs, None, out=step.rows_of("passed_inputs"))

    def _leave(self, updates: bool, step: Activations) -> None:
        if self._cached:
            self._cached.end_step(step.tokens)
        if self.samples:
            _add_norm(self._backend, updates, self.weights.norm("norm", self._spec.norm_epsilon), step)
        elif updates:
            self._backend.add(step.residual, step.hidden, out=step.residual)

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
