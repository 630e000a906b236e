"""Every buffer, by name. The runtime allocates these and nothing else."""

from collections.abc import Iterable, Iterator

from ...kernels.layouts import PAGE_TOKENS, Layout, Work, round_up
from ..families.spec import Attention, ModelSpec
from ..families.weights import Weight
from .plan import Arena, Buffer, Capacity


def weight_buffers(
    spec: ModelSpec, weights: Iterable[Weight], layout: Layout, dtype: str
) -> Iterator[Buffer]:
    for weight in weights:
        if weight.columns is None:  # 16 bits would lose most of a small weight once 1 is added to it
            yield Buffer(weight.name, "weights", (weight.rows,), "float32" if spec.norm_offset else dtype)
            continue
        stack = (weight.stack,) if weight.stack else ()
        for part, (shape, kind) in layout.matrix_parts(
            weight.rows, weight.columns, dtype, weight.coding
        ).items():
            yield Buffer(f"{weight.name}.{part}", "weights", (*stack, *shape), kind)
        if weight.bias:
            yield Buffer(f"{weight.name}.bias", "weights", (weight.rows,), dtype)


def cache_buffers(spec: ModelSpec, capacity: Capacity, dtype: str) -> Iterator[Buffer]:
    for index, layer in enumerate(spec.layers):
        pages = capacity.window_pages if layer.mixer.window else capacity.pages
        shape = (layer.mixer.kv_heads, pages, PAGE_TOKENS, layer.mixer.head_size)
        yield Buffer(f"{index}.keys", "cache", shape, dtype)
        if isinstance(layer.mixer, Attention):
            yield Buffer(f"{index}.values", "cache", shape, dtype)


def largest_work(spec: ModelSpec, weights: Iterable[Weight], tokens: int) -> Work:
    layers, experts = set(spec.layers), spec.experts
    gated = max((kind.width for kind in (*experts, *(x.dense for x in layers)) if kind), default=0)
    matrices = [weight for weight in weights if weight.columns]
    # One token's input to a stack of heads is a row for each.
    inputs = ((w.columns or 0) * (w.stack if w.role.startswith("latent") else 1) for w in matrices)
    return Work(
        tokens=tokens,
        input_width=max(inputs),
        output_width=max(
            spec.width, 2 * gated, *(x.mixer.widths[0] for x in layers), *(e.count for e in experts)
        ),
        query_heads=max(layer.mixer.query_heads for layer in layers),
        head_size=max(layer.mixer.head_size for layer in layers),
        kv_width=max(layer.mixer.kv_width for layer in layers),
        vocabulary=spec.vocabulary,
        quantised=any(weight.coding for weight in matrices),
        experts=max((kind.count for kind in experts), default=0),
        chosen=max((kind.chosen for kind in experts), default=0),
        expert_input_width=max((max(spec.width, kind.width) for kind in experts), default=0),
    )


def listed(arena: Arena, **shapes_by_dtype: dict[str, tuple[int, ...]]) -> Iterator[Buffer]:
    for dtype, shapes in shapes_by_dtype.items():
        for name, shape in shapes.items():
            yield Buffer(name, arena, shape, dtype)


def workspace_buffers(
    spec: ModelSpec, layout: Layout, capacity: Capacity, work: Work, activation_dtype: str
) -> Iterator[Buffer]:
    tokens, experts = capacity.step_tokens, spec.experts
    expert_width = max((kind.width for kind in experts), default=0)
    # More sequences than this are sampled in turns, each of which reads the output matrix again.
    logit_rows = min(capacity.sequences, layout.logit_rows)
    activations = {
        "hidden": (tokens, spec.width),
        # A block's first matmul widens into one; attention or the gate narrows that into the other.
        "wide": (tokens * max(work.output_width, work.chosen * max(2 * expert_width, spec.width)),),
        "narrow": (tokens * max(work.input_width, work.chosen * expert_width),),
        "last_hidden": (logit_rows, spec.width),
    }
    if any(kind.shared for kind in experts):
        activations["shared"] = (tokens, spec.width)
    yield from listed("workspace", **{activation_dtype: activations})
    if experts:
        pairs = (tokens * work.chosen,)
        yield from listed(
            "workspace",
            float32={"router_logits": (tokens * work.experts,), "route_weights": pairs},
            int32={"route_experts": pairs, "route_pairs": pairs, "route_starts": (work.experts + 1,)},
        )
    for index, rotary in enumerate(spec.rotaries):
        yield Buffer(f"rotary.{index}", "workspace", (capacity.turns, rotary.channels), "float32")
        if rotary.query_gain:
            yield Buffer(f"query_gains.{index}", "workspace", (capacity.turns,), "float32")
    yield from listed(
        "workspace",
        float32={
            "residual": (tokens, spec.width),
            **dict.fromkeys(("logits", "sampler"), (logit_rows, spec.vocabulary)),
        },
        uint8={"scratch": (round_up(layout.scratch_bytes(work), 4),)},
    )
