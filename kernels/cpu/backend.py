"""Each operation as a launch or two of a compiled kernel.

Its arrays are numpy's: importing torch would take longer than all the rest of a start-up.
"""

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import numpy as np

from ..expert_cache import ExpertCache, StoredExperts
from ..host_memory import map_arena
from ..interface import (
    Activation,
    AttentionLayer,
    Backend,
    Batch,
    DeltaNetLayer,
    Gating,
    HeadRotation,
    HostMirror,
    LayerNorm,
    Matrix,
    Norm,
    Resources,
    Routes,
    Routing,
    SamplerOutput,
    SamplingBatch,
    Ungated,
)
from ..layouts import PAGE_TOKENS, TRIED_STEPS, round_up
from . import (
    attention,
    encoder_attention,
    expert_cache,
    gated_delta,
    kv_cache,
    moe,
    rowwise,
    sampling,
    vision,
)
from .jit import isa
from .jit.compiler import Compiler
from .jit.program import TYPE_NAMES, TYPES, Argument, Array, Kernel, Program, Together
from .jit.thread_pool import ThreadPool
from .layout import PANEL, regrouped_bytes
from .matmul import blocks, inputs, multiply, packing, panels, quantiser, shares
from .softmax_segments import Partials, count_segments, merged_numbers

_NO_WINDOW = 1 << 30
_ITEMS_A_THREAD = 4  # of attention, so that all finish at about the same time


class CpuBackend(Backend[Program]):
    def __init__(self, resources: Resources) -> None:
        self._isa = isa.chosen()
        self.strip_rows = self._isa.tile_lanes  # on which the order of packed weights depends
        self._compiler = Compiler(self._isa, resources.cache_folder, resources.on_compile)
        self._threads, self._exact = resources.threads, resources.exact
        self._byte_inputs = resources.byte_inputs
        self._pool = ThreadPool(self._compiler, resources.threads)
        self._program = Program(self._compiler)

    def allocate(self, size_bytes: int, *, sparse: bool) -> Array:
        return np.frombuffer(map_arena(size_bytes, sparse=sparse), np.uint8)

    def view(self, raw: Array, dtype: str, shape: tuple[int, ...]) -> Array:
        return raw.view(TYPES[dtype]).reshape(shape)

    def mirror(self, raw: Array) -> HostMirror:
        return HostMirror(raw.data)

    def copy(self, source: Array, *, out: Array) -> None:
        self._run(rowwise.copy, 1, source, out, out.size)

    def store(self, matrix: Matrix, first_row: int, rows: Array) -> None:
        if quant := matrix.quant:
            zero, steps = 1 << quant.bits - 1, TRIED_STEPS[quant.kind]
            self._store(quantiser.quantise, matrix, first_row, len(rows), rows, zero=zero, steps=steps)
        else:
            self._store(packing.pack, matrix, first_row, len(rows), rows, None, None)

    def store_codes(
        self, matrix: Matrix, first_row: int, codes: Array, scales: Array, zeros: Array | None, **parts: Any
    ) -> None:
        if matrix.quant is None:
            raise ValueError("Only a quantised matrix takes quantised values.")
        if _in_blocks(matrix):
            given = _packed(replace(matrix, data=codes, scales=scales, **parts))
            self._store(blocks.pack, matrix, first_row, len(codes), given)
        else:
            self._store(packing.pack, matrix, first_row, len(codes), codes, scales, zeros)

    def _store(
        self, kernel: Kernel, matrix: Matrix, first: int, count: int, *given: Argument, **constants: Any
    ) -> None:
        touched = (first + count - 1) // PANEL - first // PANEL + 1
        arguments = (*given, first, count, matrix.columns, _packed(matrix))
        self._run(kernel, touched, *arguments, **constants)

    def record(self, operations: Callable[[], None]) -> Program:
        self._program = program = Program(self._compiler)
        operations()
        program.words.append(0)
        self._program = Program(self._compiler)
        return program

    def replay(self, *recordings: Program) -> None:
        self._pool.run([program.words for program in recordings])

    def close(self) -> None:
        self._pool.close()

    def _launch(self, kernel: Kernel, items: int, *arguments: Argument, **constants: Hashable) -> None:
        self._program.launch(kernel, items, *arguments, **constants)

    def _run(self, kernel: Kernel, items: int, *arguments: Argument, **constants: Hashable) -> None:
        self.replay(self.record(lambda: self._launch(kernel, items, *arguments, **constants)))

    def embed(self, ids: Array, table: Matrix, scale: float = 1.0, *, out: Array) -> None:
        kernel = blocks.embed if _in_blocks(table) else packing.embed
        self._launch(kernel, len(out), ids, out, table.columns, float(scale), _packed(table))

    def add_norm(self, residual: Array, update: Array | None, norm: Norm, *, out: Array) -> None:
        rows, width = out.shape
        self._launch(rowwise.add_norm, rows, residual, update, norm.weight, out, width, norm.epsilon)

    def linear(self, x: Array, weight: Matrix, *, scratch: Array, out: Array) -> None:
        self._multiply(x, weight, 1, None, scratch, out)

    def linear_by_head(self, x: Array, stack: Matrix, *, scratch: Array, out: Array) -> None:
        self._multiply(x.reshape(-1, stack.columns), stack, len(stack.data), None, scratch, out)

    def linear_by_expert(
        self, x: Array, stack: Matrix, routes: Routes, *, scratch: Array, out: Array
    ) -> None:
        self._multiply(x, stack, len(routes.starts) - 1, routes, scratch, out)

    def fetch_experts(
        self, cache: ExpertCache, layer: int, home: StoredExperts, starts: Array, prompt: bool
    ) -> None:
        held, (slots, slot_bytes) = Together(ExpertCache, *vars(cache).values()), cache.slots.shape
        experts, stored = len(starts) - 1, Together(StoredExperts, *vars(home).values())
        self._launch(
            expert_cache.assign, 1, held, slots, cache.table.shape[1], layer, starts, experts, prompt
        )
        rest = (cache.table[layer], stored, expert_cache.pread_address())
        self._launch(expert_cache.read, experts, held, slot_bytes, *rest)

    def sum_experts(self, cache: ExpertCache, home: StoredExperts) -> None:
        """At once, the checksums of the experts that fill the first slots."""
        sizes = (cache.slots.shape[1], home.expert_bytes)
        self._run(expert_cache.checksums, len(home.checksums), cache.slots, *sizes, home.checksums)

    def _multiply(
        self, x: Array, stack: Matrix, matrices: int, routes: Routes | None, scratch: Array, out: Array
    ) -> None:
        places, quant = len(out if routes else x), stack.quant
        if len(scratch) < regrouped_bytes(places, stack.columns, bool(quant) + _in_blocks(stack)):
            raise ValueError("The scratch buffer is too small for this matmul.")
        tiles = self._tiles(stack, places, scratch)
        zero = float(1 << quant.bits - 1) if quant and not (quant.has_zeros or _in_blocks(stack)) else 1.0
        routed = (routes.experts, routes.pairs, routes.starts, routes.slots) if routes else (None,) * 4
        runs = Together(inputs.Runs, places, matrices, *routed, stack.data.strides[0])
        given = Together(inputs.Rows, x, stack.order, stack.columns, places // len(x))
        items, gains = (
            -(-places // self._isa.tile_rows),
            panels.input_gains("int8" if _in_blocks(stack) else _kind(stack)),
        )
        self._launch(inputs.regroup, items, given, tiles, zero, runs, gains=gains)

        busy = min(matrices, places)
        threads = -(-self._threads // busy)
        each = shares.shares_of(-(-stack.rows // PANEL), threads)
        outputs = Together(shares.Outputs, out, stack.bias, stack.rows, out.shape[1], stack.first_output)
        first = _packed(stack.at(0) if routes else stack)
        self._launch(multiply.multiply, busy * each, tiles, first, threads, each, runs, outputs)

    def _tiles(self, stack: Matrix, places: int, scratch: Array) -> Together:
        depth, quant, words = round_up(stack.columns, PANEL), stack.quant, scratch.view(np.float32)
        if self._isa.bfloat_dot and _kind(stack) == "bfloat16":
            halves = scratch.view(stack.data.dtype)
            return Together(inputs.Tiles, halves, None, None, places, depth, per_word=2)
        if quant is None or quant.kind == "fp8":
            return Together(inputs.Tiles, words, None, None, places, depth)
        scales, offsets = words[places * depth // 2 :], words[places * depth :]
        form = {"of_blocks": True, "sums": PANEL // quant.group} if _in_blocks(stack) else {}
        if self._exact or not self._isa.integer_dot:
            return Together(inputs.Tiles, words, offsets, None, places, depth, **form)
        arrays = (
            words.view(np.int32),
            offsets if quant.has_zeros or form else offsets.view(np.int32),
            scales,
        )
        return Together(
            inputs.Tiles,
            *arrays,
            places,
            depth,
            **form | multiply.integer_inputs(quant, self._isa, self._byte_inputs),
        )

    def route(
        self,
        logits: Array,
        positions: Array,
        routing: Routing,
        gains: Array | None = None,
        *,
        out: Routes,
        offsets: Array | None = None,
    ) -> None:
        (tokens, top_k), count = out.experts.shape, logits.shape[1]
        rules = (top_k, routing.groups, routing.kept_groups, float(routing.scale))
        arguments = (logits, out.experts, out.weights, gains, offsets, *rules)
        self._launch(moe.route, tokens, *arguments, count=count, renormalise=routing.renormalise)
        self._launch(moe.sort_pairs, 1, out.experts, out.pairs, out.starts, tokens * top_k, count)

    def combine(self, x: Array, routes: Routes, shared: Array | None, *, out: Array) -> None:
        sizes = (routes.weights.shape[1], out.shape[1])
        self._launch(moe.combine, len(out), x, routes.weights, shared, out, *sizes)

    def rope_and_cache(self, qkv: Array, layer: AttentionLayer, batch: Batch) -> None:
        arguments: list[Argument] = [batch.rope_positions, layer.rope, layer.query_gains]
        for norm in (layer.query_norm, layer.key_norm):
            arguments += (norm.weight, norm.epsilon) if norm else (None, 0.0)
        arguments += (layer.value_epsilon, 0 if layer.shares_kv else layer.kv_heads)
        paged = _paged(qkv, layer, batch)
        self._launch(kv_cache.rope_and_cache, len(qkv), paged, *arguments, rotary_dim=layer.rope.shape[1])

    def attend(self, qkv: Array, layer: AttentionLayer, batch: Batch, *, scratch: Array, out: Array) -> None:
        tokens, window = len(qkv), min(layer.sliding_window or _NO_WINDOW, _NO_WINDOW)
        group = layer.query_heads // layer.kv_heads
        most = attention.item_queries(layer.head_dim, layer.value_dim)
        # A KV head's queries are split only if they are too many for an item, or threads would be idle.
        most_heads = -(-group // max(-(-group // most), self._threads // (2 * tokens * layer.kv_heads)))
        parts = layer.kv_heads * -(-group // most_heads)
        segments = count_segments(batch.page_table.shape[1] * PAGE_TOKENS)
        partial_bytes = 4 * tokens * layer.query_heads * segments * merged_numbers(layer.value_dim)
        # A few tokens may be one sequence's drafts, which one item does.
        wanted = -(-_ITEMS_A_THREAD * self._threads // (parts * -(-tokens // 8)))
        splits = min(wanted, segments) if self._threads > 1 and partial_bytes <= len(scratch) else 1
        sizes = (layer.query_heads, segments)
        partials = Together(Partials, scratch.view(np.float32), *sizes, value_dim=layer.value_dim)
        rules = (float(layer.scale), window, most_heads, layer.sinks, batch.horizons, splits, partials)
        paged = _paged(qkv, layer, batch)
        self._launch(
            attention.attend, tokens * parts * splits, paged, batch.query_starts, out, tokens, *rules
        )
        rest = (window, layer.sinks, batch.horizons, partials)
        # With no items, it is still compiled, so that no later step has to wait for that.
        self._launch(attention.merge_splits, tokens * (splits > 1), batch.positions, out, *rest)

    def gate(self, x: Array, activation: Activation = "silu", *, out: Array) -> None:
        self.modulate(x, x, activation, out.shape[1], out=out)

    def modulate(self, x: Array, gates: Array, activation: Gating, first: int = 0, *, out: Array) -> None:
        arguments = (x.reshape(-1)[first:], x.shape[1], gates, gates.shape[1], out, out.shape[1])
        self._launch(rowwise.modulate, len(out), *arguments, activation=activation, lone=gates.shape[1] == 1)

    def add(self, x: Array, update: Array | None, gain: Array | None = None, *, out: Array) -> None:
        self._launch(rowwise.add, len(out), x, update, gain, out, out.shape[1])

    def cap(self, logits: Array, limit: float) -> None:
        self._launch(rowwise.cap, len(logits), logits, logits.shape[1], float(limit))

    def convolve(self, x: Array, layer: DeltaNetLayer, batch: Batch, *, out: Array) -> None:
        kernel_size, channels = layer.conv_weight.shape
        sequences = Together(gated_delta.Sequences, batch.query_starts, batch.slots)
        items = batch.most_sequences(len(x)) * -(-channels // gated_delta.CONVOLVED_CHANNELS)
        arguments = (x, layer.conv_weight, layer.conv_state, sequences, out, channels)
        self._launch(gated_delta.convolve, items, *arguments, kernel_size=kernel_size)

    def recur(self, x: Array, rates: Array, layer: DeltaNetLayer, batch: Batch, *, out: Array) -> None:
        heads, key_dim, value_dim = layer.state.shape[1:]
        sequences = Together(gated_delta.Sequences, batch.query_starts, batch.slots)
        items = batch.most_sequences(len(x)) * heads
        arguments = (x, rates, layer.log_decay, layer.decay_bias, layer.state, sequences, out)
        sizes = (layer.key_heads, heads, value_dim)
        self._launch(gated_delta.recur, items, *arguments, *sizes, key_dim=key_dim, tiled=layer.tiled)

    def select(self, x: Array, rows: Array, *, out: Array) -> None:
        self._launch(rowwise.select, out.shape[0], x, rows, out, out.shape[1])

    def sample(self, logits: Array, batch: SamplingBatch, *, scratch: Array, out: SamplerOutput) -> None:
        rows, vocab_size = logits.shape
        rules = Together(SamplingBatch, *vars(batch).values())
        self._launch(sampling.sample, rows, logits, scratch, vocab_size, rules, out.ids, out.logprobs)

    def add_layer_norm(
        self, residual: Array, update: Array | None, norm: LayerNorm, *, post: bool, out: Array
    ) -> None:
        arguments = (residual, update, norm.weight, norm.bias, out, *out.shape, float(norm.epsilon))
        self._launch(rowwise.add_layer_norm, -(-len(out) // rowwise.ITEM_ROWS), *arguments, post=post)

    def activate(self, x: Array, activation: Ungated) -> None:
        self._launch(rowwise.activate, -(-x.size // rowwise.ITEM_NUMBERS), x, x.size, activation=activation)

    def attend_both_ways(
        self, qkv: Array, heads: int, scale: float, sequence_ids: Array, starts: Array, *, out: Array
    ) -> None:
        items = -(-len(qkv) // encoder_attention.ITEM_TOKENS) * heads
        arguments = (qkv, sequence_ids, starts, out, len(qkv), heads, float(scale))
        self._launch(encoder_attention.attend, items, *arguments, head_dim=out.shape[1] // heads)

    def pool(self, x: Array, spans: Array, *, out: Array) -> None:
        self._launch(rowwise.pool, len(out), x, spans, out, out.shape[1])

    def rotate(self, qkv: Array, rotation: HeadRotation) -> None:
        query, key = rotation.query_norm, rotation.key_norm
        norms = (query.weight, key.weight, key.epsilon) if query and key else (None, None, 0.0)
        sizes = {"head_dim": rotation.rope.shape[1], "gap": rotation.gap}
        self._launch(vision.rotate, len(qkv), qkv, rotation.rope, *norms, rotation.heads, **sizes)

    def clamp(self, x: Array, low: Array, high: Array, first: int, count: int, *, out: Array) -> None:
        source, target = x.reshape(-1)[first:], out.reshape(-1)[first:]
        self._launch(vision.clamp, len(x), source, low, high, target, x.shape[1], count)

    def standardise(self, x: Array, gain: float, shift: Array, scale: Array) -> None:
        self._launch(vision.standardise, len(x), x, float(gain), shift, scale, x.shape[1])

    def splice(self, x: Array, rows: Array, *, out: Array) -> None:
        self._launch(vision.splice, len(out), x, rows, out, out.shape[1])


def _kind(matrix: Matrix) -> str:
    return matrix.quant.kind if matrix.quant else TYPE_NAMES[matrix.data.dtype]


def _in_blocks(matrix: Matrix) -> bool:
    return matrix.quant is not None and matrix.quant.family == "blocks"


def _packed(matrix: Matrix) -> Together:
    quant, sizes = matrix.quant, (round_up(matrix.rows, PANEL), round_up(matrix.columns, PANEL))
    groups = quant.groups(matrix.columns) if quant else 0
    if quant and _in_blocks(matrix):
        arrays = (matrix.data, matrix.scales, matrix.mins, matrix.scale_codes, matrix.min_codes)
        scale_count, _ = quant.row_parts(matrix.columns)["scales"]
        return Together(blocks.Blocks, *arrays, *sizes, scale_count, groups, quant=quant)
    members = (matrix.data, matrix.scales, matrix.zeros, *sizes, groups)
    return Together(packing.Packed, *members, kind=_kind(matrix), group=quant.group if quant else 0)


def _paged(qkv: Array, layer: AttentionLayer, batch: Batch) -> Together:
    values = layer.keys if layer.values is None else layer.values
    arrays = (qkv, layer.keys, values, batch.positions, batch.sequence_ids, batch.page_table)
    group = layer.query_heads // layer.kv_heads
    sizes = (batch.page_table.shape[1], layer.keys.shape[1], layer.kv_heads, group)
    constants = {"head_dim": layer.head_dim, "kv_lora_rank": layer.kv_lora_rank}
    return Together(kv_cache.Paged, *arrays, *sizes, **constants)
