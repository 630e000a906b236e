"""Grouped-query attention over the paged KV cache."""

from collections.abc import Callable
from typing import Any

from ....kernels.interface import Array, AttentionLayer
from ...models.spec import MLA, Attention, ModelSpec
from ..views import Activations, Block, WeightViews


def attention_layer(
    kind: Attention | MLA, spec: ModelSpec, cache_layer: int | str, weights: WeightViews, **details: Any
) -> AttentionLayer:
    buffers, table = weights.buffers, spec.ropes.index(kind.rope)
    return AttentionLayer(
        query_heads=kind.query_heads,
        kv_heads=kind.kv_heads,
        head_dim=kind.head_dim,
        scale=kind.scale,
        sliding_window=kind.sliding_window,
        rope=buffers[f"rope.{table}"],
        keys=buffers[f"{cache_layer}.keys"],
        values=buffers.get(f"{cache_layer}.values"),
        query_gains=buffers.get(f"query_gains.{table}"),
        **details,
    )


def paged_attention(
    kind: Attention | MLA, spec: ModelSpec, cache_layer: int | str, weights: WeightViews, **details: Any
) -> Callable[[Activations, Array, Array], None]:
    """Applies RoPE to `qkv`, writes the KV cache of `cache_layer`, and attends over it."""
    backend, buffers = weights.backend, weights.buffers
    layer = attention_layer(kind, spec, cache_layer, weights, **details)

    def attend(step: Activations, qkv: Array, out: Array) -> None:
        batch = step.sliding_window_batch if kind.sliding_window else step.batch
        backend.rope_and_attend(qkv, layer, batch, scratch=buffers["scratch"], out=out)

    return attend


def attention(kind: Attention, spec: ModelSpec, index: int | str, weights: WeightViews) -> Block:
    views, shares_kv = kind.activations(spec.hidden_size), kind.kv_shared_with is not None
    attend = paged_attention(
        kind,
        spec,
        index if kind.kv_shared_with is None else kind.kv_shared_with,
        weights,
        query_norm=weights.norm("query_norm", spec.norm_epsilon),
        key_norm=weights.norm("key_norm", spec.norm_epsilon),
        value_epsilon=spec.norm_epsilon if kind.value_norm else None,
        shares_kv=shares_kv,
        sinks=weights.get("sinks"),
    )
    qkv_parts, output = [weights.projection("in")], weights.projection("out")
    gate = weights.projection("gate") if kind.gated else None
    if kind.keys_as_values and not shares_kv:
        qkv_parts += (weights.projection("key", further=further) for further in (0, kind.kv_width))

    def run(step: Activations) -> None:
        x = step.bind(views)
        for part in qkv_parts:
            part(step.hidden, out=x.qkv)
        attend(step, x.qkv, x.attended)
        if gate:
            gate(step.hidden, out=x.gates)
            weights.backend.modulate(x.attended, x.gates, "sigmoid", out=x.attended)
        output(x.attended, out=step.hidden)

    return run
