"""A mixture of experts (MoE): route each token, run its experts, and sum their outputs."""

from ....kernels.interface import Array, Routes
from ...models.spec import ModelSpec, MoE
from ..views import Activations, Block, WeightViews
from .mlp import mlp


def moe(kind: MoE, spec: ModelSpec, weights: WeightViews) -> Block:
    backend, views = weights.backend, kind.activations(spec.hidden_size)
    router, shared_expert = weights.projection("router"), kind.shared and mlp(kind.shared, spec, weights)
    gate_up, down = (
        weights.projection(f"experts.{name}", backend.linear_by_expert) for name in ("in", "out")
    )
    shared_gate = weights.projection("shared.gate") if kind.shared_gate else None
    starts = weights.buffers["route_starts"][: kind.num_experts + 1]
    gains = weights.get("router.gains")
    offsets = {"offsets": weights.get("router.offsets")} if kind.routing.sigmoid else {}

    def normalise(x: Array, name: str, out: Array) -> None:
        """If these experts have norms of their own."""
        if norm := weights.norm(name, spec.norm_epsilon):
            backend.add_norm(x, None, norm, out=out)

    def run(step: Activations) -> None:
        x = step.bind(views)
        if shared_expert:
            shared_expert(step, x.shared)
            normalise(x.shared, "shared.output_norm", x.shared)
        if shared_gate:
            shared_gate(step.hidden, out=x.shared_gate)
            backend.modulate(x.shared, x.shared_gate, "sigmoid", out=x.shared)

        routes = Routes(x.route_experts, x.route_weights, x.route_pairs.reshape(-1), starts)
        normalise(step.residual, "router.norm", step.hidden)
        router(step.hidden, out=x.router_logits)
        backend.route(x.router_logits, step.positions, kind.routing, gains, out=routes, **offsets)

        normalise(step.residual, "experts.norm", step.hidden)
        gate_up(step.hidden, routes, out=x.gate_up)
        backend.gate(x.gate_up, spec.activation, out=x.gated)
        down(x.gated, routes, out=x.results)
        shared = x.shared if shared_expert and not kind.own_norms else None
        backend.combine(x.results, routes, shared, out=step.hidden)
        if kind.own_norms:
            normalise(step.hidden, "experts.output_norm", step.hidden)
            backend.add(step.hidden, x.shared, out=step.hidden)

    return run
