"""Each operation as a launch or two of a Triton kernel, or a call to cuBLAS."""

import errno
import subprocess
import sys
from typing import Any

import torch
from torch import Tensor

from ..card import Card
from ..interface import Batch, Draws, Heads, Matrix, Norm, Picks, Resources, Unavailable, first_line
from ..torch_backend import Operations, TorchBackend
from . import attention, rowwise, sampling
from .layout import PARTIAL_TOKENS
from .tiles import MOST_SPLITS, attention_splits, attention_tile

_NO_WINDOW = 1 << 30
_ROW_BLOCK = 1024
_ROTATED_HEADS = 8
_SAMPLER = {"BLOCK": 8192, "num_warps": 16}


def _blocks(size: int, block: int) -> int:
    return -(-size // block)


def _power_of_two(size: int, least: int = 16) -> int:
    return max(least, 1 << (size - 1).bit_length())


class CudaBackend(TorchBackend):
    card: Card

    def __init__(self, resources: Resources) -> None:
        super().__init__(resources)
        self._on_compile = resources.on_compile
        self._launched: set[str] = set()

    def capture(self, operations: Operations) -> Operations:
        return self.card.capture(operations)

    def _launch(self, kernel: Any, grid: tuple[int, ...], *arguments: object, **constants: int) -> None:
        name = kernel.__name__
        if name not in self._launched:
            self._launched.add(name)
            self._on_compile(name)
        try:
            kernel[grid](*arguments, **constants, enable_fp_fusion=True)
        except Exception as error:
            raise _cannot_launch(name, error) from error

    def embed(self, ids: Tensor, table: Matrix, *, out: Tensor) -> None:
        self.select(table.data, ids, out=out)

    def select(self, x: Tensor, rows: Tensor, *, out: Tensor) -> None:
        count, width = out.shape
        self._launch(
            rowwise.gather, (count, _blocks(width, _ROW_BLOCK)), x, rows, out, width, BLOCK=_ROW_BLOCK
        )

    def add_norm(self, residual: Tensor, update: Tensor | None, norm: Norm, *, out: Tensor) -> None:
        rows, width = out.shape
        block = _power_of_two(width, _ROW_BLOCK)
        arguments = (residual, update, norm.weight, out, width, float(norm.epsilon))
        self._launch(rowwise.add_norm, (rows,), *arguments, BLOCK=block, num_warps=min(16, block // 256))

    def gate(self, x: Tensor, *, out: Tensor) -> None:
        rows, width = out.shape
        self._launch(rowwise.gate, (rows, _blocks(width, _ROW_BLOCK)), x, out, width, BLOCK=_ROW_BLOCK)

    def linear(self, x: Tensor, weight: Matrix, *, scratch: Tensor, out: Tensor) -> None:
        if weight.bias is not None:
            torch.addmm(weight.bias, x, weight.data.T, out=out)
        elif out.dtype == x.dtype:
            torch.mm(x, weight.data.T, out=out)
        else:  # logits: in 16 bits, the likeliest tokens would often tie
            torch.mm(x, weight.data.T, out_dtype=out.dtype, out=out)

    def rotate_and_cache(self, qkv: Tensor, heads: Heads, batch: Batch) -> None:
        norms: list[object] = []
        for norm in (heads.query_norm, heads.key_norm):
            norms += (norm.weight, float(norm.epsilon)) if norm else (None, 0.0)
        self._launch(
            attention.rotate_and_cache,
            (qkv.shape[0], _blocks(heads.queries + 2 * heads.kv, _ROTATED_HEADS)),
            *(*_paged(qkv, heads, batch), heads.rotary, *norms),
            HALF=heads.size // 2,
            CHANNELS=_power_of_two(heads.size // 2),
            HEADS=_ROTATED_HEADS,
        )

    def attend(self, qkv: Tensor, heads: Heads, batch: Batch, *, scratch: Tensor, out: Tensor) -> None:
        tokens, group = qkv.shape[0], heads.queries // heads.kv
        sequences = min(tokens, batch.starts.shape[0] - 1)
        # Either tile gives the right answer for any batch. The shapes say which is likely to be faster.
        decoding = tokens == sequences
        wide = torch.float32 in (qkv.dtype, heads.keys.dtype)
        tile = attention_tile(self.card.capability, heads.size, group, wide=wide, decoding=decoding)
        cuts = _blocks(tokens, tile.rows // group)
        programs = (tokens if decoding else cuts) * heads.kv
        splits = attention_splits(self.card.processors, programs, tokens, decoding=decoding)

        partials = scratch.view(torch.float32)
        log_weights = partials[PARTIAL_TOKENS * heads.queries * heads.size :]
        sizes = {"SIZE": heads.size, "CHANNELS": _power_of_two(heads.size)}
        self._launch(
            attention.attend,
            (cuts + sequences - 1, heads.kv, splits),
            *(*_paged(qkv, heads, batch), batch.starts, tokens, heads.window or _NO_WINDOW, heads.scale),
            *(out, partials, log_weights),
            **sizes,
            ROWS=tile.rows,
            BLOCK=tile.block,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
        if splits > 1:
            arguments = (partials, log_weights, batch.positions, out, splits)
            self._launch(attention.merge, (tokens, heads.queries), *arguments, **sizes, SPLITS=MOST_SPLITS)

    def sample(self, logits: Tensor, draws: Draws, *, scratch: Tensor, out: Picks) -> None:
        rows, width = logits.shape
        rules = (draws.temperature, draws.top_k, draws.top_p, draws.min_p, draws.uniform, draws.top_count)
        rest = (draws.edit_starts, draws.edits, out.ids, out.logprobs)
        self._launch(sampling.sample, (rows,), logits, scratch, width, *rules, *rest, **_SAMPLER)


def _paged(qkv: Tensor, heads: Heads, batch: Batch) -> tuple[object, ...]:
    arrays = (qkv, heads.keys, heads.values, batch.positions, batch.owners, batch.page_table)
    return (*arrays, batch.page_table.shape[1], heads.keys.shape[1], heads.queries, heads.kv)


def _cannot_launch(kernel: str, error: Exception) -> Exception:
    if "out of memory" in str(error):
        return MemoryError("the card is out of memory")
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
