"""Measured memory. Every figure that is shown as measured comes from here.

In RAM, memory in use is the process's resident set. On a device with memory of its own, it is the fall in
free memory since before the start. Both readings of a GPU are NVML's, because CUDA's can differ from them.
"""

import contextlib
import ctypes
import gc
import sys
from collections.abc import Callable
from dataclasses import dataclass

from ..hardware.device import Device, free_now
from ..hardware.processes import peak_resident_bytes, resident_bytes


@dataclass(frozen=True)
class MemoryUse:
    """On one device. A reading is None if the device does not tell. Reading a GPU asks its driver."""

    device: Device  # as it was before the start
    buffer_bytes: int
    runtime_bytes: int | None = None  # the overhead, as measured at the start
    plug_in_free_bytes: Callable[[], int | None] = lambda: None

    def now_bytes(self) -> int | None:
        if self.device.kind == "cpu":
            return resident_bytes()
        if self.device.kind == "cuda":
            free = None if (now := free_now(self.device)) is self.device else now.free_bytes
        else:
            free = self.plug_in_free_bytes()
        return None if free is None else max(0, self.device.free_bytes - free)

    def peak_bytes(self) -> int | None:
        """A GPU's allocator keeps what it has once taken."""
        return peak_resident_bytes() if self.device.kind == "cpu" else self.now_bytes()

    @property
    def when_full_bytes(self) -> int | None:
        """Once the KV cache is full. In RAM its pages are taken as they are written, and on a GPU at once."""
        return None if self.runtime_bytes is None else self.buffer_bytes + self.runtime_bytes


def release_memory() -> None:
    """Returns freed memory to the OS. glibc would keep it, and it would count against the next model."""
    gc.collect()
    if sys.platform == "linux":
        with contextlib.suppress(AttributeError):
            ctypes.CDLL(None).malloc_trim(0)
