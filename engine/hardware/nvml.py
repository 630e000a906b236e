"""The NVIDIA GPUs that CUDA will show this process, asked of NVML so that neither torch nor CUDA starts."""

import os
import platform
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import pynvml as nvml

from ..errors import brief
from ..events import Notice

PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA, _AMD = "0x10de", "0x1002"
PCIE_4_BYTES_A_SECOND = 25 * 10**9  # what 16 lanes really carry; each generation doubles it
_Answer = TypeVar("_Answer")


@dataclass(frozen=True)
class GpuInfo:
    index: int  # the N of cuda:N
    uuid: str
    name: str
    capability: tuple[int, int]
    total_bytes: int | None  # None where it shares the host's memory
    free_bytes: int | None
    drives_display: bool
    bytes_a_second: int | None = None  # of its memory
    link_bytes_a_second: int = PCIE_4_BYTES_A_SECOND


@dataclass(frozen=True)
class Survey:
    gpus: tuple[GpuInfo, ...] = ()
    notices: tuple[Notice, ...] = ()  # about GPUs that are present but not listed
    driver: str = ""
    driver_cuda: tuple[int, int] = (0, 0)  # the newest CUDA that it knows


def unusable(message: str, fix: str) -> Notice:
    return Notice("gpu_unusable", "warning", message, fix)


def under_windows() -> bool:
    """Natively, or in WSL2."""
    return sys.platform == "win32" or "microsoft" in platform.release().lower()


@contextmanager
def gpu_handle(uuid: str) -> Iterator[Any]:
    nvml.nvmlInit()
    try:
        yield nvml.nvmlDeviceGetHandleByUUID(uuid)
    finally:
        nvml.nvmlShutdown()


def survey() -> Survey:
    try:
        nvml.nvmlInit()
    except nvml.NVMLError as error:
        return Survey(notices=_without_nvml(error))
    try:
        return _survey()
    except nvml.NVMLError as error:
        return Survey(notices=(_driver_fault(error),))
    finally:
        with suppress(nvml.NVMLError):
            nvml.nvmlShutdown()


def _survey() -> Survey:
    handles, notices = [], []
    for index in range(nvml.nvmlDeviceGetCount()):
        try:
            handle = nvml.nvmlDeviceGetHandleByIndex(index)
            handles.append((nvml.nvmlDeviceGetUUID(handle), nvml.nvmlDeviceGetName(handle), handle))
        except nvml.NVMLError as error:  # CUDA does not number such a GPU either
            notices.append(_driver_fault(error, f"GPU {index} of nvidia-smi's list"))
    setting, gpus = os.environ.get("CUDA_VISIBLE_DEVICES"), []
    by_uuid = {uuid: handle for uuid, _, handle in handles}
    shown = _in_cudas_order(visible(setting, [*by_uuid]), mixed=len({name for _, name, _ in handles}) > 1)
    for index, uuid in enumerate(shown):
        try:
            gpus.append(_gpu(index, uuid, by_uuid.get(uuid)))
        except nvml.NVMLError as error:
            notices.append(_driver_fault(error, f"The GPU {uuid}"))
    if handles and not shown:
        hidden = f"CUDA_VISIBLE_DEVICES is {brief(setting)}, which hides the {handles[0][1]}."
        notices.append(Notice("gpu_hidden", "info", hidden, "Unset it to use the GPU."))
    major, minor = divmod(nvml.nvmlSystemGetCudaDriverVersion() // 10, 100)
    return Survey(tuple(gpus), tuple(notices), nvml.nvmlSystemGetDriverVersion(), (major, minor))


def visible(setting: str | None, uuids: list[str]) -> list[str]:
    """CUDA_VISIBLE_DEVICES, which NVML ignores. As in CUDA, the list ends at the first invalid entry."""
    if setting is None:
        return uuids
    entries, chosen = [entry.strip() for entry in setting.split(",")], list[str]()
    if entries[0].startswith("MIG-"):
        return entries[:1]
    for entry in entries:
        if entries[0].startswith("GPU-"):
            matches = [uuid for uuid in uuids if entry.startswith("GPU-") and uuid.startswith(entry)]
        else:
            number = re.match(r"\+?([0-9]{1,9})(?![0-9])", entry)  # 1gpu is 1
            matches = uuids[int(number[1]) :][:1] if number else []
        if len(matches) != 1:
            break
        if matches[0] in chosen:
            return []
        chosen += matches
    return chosen


def _in_cudas_order(shown: list[str], *, mixed: bool) -> list[str]:
    """NVML numbers GPUs by their slots. CUDA puts the fastest first, by a guess that only it can make."""
    by_number = not os.environ.get("CUDA_VISIBLE_DEVICES", "").strip().startswith(("GPU-", "MIG-"))
    if shown and mixed and by_number and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("cuda_order.py"))]
        with suppress(OSError, subprocess.SubprocessError):
            return subprocess.check_output(command, stderr=subprocess.DEVNULL, text=True, timeout=20).split()
    return shown


def _gpu(index: int, uuid: str, handle: Any) -> GpuInfo:
    if handle is None:
        handle = nvml.nvmlDeviceGetHandleByUUID(uuid)
    elif (modes := _if_known(nvml.nvmlDeviceGetMigMode, handle)) and modes[0] == nvml.NVML_DEVICE_MIG_ENABLE:
        handle = nvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, 0)  # CUDA takes the first instance
    whole = _if_known(nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle, handle) or handle
    # Under Windows, the desktop's use of the GPU cannot be seen from here.
    display = under_windows() or bool(_if_known(nvml.nvmlDeviceGetDisplayActive, whole))
    capability = nvml.nvmlDeviceGetCudaComputeCapability(whole)
    gpu = GpuInfo(index, uuid, nvml.nvmlDeviceGetName(handle), capability, None, None, display)
    gpu = replace(gpu, bytes_a_second=_memory_rate(handle), link_bytes_a_second=_link_rate(whole))
    if memory := _if_known(nvml.nvmlDeviceGetMemoryInfo, handle, nvml.nvmlMemory_v2):
        # CUDA's total, of which vLLM's utilization is a share, leaves out what the driver reserves.
        return replace(gpu, total_bytes=memory.total - memory.reserved, free_bytes=memory.free)
    try:
        memory = nvml.nvmlDeviceGetMemoryInfo(handle)
    except nvml.NVMLError_NotSupported:
        return gpu
    return replace(gpu, total_bytes=memory.total, free_bytes=memory.free)


def _memory_rate(handle: Any) -> int | None:
    megahertz = _if_known(nvml.nvmlDeviceGetMaxClockInfo, handle, nvml.NVML_CLOCK_MEM)
    bits = _if_known(nvml.nvmlDeviceGetMemoryBusWidth, handle)
    return int(2 * megahertz * 10**6 * bits // 8) if megahertz and bits else None


def _link_rate(handle: Any) -> int:
    """An idle link drops to a lower generation, but keeps its lanes."""
    generation = _if_known(nvml.nvmlDeviceGetMaxPcieLinkGeneration, handle) or 4
    lanes = _if_known(nvml.nvmlDeviceGetCurrPcieLinkWidth, handle) or 16
    return int(PCIE_4_BYTES_A_SECOND * 2.0 ** (generation - 4) * lanes / 16)


def _if_known(ask: Callable[..., _Answer], *arguments: object) -> _Answer | None:
    try:
        return ask(*arguments)
    except nvml.NVMLError:
        return None


def _driver_fault(error: Any, subject: str = "The NVIDIA driver") -> Notice:
    return unusable(f"{subject} does not answer (NVML: {error}).", "See what `nvidia-smi` says.")


def _without_nvml(error: Any) -> tuple[Notice, ...]:
    vendors = _display_vendors()
    if error.value == nvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH:
        return (unusable("The NVIDIA driver was updated, but the old one is still running.", "Reboot."),)
    if error.value not in (nvml.NVML_ERROR_LIBRARY_NOT_FOUND, nvml.NVML_ERROR_DRIVER_NOT_LOADED):
        return (_driver_fault(error),)
    if _NVIDIA in vendors:
        state = "not loaded" if error.value == nvml.NVML_ERROR_DRIVER_NOT_LOADED else "not installed"
        fix = "Install NVIDIA's driver and reboot; in a container, start it with `--gpus all`."
        return (unusable(f"There is an NVIDIA GPU, but its driver is {state}.", fix),)
    if _AMD in vendors:
        return (Notice("gpu_unsupported", "info", "There is an AMD GPU, but snugllm runs only NVIDIA's."),)
    return ()


def _display_vendors() -> set[str]:
    vendors = set()
    for path in PCI_DEVICES.glob("*/class"):
        with suppress(OSError):
            if path.read_text().startswith("0x03"):
                vendors.add(path.with_name("vendor").read_text().strip())
    return vendors
