"""What differs in planning for a model that runs through transformers."""

from dataclasses import replace

from ...kernels.layouts import DTYPE_BYTES, ReferenceLayout
from ..errors import BadSetting
from ..events import Notice
from ..families.model import Model
from ..settings import Settings, flag
from .choice import Choice, choose
from .device import Device
from .plan import Buffer, Capacity

BACKEND = "transformers"


class ForeignLayout(ReferenceLayout):
    """transformers allocates as it likes; this gives buffers of about that size."""

    formats = ("float",)
    fp8_cache = False
    logit_rows = 1


def choose_for(model: Model, settings: Settings, elsewhere: Device | None) -> Choice:
    assert model.foreign
    state = f"{model.checkpoint.name} has {model.foreign.reason}, so it runs through transformers"
    for name, refused in {
        "backend": settings.backend != "auto",
        "quantization": settings.quantization,
        "kv_cache_dtype": settings.kv_cache_dtype not in ("auto", settings.dtype),
        "max_num_seqs": (settings.max_num_seqs or 1) > 1,
    }.items():
        if refused:
            raise BadSetting(f"{state}, where {flag(name)} cannot apply.", "Leave it unset.")
    choice = choose(replace(settings, backend="reference"), elsewhere)
    cost = "That is slower, takes one reply at a time, and may use more memory than the estimate."
    return replace(
        choice, notices=(*choice.notices, Notice("through_transformers", "warning", f"{state}. {cost}"))
    )


def weights_buffer(model: Model, dtype: str) -> Buffer:
    return Buffer("weights", "weights", (model.parameters,), dtype)


def growth_bytes(model: Model, capacity: Capacity, dtype: str) -> int:
    """A layer's cache is copied as it grows, and a step's scores may be held whole, twice."""
    mixer = model.spec.layers[0].mixer
    per_token = mixer.cached_width * DTYPE_BYTES[dtype] + 8 * mixer.query_heads * capacity.step_tokens
    return per_token * capacity.context_tokens
