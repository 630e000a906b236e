"""Gated DeltaNet, the linear attention of Qwen3.5 and Qwen3-Next."""

from ....kernels.interface import DeltaNetLayer, Norm
from ...models.spec import GatedDeltaNet, ModelSpec
from ..views import Activations, Block, WeightViews


def gated_delta(kind: GatedDeltaNet, spec: ModelSpec, index: int, weights: WeightViews) -> Block:
    backend, views = weights.backend, kind.activations(spec.hidden_size)
    qkv, rates, gate, output = map(weights.projection, ("in", "rates", "gate", "out"))
    layer = DeltaNetLayer(
        kind.key_heads,
        **{name: weights.get(name) for name in ("conv_weight", "log_decay", "decay_bias")},
        **{name: weights.buffers[f"{index}.{name}"] for name in ("conv_state", "state")},
        tiled=kind.tiled,
    )
    norm = Norm(weights.get("value_norm"), spec.norm_epsilon)

    def run(step: Activations) -> None:
        x = step.bind(views)
        qkv(step.hidden, out=x.qkv)
        rates(step.hidden, out=x.rates)
        backend.convolve(x.qkv, layer, step.batch, out=x.convolved)
        backend.recur(x.convolved, x.rates, layer, step.batch, out=x.results)
        backend.add_norm(x.heads, None, norm, out=x.heads)
        gate(step.hidden, out=x.gates)
        backend.modulate(x.results, x.gates, "silu", out=x.results)
        output(x.results, out=step.hidden)

    return run
