"""Before a card first runs a set of kernels, they are compared with the reference.

Only a pass is remembered, so that installing a compiler or a driver takes effect at the next start.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ... import kernels
from ...kernels.self_test import (
    GateShape,
    HeadShape,
    MatrixShape,
    RouteShape,
    RuleShape,
    SumShape,
    Trial,
    try_apart,
)
from ..events import OnProgress, Progress
from ..home import note_path, recall, remember
from ..models.spec import Attention, LatentAttention, ModelSpec
from ..planning.overhead import card_versions
from ..planning.plan import Plan
from ..planning.solver import Problem


def trial_for(spec: ModelSpec, plan: Plan) -> Trial:
    layers = set(spec.layers)
    gated = {kind.width for layer in layers for kind in (layer.feed_forward, layer.dense) if kind}
    inner = {x.mixer.query_rank or 0 for x in layers if isinstance(x.mixer, LatentAttention)}
    inner |= {rule.value_size for rule in spec.rules} | {spec.layer_inputs.width if spec.layer_inputs else 0}
    return Trial(
        device=plan.device,
        uuid=plan.device_uuid,
        dtype=plan.dtype,
        cache_dtype=plan.kv_cache_dtype,
        graphs=bool(plan.graph_sizes),
        width=spec.width,
        vocabulary=spec.vocabulary,
        gate_widths=tuple(sorted(gated)),
        heads=tuple(sorted({_head_shape(mixer) for mixer in spec.attentions})),
        matrices=tuple(dict.fromkeys(_matrix_shapes(spec, plan))),
        routes=tuple(
            RouteShape(e.count, e.chosen, e.routing, e.shared is not None, e.own_norms) for e in spec.experts
        ),
        activation=spec.activation,
        norm_dtype="float32" if spec.float32_norms else None,
        inner_norm_widths=tuple(sorted((inner | {spec.width * spec.output_norms}) - {0})),
        rules=tuple(
            RuleShape(r.key_heads, r.value_heads, r.key_size, r.value_size, r.taps) for r in spec.rules
        ),
        gates=tuple(dict.fromkeys(_gate_shapes(spec))),
        sums=tuple(_sum_shapes(spec)),
        logit_cap=spec.logit_cap,
    )


def _gate_shapes(spec: ModelSpec) -> Iterator[GateShape]:
    yield from (
        GateShape("sigmoid", x.query_width) for x in spec.mixers if isinstance(x, Attention) and x.gated
    )
    yield from (GateShape("silu", rule.value_width) for rule in spec.rules)
    yield from (GateShape("sigmoid", spec.width, lone=True) for kind in spec.experts if kind.shared_gate)
    if spec.layer_inputs:
        yield GateShape(spec.activation, spec.layer_inputs.width, parts=len(spec.layers))


def _sum_shapes(spec: ModelSpec) -> Iterator[SumShape]:
    if spec.layer_scales:
        yield SumShape("onto residual, scaled", spec.width)
    if any(kind.own_norms for kind in spec.experts):
        yield SumShape("activations", spec.width)
    if spec.layer_inputs:
        yield from (SumShape("onto residual", spec.width), SumShape("residual alone", spec.width))
        yield SumShape("activations", spec.layer_inputs_width)


def _head_shape(mixer: Attention | LatentAttention) -> HeadShape:
    return HeadShape(
        mixer.query_heads,
        mixer.kv_heads,
        mixer.head_size,
        normalised=not isinstance(mixer, Attention) or mixer.qk_norm,
        still=mixer.head_size - mixer.rotary.channels,
        latent=not isinstance(mixer, Attention),
        query_gains=bool(mixer.rotary.query_gain),
        value_norm=isinstance(mixer, Attention) and mixer.value_norm,
        borrows=not mixer.cached_width,
    )


def _matrix_shapes(spec: ModelSpec, plan: Plan) -> Iterator[MatrixShape]:
    ends = {weight.operation: weight.first_output + weight.rows for weight in plan.weights}
    for weight in plan.weights:
        if weight.columns is None or weight.role == "plain":
            continue
        width = ends[weight.operation] if ends[weight.operation] > weight.rows else 0
        shape = MatrixShape(
            "linear",
            weight.rows,
            weight.columns,
            weight.coding,
            weight.bias,
            weight.first_output,
            width,
            weight.stack,
        )
        if weight.role == "table":
            yield replace(shape, use="embed")
        if weight.role == "router" or weight.name == ("embedding" if spec.tied_embeddings else "head"):
            yield replace(shape, use="logits")
        elif weight.role == "linear":
            yield replace(shape, use="linear_by_expert") if weight.stack else shape
        elif weight.role != "table":  # absorbed queries leave room for the key
            width = (weight.stack + 1) * weight.rows * (weight.role == "latent_keys")
            yield replace(shape, use="linear_by_head", output_width=width)


def try_kernels(problem: Problem, plan: Plan, on_progress: OnProgress) -> None:
    module = problem.layout.trial_module
    if not module:
        return
    trial, source = trial_for(problem.spec, plan), hashlib.sha256()
    for path in sorted(Path(kernels.__file__).parent.rglob("*.py")):
        source.update(path.read_bytes())
    note = note_path("trials", module, trial, card_versions(problem.device), source.hexdigest())
    if recall(note).get("passed") is not True:
        on_progress(Progress("Compiling and checking kernels for this card, once"))
        try_apart(module, trial)
        remember(note, {"passed": True})
