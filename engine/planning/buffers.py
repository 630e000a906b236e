"""Every buffer, by name. The runtime allocates these and nothing else."""

from collections.abc import Iterator

from ...kernels.layouts import MAX_TOP_LOGPROBS, PAGE_TOKENS, Layout, Work, round_up
from ..families.spec import ModelSpec
from ..families.weights import weights
from ..sampling import MAX_LOGIT_BIASES
from ..units import MIB
from .plan import Arena, Buffer, Capacity, pages_for

_STAGING_BYTES = 4 * MIB


def weight_buffers(spec: ModelSpec, layout: Layout, dtype: str) -> Iterator[Buffer]:
    for weight in weights(spec):
        shape = (
            layout.matrix_parts(weight.rows, weight.columns, dtype, None)["data"][0]
            if weight.columns
            else (weight.rows,)
        )
        yield Buffer(weight.name, "weights", shape, dtype)


def cache_buffers(spec: ModelSpec, pages: int, dtype: str) -> Iterator[Buffer]:
    for index, layer in enumerate(spec.layers):
        shape = (layer.mixer.kv_heads, pages, PAGE_TOKENS, layer.mixer.head_size)
        yield Buffer(f"{index}.keys", "cache", shape, dtype)
        yield Buffer(f"{index}.values", "cache", shape, dtype)


def largest_work(spec: ModelSpec, capacity: Capacity) -> Work:
    layers = spec.layers
    return Work(
        tokens=capacity.step_tokens,
        input_width=max(spec.width, *(max(x.mixer.query_width, x.feed_forward.width) for x in layers)),
        output_width=max(spec.width, *(max(x.mixer.qkv_width, 2 * x.feed_forward.width) for x in layers)),
        query_heads=max(layer.mixer.query_heads for layer in layers),
        head_size=max(layer.mixer.head_size for layer in layers),
        kv_width=max(layer.mixer.kv_width for layer in layers),
        vocabulary=spec.vocabulary,
    )


def _listed(arena: Arena, **shapes_by_dtype: dict[str, tuple[int, ...]]) -> Iterator[Buffer]:
    for dtype, shapes in shapes_by_dtype.items():
        for name, shape in shapes.items():
            yield Buffer(name, arena, shape, dtype)


def workspace_buffers(
    spec: ModelSpec, layout: Layout, capacity: Capacity, activation_dtype: str
) -> Iterator[Buffer]:
    tokens, work = capacity.step_tokens, largest_work(spec, capacity)
    # More sequences than this are sampled in turns, each of which reads the output matrix again.
    logit_rows = min(capacity.sequences, layout.logit_rows)
    activations = {
        "hidden": (tokens, spec.width),
        # A block's first matmul widens into one; attention or the gate narrows that into the other.
        "wide": (tokens * work.output_width,),
        "narrow": (tokens * work.input_width,),
        "last_hidden": (logit_rows, spec.width),
    }
    yield from _listed("workspace", **{activation_dtype: activations})
    yield from _listed(
        "workspace",
        float32={
            "residual": (tokens, spec.width),
            **dict.fromkeys(("logits", "sampler"), (logit_rows, spec.vocabulary)),
            **{
                f"rotary.{index}": (capacity.context_tokens, 2 * len(rotary.frequencies))
                for index, rotary in enumerate(spec.rotaries)
            },
        },
        uint8={"scratch": (round_up(layout.scratch_bytes(work), 4),)},
    )


def exchange_buffers(spec: ModelSpec, capacity: Capacity) -> Iterator[Buffer]:
    sequences = capacity.sequences
    edits = sequences * min(spec.vocabulary, capacity.context_tokens + MAX_LOGIT_BIASES)
    # Weights are read from disk through this, at least a row at a time.
    staging_bytes = max(_STAGING_BYTES, 4 * largest_work(spec, capacity).input_width)
    yield Buffer("staging", "staging", (staging_bytes,), "uint8")
    yield from _listed(
        "inputs",
        int32={
            **dict.fromkeys(("ids", "positions", "owners"), (capacity.step_tokens,)),
            **dict.fromkeys(("starts", "edit_starts"), (sequences + 1,)),
            **dict.fromkeys(("last_rows", "top_k", "top_count"), (sequences,)),
            "page_table": (sequences, pages_for(capacity.context_tokens)),
        },
        float32={
            **dict.fromkeys(("temperature", "top_p", "min_p", "uniform"), (sequences,)),
            "edits": (edits, 3),  # last, because a step sends only the part in use
        },
    )
    picks = (sequences, 1 + MAX_TOP_LOGPROBS)
    yield from _listed("outputs", int32={"picked_ids": picks}, float32={"picked_logprobs": picks})
