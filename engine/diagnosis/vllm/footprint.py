"""The VRAM that vLLM uses on each GPU. docs/reference/measurements.md has the evidence for the allowances."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property

from ....kernels.layouts import DTYPE_BYTES, round_up
from ...checkpoint.quantisation import read_quantisation
from ...models.fallback import weight_sizes
from ...models.fallback.activation_sizes import mixer_widths
from ...models.model import Model
from ...models.spec import MLA, Attention, GatedDeltaNet, Layer, Mixer, MoE
from ...models.tensors import text_name
from ...models.weights import weights
from ...planning.buffers import state_buffers
from ...units import GIB, MIB

BLOCK_TOKENS = 16
CONTEXT_BYTES = GIB // 2  # the CUDA context, which vLLM does not count in gpu_memory_utilization
_NON_TORCH_BYTES = 600 * MIB
_MOE_WORKSPACE_BYTES = 400 * MIB
_NCCL_BYTES = 5 * GIB // 4
_ENCODER_BYTES = 2 * GIB  # to profile a vision tower on its largest input
_GRAPH_BYTES, _GRAPH_BYTES_A_LAYER = 200 * MIB, 16 * MIB
_LOGIT_COPIES = 10  # in float32, as the sampler sorts them
_MLA_WORKSPACE_TOKENS = 131_072


@dataclass(frozen=True)
class Footprint:
    model: Model
    dtype: str
    kv_cache_dtype: str
    gpus: int

    @cached_property
    def has_towers(self) -> bool:
        checkpoint = self.model.checkpoint
        return checkpoint.config.has("vision_config") or not all(map(text_name, checkpoint.tensors))

    @cached_property
    def weights_bytes(self) -> int:
        """The weights as stored, whereas our own plan would repack some and drop the vision tower."""
        checkpoint, spec, size = self.model.checkpoint, self.model.spec, DTYPE_BYTES[self.dtype]
        if text := weight_sizes.text_model(spec, checkpoint.tensors):
            held = weight_sizes.from_headers(spec, text, (), quantised=bool(self.model.method)).held
        else:
            stated = read_quantisation(checkpoint)
            held = weight_sizes.from_config(spec, weights(spec), stated, self.model.stored_dtype).held
        if self.model.method == "mxfp4" and spec.moes:  # its kernels pad the experts
            sides = spec.hidden_size, spec.moes[0].intermediate_size
            padding = round_up(sides[0], 256) * round_up(sides[1], 128) / (sides[0] * sides[1])
            held = replace(held, coded_bytes=int(held.coded_bytes * padding))
        copied = size * sum(map(self._copied_numbers, spec.layers))
        rope_tables = size * spec.max_model_len * sum(rope.rotary_dim for rope in spec.ropes)
        each = (held.size_bytes(self.dtype) - copied) // self.gpus + copied + self._tower_bytes()
        return each * 101 // 100 + rope_tables  # repacking and the allocator's rounding

    def _copied_numbers(self, layer: Layer) -> int:
        """How many of a layer's parameters tensor parallelism replicates on each GPU."""
        mixer, width = layer.mixer, self.model.spec.hidden_size
        rows = layer.feed_forward.num_experts if isinstance(layer.feed_forward, MoE) else 0
        if isinstance(mixer, MLA):
            rows += mixer.head_dim + (mixer.q_lora_rank or 0)
        elif isinstance(mixer, Attention) and mixer.kv_heads < self.gpus:
            rows += 2 * mixer.head_dim
        return rows * width

    def _tower_bytes(self) -> int:
        """The vision and audio towers, counted whole on each GPU, since vLLM does not split all of them."""
        checkpoint, spec = self.model.checkpoint, self.model.spec
        if checkpoint.tensors:
            towers = (tensor for name, tensor in checkpoint.tensors.items() if not text_name(name))
            return weight_sizes.from_headers(spec, {}, towers, quantised=False).held.size_bytes(self.dtype)
        if not self.has_towers:
            return 0
        vision = checkpoint.config.section("vision_config")
        width = vision.integer("hidden_size", 1280)
        layers = vision.integer("depth" if vision.has("depth") else "num_hidden_layers", 32)
        layer = width * (4 * width + 3 * vision.integer("intermediate_size", 4 * width))
        return (layers * layer + spec.hidden_size * (4 * width + spec.hidden_size)) * DTYPE_BYTES[self.dtype]

    @property
    def non_torch_bytes(self) -> int:
        experts = _MOE_WORKSPACE_BYTES * bool(self.model.spec.moes)
        return _NON_TORCH_BYTES + experts + _NCCL_BYTES * (self.gpus > 1)

    @property
    def graph_bytes(self) -> int:
        return _GRAPH_BYTES + _GRAPH_BYTES_A_LAYER * len(self.model.spec.layers)

    @cached_property
    def _numbers_a_token(self) -> int:
        spec = self.model.spec

        def inner(layer: Layer) -> int:
            mlp, routed = layer.feed_forward, 0
            dense = 3 * layer.dense.intermediate_size // self.gpus if layer.dense else 0
            if isinstance(mlp, MoE):
                routed = mlp.experts_per_token * (3 * mlp.intermediate_size // self.gpus + spec.hidden_size)
            copies = 4 if isinstance(layer.mixer, GatedDeltaNet) else 1  # its chunks are kept in float32
            return max(dense + routed, copies * sum(mixer_widths(layer.mixer)) // self.gpus)

        return 4 * spec.hidden_size + max(map(inner, set(spec.layers)))

    def activation_bytes(self, step_tokens: int, sequences: int) -> int:
        """The peak of vLLM's profiling run: a full step, and then the sampler."""
        spec, size = self.model.spec, DTYPE_BYTES[self.dtype]
        latent = (x for x in spec.mixers if isinstance(x, MLA))
        expanded = max((x.query_heads * (x.qk_nope_head_dim + x.v_head_dim) for x in latent), default=0)
        step = step_tokens * self._numbers_a_token + _MLA_WORKSPACE_TOKENS * expanded // self.gpus
        sampler = sequences * spec.vocab_size * 4 * _LOGIT_COPIES
        return max(step * size, sampler) + _ENCODER_BYTES * self.has_towers

    @cached_property
    def _groups(self) -> tuple[Counter[Mixer], int]:
        """vLLM pads each kind of layer to KV cache groups of one size: 52 and 10 make 60 and 10."""
        mixers, kinds = self.model.spec.mixers, Counter[tuple[bool, int | None]]()
        examples: dict[tuple[bool, int | None], Mixer] = {}
        for mixer in sorted(mixers, key=lambda mixer: mixer.kv_cache_width):
            if mixer.kv_cache_width or isinstance(mixer, GatedDeltaNet):
                kind = isinstance(mixer, GatedDeltaNet), mixer.sliding_window
                kinds[kind] += mixers[mixer]
                examples[kind] = mixer
        size = min(kinds.values(), default=1)
        return Counter({examples[kind]: round_up(count, size) for kind, count in kinds.items()}), size

    @cached_property
    def _state_bytes(self) -> int:
        """The recurrent state of one linear attention layer, for one sequence."""
        states = (state_buffers(mixer, 1, self.dtype) for mixer in self.model.spec.mixers)
        return max(sum(buffer.size_bytes for buffer in state) for state in states) // self.gpus

    def sequence_bytes(self, context_tokens: int, step_tokens: int) -> int:
        """The KV cache that vLLM needs to start. A sliding window layer keeps a whole step besides."""
        total = 0
        for mixer, count in self._groups[0].items():
            total += count * self._state_bytes  # beside recurrent layers, a block is as large as a state
            if not isinstance(mixer, GatedDeltaNet):
                window = mixer.sliding_window
                tokens = min(context_tokens, window + step_tokens) if window else context_tokens
                tokens = round_up(tokens, BLOCK_TOKENS) + BLOCK_TOKENS * bool(window)
                width = mixer.kv_cache_width // min(self.gpus, mixer.kv_heads)
                total += count * tokens * width * DTYPE_BYTES[self.kv_cache_dtype]
        return total

    def capture_bytes(self, sequences: int) -> int:
        """To capture CUDA graphs over recurrent layers, the KV cache must have a block for each sequence."""
        return sequences * self._groups[1] * self._state_bytes
