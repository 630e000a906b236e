"""Each kind of mixer and feed-forward, as a function that replaces a step's `hidden` by its update."""

from collections.abc import Callable

from ...kernels.interface import Array, Heads, Routes
from ..families.spec import Attention, Experts, FeedForward, LatentAttention, ModelSpec, Recurrent
from .held import Held, Step

Block = Callable[[Step], None]

_LATENT_EPSILON = 1e-6  # whatever the model's other norms have


def mixer(spec: ModelSpec, index: int, held: Held) -> Block:
    kind, buffers = spec.layers[index].mixer, held.buffers
    assert not isinstance(kind, Recurrent)  # such a model is only planned
    table, plain = spec.rotaries.index(kind.rotary), isinstance(kind, Attention)
    heads = Heads(
        queries=kind.query_heads,
        kv=kind.kv_heads,
        size=kind.head_size,
        scale=kind.scale,
        window=kind.window,
        rotary=buffers[f"rotary.{table}"],
        keys=buffers[f"{index}.keys"],
        values=buffers.get(f"{index}.values"),
        query_norm=held.norm(f"{index}.mixer.query_norm", spec.norm_epsilon) if plain else None,
        key_norm=held.norm(f"{index}.mixer.key_norm", spec.norm_epsilon if plain else _LATENT_EPSILON),
        query_gains=buffers.get(f"query_gains.{table}"),
        latent=0 if isinstance(kind, Attention) else kind.rank,
    )
    if isinstance(kind, Attention):
        return _attention(kind, f"{index}.mixer", heads, held)
    return _latent_attention(kind, f"{index}.mixer", heads, held)


def _attended(step: Step, qkv: Array, heads: Heads, held: Held) -> Array:
    batch, mixed = (
        step.batches[heads.window is not None],
        step.rows("narrow", heads.queries * heads.value_size),
    )
    held.backend.rotate_and_cache(qkv, heads, batch)
    held.backend.attend(qkv, heads, batch, scratch=held.buffers["scratch"], out=mixed)
    return mixed


def _attention(kind: Attention, name: str, heads: Heads, held: Held) -> Block:
    widen, narrow = held.projection(f"{name}.in"), held.projection(f"{name}.out")

    def run(step: Step) -> None:
        qkv = step.rows("wide", kind.query_width + kind.cached_width)
        widen(step.hidden, out=qkv)
        narrow(_attended(step, qkv, heads, held), out=step.hidden)

    return run


def _latent_attention(kind: LatentAttention, name: str, heads: Heads, held: Held) -> Block:
    query, key, narrow = (held.projection(f"{name}.{part}") for part in ("query", "key", "out"))
    absorb, expand = (
        held.projection(f"{name}.{part}", held.backend.linear_by_head) for part in ("absorb", "expand")
    )
    query_norm, count = held.norm(f"{name}.query_norm", _LATENT_EPSILON), kind.query_heads

    def run(step: Step) -> None:
        source, queries = step.hidden, step.rows("narrow", count * kind.query_size)
        if query_norm and kind.query_rank:
            source = step.rows("wide", kind.query_rank)
            held.projection(f"{name}.query_latent")(step.hidden, out=source)
            held.backend.add_norm(source, None, query_norm, out=source)
        query(source, out=queries)
        absorbed = step.rows("wide", (count + 1) * kind.head_size)
        absorb(queries, out=absorbed)
        key(step.hidden, out=absorbed)
        values = step.rows("wide", count * kind.value_size)
        expand(_attended(step, absorbed, heads, held), out=values)
        narrow(values, out=step.hidden)

    return run


def feed_forward(spec: ModelSpec, index: int, held: Held) -> Block:
    kind = spec.layers[index].feed_forward
    if isinstance(kind, Experts):
        return _experts(spec, kind, index, held)
    dense = _dense(spec, kind, index, held)
    return lambda step: dense(step, step.hidden)


def _dense(spec: ModelSpec, kind: FeedForward, index: int, held: Held) -> Callable[[Step, Array], None]:
    widen, narrow = held.projection(f"{index}.mlp.in"), held.projection(f"{index}.mlp.out")

    def run(step: Step, out: Array) -> None:
        both, gated = step.rows("wide", 2 * kind.width), step.rows("narrow", kind.width)
        widen(step.hidden, out=both)
        held.backend.gate(both, spec.activation, out=gated)
        narrow(gated, out=out)

    return run


def _experts(spec: ModelSpec, kind: Experts, index: int, held: Held) -> Block:
    backend, buffers, chosen = held.backend, held.buffers, kind.chosen
    router, dense = held.projection(f"{index}.router"), kind.shared and _dense(spec, kind.shared, index, held)
    widen, narrow = (
        held.projection(f"{index}.experts.{part}", backend.linear_by_expert) for part in ("in", "out")
    )

    def run(step: Step) -> None:
        shared = None
        if dense:
            dense(step, shared := buffers["shared"][: step.tokens])
        logits = step.rows("router_logits", kind.count)
        routes = Routes(
            step.rows("route_experts", chosen),
            step.rows("route_weights", chosen),
            buffers["route_pairs"][: step.tokens * chosen],
            buffers["route_starts"][: kind.count + 1],
        )
        router(step.hidden, out=logits)
        backend.route(logits, step.positions, kind.routing, out=routes)
        both, gated = step.rows("wide", 2 * kind.width, chosen), step.rows("narrow", kind.width, chosen)
        results = step.rows("wide", spec.width, chosen)
        widen(step.hidden, routes, out=both)
        backend.gate(both, spec.activation, out=gated)
        narrow(gated, routes, out=results)
        backend.combine(results, routes, shared, out=step.hidden)

    return run
