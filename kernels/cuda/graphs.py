"""Capturing CUDA graphs so that they own all the memory that they use."""

import torch

from ..gpu import Gpu
from ..torch_backend import Operations


class CapturingGpu(Gpu):
    """Captures on a stream that runs nothing else.

    torch makes a cuBLAS workspace at a stream's first matmul. One that is made in a capture is in the graphs'
    pool, and lives as long as they do. Any other is freed when the calling program clears torch's workspaces,
    as `torch.compile` does, though the graphs still hold its address.
    """

    def __init__(self, device: str, uuid: str) -> None:
        super().__init__(device, uuid)
        with self.active():
            self._capturing = torch.cuda.Stream()

    def capture(self, operations: Operations) -> Operations:
        self.wait()
        eager, self._stream = self._stream, self._capturing
        try:
            return super().capture(operations)
        finally:
            self._stream = eager
