"""A mixture of experts (MoE): route each token, run its experts, and sum their outputs."""

from collections.abc import Callable
from types import SimpleNamespace

from ....kernels.interface import Array, Routes
from ...models.spec import ModelSpec, MoE
from ..views import Activations, Block, Handover, WeightViews
from .mlp import mlp

Fetch = Callable[[Routes], Routes]  # brings the routed experts into an expert cache, and adds their slots


def experts(spec: ModelSpec, weights: WeightViews) -> Callable[[Array, Routes, SimpleNamespace], None]:
    """From each token's input to the `results` of its experts."""
    gate_up = weights.gated_projection("experts.in", spec.activation)
    down = weights.projection("experts.out", weights.backend.linear_by_expert)

    def run(hidden: Array, routes: Routes, x: SimpleNamespace) -> None:
        gate_up(hidden, routes, gate_up=x.gate_up, out=x.gated)
        down(x.gated, routes, out=x.results)

    return run


def routes_in(x: SimpleNamespace, kind: MoE, buffers: dict[str, Array]) -> Routes:
    starts = buffers["route_starts"][: kind.num_experts + 1]
    return Routes(x.route_experts, x.route_weights, x.route_pairs.reshape(-1), starts)


def moe(
    kind: MoE, spec: ModelSpec, weights: WeightViews, offloaded: Fetch | Handover | None
) -> list[Block | Handover]:
    backend, views, buffers = weights.backend, kind.activations(spec.hidden_size), weights.buffers
    router, shared_expert = weights.projection("router"), kind.shared and mlp(kind.shared, spec, weights)
    shared_gate = weights.projection("shared.gate") if kind.shared_gate else None
    gains, adds_shared = weights.get("router.gains"), bool(shared_expert and not kind.own_norms)
    offsets = {"offsets": weights.get("router.offsets")} if kind.routing.sigmoid else {}

    def normalise(x: Array, name: str, out: Array) -> None:
        """If these experts have norms of their own."""
        if norm := weights.norm(name, spec.norm_epsilon):
            backend.add_norm(x, None, norm, out=out)

    def route(step: Activations) -> None:
        x = step.bind(views)
        if shared_expert:
            shared_expert(step, x.shared)
            normalise(x.shared, "shared.output_norm", x.shared)
        if shared_gate:
            shared_gate(step.hidden, out=x.shared_gate)
            backend.modulate(x.shared, x.shared_gate, "sigmoid", out=x.shared)
        normalise(step.residual, "router.norm", step.hidden)
        router(step.hidden, out=x.router_logits)
        routes = routes_in(x, kind, buffers)
        backend.route(x.router_logits, step.positions, kind.routing, gains, out=routes, **offsets)
        normalise(step.residual, "experts.norm", step.hidden)

    def finish(step: Activations) -> None:
        if kind.own_norms:
            normalise(step.hidden, "experts.output_norm", step.hidden)
            backend.add(step.hidden, step.bind(views).shared, out=step.hidden)

    def give(step: Activations) -> None:
        backend.add(step.hidden, None, out=step.rows_of("handed"))

    def take(step: Activations) -> None:
        backend.add(step.rows_of("handed"), step.bind(views).shared if adds_shared else None, out=step.hidden)

    if isinstance(offloaded, Handover):
        return [route, give, offloaded, take, finish]
    run_experts = experts(spec, weights)

    def run(step: Activations) -> None:
        routes = routes_in(x := step.bind(views), kind, buffers)
        run_experts(step.hidden, offloaded(routes) if offloaded else routes, x)
        backend.combine(x.results, routes, x.shared if adds_shared else None, out=step.hidden)

    return [route, run, finish]
