"""Each part of a layer, as a function that replaces a step's `hidden` by its update."""

from collections.abc import Callable

from ...kernels.interface import Array, AttentionLayer, DeltaNetLayer, Norm, Routes
from ..models.spec import MLA, MLP, Attention, GatedDeltaNet, ModelSpec, MoE
from ..models.weights import LAYER_INPUT_GAIN
from .views import Activations, WeightViews

Block = Callable[[Activations], None]

_LATENT_EPSILON = 1e-6  # whatever the model's other norms have


def mixer(spec: ModelSpec, index: int, held: WeightViews) -> Block:
    kind, buffers = spec.layers[index].mixer, held.buffers
    if isinstance(kind, GatedDeltaNet):
        return _recurrent(spec, kind, index, held)
    owner = kind.kv_shared_with if isinstance(kind, Attention) and kind.kv_shared_with is not None else index
    table, plain = spec.ropes.index(kind.rope), isinstance(kind, Attention)
    heads = AttentionLayer(
        query_heads=kind.query_heads,
        kv_heads=kind.kv_heads,
        head_dim=kind.head_dim,
        scale=kind.scale,
        sliding_window=kind.sliding_window,
        rope=buffers[f"rope.{table}"],
        keys=buffers[f"{owner}.keys"],
        values=buffers.get(f"{owner}.values"),
        query_norm=held.norm(f"{index}.mixer.query_norm", spec.norm_epsilon) if plain else None,
        key_norm=held.norm(f"{index}.mixer.key_norm", spec.norm_epsilon if plain else _LATENT_EPSILON),
        query_gains=buffers.get(f"query_gains.{table}"),
        kv_lora_rank=0 if isinstance(kind, Attention) else kind.kv_lora_rank,
        value_epsilon=spec.norm_epsilon if isinstance(kind, Attention) and kind.value_norm else None,
        shares_kv=owner != index,
    )
    if isinstance(kind, Attention):
        return _attention(kind, f"{index}.mixer", heads, held)
    return _latent_attention(kind, f"{index}.mixer", heads, held)


def _attended(step: Activations, qkv: Array, heads: AttentionLayer, held: WeightViews) -> Array:
    batch, mixed = (
        step.batches[heads.sliding_window is not None],
        step.rows("narrow", heads.query_heads * heads.value_dim),
    )
    held.backend.rope_and_cache(qkv, heads, batch)
    held.backend.attend(qkv, heads, batch, scratch=held.buffers["scratch"], out=mixed)
    return mixed


def _attention(kind: Attention, name: str, heads: AttentionLayer, held: WeightViews) -> Block:
    widen, narrow = [held.projection(f"{name}.in")], held.projection(f"{name}.out")
    gate = held.projection(f"{name}.gate") if kind.gated else None
    if kind.keys_as_values and not heads.shares_kv:
        widen += (held.projection(f"{name}.key", further=further) for further in (0, kind.kv_width))

    def run(step: Activations) -> None:
        qkv = step.rows("wide", kind.query_width + 2 * kind.kv_width)
        for part in widen:
            part(step.hidden, out=qkv)
        mixed = _attended(step, qkv, heads, held)
        if gate:
            gate(step.hidden, out=(gates := step.rows("wide", kind.query_width)))
            held.backend.modulate(mixed, gates, "sigmoid", out=mixed)
        narrow(mixed, out=step.hidden)

    return run


def _recurrent(spec: ModelSpec, kind: GatedDeltaNet, index: int, held: WeightViews) -> Block:
    backend, name = held.backend, f"{index}.mixer"
    widen, rate, gate, narrow = (held.projection(f"{name}.{part}") for part in ("in", "rates", "gate", "out"))
    weights = (held.buffers[f"{name}.{part}"] for part in ("conv_weight", "log_decay", "decay_bias"))
    rule = DeltaNetLayer(
        kind.key_heads, *weights, *(held.buffers[f"{index}.{part}"] for part in ("conv_state", "state"))
    )
    norm = Norm(held.buffers[f"{name}.value_norm"], spec.norm_epsilon)

    def run(step: Activations) -> None:
        channels, convolved = (step.rows(buffer, kind.conv_dim) for buffer in ("wide", "narrow"))
        results, gates = (step.rows(buffer, kind.value_width) for buffer in ("wide", "narrow"))
        rates, heads = (
            step.rows("rates", 2 * kind.value_heads),
            step.rows("wide", kind.value_dim, kind.value_heads),
        )
        widen(step.hidden, out=channels)
        rate(step.hidden, out=rates)
        backend.convolve(channels, rule, step.batches[False], out=convolved)
        backend.recur(convolved, rates, rule, step.batches[False], out=results)
        backend.add_norm(heads, None, norm, out=heads)
        gate(step.hidden, out=gates)
        backend.modulate(results, gates, "silu", out=results)
        narrow(results, out=step.hidden)

    return run


def _latent_attention(kind: MLA, name: str, heads: AttentionLayer, held: WeightViews) -> Block:
    query, key, narrow = (held.projection(f"{name}.{part}") for part in ("query", "key", "out"))
    absorb, expand = (
        held.projection(f"{name}.{part}", held.backend.linear_by_head) for part in ("absorb", "expand")
    )
    query_norm, count = held.norm(f"{name}.query_norm", _LATENT_EPSILON), kind.query_heads

    def run(step: Activations) -> None:
        source, queries = step.hidden, step.rows("narrow", count * kind.qk_head_dim)
        if query_norm and kind.q_lora_rank:
            source = step.rows("wide", kind.q_lora_rank)
            held.projection(f"{name}.query_latent")(step.hidden, out=source)
            held.backend.add_norm(source, None, query_norm, out=source)
        query(source, out=queries)
        absorbed = step.rows("wide", (count + 1) * kind.head_dim)
        absorb(queries, out=absorbed)
        key(step.hidden, out=absorbed)
        values = step.rows("wide", count * kind.v_head_dim)
        expand(_attended(step, absorbed, heads, held), out=values)
        narrow(values, out=step.hidden)

    return run


def feed_forward(spec: ModelSpec, index: int, held: WeightViews) -> Block:
    kind = spec.layers[index].feed_forward
    if isinstance(kind, MoE):
        return _experts(spec, kind, index, held)
    dense = _dense(spec, kind, index, held)
    return lambda step: dense(step, step.hidden)


def _dense(spec: ModelSpec, kind: MLP, index: int, held: WeightViews) -> Callable[[Activations, Array], None]:
    widen, narrow = held.projection(f"{index}.mlp.in"), held.projection(f"{index}.mlp.out")

    def run(step: Activations, out: Array) -> None:
        both, gated = (
            step.rows("wide", 2 * kind.intermediate_size),
            step.rows("narrow", kind.intermediate_size),
        )
        widen(step.hidden, out=both)
        held.backend.gate(both, spec.activation, out=gated)
        narrow(gated, out=out)

    return run


def _experts(spec: ModelSpec, kind: MoE, index: int, held: WeightViews) -> Block:
    backend, buffers, chosen = held.backend, held.buffers, kind.experts_per_token
    router, dense = held.projection(f"{index}.router"), kind.shared and _dense(spec, kind.shared, index, held)
    widen, narrow = (
        held.projection(f"{index}.experts.{part}", backend.linear_by_expert) for part in ("in", "out")
    )

    shared_gate = held.projection(f"{index}.shared.gate") if kind.shared_gate else None
    norms = {
        name: held.norm(f"{index}.{name}", spec.norm_epsilon)
        for name in ("router.norm", "experts.norm", "experts.output_norm", "shared.output_norm")
    }

    def normalise(x: Array, name: str, out: Array) -> None:
        """If these experts have norms of their own."""
        if norm := norms[name]:
            backend.add_norm(x, None, norm, out=out)

    def run(step: Activations) -> None:
        shared = None
        if dense:
            dense(step, shared := buffers["shared"][: step.tokens])
            normalise(shared, "shared.output_norm", shared)
        if shared_gate:
            shared_gate(step.hidden, out=(gates := step.rows("router_logits", 1)))
            backend.modulate(shared, gates, "sigmoid", out=shared)
        logits = step.rows("router_logits", kind.num_experts)
        routes = Routes(
            step.rows("route_experts", chosen),
            step.rows("route_weights", chosen),
            buffers["route_pairs"][: step.tokens * chosen],
            buffers["route_starts"][: kind.num_experts + 1],
        )
        normalise(step.residual, "router.norm", step.hidden)
        router(step.hidden, out=logits)
        backend.route(logits, step.positions, kind.routing, buffers.get(f"{index}.router.gains"), out=routes)
        normalise(step.residual, "experts.norm", step.hidden)
        both, gated = (
            step.rows("wide", 2 * kind.intermediate_size, chosen),
            step.rows("narrow", kind.intermediate_size, chosen),
        )
        results = step.rows("wide", spec.hidden_size, chosen)
        widen(step.hidden, routes, out=both)
        backend.gate(both, spec.activation, out=gated)
        narrow(gated, routes, out=results)
        backend.combine(results, routes, None if kind.own_norms else shared, out=step.hidden)
        if kind.own_norms:
            normalise(step.hidden, "experts.output_norm", step.hidden)
            backend.add(step.hidden, shared, out=step.hidden)

    return run


def layer_inputs(spec: ModelSpec, width: int, held: WeightViews) -> Block:
    """Before the first layer, makes every layer's own input from the embedding in the residual."""
    backend, project, [table] = held.backend, held.projection("inputs.in"), held.projections["inputs"]
    # The projection is to be divided by the root of the model's width, which its norm undoes but for epsilon.
    norm = Norm(held.buffers["inputs.norm"], spec.norm_epsilon * spec.hidden_size)

    def run(step: Activations) -> None:
        inputs, looked_up = held.buffers["layer_inputs"][: step.tokens], step.rows("wide", table.columns)
        backend.add(step.residual, None, out=step.hidden)
        project(step.hidden, out=inputs)
        backend.add_norm(apart := inputs.reshape(-1, width), None, norm, out=apart)
        backend.embed(step.ids, table, width**0.5 * LAYER_INPUT_GAIN, out=looked_up)
        backend.add(inputs, looked_up, out=inputs)

    return run


def layer_input(spec: ModelSpec, width: int, index: int, held: WeightViews) -> Block:
    gate, widen = held.projection(f"{index}.input.in"), held.projection(f"{index}.input.out")

    def run(step: Activations) -> None:
        inputs, gates = held.buffers["layer_inputs"][: step.tokens], step.rows("narrow", width)
        gate(step.hidden, out=gates)
        held.backend.modulate(inputs, gates, spec.activation, index * width, out=gates)
        widen(gates, out=step.hidden)

    return run
