"""The buffers that Python itself writes or reads."""

from collections.abc import Iterator

from ...kernels.layouts import MAX_TOP_LOGPROBS, Work, mask_words
from ..models.spec import ModelSpec
from ..sampling import MAX_LOGIT_BIASES
from ..units import MIB
from .buffers import listed
from .plan import Buffer, Capacity, pages_for

_STAGING_BYTES = 4 * MIB


def io_buffers(spec: ModelSpec, capacity: Capacity, work: Work) -> Iterator[Buffer]:
    sequences, tables = capacity.sequences, ("page_table", "window_table")[: 1 + bool(capacity.windows)]
    rows, edits = capacity.rows, min(spec.vocab_size, capacity.context_tokens + MAX_LOGIT_BIASES)
    edits_per_mask = -(-mask_words(spec.vocab_size) // 3)
    # Weights are read from disk through this, at least a row at a time.
    staging_bytes = max(_STAGING_BYTES, 8 * work.input_width)
    yield Buffer("staging", "staging", (staging_bytes,), "uint8")
    yield from listed(
        "inputs",
        int32={
            **dict.fromkeys(("ids", "positions", "rope_positions", "sequence_ids"), (capacity.step_tokens,)),
            "query_starts": (sequences + 1,),
            "edit_starts": (rows + 1,),
            **dict.fromkeys(("last_rows", "top_k", "top_count", "mask_starts"), (rows,)),
            **({"slots": (sequences, 2)} if spec.delta_nets else {}),
            **dict.fromkeys(tables, (sequences, pages_for(capacity.context_tokens))),
        },
        float32={
            **dict.fromkeys(("temperature", "top_p", "min_p", "uniform"), (rows,)),
            # Last, because a step sends only the part in use: its edits, and straight after them its masks.
            "edits": (rows * (edits + edits_per_mask), 3),
        },
    )
    picks = (rows, 1 + MAX_TOP_LOGPROBS)
    yield from listed("outputs", int32={"picked_ids": picks}, float32={"picked_logprobs": picks})
