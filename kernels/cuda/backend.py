"""Each operation as a launch or two of a Triton kernel, or a call to cuBLAS."""

import errno
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..expert_cache import SLOT_ALIGNMENT, ExpertCache
from ..gpu import Gpu
from ..interface import (
    Activation,
    AttentionLayer,
    Batch,
    DeltaNetLayer,
    Gating,
    HeadRotation,
    LayerNorm,
    Matrix,
    Norm,
    Resources,
    Routes,
    Routing,
    SamplerOutput,
    SamplingBatch,
    Unavailable,
    Ungated,
    first_line,
)
from ..torch_backend import Operations, TorchBackend
from . import attention, encoder, expert_cache, gated_delta, kv_cache, moe, rowwise, sampling, tiles, vision
from .graphs import CapturingGpu
from .layout import OWN_BYTES, PARTIAL_TOKENS
from .matmul_dispatch import Gate, Matmuls
from .packing import store_packed
from .tiles import ROW_BLOCK, blocks, power_of_two
from .tuning import Tuning, Variation

_NO_WINDOW = 1 << 30
_ROPE_HEADS, _NO_ROTATION = 8, (None,) * 9
_CONVOLVED_CHANNELS, _STATE_COLUMNS = 128, 32
_SURVEYED_TOKENS, _SAMPLER = 4096, {"BLOCK": 4096, "num_warps": 16}
_SURVEY = {"num_warps": 8, "maxnreg": 128}  # or ptxas spills on sm_86 and 89, to keep to 48
# 32 programs keep 512 KiB in flight, ten times what PCIe holds, and leave most of the GPU to other work.
_COPIERS, _COPIED_WORDS = 32, 4096


class CudaBackend(TorchBackend):
    gpu: Gpu

    def __init__(self, resources: Resources) -> None:
        super().__init__(replace(resources, device="cpu"))  # which opens no GPU
        self.gpu = CapturingGpu(resources.device, resources.uuid)
        self._on_compile = resources.on_compile
        self._launched: set[str] = set()
        self.tuning = Tuning(resources.tuning)
        own, counters = self.allocate(OWN_BYTES, sparse=False), tiles.most_split_tiles(self.gpu.processors)
        with self.active():
            words = self.view(own, "int32", (-1,))
            self._arrivals, self._notes = words[:counters], words[counters:]
            self._matmuls = Matmuls(self.gpu, self._launch, self._arrivals, self.tuning)

    def capture(self, operations: Operations) -> Operations:
        return self.gpu.capture(operations)

    def _launch(self, kernel: Any, grid: tuple[int, ...], *arguments: object, **constants: object) -> None:
        name = kernel.__name__
        if name not in self._launched:
            self._launched.add(name)
            self._on_compile(name)
        try:
            built = kernel[grid](*arguments, **constants, enable_fp_fusion=True)
        except Exception as error:
            raise _cannot_launch(name, error) from error
        spills: int = getattr(built, "n_spills", 0)
        if spills and self.tuning.trial not in (None, Variation()):
            raise Unavailable(f"This variation of the {name} kernel spills registers.", "")

    def store(self, matrix: Matrix, first_row: int, rows: Tensor) -> None:
        if matrix.quant is None:
            super().store(matrix, first_row, rows)
            return
        with self.active():
            self._matmuls.quantise(rows, matrix, first_row)

    def store_codes(
        self,
        matrix: Matrix,
        first_row: int,
        codes: Tensor,
        scales: Tensor,
        zeros: Tensor | None,
        **parts: Tensor,
    ) -> None:
        quant, sides = matrix.quant, {"scales": scales, "zeros": zeros, **parts}
        assert quant is not None
        with self.active():
            store_packed(matrix.data, quant, first_row, codes)
            for name in quant.row_parts(matrix.columns):
                getattr(matrix, name).T[first_row : first_row + len(codes)].copy_(sides[name])

    def embed(self, ids: Tensor, table: Matrix, scale: float = 1.0, *, out: Tensor) -> None:
        if table.quant:
            self._matmuls.unpack(table, ids, 0, float(scale), out)
        else:
            self._gather(table.data, ids, float(scale), out)

    def select(self, x: Tensor, rows: Tensor, *, out: Tensor) -> None:
        self._gather(x, rows, 1.0, out)

    def _gather(self, x: Tensor, rows: Tensor, gain: float, out: Tensor) -> None:
        self._launch(rowwise.gather, _by_rows(out), x, rows, out, out.shape[1], gain, BLOCK=ROW_BLOCK)

    def add_norm(self, residual: Tensor, update: Tensor | None, norm: Norm, *, out: Tensor) -> None:
        rows, width = out.shape
        block = power_of_two(width, ROW_BLOCK)
        arguments = (residual, update, norm.weight, out, width, float(norm.epsilon))
        self._launch(rowwise.add_norm, (rows,), *arguments, BLOCK=block, num_warps=min(16, block // 256))

    def gate(self, x: Tensor, activation: Activation = "silu", *, out: Tensor) -> None:
        self.modulate(x, x, activation, out.shape[1], out=out)

    def modulate(self, x: Tensor, gates: Tensor, activation: Gating, first: int = 0, *, out: Tensor) -> None:
        arguments = (x, x.shape[1], first, gates, gates.shape[1], out, out.shape[1])
        constants: dict[str, int | str] = {"ACTIVATION": activation, "LONE": gates.shape[1] == 1}
        self._launch(rowwise.modulate, _by_rows(out), *arguments, **constants, BLOCK=ROW_BLOCK)

    def add(self, x: Tensor, update: Tensor | None, gain: Tensor | None = None, *, out: Tensor) -> None:
        self._launch(rowwise.add, _by_rows(out), x, update, gain, out, out.shape[1], BLOCK=ROW_BLOCK)

    def cap(self, logits: Tensor, limit: float) -> None:
        self._launch(rowwise.cap, _by_rows(logits), logits, logits.shape[1], float(limit), BLOCK=ROW_BLOCK)

    def convolve(self, x: Tensor, layer: DeltaNetLayer, batch: Batch, *, out: Tensor) -> None:
        kernel_size, channels = layer.conv_weight.shape
        self._launch(
            gated_delta.convolve,
            (batch.most_sequences(len(x)), blocks(channels, _CONVOLVED_CHANNELS)),
            *(x, layer.conv_weight, layer.conv_state, batch.query_starts, batch.slots, out, channels),
            KERNEL_SIZE=kernel_size,
            TOKENS=power_of_two(kernel_size),
            BLOCK=_CONVOLVED_CHANNELS,
        )

    def recur(self, x: Tensor, rates: Tensor, layer: DeltaNetLayer, batch: Batch, *, out: Tensor) -> None:
        heads, key_dim, value_dim = layer.state.shape[1:]
        # A sequence with a whole chunk goes to tensor cores. A step that may have one launches both kernels.
        # In float16 its operands would need splitting, for which there are too few registers.
        chunked = len(x) >= gated_delta.CHUNK_TOKENS and x.dtype == torch.bfloat16
        for kernel in (gated_delta.recur, gated_delta.recur_chunks)[: 1 + chunked]:
            self._launch(
                kernel,
                (batch.most_sequences(len(x)), heads, blocks(value_dim, _STATE_COLUMNS)),
                *(x, rates, layer.log_decay, layer.decay_bias, layer.state, batch.query_starts, batch.slots),
                *(out, layer.key_heads, heads, gated_delta.CHUNK_TOKENS - 1 if chunked else len(x)),
                KEY_DIM=key_dim,
                VALUE_DIM=value_dim,
                KEYS=power_of_two(key_dim),
                TILED=layer.tiled,
                BLOCK=_STATE_COLUMNS,
                num_stages=1,
            )

    def linear(self, x: Tensor, weight: Matrix, *, scratch: Tensor, out: Tensor) -> None:
        self._matmuls.linear(x, weight, scratch, out)

    def linear_by_head(self, x: Tensor, stack: Matrix, *, scratch: Tensor, out: Tensor) -> None:
        self._matmuls.by_head(x, stack, out)

    def linear_by_expert(
        self, x: Tensor, stack: Matrix, routes: Routes, *, scratch: Tensor, out: Tensor
    ) -> None:
        self._matmuls.fused(x, stack, routes, scratch, out)

    def gates_in_matmul(self, x: Tensor, weight: Matrix, routes: Routes | None, out: Tensor) -> bool:
        """Only for one token."""
        if routes and weight.quant and weight.quant.family == "blocks":
            return False  # they would take a quarter more registers, or spill
        suits = weight.quant or routes or self.gates_plain_matrices(x.dtype)
        return len(x) == 1 and bool(suits and weight.halves(out.shape[1]))

    def gates_plain_matrices(self, dtype: torch.dtype) -> bool:
        """They leave cuBLAS for it only where they would have tensor cores."""
        return dtype != torch.float32 and self.gpu.capability >= (8, 0)

    def linear_and_gate(
        self,
        x: Tensor,
        weights: Sequence[Matrix],
        routes: Routes | None,
        activation: Activation,
        *,
        scratch: Tensor,
        gate_up: Tensor,
        out: Tensor,
    ) -> None:
        if not self.gates_in_matmul(x, weights[-1], routes, out):
            super().linear_and_gate(x, weights, routes, activation, scratch=scratch, gate_up=gate_up, out=out)
            return
        for weight in weights[:-1]:
            if routes is None:
                self._matmuls.linear(x, weight, scratch, gate_up)
            else:
                self._matmuls.fused(x, weight, routes, scratch, gate_up)
        self._matmuls.gated(x, weights[-1], routes, scratch, gate_up, Gate(activation, out))

    def fetch_experts(
        self, cache: ExpertCache, layer: int, home: Tensor, starts: Tensor | None, prompt: bool
    ) -> None:
        self._launch(
            expert_cache.assign,
            (1,),
            *(cache.owners, cache.last_used, cache.table, cache.misses, cache.counters, len(cache.slots)),
            *(cache.table.shape[1], layer, starts, len(home), int(prompt)),
            EXPERTS=tiles.expert_lanes(len(home)),
            BLOCK=ROW_BLOCK,
        )
        self._launch(
            expert_cache.copy_misses,
            (min(_COPIERS, blocks(home.shape[1], 4 * _COPIED_WORDS)),),
            *(cache.slots.view(torch.int32), cache.slots.shape[1] // SLOT_ALIGNMENT),
            *(home.view(torch.int32), home.shape[1] // SLOT_ALIGNMENT, cache.table[layer], cache.misses),
            BLOCK=_COPIED_WORDS,
        )

    def prefetch_experts(self, cache: ExpertCache, layer: int, home: Tensor) -> None:
        """All of a layer's experts, for a prompt, beside the work that follows until `gpu.join`."""
        with self.gpu.aside():
            self.fetch_experts(cache, layer, home, None, prompt=True)

    def route(
        self,
        logits: Tensor,
        positions: Tensor,
        routing: Routing,
        gains: Tensor | None = None,
        *,
        out: Routes,
        offsets: Tensor | None = None,
    ) -> None:
        (tokens, count), top_k = logits.shape, out.experts.shape[1]
        rules = (count // routing.groups, routing.kept_groups, int(routing.renormalise), float(routing.scale))
        self._launch(
            moe.choose,
            (tokens,),
            *(logits, positions, count, top_k, *rules, gains, offsets, out.experts, out.weights),
            *(out.pairs, out.starts),
            EXPERTS=tiles.expert_lanes(count),
            num_warps=1,  # its many reductions then need no shared memory
        )
        if tokens > 1:
            arguments = (out.experts, tokens * top_k, out.pairs, out.starts)
            self._launch(moe.sort_pairs, (count + 1,), *arguments, BLOCK=ROW_BLOCK)

    def combine(self, x: Tensor, routes: Routes, shared: Tensor | None, *, out: Tensor) -> None:
        arguments = (x, routes.weights, routes.weights.shape[1], shared, out, out.shape[1])
        self._launch(moe.combine, _by_rows(out), *arguments, BLOCK=ROW_BLOCK)

    def rope_and_cache(self, qkv: Tensor, layer: AttentionLayer, batch: Batch) -> None:
        self._launch(
            kv_cache.rope_and_cache,
            (qkv.shape[0], blocks(qkv.shape[1] // layer.head_dim, _ROPE_HEADS)),
            *(*_paged(qkv, layer, batch), *_rotation(layer, batch)),
            **_rotated_sizes(layer),
            HEADS=_ROPE_HEADS,
            num_warps=4 if layer.head_dim <= 256 else 8,
        )

    def attend(
        self, qkv: Tensor, layer: AttentionLayer, batch: Batch, *, scratch: Tensor, out: Tensor
    ) -> None:
        self._attend(qkv, layer, batch, scratch, out, None)

    def rope_and_attend(
        self, qkv: Tensor, layer: AttentionLayer, batch: Batch, *, scratch: Tensor, out: Tensor
    ) -> None:
        # Of several tokens, one may need a key that another's program has yet to write.
        if len(qkv) == 1 and attention.can_rotate(layer):
            self._attend(qkv, layer, batch, scratch, out, attention.rotated_row(scratch, qkv))
        else:
            super().rope_and_attend(qkv, layer, batch, scratch=scratch, out=out)

    def _attend(
        self,
        qkv: Tensor,
        layer: AttentionLayer,
        batch: Batch,
        scratch: Tensor,
        out: Tensor,
        rotated: Tensor | None,
    ) -> None:
        tokens, value_dim = qkv.shape[0], layer.value_dim
        sequences = batch.most_sequences(tokens)
        # Either tile gives the right answer for any batch. The shapes say which is likely to be faster.
        decoding = tokens == sequences
        wide = torch.float32 in (qkv.dtype, layer.keys.dtype)
        tile = tiles.attention_tile(self.gpu.capability, value_dim, wide=wide, decoding=decoding)
        variation = self.tuning.for_attention(layer.query_heads, layer.kv_heads, layer.head_dim, tile)
        tile, processors = variation.of_attention(tile), int(self.gpu.processors * variation.splits)
        group = tiles.attention_group(layer.query_heads // layer.kv_heads, tile)
        cuts = blocks(tokens, tile.rows // group)
        programs = (tokens if decoding else cuts) * layer.query_heads // group
        splits = tiles.attention_splits(processors, programs, tokens, decoding=decoding)
        merges = tiles.merges_splits(group, value_dim, decoding=decoding)

        partials = scratch.view(torch.float32)
        log_weights = partials[PARTIAL_TOKENS * layer.query_heads * value_dim :]
        sizes = {"V_DIM": value_dim, "CHANNELS": power_of_two(value_dim)}
        window = layer.sliding_window or _NO_WINDOW
        self._launch(
            attention.attend,
            (cuts + sequences - 1, layer.query_heads // group, splits),
            *(*_paged(qkv, layer, batch), group, batch.query_starts, tokens, window),
            *(
                layer.scale,
                layer.sinks,
                batch.horizons,
                out,
                partials,
                log_weights,
                self._arrivals if merges else None,
            ),
            *(_NO_ROTATION if rotated is None else (rotated, *_rotation(layer, batch))),
            **sizes,
            **({} if rotated is None else _rotated_sizes(layer)),
            EXTRA=layer.head_dim - value_dim,
            EXTRA_CHANNELS=power_of_two(layer.head_dim - value_dim),
            ROWS=tile.rows,
            BLOCK=tile.block,
            num_warps=tile.warps,
            num_stages=tile.stages,
            # Left to itself, ptxas would spill a few registers to stay within 168.
            maxnreg=255 if merges or rotated is not None else None,
        )
        if splits > 1 and not merges:
            arguments = (partials, log_weights, batch.positions, out, splits)
            sizes |= {"SPLITS": tiles.MOST_SPLITS, "num_warps": max(4, sizes["CHANNELS"] // 64)}
            self._launch(attention.merge, (tokens, layer.query_heads), *arguments, **sizes)

    def sample(self, logits: Tensor, batch: SamplingBatch, *, scratch: Tensor, out: SamplerOutput) -> None:
        rows, vocab_size = logits.shape
        chunks, runs = blocks(vocab_size, _SURVEYED_TOKENS), blocks(vocab_size, sampling.RUN_TOKENS)
        most = len(self._notes) // (2 * runs + sampling.CHUNK_NOTES * chunks)
        listed, notes = self._notes[: most * runs], self._notes[most * runs :].view(torch.float32)
        starts = (batch.edit_starts, batch.mask_starts)
        shared = (logits, scratch, vocab_size, notes, chunks, batch.temperature, *starts)
        rules = (batch.top_k, batch.top_p, batch.min_p, batch.uniform, batch.top_count)
        for first in range(0, rows, most):
            count = min(most, rows - first)
            arguments = (first, *shared, batch.edits, batch.masks)
            self._launch(sampling.survey, (count, chunks), *arguments, BLOCK=_SURVEYED_TOKENS, **_SURVEY)
            self._launch(
                sampling.sample, (count,), first, *shared, *rules, listed, out.ids, out.logprobs, **_SAMPLER
            )

    def add_layer_norm(
        self, residual: Tensor, update: Tensor | None, norm: LayerNorm, *, post: bool, out: Tensor
    ) -> None:
        block = power_of_two(out.shape[1], ROW_BLOCK)
        arguments = (residual, update, norm.weight, norm.bias, out, out.shape[1], float(norm.epsilon))
        warps = min(16, block // 256)
        self._launch(encoder.add_layer_norm, (len(out),), *arguments, POST=post, BLOCK=block, num_warps=warps)

    def activate(self, x: Tensor, activation: Ungated) -> None:
        self._launch(encoder.activate, _by_rows(x), x, x.shape[1], ACTIVATION=activation, BLOCK=ROW_BLOCK)

    def attend_both_ways(
        self, qkv: Tensor, heads: int, scale: float, sequence_ids: Tensor, starts: Tensor, *, out: Tensor
    ) -> None:
        tokens, head_dim, wide = len(qkv), out.shape[1] // heads, qkv.dtype == torch.float32
        tile = tiles.attention_tile(self.gpu.capability, head_dim, wide=wide, decoding=False)
        self._launch(
            encoder.attend_both_ways,
            (blocks(tokens, tile.rows) + min(tokens, len(starts) - 1) - 1, heads),
            *(qkv, sequence_ids, starts, out, tokens, heads, float(scale)),
            HEAD_DIM=head_dim,
            CHANNELS=power_of_two(head_dim),
            ROWS=tile.rows,
            BLOCK=tile.block,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )

    def pool(self, x: Tensor, spans: Tensor, *, out: Tensor) -> None:
        grid = (len(out), blocks(out.shape[1], 64))
        self._launch(encoder.pool, grid, x, spans, out, out.shape[1], ROWS=32, BLOCK=64)

    def rotate(self, qkv: Tensor, rotation: HeadRotation) -> None:
        query, key, head_dim = rotation.query_norm, rotation.key_norm, rotation.rope.shape[1]
        norms = (query.weight, key.weight, float(key.epsilon)) if query and key else (None, None, 0.0)
        sizes = {"PAIRS": power_of_two(head_dim // 2), "HEADS": power_of_two(rotation.heads)}
        arguments = (qkv, rotation.rope, *norms, rotation.heads, head_dim, rotation.gap)
        self._launch(vision.rotate, (len(qkv), 3 if key else 2), *arguments, **sizes)

    def clamp(self, x: Tensor, low: Tensor, high: Tensor, first: int, count: int, *, out: Tensor) -> None:
        grid = (len(x), blocks(count, ROW_BLOCK))
        self._launch(vision.clamp, grid, x, low, high, out, x.shape[1], first, count, BLOCK=ROW_BLOCK)

    def standardise(self, x: Tensor, gain: float, shift: Tensor, scale: Tensor) -> None:
        self._launch(
            vision.standardise, _by_rows(x), x, float(gain), shift, scale, x.shape[1], BLOCK=ROW_BLOCK
        )

    def splice(self, x: Tensor, rows: Tensor, *, out: Tensor) -> None:
        self._launch(vision.splice, _by_rows(out), x, rows, out, out.shape[1], BLOCK=ROW_BLOCK)


def _by_rows(out: Tensor) -> tuple[int, int]:
    return len(out), blocks(out.shape[1], ROW_BLOCK)


def _paged(qkv: Tensor, layer: AttentionLayer, batch: Batch) -> tuple[object, ...]:
    caches = [layer.keys, layer.values]
    if layer.keys.dtype.itemsize == 1:  # before sm_89, Triton refuses even a pointer to fp8
        caches = [cache if cache is None else cache.view(torch.uint8) for cache in caches]
    arrays = (qkv, *caches, batch.positions, batch.sequence_ids, batch.page_table)
    return (*arrays, batch.page_table.shape[1], layer.keys.shape[1], layer.query_heads, layer.kv_heads)


def _rotation(layer: AttentionLayer, batch: Batch) -> tuple[object, ...]:
    norms: list[object] = []
    for norm in (layer.query_norm, layer.key_norm):
        norms += (norm.weight, float(norm.epsilon)) if norm else (None, 0.0)
    return batch.rope_positions, layer.rope, layer.query_gains, *norms, layer.value_epsilon


def _rotated_sizes(layer: AttentionLayer) -> dict[str, int]:
    half, nope_dim = layer.rope.shape[1] // 2, layer.head_dim - layer.rope.shape[1]
    return {
        "SHARES_KV": layer.shares_kv,
        "HALF": half,
        "HALF_CHANNELS": power_of_two(half),
        "NOPE_DIM": nope_dim,
        "NOPE_CHANNELS": power_of_two(nope_dim),
    }


def _cannot_launch(kernel: str, error: Exception) -> Exception:
    if "out of memory" in str(error):
        return MemoryError("the GPU is out of memory")
    if "libcuda.so" in str(error):
        return Unavailable(
            "Triton cannot find the driver's libcuda.so.1.",
            "Run `sudo ldconfig`, or set TRITON_LIBCUDA_PATH to the folder that holds it.",
        )
    if isinstance(error, OSError) and error.errno in (errno.EACCES, errno.EROFS, errno.ENOSPC, errno.ENOTDIR):
        cause = f"Triton cannot write its cache ({first_line(error)})."
        return Unavailable(cause, "Set TRITON_CACHE_DIR to a folder that you can write.")
    # Before its first launch, Triton builds a small C module against Python's headers.
    if "C compiler" in str(error) or isinstance(error, subprocess.CalledProcessError | FileNotFoundError):
        headers = f"python3.{sys.version_info.minor}-dev"
        return Unavailable(
            "Triton could not build its launcher, which takes a C compiler and Python's headers.",
            f"Install them: on Debian and Ubuntu, `sudo apt install gcc {headers}`. "
            "If they are there, set TRITON_LIBCUDA_PATH to the folder that holds libcuda.so.1.",
        )
    while isinstance(error.__cause__, Exception):  # the outer ones only quote the kernel's source
        error = error.__cause__
    return Unavailable(
        f"Triton could not run the {kernel} kernel ({first_line(error)}).",
        "Install the version of Triton that torch asks for; if it is, please report this.",
    )
