"""What the backends that hold torch tensors share: all but the operations themselves."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from .gpu import Gpu
from .host_memory import map_arena
from .interface import Backend, HostMirror, Matrix, Resources
from .quantising import packed, quantise

Operations = Callable[[], None]


def torch_dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, {"fp8": "float8_e4m3fn"}.get(name, name))
    return dtype


class TorchBackend(Backend[Operations]):
    def __init__(self, resources: Resources) -> None:
        self._threads = resources.threads
        self.gpu = Gpu(resources.device, resources.uuid) if resources.device.startswith("cuda") else None

    def active(self) -> AbstractContextManager[None]:
        if self.gpu:
            return self.gpu.active()
        if torch.get_num_threads() != self._threads:
            torch.set_num_threads(self._threads)
        return nullcontext()

    def allocate(self, size_bytes: int, *, sparse: bool) -> Tensor:
        # A tensor made in the calling program's inference mode could not be written on the engine's thread.
        with torch.inference_mode(False):
            if self.gpu:
                return self.gpu.allocate(size_bytes)
            return torch.frombuffer(map_arena(size_bytes, sparse=sparse), dtype=torch.uint8)

    def view(self, raw: Tensor, dtype: str, shape: tuple[int, ...]) -> Tensor:
        with torch.inference_mode(False):
            return raw.view(torch_dtype(dtype)).view(shape)

    def mirror(self, raw: Tensor) -> HostMirror:
        with torch.inference_mode(False):
            return self.gpu.mirror(raw) if self.gpu else HostMirror(raw.numpy().data)

    def trim(self) -> None:
        if self.gpu:
            self.gpu.trim()

    def copy(self, source: Tensor, *, out: Tensor) -> None:
        with self.active():
            out.copy_(source)

    def store(self, matrix: Matrix, first_row: int, rows: Tensor) -> None:
        if matrix.quant is None:
            self.copy(rows, out=matrix.data[first_row : first_row + len(rows)])
            return
        with self.active():
            self.store_codes(matrix, first_row, *quantise(rows, matrix.quant), None)

    def store_codes(
        self,
        matrix: Matrix,
        first_row: int,
        codes: Tensor,
        scales: Tensor,
        zeros: Tensor | None,
        **parts: Tensor,
    ) -> None:
        rows = slice(first_row, first_row + len(codes))
        with self.active():
            if matrix.quant:
                codes = packed(codes, matrix.quant, matrix.data.shape[1])
            for name, source in {"data": codes, "scales": scales, "zeros": zeros, **parts}.items():
                if (target := getattr(matrix, name)) is not None:
                    target[rows].copy_(source)

    def record(self, operations: Operations) -> Operations:
        return operations

    def replay(self, *recordings: Operations) -> None:
        with self.active():
            for operations in recordings:
                operations()

    def close(self) -> None:
        if self.gpu:
            self.gpu.close()
