"""The gated MLP (SwiGLU or GeGLU), as a layer's feed-forward or as a MoE's shared expert."""

from collections.abc import Callable

from ....kernels.interface import Array
from ...models.spec import MLP, ModelSpec
from ..views import Activations, WeightViews


def mlp(kind: MLP, spec: ModelSpec, weights: WeightViews) -> Callable[..., None]:
    views = kind.activations(spec.hidden_size)
    gate_up, down = weights.gated_projection("mlp.in", spec.activation), weights.projection("mlp.out")

    def run(step: Activations, out: Array | None = None) -> None:
        x = step.bind(views)
        gate_up(step.hidden, gate_up=x.gate_up, out=x.gated)
        down(x.gated, out=step.hidden if out is None else out)

    return run
