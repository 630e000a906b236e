"""Every buffer, by name. The runtime allocates these and nothing else."""

from collections.abc import Iterator

from ...kernels.layouts import MAX_TOP_LOGPROBS, PAGE_TOKENS, Layout, Work, round_up
from ..families.spec import ModelSpec
from ..families.weights import weights
from ..sampling import MAX_LOGIT_BIASES
from ..units import MIB
from .plan import Arena, Buffer, Capacity, pages_for

_LOGIT_ROWS = 16  # more sequences than this are sampled in turns
_STAGING_BYTES = 4 * MIB


def weight_buffers(spec: ModelSpec, layout: Layout, dtype: str) -> Iterator[Buffer]:
    for weight in weights(spec):
        shape = layout.matrix_shape(weight.rows, weight.columns) if weight.columns else (weight.rows,)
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
        vocabulary=spec.vocabulary,
    )


def _listed(arena: Arena, **shapes_by_dtype: dict[str, tuple[int, ...]]) -> Iterator[Buffer]:
    for dtype, shapes in shapes_by_dtype.items():
        for name, shape in shapes.items():
            yield Buffer(name, arena, shape, dtype)


def workspace_buffers(spec: ModelSpec, layout: Layout, capacity: Capacity) -> Iterator[Buffer]:
    tokens, work = capacity.step_tokens, largest_work(spec, capacity)
    logit_rows = min(capacity.sequences, _LOGIT_ROWS)
    return _listed(
        "workspace",
        float32={
            **dict.fromkeys(("residual", "hidden"), (tokens, spec.width)),
            # A block's first matmul widens into one; attention or the gate narrows that into the other.
            "wide": (tokens * work.output_width,),
            "narrow": (tokens * work.input_width,),
            "last_hidden": (logit_rows, spec.width),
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
    edits = min(spec.vocabulary, capacity.context_tokens + MAX_LOGIT_BIASES)
    return _listed(
        "exchange",
        int32={
            **dict.fromkeys(("ids", "positions", "owners"), (capacity.step_tokens,)),
            "starts": (sequences + 1,),
            "page_table": (sequences, pages_for(capacity.context_tokens)),
            **dict.fromkeys(("last_rows", "top_k", "top_count", "edit_count"), (sequences,)),
            "edit_ids": (sequences, edits),
            "picked_ids": (sequences, 1 + MAX_TOP_LOGPROBS),
        },
        float32={
            **dict.fromkeys(("temperature", "top_p", "min_p", "uniform"), (sequences,)),
            **dict.fromkeys(("edit_penalties", "edit_offsets"), (sequences, edits)),
            "picked_logprobs": (sequences, 1 + MAX_TOP_LOGPROBS),
        },
        # Weights are read from disk through this, at least a row at a time.
        uint8={"staging": (max(_STAGING_BYTES, 4 * largest_work(spec, capacity).input_width),)},
    )
