"""The gated MLP (SwiGLU or GeGLU), as a layer's feed-forward or as a MoE's shared expert."""

from collections.abc import Callable

from ....kernels.interface import Array
from ...models.spec import MLP, ModelSpec
from ..views import Activations, WeightViews


def mlp(kind: MLP, spec: ModelSpec, weights: WeightViews) -> Callable[..., None]:
    views = kind.activations(spec.hidden_size)
    gate_up, down = weights.projection("mlp.in"), weights.projection("mlp.out")

    def run(step: Activations, out: Array | None = None) -> None:
        x = step.bind(views)
        gate_up(step.hidden, out=x.gate_up)
        weights.backend.gate(x.gate_up, spec.activation, out=x.gated)
        down(x.gated, out=step.hidden if out is None else out)

    return run
