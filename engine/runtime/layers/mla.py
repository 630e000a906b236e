"""Multi-head latent attention (MLA), with the key matrix absorbed into the queries."""

from ...models.spec import MLA, ModelSpec
from ..views import Activations, Block, WeightViews
from .attention import paged_attention

_EPSILON = 1e-6  # whatever the model's other norms have


def mla(kind: MLA, spec: ModelSpec, index: int, weights: WeightViews) -> Block:
    backend, views = weights.backend, kind.activations(spec.hidden_size)
    query, key, output = map(weights.projection, ("query", "key", "out"))
    absorb, expand = (weights.projection(name, backend.linear_by_head) for name in ("absorb", "expand"))
    query_norm, key_norm = (weights.norm(name, _EPSILON) for name in ("query_norm", "key_norm"))
    attend = paged_attention(kind, spec, index, weights, key_norm=key_norm, kv_lora_rank=kind.kv_lora_rank)

    def run(step: Activations) -> None:
        x = step.bind(views)
        if query_norm:
            weights.projection("query_latent")(step.hidden, out=x.query_latent)
            backend.add_norm(x.query_latent, None, query_norm, out=x.query_latent)
        query(x.query_latent if query_norm else step.hidden, out=x.queries)
        absorb(x.queries, out=x.qkv)
        key(step.hidden, out=x.qkv)
        attend(step, x.qkv, x.attended)
        expand(x.attended, out=x.values)
        output(x.values, out=step.hidden)

    return run
