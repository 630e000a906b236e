"""Before a GPU first runs a set of kernels, they are compared with the reference.

Only a pass is remembered, so that installing a compiler or a driver takes effect at the next start.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ... import kernels
from ...kernels.self_test import (
    AttentionShape,
    DeltaNetShape,
    GateShape,
    MatrixShape,
    RouteShape,
    SelfTest,
    SumShape,
    run_self_test,
)
from ..events import OnProgress, Progress
from ..home import note_path, recall, remember
from ..models.spec import MLA, Attention, ModelSpec
from ..planning.overhead import gpu_versions
from ..planning.plan import Plan
from ..planning.solver import Problem


def self_test_for(spec: ModelSpec, plan: Plan) -> SelfTest:
    layers = set(spec.layers)
    gated = {kind.intermediate_size for layer in layers for kind in (layer.feed_forward, layer.dense) if kind}
    inner = {x.mixer.q_lora_rank or 0 for x in layers if isinstance(x.mixer, MLA)}
    inner |= {rule.value_dim for rule in spec.delta_nets} | {
        spec.layer_inputs.hidden_size if spec.layer_inputs else 0
    }
    return SelfTest(
        device=plan.device,
        uuid=plan.device_uuid,
        dtype=plan.dtype,
        cache_dtype=plan.kv_cache_dtype,
        graphs=bool(plan.graph_sizes),
        width=spec.hidden_size,
        vocab_size=spec.vocab_size,
        gate_widths=tuple(sorted(gated)),
        heads=tuple(sorted({_head_shape(mixer) for mixer in spec.attentions})),
        matrices=tuple(dict.fromkeys(_matrix_shapes(spec, plan))),
        routes=tuple(
            RouteShape(e.num_experts, e.experts_per_token, e.routing, e.shared is not None, e.own_norms)
            for e in spec.moes
        ),
        activation=spec.activation,
        norm_dtype="float32" if spec.float32_norms else None,
        inner_norm_widths=tuple(sorted((inner | {spec.hidden_size * spec.output_norms}) - {0})),
        delta_nets=tuple(
            DeltaNetShape(r.key_heads, r.value_heads, r.key_dim, r.value_dim, r.conv_kernel_size)
            for r in spec.delta_nets
        ),
        gates=tuple(dict.fromkeys(_gate_shapes(spec))),
        sums=tuple(_sum_shapes(spec)),
        logit_softcap=spec.logit_softcap,
    )


def _gate_shapes(spec: ModelSpec) -> Iterator[GateShape]:
    yield from (
        GateShape("sigmoid", x.query_width) for x in spec.mixers if isinstance(x, Attention) and x.gated
    )
    yield from (GateShape("silu", rule.value_width) for rule in spec.delta_nets)
    yield from (GateShape("sigmoid", spec.hidden_size, lone=True) for kind in spec.moes if kind.shared_gate)
    if spec.layer_inputs:
        yield GateShape(spec.activation, spec.layer_inputs.hidden_size, parts=len(spec.layers))


def _sum_shapes(spec: ModelSpec) -> Iterator[SumShape]:
    if spec.layer_scales:
        yield SumShape("onto residual, scaled", spec.hidden_size)
    if any(kind.own_norms for kind in spec.moes):
        yield SumShape("activations", spec.hidden_size)
    if spec.layer_inputs:
        yield from (SumShape("onto residual", spec.hidden_size), SumShape("residual alone", spec.hidden_size))
        yield SumShape("activations", spec.layer_inputs_width)


def _head_shape(mixer: Attention | MLA) -> AttentionShape:
    return AttentionShape(
        mixer.query_heads,
        mixer.kv_heads,
        mixer.head_dim,
        normalised=not isinstance(mixer, Attention) or mixer.qk_norm,
        still=mixer.head_dim - mixer.rope.rotary_dim,
        latent=not isinstance(mixer, Attention),
        query_gains=bool(mixer.rope.query_gain),
        value_norm=isinstance(mixer, Attention) and mixer.value_norm,
        shares_kv=not mixer.kv_cache_width,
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
            weight.quant,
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
    module = problem.layout.self_test_module
    if not module:
        return
    self_test, source = self_test_for(problem.spec, plan), hashlib.sha256()
    for path in sorted(Path(kernels.__file__).parent.rglob("*.py")):
        source.update(path.read_bytes())
    note = note_path("trials", module, self_test, gpu_versions(problem.device), source.hexdigest())
    if recall(note).get("passed") is not True:
        on_progress(Progress("Compiling and checking kernels for this GPU, once"))
        run_self_test(module, self_test)
        remember(note, {"passed": True})
