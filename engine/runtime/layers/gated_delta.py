"""Gated DeltaNet, the linear attention of Qwen3.5 and Qwen3-Next.

A step that checks draft tokens writes no state. It keeps each token's inputs, and `roll_back` then runs those
that were accepted through the convolution and the rule again, which reads no large weight.
"""

from dataclasses import replace
from types import SimpleNamespace

from ....kernels.interface import Batch, DeltaNetLayer, Norm
from ...models.spec import GatedDeltaNet, ModelSpec
from ..views import Activations, WeightViews


class GatedDelta:
    def __init__(self, kind: GatedDeltaNet, spec: ModelSpec, index: int, weights: WeightViews) -> None:
        self._backend, self._buffers, self._views = (
            weights.backend,
            weights.buffers,
            kind.activations(spec.hidden_size),
        )
        self._qkv, self._rates, self._gate, self._output = map(
            weights.projection, ("in", "rates", "gate", "out")
        )
        self._layer = DeltaNetLayer(
            kind.key_heads,
            **{name: weights.get(name) for name in ("conv_weight", "log_decay", "decay_bias")},
            **{name: weights.buffers[f"{index}.{name}"] for name in ("conv_state", "state")},
            tiled=kind.tiled,
        )
        self._norm = Norm(weights.get("value_norm"), spec.norm_epsilon)
        self._saved = [weights.buffers.get(f"{index}.saved_{name}") for name in ("qkv", "rates")]

    def __call__(self, step: Activations) -> None:
        x, backend = self._bind(step), self._backend
        self._qkv(step.hidden, out=x.qkv)
        self._rates(step.hidden, out=x.rates)
        self._advance(x, step.batch)
        backend.add_norm(x.heads, None, self._norm, out=x.heads)
        self._gate(step.hidden, out=x.gates)
        backend.modulate(x.results, x.gates, "silu", out=x.results)
        self._output(x.results, out=step.hidden)

    def roll_back(self, step: Activations) -> None:
        starts, slots = self._buffers["rollback_starts"], self._buffers["rollback_slots"]
        self._advance(self._bind(step), replace(step.batch, query_starts=starts, slots=slots))

    def _bind(self, step: Activations) -> SimpleNamespace:
        x, (qkv, rates) = step.bind(self._views), self._saved
        if qkv is not None and rates is not None and step.tokens <= qkv.shape[0]:
            x.qkv, x.rates = qkv[: step.tokens], rates[: step.tokens]
        return x

    def _advance(self, x: SimpleNamespace, batch: Batch) -> None:
        self._backend.convolve(x.qkv, self._layer, batch, out=x.convolved)
        self._backend.recur(x.convolved, x.rates, self._layer, batch, out=x.results)
