"""What differs in planning for Whisper. It runs 30 seconds at a time, however long the audio."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ...kernels.layouts import DTYPE_BYTES, Layout, Work
from ..errors import BadSetting
from ..hardware.device import Device
from ..models.weights import weights
from ..models.whisper import WINDOW_POSITIONS, AudioEncoder
from ..settings import Settings
from .backend_selection import BackendChoice
from .buffers import largest_work
from .execution import WeightFootprint, cannot_speculate
from .fallback_execution import ThroughTransformers
from .plan import Buffer, Capacity, arena_sizes

_LEAST_CONTEXT = 128  # a window of quick speech has about that many tokens


class Transcribing(ThroughTransformers):
    least_context = 448  # all of Whisper's, so that a transcript does not depend on the free memory

    def choose(self, settings: Settings, elsewhere: Sequence[Device]) -> BackendChoice:
        if isinstance(tokens := settings.max_model_len, int) and tokens < _LEAST_CONTEXT:
            found = f"--max-model-len is {tokens}, which is too few tokens for 30 seconds of speech."
            raise BadSetting(found, "Leave it unset.")
        choice = super().choose(settings, elsewhere)
        return replace(choice, notices=tuple(n for n in choice.notices if n.code != "through_transformers"))

    def automatic_dtype(self, device: Device, layout: Layout) -> str:
        """Most processors have no 16-bit arithmetic, and torch is then many times slower."""
        return "float32" if device.kind == "cpu" else super().automatic_dtype(device, layout)

    def speculates(self, settings: Settings, layout: Layout) -> bool:
        if settings.speculation:
            raise cannot_speculate(self.model.checkpoint.name)
        return False

    def footprint(self, layout: Layout, dtype: str, quantization: str | None) -> WeightFootprint:
        spec, sizes = self.model.spec, self.fallback.sizes
        buffer = Buffer("weights", "weights", (sizes.held.size_bytes(dtype),), "uint8")
        size_bytes, work = arena_sizes([(buffer, 1)])["weights"], largest_work(spec, weights(spec), 1)
        return WeightFootprint((), (buffer,), size_bytes, sizes.read.size_bytes(dtype), None, work)

    def more_buffers(self, capacity: Capacity, work: Work, dtype: str) -> Iterator[Buffer]:
        """transformers allocates as it likes; this is about the most that it holds at once."""
        spec, encoder = self.model.spec, AudioEncoder.of(self.model.checkpoint.config)
        width, tokens, size = spec.hidden_size, capacity.context_tokens, DTYPE_BYTES[dtype]
        # Each decoder layer keeps keys and values of the whole window.
        yield Buffer("cross_attention", "workspace", (len(spec.layers), 2, WINDOW_POSITIONS, width), dtype)
        encoding = WINDOW_POSITIONS * size * (8 * width + 3 * encoder.intermediate_size)
        # To time words, a head's scores are filtered in float32, seven neighbours at a time.
        aligning = tokens * WINDOW_POSITIONS * 4 * 24
        yield Buffer("transformers", "workspace", (encoding + aligning,), "uint8")
