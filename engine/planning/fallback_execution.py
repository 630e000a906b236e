"""What differs in planning for a model that runs through transformers, or that nothing here can run."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ...kernels.layouts import DTYPE_BYTES, Layout, ReferenceLayout, Work
from ..errors import BadSetting
from ..events import Notice
from ..hardware.device import Device
from ..models.fallback.activation_sizes import mixer_widths
from ..models.fallback.support import Fallback
from ..models.model import Model
from ..models.spec import MLA, GatedDeltaNet
from ..settings import Settings, flag
from .backend_selection import BackendChoice, checked_types, choose
from .buffers import largest_work
from .execution import Execution, WeightFootprint
from .plan import Buffer, Capacity, arena_sizes


class EstimateOnly(Execution):
    """What our engine would need if it could run the model, with the weights as they are stored."""

    estimated = True

    def __init__(self, model: Model, fallback: Fallback) -> None:
        super().__init__(model)
        self.fallback = fallback

    def choose(self, settings: Settings, elsewhere: Sequence[Device]) -> BackendChoice:
        asked = settings.quantization
        if asked not in (None, self.model.method) and not self.model.overrules(asked):
            state = f"{self.model.checkpoint.name} can only be planned as it is stored"
            raise BadSetting(f"{state}, so --quantization cannot apply.", "Leave it unset.")
        return checked_types(settings, choose(settings, elsewhere, splits=False), self.model, {"float"})

    def label(self, backend: str) -> str:
        return "none"

    def layout(self, backend: str) -> Layout:
        layout = copy.copy(super().layout(backend))
        layout.formats = ("float",)  # nothing converts its weights
        return layout

    def footprint(self, layout: Layout, dtype: str, quantization: str | None) -> WeightFootprint:
        model, sizes = self.model, self.fallback.sizes
        buffer = Buffer("weights", "weights", (sizes.held.size_bytes(dtype),), "uint8")
        work = replace(largest_work(model.spec, model.stored_weights, 1), quantised=bool(model.method))
        size_bytes = arena_sizes([(buffer, 1)])["weights"]
        return WeightFootprint(
            model.stored_weights, (buffer,), size_bytes, sizes.read.size_bytes(dtype), model.method, work
        )


class _TransformersLayout(ReferenceLayout):
    formats = ("float",)
    fp8_cache = False

    def activation_dtype(self, dtype: str, device_kind: str) -> str:
        return dtype

    def transient_bytes(self, work: Work) -> int:
        """The reference's sampler, and what BLAS keeps."""
        return super().transient_bytes(replace(work, tokens=0, kv_width=0))


class ThroughTransformers(EstimateOnly):
    one_sequence = True

    def choose(self, settings: Settings, elsewhere: Sequence[Device]) -> BackendChoice:
        state = f"{self.model.checkpoint.name} has {self.fallback.reason}, so it runs through transformers"
        for name, refused in {
            "backend": settings.backend != "auto",
            "quantization": settings.quantization,
            "kv_cache_dtype": settings.kv_cache_dtype not in ("auto", settings.dtype),
            "max_num_seqs": (settings.max_num_seqs or 1) > 1,
        }.items():
            if refused:
                raise BadSetting(f"{state}, where {flag(name)} cannot apply.", "Leave it unset.")
        choice = super().choose(replace(settings, backend="reference"), elsewhere)
        cost = "That is slower, takes one reply at a time, and may use more memory than the estimate."
        notice = Notice("through_transformers", "warning", f"{state}. {cost}")
        return replace(choice, notices=(*choice.notices, notice))

    @property
    def rewinds(self) -> bool:
        """transformers forgets what leaves a window."""
        return super().rewinds and not self.model.spec.sliding_window

    def label(self, backend: str) -> str:
        return "transformers"

    def layout(self, backend: str) -> Layout:
        return _TransformersLayout()

    def more_buffers(self, capacity: Capacity, work: Work, dtype: str) -> Iterator[Buffer]:
        """transformers allocates as it likes; this is about the most that it holds at once."""
        spec, size, context = self.model.spec, DTYPE_BYTES[dtype], capacity.context_tokens
        # Linear attention and shared KV caches are given a prompt in one piece.
        whole = not all(mixer.kv_cache_width for mixer in spec.mixers)
        tokens = context if whole else min(context, capacity.step_tokens)
        routed = (4 * moe.experts_per_token * (moe.intermediate_size + spec.hidden_size) for moe in spec.moes)
        blocks = [tokens * size * max([2 * work.output_width, *routed])]
        for mixer in spec.mixers:
            if isinstance(mixer, GatedDeltaNet):  # a dozen float32 copies, and a chunk of 64 against itself
                head = 12 * max(mixer.key_dim, mixer.value_dim) + 4 * 64
                blocks.append(tokens * (2 * size * mixer_widths(mixer)[0] + 4 * mixer.value_heads * head))
                continue
            seen = min(context, (mixer.sliding_window or context) + tokens)
            each = mixer.qk_head_dim + mixer.v_head_dim if isinstance(mixer, MLA) else mixer.head_dim
            # The KV cache is copied as it grows and spread over the query heads. Scores may be held whole,
            # several times; for a prompt in one piece only a window's mask is.
            spread = (mixer.kv_cache_width + 2 * mixer.query_heads * each) * size
            scores = (1 + size) * bool(spec.sliding_window) if whole else (4 + 3 * size) * mixer.query_heads
            blocks.append(seen * (spread + tokens * scores) + 16 * tokens * mixer_widths(mixer)[1])
        kept = 6 * spec.hidden_size + (3 * spec.layer_inputs.width if spec.layer_inputs else 0)
        if whole:  # a window is a view of all that came at once
            kept += sum(layer.mixer.kv_cache_width for layer in spec.layers if layer.mixer.sliding_window)
        yield Buffer("transformers", "workspace", (max(blocks) + tokens * kept * size,), "uint8")
