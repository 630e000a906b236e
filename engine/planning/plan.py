"""The plan: the buffers that the engine allocates, in parts that each have a device."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, get_args

from ...kernels.layouts import DTYPE_BYTES, PAGE_TOKENS, round_up
from ..codec import JsonData
from ..models.weights import Weight

# `cache` is the KV cache, and `experts` is the expert cache. Only the backend touches the first four.
# Python writes or reads the others, each in one piece. `handover` goes to experts that run on the CPU.
Arena = Literal["weights", "cache", "experts", "workspace", "staging", "inputs", "outputs", "handover"]
_ARENAS: tuple[Arena, ...] = get_args(Arena)
ARENA_ALIGNMENT = 4096
_BUFFER_ALIGNMENT = 256  # what cuBLAS likes best
# Kept before a window, so that a next turn that differs in its last few tokens still finds its own.
WINDOW_MARGIN_TOKENS = 32
PICTURE_SLOTS = 2  # pictures whose embeddings are kept: one is read by prefill while the next is encoded
_MOST_SPECULATING_ROWS = 16  # a larger step is bound by arithmetic, and then a draft saves nothing


@dataclass(frozen=True)
class Buffer:
    name: str
    arena: Arena
    shape: tuple[int, ...]
    dtype: str

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * DTYPE_BYTES[self.dtype]

    @property
    def span_bytes(self) -> int:
        """From its start to the next buffer's."""
        return round_up(self.size_bytes, _BUFFER_ALIGNMENT)


@dataclass(frozen=True)
class Stage:
    """A run of layers on one device, as in pipeline parallelism. The last stage also samples.

    The layers before `offloaded_end` keep their experts elsewhere. With `expert_slots`, an expert cache
    brings in those that are used. With none, the experts run on the CPU.
    """

    device: str
    first_layer: int
    end_layer: int
    embeds: bool = True  # only the first stage does, and it may have no layers
    offloaded_end: int = 0
    expert_slots: int = 0

    @property
    def layers(self) -> range:
        return range(self.first_layer, self.end_layer)

    @property
    def offloaded(self) -> range:
        return range(self.first_layer, self.offloaded_end)

    @property
    def hands_over(self) -> bool:
        """Whether its offloaded experts run on the CPU."""
        return self.offloaded_end > self.first_layer and not self.expert_slots


@dataclass(frozen=True)
class Capacity:
    """What the solver trades against each other, and what the scheduler must know of the model."""

    context_tokens: int
    sequences: int  # max_num_seqs
    step_tokens: int  # max_num_batched_tokens
    pages: int  # of the KV cache, for the layers that see the whole context
    windows: int = 0  # for sliding-window layers, in whole windows; shorter sequences share them
    window_tokens: int = 0
    short_tokens: int = 0  # as in `Rope`
    prefix_caching: bool = True
    draft_tokens: int = 0  # the most for one sequence in one step; 0 is plain decoding
    snapshots: int | None = None  # of linear-attention states, for prefix caching; None without such layers
    stages: tuple[Stage, ...] = ()  # in the order that they run; none if all is on one device
    mtp: bool = False  # whether the last stage has the model's MTP head
    pictures: int = 0  # the most in one prompt; 0 if the vision tower is left out
    whole_tiles: bool = False  # a tile's tokens see each other, so they run in one step
    picture_rope_rows: int = 0  # for multimodal RoPE, whose rows for a picture are written at each step

    @property
    def states(self) -> int:
        """Those of sequences that are not running serve as snapshots too."""
        return self.sequences + (self.snapshots or 0)

    @property
    def rows(self) -> int:
        """How many tokens a step can choose. Draft tokens use the rows of sequences that are not running."""
        return max(self.sequences, 1 + self.draft_tokens)

    @property
    def speculating_rows(self) -> int:
        """The most in a step that has draft tokens."""
        return min(self.rows, _MOST_SPECULATING_ROWS) if self.draft_tokens else 0

    @property
    def pages_per_window(self) -> int:
        """A window seldom starts where a page does."""
        return min(pages_for(self.context_tokens), pages_for(self.window_tokens + WINDOW_MARGIN_TOKENS) + 1)

    @property
    def window_pages(self) -> int:
        """A step writes all its tokens before any window moves on."""
        slides = self.windows > 0 and self.pages_per_window < pages_for(self.context_tokens)
        return self.windows * self.pages_per_window + pages_for(self.step_tokens) * slides

    @property
    def rope_rows(self) -> int:
        """A RoPE table's rows: one for each position, then for short sequences, then for pictures."""
        return self.context_tokens + min(self.short_tokens, self.context_tokens) + self.picture_rope_rows


@dataclass(frozen=True)
class StepCost:
    """The time that decoding takes, roughly, where one token with no context takes 1."""

    row: float  # for each further token in the step
    cached: float  # to read one token of context
    windowed: float  # as `cached`, for the layers that see only `window_tokens`
    window_tokens: int
    drafting: float = 0.0  # once for a step with draft tokens, which cannot be queued ahead
    draft_round: float = 0.0  # for an MTP head or a draft model to give each sequence one more token

    def of_step(self, contexts: list[int]) -> float:
        return 1 + self.row * (len(contexts) - 1) + sum(map(self._of_context, contexts))

    def of_row(self, context: int) -> float:
        """A draft token shares the reading of its sequence's KV cache, but not the arithmetic."""
        return self.row + self._of_context(context) / 2

    def _of_context(self, tokens: int) -> float:
        return self.cached * tokens + self.windowed * min(tokens, self.window_tokens)


@dataclass(frozen=True, kw_only=True)
class Part:
    """A piece of a plan that lives on one device. Its buffers' names are its own."""

    name: str
    device: str
    device_uuid: str
    backend: str
    runtime_bytes: int  # the overhead that it adds on its device, which is no buffer
    weights: tuple[Weight, ...] = field(repr=False)
    buffers: tuple[Buffer, ...] = field(repr=False)
    stage: Stage | None = None  # the layers that it runs, if any
    slot_buffers: tuple[Buffer, ...] = field(default=(), repr=False)  # of one expert of each cached layer

    @cached_property
    def arena_bytes(self) -> dict[Arena, int]:
        return arena_sizes((buffer, 1) for buffer in self.buffers)

    @cached_property
    def offsets(self) -> dict[str, slice]:
        """Each buffer's bytes within its arena."""
        ends, offsets = dict.fromkeys(_ARENAS, 0), {}
        for buffer in self.buffers:
            offsets[buffer.name] = slice(ends[buffer.arena], ends[buffer.arena] + buffer.size_bytes)
            ends[buffer.arena] += buffer.span_bytes
        return offsets

    @property
    def buffer_bytes(self) -> int:
        return sum(self.arena_bytes.values())


@dataclass(frozen=True)
class Placement:
    """What a plan keeps on one device: a GPU, `cpu` or `disk`. An expert cache counts among the weights."""

    device: str
    weights_bytes: int
    kv_cache_bytes: int
    activation_bytes: int
    runtime_bytes: int

    @property
    def buffer_bytes(self) -> int:
        return self.weights_bytes + self.kv_cache_bytes + self.activation_bytes

    @property
    def total_bytes(self) -> int:
        return self.buffer_bytes + self.runtime_bytes

    def reported(self) -> dict[str, str | int]:
        """As the doctor and `/plan` show it. Another machine's only GPU has no number of its own."""
        sizes = ("weights_bytes", "kv_cache_bytes", "activation_bytes", "runtime_bytes", "total_bytes")
        return {
            "device": self.device + ":0" * (self.device == "cuda"),
            **{name: getattr(self, name) for name in sizes},
        }


@dataclass(frozen=True, kw_only=True)
class Plan(JsonData):
    """A list of parts, and what they share. The attributes that the manual lists are public.

    The first part is the decoder, or its stage on the first GPU. `device` is that part's, and the totals are
    of the parts on that device.
    """

    model: str
    estimated: bool  # as a whole, and then nothing is allocated from it
    threads: int
    dtype: str
    kv_cache_dtype: str
    exact: bool = False  # if not, a quantised matmul may round its inputs too
    quantization: str | None
    kv_bytes_per_token: int
    window_bytes_per_token: int
    state_bytes_per_sequence: int  # of linear-attention layers, whatever its length
    read_bytes_per_token: int  # of weights, to decode one: only the chosen experts, and no embedding table
    runtime_measured: bool
    capacity: Capacity
    step_cost: StepCost
    graph_sizes: tuple[int, ...]  # steps of up to these many tokens are captured as CUDA graphs
    parts: tuple[Part, ...]
    draft: "Plan | None" = None  # that of a draft model, on `device`. It counts in this plan's totals

    @cached_property
    def decoder(self) -> Part:
        return self.parts[0]

    @cached_property
    def placements(self) -> tuple[Placement, ...]:
        """One for each device that has a part, `device` first."""
        return tuple(map(self.placement, dict.fromkeys(part.device for part in self.parts)))

    def placement(self, device: str) -> Placement:
        parts = [
            part for part in (*self.parts, *(self.draft.parts if self.draft else ())) if part.device == device
        ]
        weights = sum(part.arena_bytes["weights"] + part.arena_bytes["experts"] for part in parts)
        kv_cache = sum(part.arena_bytes["cache"] for part in parts)
        activations = sum(part.buffer_bytes for part in parts) - weights - kv_cache
        return Placement(device, weights, kv_cache, activations, sum(p.runtime_bytes for p in parts))

    def bytes_on(self, device: str) -> int:
        return self.placement(device).total_bytes

    @property
    def device(self) -> str:
        return self.decoder.device

    @property
    def backend(self) -> str:
        return self.decoder.backend

    @property
    def buffer_bytes(self) -> int:
        return self.placements[0].buffer_bytes

    @property
    def weights_bytes(self) -> int:
        return self.placements[0].weights_bytes

    @property
    def kv_cache_bytes(self) -> int:
        return self.placements[0].kv_cache_bytes

    @property
    def runtime_bytes(self) -> int:
        return self.placements[0].runtime_bytes

    @property
    def activation_bytes(self) -> int:
        return self.placements[0].activation_bytes

    @property
    def total_bytes(self) -> int:
        return self.placements[0].total_bytes

    @property
    def drafter(self) -> str | None:
        """What proposes draft tokens, by vLLM's name for it. The other two look up n-grams as well."""
        own = "draft_model" if self.draft else "mtp" if self.capacity.mtp else "ngram"
        return own if self.capacity.draft_tokens else None

    @property
    def drafter_bytes(self) -> int:
        """A draft model's or an MTP head's part of the totals."""
        head = (each for part in self.parts for each in part.buffers if each.name.startswith("mtp."))
        return self.draft.total_bytes if self.draft else sum(each.span_bytes for each in head)

    @property
    def vision_bytes(self) -> int:
        """The vision tower's weights and activations, and the embeddings that wait for prefill."""
        buffers = (each for part in self.parts for each in part.buffers)
        return sum(each.span_bytes for each in buffers if each.name.startswith("vision."))

    @property
    def kv_cache_tokens(self) -> int:
        return self.capacity.pages * PAGE_TOKENS

    @property
    def sequence_bytes(self) -> int:
        tokens = round_up(self.max_model_len, PAGE_TOKENS)
        in_window = min(tokens, round_up(self.capacity.window_tokens, PAGE_TOKENS))
        cached_bytes = tokens * self.kv_bytes_per_token + in_window * self.window_bytes_per_token
        return cached_bytes + self.state_bytes_per_sequence

    @property
    def max_model_len(self) -> int:
        return self.capacity.context_tokens

    @property
    def max_num_seqs(self) -> int:
        return self.capacity.sequences

    @property
    def max_num_batched_tokens(self) -> int:
        return self.capacity.step_tokens


def arena_sizes(counted: Iterable[tuple[Buffer, int]]) -> dict[Arena, int]:
    """Each buffer stands for so many of its size."""
    sizes = dict.fromkeys(_ARENAS, 0)
    for buffer, count in counted:
        sizes[buffer.arena] += count * buffer.span_bytes
    return {arena: round_up(size, ARENA_ALIGNMENT) for arena, size in sizes.items()}


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)
