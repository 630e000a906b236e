"""A multi-token prediction (MTP) head: one more layer, which guesses the token after the next.

At position t it takes the model's final state there and token t + 1. Its own state then predicts token t + 2,
through the model's lm_head. Both steps begin with those tokens' embeddings in the residual.
"""

from ...kernels.interface import Array
from ..models.spec import Attention, ModelSpec, MoE
from .layers.attention import attention, attention_layer
from .layers.mlp import mlp
from .layers.moe import moe
from .views import Activations, Handover, WeightViews


class MtpHead:
    def __init__(self, spec: ModelSpec, weights: WeightViews) -> None:
        assert spec.mtp_layer and isinstance(spec.mtp_layer.mixer, Attention)
        kind, feed_forward, own = spec.mtp_layer.mixer, spec.mtp_layer.feed_forward, weights.within("mtp")
        self._weights, self._backend, self._buffers = own, own.backend, own.buffers
        self._epsilon, self._views, mixer = (
            spec.norm_epsilon,
            kind.activations(spec.hidden_size),
            own.within("mixer"),
        )
        self._join, self._qkv = own.projection("join"), mixer.projection("in")
        norms = {name: mixer.norm(name, spec.norm_epsilon) for name in ("query_norm", "key_norm")}
        self._cache = attention_layer(kind, spec, "mtp", mixer, **norms)
        self._attention = attention(kind, spec, "mtp", mixer)
        blocks = (
            moe(feed_forward, spec, own, None)
            if isinstance(feed_forward, MoE)
            else [mlp(feed_forward, spec, own)]
        )
        self._feed_forward = [block for block in blocks if not isinstance(block, Handover)]

    def follow(self, tokens: int) -> None:
        """After a step of the model, fills the head's KV cache at the same positions.

        `mtp.rows` says which rows of the model's final states to keep for drafting.
        """
        step, states = Activations(self._buffers, tokens), self._buffers["mtp.states"][:tokens]
        self._backend.select(self._buffers["hidden"], self._buffers["mtp.rows"][:tokens], out=states)
        self._enter(step)
        qkv = step.bind(self._views).qkv
        self._qkv(step.hidden, out=qkv)
        self._backend.rope_and_cache(qkv, self._cache, step.batch)

    def draft(self, tokens: int) -> None:
        """One row for each sequence, from those of the kept states that `mtp.rows` names.

        Its own final states replace them, and are left in `hidden` for the sampler.
        """
        step, states = Activations(self._buffers, tokens), self._buffers["mtp.states"]
        self._backend.select(states, step.rows_of("mtp.rows"), out=step.hidden)
        self._enter(step)
        self._attention(step)
        self._normalise("mlp.norm", step.residual, step.hidden, out=step.hidden)
        for block in self._feed_forward:
            block(step)
        self._normalise("norm", step.residual, step.hidden, out=step.hidden)
        self._backend.add(step.hidden, None, out=states[:tokens])

    def _enter(self, step: Activations) -> None:
        tokens, backend = step.tokens, self._backend
        stacked, joined = (self._buffers[name][: 2 * tokens] for name in ("mtp.stacked", "mtp.joined"))
        self._normalise("embedding_norm", step.residual, None, out=stacked[:tokens])
        self._normalise("hidden_norm", step.hidden, None, out=stacked[tokens:])
        backend.select(stacked, self._buffers["mtp.order"][: 2 * tokens], out=joined)  # a row of each in turn
        self._join(joined.reshape(tokens, -1), out=step.hidden)
        backend.add(step.hidden, None, out=step.residual)
        self._normalise("mixer.norm", step.residual, None, out=step.hidden)

    def _normalise(self, name: str, x: Array, update: Array | None, *, out: Array) -> None:
        norm = self._weights.norm(name, self._epsilon)
        assert norm
        self._backend.add_norm(x, update, norm, out=out)
