"""The one decoder: a spec's layers as calls to a back end, over the plan's buffers."""

from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from ...kernels.interface import Array, Backend, Batch, Draws, Heads, Matrix, Norm, Picks
from ..families.spec import ModelSpec
from ..families.weights import weights
from .sampler import DRAW_RULES


@dataclass(frozen=True)
class _Layer:
    mixer_norm: Norm
    mixer_in: Matrix
    heads: Heads
    mixer_out: Matrix
    mlp_norm: Norm
    mlp_in: Matrix
    mlp_out: Matrix


class Decoder:
    def __init__(self, spec: ModelSpec, buffers: dict[str, Array], backend: Backend[Any]) -> None:
        self._buffers, self._backend = buffers, backend
        self._linear = partial(backend.linear, scratch=buffers["scratch"])
        matrices, norms = {}, {}
        for weight in weights(spec):
            name = weight.name
            if weight.columns:
                matrices[name] = Matrix(
                    buffers[name], weight.rows, weight.columns, buffers.get(f"{name}.bias")
                )
            elif name.endswith("norm"):
                norms[name] = Norm(buffers[name], spec.norm_epsilon)
        self._embedding, self._norm = matrices["embedding"], norms["norm"]
        self._head = matrices.get("head", self._embedding)
        rotaries = spec.rotaries
        self._layers = [
            _Layer(
                norms[f"{index}.mixer.norm"],
                matrices[f"{index}.mixer.in"],
                Heads(
                    queries=layer.mixer.query_heads,
                    kv=layer.mixer.kv_heads,
                    size=layer.mixer.head_size,
                    scale=layer.mixer.head_size**-0.5,
                    window=layer.mixer.window,
                    rotary=buffers[f"rotary.{rotaries.index(layer.mixer.rotary)}"],
                    keys=buffers[f"{index}.keys"],
                    values=buffers[f"{index}.values"],
                    query_norm=norms.get(f"{index}.mixer.query_norm"),
                    key_norm=norms.get(f"{index}.mixer.key_norm"),
                ),
                matrices[f"{index}.mixer.out"],
                norms[f"{index}.mlp.norm"],
                matrices[f"{index}.mlp.in"],
                matrices[f"{index}.mlp.out"],
            )
            for index, layer in enumerate(spec.layers)
        ]

    def forward(self, tokens: int, depth: int | None = None) -> None:
        """From `ids` to each token's final state in `hidden`, through the first `depth` layers or all."""
        buffers, backend = self._buffers, self._backend
        residual, hidden = buffers["residual"][:tokens], buffers["hidden"][:tokens]
        batch = Batch(
            buffers["positions"][:tokens],
            buffers["owners"][:tokens],
            buffers["starts"],
            buffers["page_table"],
            buffers["positions"][:tokens],
        )

        @cache
        def rows(name: str, width: int) -> Array:
            return buffers[name][: tokens * width].reshape(tokens, width)

        backend.embed(buffers["ids"][:tokens], self._embedding, out=residual)
        update = None
        for layer in self._layers[:depth]:
            qkv, mixed = rows("wide", layer.mixer_in.rows), rows("narrow", layer.mixer_out.columns)
            backend.add_norm(residual, update, layer.mixer_norm, out=hidden)
            self._linear(hidden, layer.mixer_in, out=qkv)
            backend.rotate_and_cache(qkv, layer.heads, batch)
            backend.attend(qkv, layer.heads, batch, scratch=buffers["scratch"], out=mixed)
            self._linear(mixed, layer.mixer_out, out=hidden)

            both, gated = rows("wide", layer.mlp_in.rows), rows("narrow", layer.mlp_out.columns)
            backend.add_norm(residual, hidden, layer.mlp_norm, out=hidden)
            self._linear(hidden, layer.mlp_in, out=both)
            backend.gate(both, out=gated)
            self._linear(gated, layer.mlp_out, out=hidden)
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
                **{name: buffers[name][turn] for name in (*DRAW_RULES, "uniform")},
                edit_starts=buffers["edit_starts"][first : turn.stop + 1],
                edits=buffers["edits"],
            )
            picks = Picks(buffers["picked_ids"][turn], buffers["picked_logprobs"][turn])
            backend.select(buffers["hidden"], buffers["last_rows"][turn], out=hidden)
            self._linear(hidden, self._head, out=logits)
            backend.sample(logits, draws, scratch=scratch, out=picks)
