"""Before a GPU first runs a set of kernels, they are compared with the reference.

The shapes to compare are those that the decoder presents to a backend that only takes notes. Only a pass is
remembered, so that installing a compiler or a driver takes effect at the next start.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

from ...kernels import self_test as shapes
from ...kernels.interface import (
    AttentionLayer,
    Batch,
    DeltaNetLayer,
    Gating,
    Matrix,
    Routes,
    Routing,
    Ungated,
)
from ..events import OnProgress, Progress
from ..home import note_path, recall, remember
from ..installation import source_digest
from ..models.spec import ModelSpec
from ..models.vision.finding import Vision
from ..planning.overhead import gpu_versions
from ..planning.plan import Part, Plan
from ..planning.problem import Problem
from .decoder import Decoder
from .pooling_runner import PoolingNetwork
from .speculation_steps import speculation_steps
from .vision.tower import TowerLayers

_FLOAT32 = ("residual", "passed_inputs", "handed", "looked_up", "vision.residual")


@dataclass(frozen=True)
class _Array:
    """A buffer, or a view of one, that has a shape and no memory."""

    name: str
    shape: tuple[int, ...]

    def __getitem__(self, rows: slice) -> "_Array":
        return replace(self, shape=(len(range(self.shape[0])[rows]), *self.shape[1:]))

    def reshape(self, *shape: int) -> "_Array":
        return replace(
            self,
            shape=tuple(math.prod(self.shape) // -math.prod(shape) if side < 0 else side for side in shape),
        )


class _ShapeRecorder:
    """Stands in for a backend. `seen` has the distinct shapes, by the fields of `SelfTest`."""

    def __init__(self, hands_over: bool) -> None:
        self._hands_over = hands_over
        self.seen: defaultdict[str, dict[Any, None]] = defaultdict(dict)

    def _note(self, field: str, shape: object) -> None:
        self.seen[field][shape] = None

    def _ignore(self, *_: object, **__: object) -> None:
        """For operations that every self-test covers, or that come with another."""

    view = rotate = clamp = standardise = splice = rope_and_cache = convolve = select = cap = sample = _ignore

    def _matrix(self, use: Any, matrix: Matrix, out: _Array, stack: int = 0, gated: Any = "") -> None:
        facts = (matrix.rows, matrix.columns, matrix.quant, matrix.bias is not None, matrix.first_output)
        self._note("matrices", shapes.MatrixShape(use, *facts, out.shape[1], stack, gated))

    def embed(self, ids: _Array, table: Matrix, scale: float, *, out: _Array) -> None:
        self._matrix("embed", table, out)

    def linear(self, x: _Array, weight: Matrix, *, scratch: _Array, out: _Array) -> None:
        self._matrix("logits" if out.name.endswith(("logits", "results")) else "linear", weight, out)

    def linear_by_head(self, x: _Array, stack: Matrix, *, scratch: _Array, out: _Array) -> None:
        self._matrix("linear_by_head", stack, out, stack.data.shape[0])

    def linear_by_expert(self, x: _Array, stack: Matrix, _: Routes, *, scratch: _Array, out: _Array) -> None:
        self._matrix("linear_by_expert", stack, out, stack.data.shape[0])

    def add_norm(self, residual: _Array, *_: object, out: _Array) -> None:
        if not residual.name.endswith("residual"):
            self._note("inner_norm_widths", out.shape[1])

    def route(
        self, logits: _Array, _: _Array, routing: Routing, gains: _Array | None, *, out: Routes, **__: object
    ) -> None:
        self._route = shapes.RouteShape(logits.shape[1], out.experts.shape[1], routing, False, bool(gains))
        if self._hands_over:  # and so nothing is combined here
            self._note("routes", self._route)

    def combine(self, x: _Array, routes: Routes, shared: _Array | None, *, out: _Array) -> None:
        if routes.experts:  # or else it weighs a tower's position embeddings
            self._note("routes", replace(self._route, shared=bool(shared)))

    def rope_and_attend(
        self, qkv: _Array, layer: AttentionLayer, batch: Batch, *_: object, **__: object
    ) -> None:
        shape = shapes.AttentionShape(
            layer.query_heads,
            layer.kv_heads,
            layer.head_dim,
            normalised=bool(layer.query_norm or layer.key_norm),
            nope_dim=layer.head_dim - layer.rope.shape[1],
            mla=bool(layer.kv_lora_rank),
            query_gains=bool(layer.query_gains),
            value_norm=layer.value_epsilon is not None,
            shares_kv=layer.shares_kv,
            sinks=bool(layer.sinks),
            horizons=bool(batch.horizons),
        )
        self._note("attentions", shape)

    def recur(self, x: _Array, rates: _Array, layer: DeltaNetLayer, *_: object, **__: object) -> None:
        heads, key_dim, value_dim = layer.state.shape[1:]
        sizes = (layer.key_heads, heads, key_dim, value_dim, layer.conv_weight.shape[0])
        self._note("delta_nets", shapes.DeltaNetShape(*sizes, layer.tiled))

    def linear_and_gate(
        self,
        x: _Array,
        weights: list[Matrix],
        routes: Routes | None,
        *_: object,
        gate_up: _Array,
        out: _Array,
        **__: object,
    ) -> None:
        for weight in weights:
            use, stack = ("linear_by_expert", weight.data.shape[0]) if routes else ("linear", 0)
            self._matrix(
                use, weight, gate_up, stack, weight.halves(out.shape[1]) if weight is weights[-1] else ""
            )
        self._note("gate_widths", out.shape[1])

    def gate(self, *_: object, out: _Array) -> None:
        self._note("gate_widths", out.shape[1])

    def modulate(self, x: _Array, gates: _Array, activation: Gating, *_: object, out: _Array) -> None:
        width = out.shape[1]
        self._note("gates", shapes.GateShape(activation, width, gates.shape[1] == 1, x.shape[1] // width))

    def add(self, x: _Array, update: _Array | None, gain: _Array | None = None, *, out: _Array) -> None:
        residuals, wide = (x.name in _FLOAT32, out.name in _FLOAT32), bool(update and update.name in _FLOAT32)
        self._note("sums", shapes.SumShape(out.shape[1], *residuals, bool(update), bool(gain), wide))

    def add_layer_norm(self, *_: object, post: bool, out: _Array) -> None:
        self._note("layer_norms", (out.shape[1], post))

    def activate(self, x: _Array, activation: Ungated) -> None:
        self._note("ungated", (x.shape[1], activation))

    def attend_both_ways(self, qkv: _Array, heads: int, *_: object, out: _Array) -> None:
        self._note("encoder_heads", (heads, out.shape[1] // heads))

    def pool(self, *_: object, out: _Array) -> None:
        self._note("pools", (out.shape[1], out.name == "results"))


def self_test_for(
    spec: ModelSpec, plan: Plan, part: Part | None = None, vision: object = None
) -> shapes.SelfTest:
    """For the plan's first part, unless another stage is given."""
    part = part or plan.decoder
    assert part.stage
    stage, weights, recorder = part.stage, part.weights, _ShapeRecorder(part.stage.hands_over)
    buffers = {buffer.name: _Array(buffer.name, buffer.shape) for buffer in part.buffers}
    if stage.expert_slots:  # as if they were resident: the cache has a check of its own
        weights += tuple(weight for weight in plan.parts[-1].weights if weight.layer in stage.offloaded)
        count = buffers["expert_table"].shape[1]
        buffers |= {buffer.name: _Array(buffer.name, (count, *buffer.shape)) for buffer in part.slot_buffers}
        stage = replace(stage, offloaded_end=0)
    operations: list[Callable[[], None]]
    if spec.pooling:
        network = PoolingNetwork(spec, part, buffers, cast(Any, recorder))
        operations = [*network.by_layer(1), partial(network.pool, 1)]
    else:
        decoder = Decoder(spec, stage, weights, buffers, cast(Any, recorder))
        operations = [*decoder.segments(1)[0], *[partial(decoder.sample, 1)] * decoder.samples]
        operations += (partial(each, 1) for each in speculation_steps(spec, plan, decoder, stage).values())
    if isinstance(vision, Vision) and "vision.embeddings" in buffers:
        tower, layers = vision.tower, TowerLayers(vision, buffers, cast(Any, recorder))
        patches = tower.merge**2
        operations += (
            *layers.by_layer(patches),
            partial(layers.merge, patches, buffers["vision.embeddings"][:1]),
        )
        recorder.seen["towers"][
            shapes.TowerShape(tower.heads, tower.head_dim, tower.taps, tower.rope_gap, tower.gated)
        ] = None
    for operation in operations:
        operation()
    return shapes.SelfTest(
        device=part.device,
        uuid=part.device_uuid,
        dtype=plan.dtype,
        cache_dtype=plan.kv_cache_dtype,
        graphs=bool(plan.graph_sizes),
        hidden_size=spec.hidden_size,
        vocab_size=spec.vocab_size,
        activation=spec.activation,
        norm_dtype="float32" if spec.float32_norms else None,
        logit_softcap=spec.logit_softcap,
        caches_experts=bool(part.slot_buffers),
        **{field: tuple(seen) for field, seen in recorder.seen.items()},
    )


def check_kernels(problem: Problem, plan: Plan, on_progress: OnProgress) -> None:
    module = problem.layout.self_test_module
    if not module:
        return
    drafts = [(problem.model.draft.spec, plan.draft)] if problem.model.draft and plan.draft else []
    parts = ((spec, each, part) for spec, each in ((problem.spec, plan), *drafts) for part in each.parts)
    for spec, each, part in parts:
        if not (part.stage and part.backend == problem.backend):
            continue
        self_test, versions = (
            self_test_for(spec, each, part, problem.model.vision),
            gpu_versions(problem.devices[part.device]),
        )
        note = note_path("self-tests", module, self_test, versions, source_digest("kernels"))
        if recall(note).get("passed") is not True:
            on_progress(Progress("Compiling and checking kernels for this GPU, once"))
            shapes.run_self_test(module, self_test)
            remember(note, {"passed": True})
