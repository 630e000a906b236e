"""Every buffer: weights, KV cache, activations, inputs and outputs. The runtime allocates nothing else."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from ...kernels.layouts import MAX_TOP_LOGPROBS, PAGE_TOKENS, Layout, Work, mask_words, round_up
from ..models.spec import Attention, GatedDeltaNet, Mixer, ModelSpec
from ..models.weights import Weight
from ..sampling import MAX_LOGIT_BIASES
from ..units import MIB
from .plan import Arena, Buffer, Capacity, pages_for

_STAGING_BYTES = 4 * MIB
ROUTE_BUFFERS = ("route_experts", "route_weights", "route_pairs", "route_starts")
PASSED_BUFFERS = ("residual", "passed_inputs")  # from one stage to the next
EXPERT_VIEWS = ("gate_up", "gated", "results")


def weight_buffers(
    spec: ModelSpec, weights: Iterable[Weight], layout: Layout, dtype: str
) -> Iterator[Buffer]:
    for weight in weights:
        if weight.role in ("plain", "constant"):
            yield Buffer(weight.name, "weights", (*filter(None, [weight.columns]), weight.rows), "float32")
            continue
        if weight.columns is None:
            yield Buffer(weight.name, "weights", (weight.rows,), "float32" if spec.float32_norms else dtype)
            continue
        stack = (weight.stack,) if weight.stack else ()
        for part, (shape, kind) in layout.matrix_parts(
            weight.rows, weight.columns, dtype, weight.quant
        ).items():
            yield Buffer(f"{weight.name}.{part}", "weights", (*stack, *shape), kind)
        if weight.bias:
            yield Buffer(f"{weight.name}.bias", "weights", (*stack, weight.rows), dtype)


def state_buffers(mixer: Mixer, sequences: int, dtype: str, prefix: str = "") -> Iterator[Buffer]:
    if isinstance(mixer, GatedDeltaNet):  # the state is a running sum, which 16 bits would blur
        shape = (sequences, mixer.value_heads, mixer.key_dim, mixer.value_dim)
        yield Buffer(f"{prefix}state", "cache", shape, "float32")
        conv_shape = (sequences, mixer.conv_kernel_size, mixer.conv_dim)
        yield Buffer(f"{prefix}conv_state", "cache", conv_shape, dtype)


class Dtypes(NamedTuple):
    weights: str
    kv_cache: str
    activations: str


def kv_cache_buffers(mixer: Mixer, capacity: Capacity, dtypes: Dtypes, prefix: str = "") -> Iterator[Buffer]:
    """The KV cache of one layer, or its linear-attention states."""
    if isinstance(mixer, GatedDeltaNet):
        yield from state_buffers(mixer, capacity.states, dtypes.weights, prefix)
        if rows := capacity.speculating_rows:  # from these, the tokens that were accepted are run again
            for name, width in {"saved_qkv": mixer.conv_dim, "saved_rates": 2 * mixer.value_heads}.items():
                yield Buffer(prefix + name, "workspace", (rows, width), dtypes.activations)
    elif mixer.kv_cache_width:
        pages = capacity.window_pages if mixer.sliding_window else capacity.pages
        shape = (mixer.kv_heads, pages, PAGE_TOKENS, mixer.head_dim)
        yield Buffer(f"{prefix}keys", "cache", shape, dtypes.kv_cache)
        if isinstance(mixer, Attention):
            yield Buffer(f"{prefix}values", "cache", shape, dtypes.kv_cache)


def largest_work(spec: ModelSpec, weights: Iterable[Weight], tokens: int) -> Work:
    attentions, experts = spec.attentions, spec.moes
    matrices = [weight for weight in weights if weight.columns and weight.name != "inputs"]
    # One token's input to a stack of heads is a row for each.
    inputs = ((w.columns or 0) * (w.stack if w.role.startswith("latent") else 1) for w in matrices)
    return Work(
        tokens=tokens,
        input_width=max(inputs),
        output_width=max(spec.hidden_size, *(view.width for view in spec.views if view.buffer != "narrow")),
        query_heads=max((mixer.query_heads for mixer in attentions), default=1),
        head_dim=max((mixer.head_dim for mixer in attentions), default=1),
        kv_width=max((mixer.kv_width for mixer in attentions), default=1),
        vocab_size=spec.vocab_size,
        quantised=any(weight.quant for weight in matrices),
        blocks=any(weight.quant and weight.quant.family == "blocks" for weight in matrices),
        experts=max((kind.num_experts for kind in experts), default=0),
        experts_per_token=max((kind.experts_per_token for kind in experts), default=0),
        expert_input_width=max(
            (max(spec.hidden_size, kind.intermediate_size) for kind in experts), default=0
        ),
        state_size=max((rule.value_width * rule.key_dim for rule in spec.delta_nets), default=0),
    )


def listed(arena: Arena, **shapes_by_dtype: dict[str, tuple[int, ...]]) -> Iterator[Buffer]:
    for dtype, shapes in shapes_by_dtype.items():
        for name, shape in shapes.items():
            yield Buffer(name, arena, shape, dtype)


def activation_buffers(
    spec: ModelSpec, capacity: Capacity, work: Work, activation_dtype: str
) -> Iterator[Buffer]:
    """Those that the layers use."""
    tokens = capacity.step_tokens
    yield Buffer("hidden", "workspace", (tokens, spec.hidden_size), activation_dtype)
    yield Buffer("residual", "workspace", (tokens, spec.hidden_size), "float32")
    for (name, dtype), numbers in spec.numbers_per_token.items():
        yield Buffer(name, "workspace", (tokens * numbers,), dtype or activation_dtype)
    if spec.moes:
        yield Buffer("route_starts", "workspace", (work.experts + 1,), "int32")
    for index, rope in enumerate(spec.ropes):
        yield Buffer(f"rope.{index}", "workspace", (capacity.rope_rows, rope.rotary_dim), "float32")
        if rope.query_gain:
            yield Buffer(f"query_gains.{index}", "workspace", (capacity.rope_rows,), "float32")


def workspace_buffers(
    spec: ModelSpec, layout: Layout, capacity: Capacity, work: Work, activation_dtype: str
) -> Iterator[Buffer]:
    yield from activation_buffers(spec, capacity, work, activation_dtype)
    # More rows than this are sampled in turns, each of which reads lm_head again.
    logit_rows = min(capacity.rows, layout.logit_rows)
    yield Buffer("last_hidden", "workspace", (logit_rows, spec.hidden_size), activation_dtype)
    yield from listed(
        "workspace",
        float32=dict.fromkeys(("logits", "sampler"), (logit_rows, spec.vocab_size)),
        uint8={"scratch": (round_up(layout.scratch_bytes(work), 4),)},
    )


def staging_buffer(work: Work) -> Buffer:
    """Weights are read from disk through this, at least a row at a time."""
    return Buffer("staging", "staging", (max(_STAGING_BYTES, 8 * work.input_width),), "uint8")


def mtp_workspace(spec: ModelSpec, capacity: Capacity, dtype: str) -> Iterator[Buffer]:
    """Beyond what the model's own layers leave free after a step."""
    yield Buffer("mtp.states", "workspace", (capacity.rows, spec.hidden_size), dtype)
    for name in ("mtp.stacked", "mtp.joined"):
        yield Buffer(name, "workspace", (2 * capacity.step_tokens, spec.hidden_size), dtype)


def _rollback_inputs(rows: int) -> dict[str, tuple[int, ...]]:
    """The tokens that were accepted count as sequences, and so do the rest, which are skipped."""
    return {"rollback_starts": (rows + 1,), "rollback_slots": (rows, 2)}


def io_buffers(spec: ModelSpec, capacity: Capacity, work: Work) -> Iterator[Buffer]:
    """Those that Python itself writes or reads."""
    sequences, tables = capacity.sequences, ("page_table", "window_table")[: 1 + bool(capacity.windows)]
    rows, edits = capacity.rows, min(spec.vocab_size, capacity.context_tokens + MAX_LOGIT_BIASES)
    edits_per_mask = -(-mask_words(spec.vocab_size) // 3)
    yield staging_buffer(work)
    yield from listed(
        "inputs",
        int32={
            **dict.fromkeys(("ids", "positions", "rope_positions", "sequence_ids"), (capacity.step_tokens,)),
            "query_starts": (sequences + 1,),
            "edit_starts": (rows + 1,),
            **dict.fromkeys(("last_rows", "top_k", "top_count", "mask_starts"), (rows,)),
            **({"slots": (sequences, 2)} if spec.delta_nets else {}),
            **(
                _rollback_inputs(capacity.speculating_rows)
                if spec.delta_nets and capacity.draft_tokens
                else {}
            ),
            **({"mtp.rows": (rows,), "mtp.order": (2 * capacity.step_tokens,)} if capacity.mtp else {}),
            **dict.fromkeys(tables, (sequences, pages_for(capacity.context_tokens))),
        },
        float32={
            **dict.fromkeys(("temperature", "top_p", "min_p", "uniform"), (rows,)),
            # Penalties and logit biases, then grammar masks. Last, because a step sends only the part in use.
            "edits": (rows * (edits + edits_per_mask), 3),
        },
    )
    sampled = (rows, 1 + MAX_TOP_LOGPROBS)
    yield from listed("outputs", int32={"sampled_ids": sampled}, float32={"sampled_logprobs": sampled})


def expert_cache_buffers(layers: int, experts: int, slots: int, slot_bytes: int) -> Iterator[Buffer]:
    """The fields of an `ExpertCache`, and those of `StoredExperts` for experts in a file."""
    yield Buffer("expert_slots", "experts", (slots, slot_bytes), "uint8")
    yield from listed(
        "experts",
        int32={
            **dict.fromkeys(("expert_owners", "expert_last_used"), (slots,)),
            **dict.fromkeys(("expert_table", "expert_checksums"), (layers, experts)),
            "expert_misses": (1 + experts,),
            "expert_descriptor": (1,),
        },
    )


def stage_buffers(
    spec: ModelSpec, whole: Iterable[Buffer], tokens: int, *, hands_over: bool
) -> Iterator[Buffer]:
    """The buffers of a step on a stage, from those of a `whole` decoder. Devices exchange only float32."""
    for buffer in whole:
        yield replace(buffer, arena="handover") if hands_over and buffer.name in ROUTE_BUFFERS else buffer
    if hands_over:  # last, because a step sends only the rows in use
        yield Buffer("handed", "handover", (tokens, spec.hidden_size), "float32")
    if spec.layer_inputs:
        yield Buffer("passed_inputs", "workspace", (tokens, spec.layer_inputs.width), "float32")
    yield Buffer("expert_counters", "outputs", (4,), "int32")


def cpu_expert_buffers(spec: ModelSpec, layout: Layout, work: Work) -> Iterator[Buffer]:
    """For experts that run on the CPU while the rest of their layers is on a GPU."""
    views = [kind.activations(spec.hidden_size)[name] for kind in spec.moes for name in EXPERT_VIEWS]
    for name in ("wide", "narrow"):
        numbers = max(view.rows * view.width for view in views if view.buffer == name)
        yield Buffer(name, "workspace", (work.tokens * numbers,), "float32")
    yield Buffer("scratch", "workspace", (round_up(layout.scratch_bytes(work), 4),), "uint8")
    yield staging_buffer(work)
