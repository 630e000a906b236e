"""The one decoder: a spec's layers as calls to a back end, over the plan's buffers."""

from collections.abc import Iterable
from typing import Any

from ...kernels.interface import Array, Backend, Draws, Norm, Picks
from ..families.spec import ModelSpec
from ..families.weights import Weight
from . import blocks
from .held import Held, Step
from .sampler import DRAW_RULES


class Decoder:
    def __init__(
        self, spec: ModelSpec, weights: Iterable[Weight], buffers: dict[str, Array], backend: Backend[Any]
    ) -> None:
        self._buffers, self._backend, self._embedding_scale = buffers, backend, spec.embedding_scale
        edits = buffers["edits"]
        self._masks = backend.view(edits, "int32", (3 * edits.shape[0],))  # they share one buffer
        held, epsilon = Held(weights, buffers, backend), spec.norm_epsilon
        [self._embedding], self._norm = held.projections["embedding"], Norm(buffers["norm"], epsilon)
        self._head = held.projection("embedding" if spec.tied_embeddings else "head")
        # Two a layer: the norm before each, the block, and any norm after it.
        self._blocks = [
            (
                Norm(buffers[f"{index}.{name}.norm"], epsilon),
                make(spec, index, held),
                held.norm(f"{index}.{name}.output_norm", epsilon),
            )
            for index in range(len(spec.layers))
            for name, make in (("mixer", blocks.mixer), ("mlp", blocks.feed_forward))
        ]

    def forward(self, tokens: int, depth: int | None = None) -> None:
        """From `ids` to each token's final state in `hidden`, through the first `depth` layers or all."""
        buffers, backend, step = self._buffers, self._backend, Step(self._buffers, tokens)
        residual, hidden, update = buffers["residual"][:tokens], step.hidden, None
        backend.embed(buffers["ids"][:tokens], self._embedding, self._embedding_scale, out=residual)
        for norm, block, output_norm in self._blocks[: depth and 2 * depth]:
            backend.add_norm(residual, update, norm, out=hidden)
            block(step)
            if output_norm:
                backend.add_norm(hidden, None, output_norm, out=hidden)
            update = hidden
        backend.add_norm(residual, update, self._norm, out=hidden)

    def pick(self, count: int) -> None:
        """Sample from the first `count` of `last_rows`, a bounded number of rows of logits at a time."""
        buffers, backend = self._buffers, self._backend
        most = buffers["logits"].shape[0]
        for first in range(0, count, most):
            turn = slice(first, min(count, first + most))
            hidden, logits, scratch = (
                buffers[n][: turn.stop - first] for n in ("last_hidden", "logits", "sampler")
            )
            draws = Draws(
                **{name: buffers[name][turn] for name in (*DRAW_RULES, "mask_starts")},
                edit_starts=buffers["edit_starts"][first : turn.stop + 1],
                edits=buffers["edits"],
                masks=self._masks,
            )
            picks = Picks(buffers["picked_ids"][turn], buffers["picked_logprobs"][turn])
            backend.select(buffers["hidden"], buffers["last_rows"][turn], out=hidden)
            self._head(hidden, out=logits)
            backend.sample(logits, draws, scratch=scratch, out=picks)
