"""NVML's C functions, in Python. The real `pynvml` calls them, so its own checks and structs still apply."""

from collections.abc import Callable
from ctypes import c_void_p, cast
from dataclasses import dataclass
from typing import Any

import pynvml

MIB = 1 << 20
_INSTANCE = 1000  # added to a GPU's handle to make that of its MIG instance


@dataclass
class FakeGpu:
    name: str = "Stand-in GPU"
    uuid: str = "GPU-00000000-0000-0000-0000-000000000000"
    capability: tuple[int, int] = (8, 9)
    total_bytes: int | None = 24_564 * MIB  # None for a GPU that shares the host's memory
    reserved_bytes: int = 480 * MIB
    used_bytes: int = 0  # by other programs
    display: bool = False
    lost: bool = False
    mig_bytes: int = 0  # if set, it is partitioned, and this is its first instance's memory
    pcie: tuple[int, int] = (4, 16)  # its generation and lanes


@dataclass
class FakeNvml:
    gpus: list[FakeGpu]
    driver_cuda: int
    init_error: int
    has_memory_v2: bool
    our_bytes: Callable[[int], int]  # on the GPU of that index

    def __getattr__(self, name: str) -> Callable[..., int]:
        if name.startswith("_") or (name.endswith("MemoryInfo_v2") and not self.has_memory_v2):
            raise AttributeError(name)
        function = getattr(self, f"_{name.removeprefix('nvml').removeprefix('Device')}")
        return lambda *arguments: function(*(getattr(a, "_obj", a) for a in arguments)) or 0

    def _gpu(self, handle: Any) -> FakeGpu:
        return self.gpus[cast(handle, c_void_p).value % _INSTANCE - 1]

    def _is_instance(self, handle: Any) -> bool:
        return cast(handle, c_void_p).value > _INSTANCE

    def _hand_out(self, number: int, out: Any) -> None:
        c_void_p.from_buffer(out).value = number

    def _InitWithFlags(self, flags: int) -> int:
        return self.init_error

    def _Shutdown(self) -> None:
        pass

    def _SystemGetDriverVersion(self, out: Any, size: Any) -> None:
        out.value = b"580.65.06" if self.driver_cuda >= 13_000 else b"570.124.04"

    def _SystemGetCudaDriverVersion(self, out: Any) -> None:
        out.value = self.driver_cuda

    def _GetCount_v2(self, out: Any) -> None:
        out.value = len(self.gpus)

    def _GetHandleByIndex_v2(self, index: Any, out: Any) -> int:
        self._hand_out(index.value + 1, out)
        return pynvml.NVML_ERROR_GPU_IS_LOST * self.gpus[index.value].lost

    def _GetHandleByUUID(self, uuid: Any, out: Any) -> int:
        for index, gpu in enumerate(self.gpus):
            if uuid.value.decode() == gpu.uuid:
                self._hand_out(index + 1, out)
                return 0
            if gpu.mig_bytes and uuid.value.decode() == gpu.uuid.replace("GPU", "MIG"):
                self._hand_out(_INSTANCE + index + 1, out)
                return 0
        return pynvml.NVML_ERROR_NOT_FOUND

    def _GetUUID(self, handle: Any, out: Any, size: Any) -> None:
        out.value = self._gpu(handle).uuid.encode()

    def _GetName(self, handle: Any, out: Any, size: Any) -> None:
        out.value = (self._gpu(handle).name + " MIG" * self._is_instance(handle)).encode()

    def _GetCudaComputeCapability(self, handle: Any, major: Any, minor: Any) -> int:
        major.value, minor.value = self._gpu(handle).capability
        return pynvml.NVML_ERROR_INVALID_ARGUMENT * self._is_instance(handle)

    def _GetDisplayActive(self, handle: Any, out: Any) -> None:
        out.value = self._gpu(handle).display

    def _GetMaxPcieLinkGeneration(self, handle: Any, out: Any) -> None:
        out.value = self._gpu(handle).pcie[0]

    def _GetCurrPcieLinkWidth(self, handle: Any, out: Any) -> None:
        out.value = self._gpu(handle).pcie[1]

    def _GetMigMode(self, handle: Any, current: Any, pending: Any) -> int:
        current.value = pending.value = 1
        return 0 if self._gpu(handle).mig_bytes else pynvml.NVML_ERROR_NOT_SUPPORTED

    def _GetMigDeviceHandleByIndex(self, handle: Any, index: Any, out: Any) -> None:
        self._hand_out(_INSTANCE + cast(handle, c_void_p).value, out)

    def _GetDeviceHandleFromMigDeviceHandle(self, handle: Any, out: Any) -> int:
        self._hand_out(cast(handle, c_void_p).value % _INSTANCE, out)
        return 0 if self._is_instance(handle) else pynvml.NVML_ERROR_INVALID_ARGUMENT

    def _GetMemoryInfo(self, handle: Any, out: Any) -> int:
        gpu = self._gpu(handle)
        if gpu.total_bytes is None:
            return pynvml.NVML_ERROR_NOT_SUPPORTED
        if gpu.mig_bytes and not self._is_instance(handle):
            return pynvml.NVML_ERROR_NO_PERMISSION
        out.total, out.reserved = gpu.mig_bytes or gpu.total_bytes, gpu.reserved_bytes
        out.used = gpu.reserved_bytes + gpu.used_bytes + self.our_bytes(self.gpus.index(gpu))
        out.free = out.total - out.used
        return 0

    def _GetMemoryInfo_v2(self, handle: Any, out: Any) -> int:
        if out.version != 0x02000028:
            return pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH
        return self._GetMemoryInfo(handle, out)
