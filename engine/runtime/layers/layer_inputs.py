"""Gemma 4's per-layer embeddings."""

from ....kernels.interface import Norm
from ...models.spec import LayerInputs, ModelSpec
from ...models.weights import LAYER_INPUT_GAIN
from ..views import Activations, Block, WeightViews


def embed_layer_inputs(kind: LayerInputs, spec: ModelSpec, weights: WeightViews) -> Block:
    """Before the first layer, makes every layer's own input from the embedding in the residual."""
    backend, views = weights.backend, kind.activations(spec.hidden_size)
    project, table = weights.projection("inputs.in"), weights.table("inputs")
    # The projection is to be divided by the root of hidden_size, which its norm undoes but for epsilon.
    norm = Norm(weights.get("inputs.norm"), spec.norm_epsilon * spec.hidden_size)

    def run(step: Activations) -> None:
        x = step.bind(views)
        backend.add(step.residual, None, out=step.hidden)
        project(step.hidden, out=x.inputs)
        backend.add_norm(x.by_layer, None, norm, out=x.by_layer)
        backend.embed(step.ids, table, kind.hidden_size**0.5 * LAYER_INPUT_GAIN, out=x.looked_up)
        backend.add(x.inputs, x.looked_up, out=x.inputs)

    return run


def layer_input(kind: LayerInputs, spec: ModelSpec, index: int, weights: WeightViews) -> Block:
    views = kind.activations(spec.hidden_size)
    gate, output = weights.projection("input.in"), weights.projection("input.out")

    def run(step: Activations) -> None:
        x = step.bind(views)
        gate(step.hidden, out=x.gates)
        weights.backend.modulate(x.inputs, x.gates, spec.activation, index * kind.hidden_size, out=x.gates)
        output(x.gates, out=step.hidden)

    return run
