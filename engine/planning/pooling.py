"""Planning for a model that embeds or scores. Each text runs whole, in one step, so no KV cache is kept.

A decoder's attention still needs its keys and values in pages. Only one layer's are needed at a time, so the
layers of a kind share them, as an activation. For Qwen3-Embedding-0.6B that takes 1/28 of a KV cache.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ...kernels.layouts import Layout, round_up
from ..errors import BadSetting
from ..events import Notice
from ..hardware.device import Device
from ..settings import DRAFT_SETTINGS, TEXT_SETTINGS, Settings, as_typed
from .backend_selection import BackendChoice
from .buffers import activation_buffers, kv_cache_buffers, listed, staging_buffer
from .execution import Execution
from .parts import DecoderPlanner
from .plan import Buffer, Capacity, arena_sizes, pages_for

_IDLE_SETTINGS = (
    "kv_cache_dtype",
    "speculation",
    "enable_prefix_caching",
    "seed",
    *DRAFT_SETTINGS,
    *TEXT_SETTINGS,
)
# Texts are short beside a chat's turns, and none has to wait for a step of decoding.
_MORE_TEXTS, _MORE_TOKENS = 4, 2


class Pooled(Execution):
    keeps_kv_cache = False
    least_context, usual_context = 512, 8192  # clients cut their chunks for BERT's limit, and it costs little

    def choose(self, settings: Settings, elsewhere: Sequence[Device]) -> BackendChoice:
        context, step = settings.max_model_len, settings.max_num_batched_tokens
        if isinstance(context, int) and isinstance(step, int) and step < context:
            found = f"A text to embed or score runs in one step, and {step} tokens cannot hold {context}."
            raise BadSetting(found, "Make --max-num-batched-tokens at least --max-model-len.")
        typed = [words[0] for name in _IDLE_SETTINGS if (words := as_typed(settings, name))]
        idle = (
            Notice("unused_option", "info", f"{flag} is only for models that generate.") for flag in typed
        )
        choice = super().choose(settings, elsewhere)
        return replace(choice, notices=(*choice.notices, *idle))

    def speculates(self, settings: Settings, layout: Layout) -> bool:
        return False

    def longest_context(self, settings: Settings) -> int:
        step = settings.max_num_batched_tokens
        return min(super().longest_context(settings), step if isinstance(step, int) else 1 << 30)

    def fitted(self, usual: Capacity, settings: Settings) -> Capacity:
        step = usual.step_tokens * (1 if settings.max_num_batched_tokens else _MORE_TOKENS)
        texts = settings.max_num_seqs or min(step, usual.sequences * _MORE_TEXTS)
        context = usual.context_tokens
        return Capacity(
            context, texts, max(step, context), 0, short_tokens=usual.short_tokens, prefix_caching=False
        )


@dataclass(frozen=True)
class PoolingPlanner(DecoderPlanner):
    def kv_cache(self, capacity: Capacity, layers: range) -> Iterator[Buffer]:
        yield from ()

    def kv_bytes_per_token(self, *, windowed: bool) -> int:
        return 0

    def state_bytes_per_sequence(self) -> int:
        return 0

    def graph_sizes(self, capacity: Capacity) -> tuple[int, ...]:
        return ()

    def total_bytes(self, capacity: Capacity) -> int:
        arenas = arena_sizes((buffer, 1) for buffer in self.step_buffers(capacity))
        return self.weights_bytes + sum(arenas.values()) + self.runtime_bytes(capacity)

    def step_buffers(self, capacity: Capacity) -> Iterator[Buffer]:
        spec, work, tokens, texts = self.spec, self.work(capacity), capacity.step_tokens, capacity.sequences
        assert spec.pooling
        dtype = self.dtypes.activations
        yield from activation_buffers(spec, capacity, work, dtype)
        yield Buffer("scratch", "workspace", (round_up(self.layout.scratch_bytes(work), 4),), "uint8")
        yield staging_buffer(work)
        per_token = dict.fromkeys(("ids", "positions", "rope_positions", "sequence_ids"), (tokens,))
        yield from listed("inputs", int32={**per_token, "query_starts": (texts + 1,), "spans": (texts, 2)})
        if spec.encoder:
            yield Buffer("token_type_ids", "inputs", (tokens,), "int32")
            yield Buffer("looked_up", "workspace", (tokens, spec.hidden_size), "float32")
        else:
            yield from self._shared_pages(capacity)
        for name in ("pooled", "dense") if spec.pooling.labels else ():
            yield Buffer(name, "workspace", (texts, spec.hidden_size), dtype)
        yield Buffer("results", "outputs", (texts, spec.pooling.labels or spec.hidden_size), "float32")

    def _shared_pages(self, capacity: Capacity) -> Iterator[Buffer]:
        texts = capacity.sequences
        paged = replace(capacity, pages=pages_for(capacity.step_tokens) + texts)
        for kind, mixer in enumerate(self.spec.mixers):
            whole = replace(mixer, sliding_window=None) if mixer.sliding_window else mixer
            for buffer in kv_cache_buffers(whole, paged, self.dtypes, f"kind{kind}."):
                yield replace(buffer, arena="workspace")
        if self.spec.delta_nets:
            yield Buffer("slots", "inputs", (texts, 2), "int32")
        yield Buffer("page_table", "inputs", (texts, pages_for(capacity.context_tokens)), "int32")
