"""Which other programs hold a device's memory."""

import os
from contextlib import suppress
from dataclasses import dataclass

import psutil
import pynvml as nvml

from .device import Device


@dataclass(frozen=True)
class Holder:
    process_id: int
    name: str
    size_bytes: int  # 0 where the driver does not say, as under WSL


def holders(device: Device) -> list[Holder]:
    """Largest first, without this process."""
    found = _in_ram() if device.kind == "cpu" or device.unified else _on_card(device.uuid)
    return sorted(
        (each for each in found if each.process_id != os.getpid()), key=lambda each: -each.size_bytes
    )


def _in_ram() -> list[Holder]:
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            memory = process.memory_info()  # pages of files already count as free
            found.append(Holder(process.pid, process.name(), memory.rss - getattr(memory, "shared", 0)))
    return found


def _on_card(uuid: str) -> list[Holder]:
    sizes: dict[int, int] = {}
    with suppress(nvml.NVMLError):
        nvml.nvmlInit()
        try:
            handle = nvml.nvmlDeviceGetHandleByUUID(uuid)
            for ask in (
                nvml.nvmlDeviceGetComputeRunningProcesses,
                nvml.nvmlDeviceGetGraphicsRunningProcesses,
            ):
                sizes |= {process.pid: process.usedGpuMemory or 0 for process in ask(handle)}
        finally:
            nvml.nvmlShutdown()
    return [Holder(process_id, _name(process_id), size) for process_id, size in sizes.items()]


def _name(process_id: int) -> str:
    try:
        return psutil.Process(process_id).name()
    except psutil.Error:  # such as one outside this container
        return "a program"
