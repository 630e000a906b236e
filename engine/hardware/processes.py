"""Which programs hold a device's memory, and how much RAM this one does."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import pynvml as nvml

from ..units import MIB
from .device import Device
from .nvml import gpu_handle
from .reservations import untouched_bytes

_LARGE_BYTES = 256 * MIB
_DESKTOP = re.compile(
    r"Xorg|X$|Xwayland|gnome-shell|kwin|plasmashell|cinnamon|sway|Hyprland|dwm\.exe|WindowServer"
)


@dataclass(frozen=True)
class MemoryHolder:
    process_id: int
    name: str
    size_bytes: int  # 0 where the driver does not say, as under WSL


def holders(device: Device) -> list[MemoryHolder]:
    """Largest first, without this process."""
    found = _in_ram() if device.in_ram else _on_gpu(device.uuid)
    others = (each for each in found if each.process_id != os.getpid())
    return sorted(others, key=lambda each: -each.size_bytes)


def stoppable(device: Device) -> list[MemoryHolder]:
    """Those worth naming in advice: large, and neither the desktop nor what this process runs inside."""
    if device.absent or device.limited_by not in ("RAM", device.label) or device.kind not in ("cpu", "cuda"):
        return []
    ours = {parent.pid for parent in psutil.Process().parents()}
    return [
        each
        for each in holders(device)
        if each.size_bytes >= _LARGE_BYTES and each.process_id not in ours and not _DESKTOP.match(each.name)
    ]


def _in_ram() -> list[MemoryHolder]:
    found, reserved = [], untouched_bytes()
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            memory = process.memory_info()  # pages of files already count as free
            size_bytes = memory.rss - getattr(memory, "shared", 0) + reserved.get(process.pid, 0)
            found.append(MemoryHolder(process.pid, process.name(), size_bytes))
    return found


def _on_gpu(uuid: str) -> list[MemoryHolder]:
    sizes: dict[int, int] = {}
    with suppress(nvml.NVMLError, nvml.NVMLLibraryMismatchError), gpu_handle(uuid) as handle:
        for ask in (nvml.nvmlDeviceGetComputeRunningProcesses, nvml.nvmlDeviceGetGraphicsRunningProcesses):
            sizes |= {process.pid: process.usedGpuMemory or 0 for process in ask(handle)}
    return [MemoryHolder(process_id, _name(process_id), size) for process_id, size in sizes.items()]


def _name(process_id: int) -> str:
    try:
        return psutil.Process(process_id).name()
    except psutil.Error:  # such as one outside this container
        return "a program"


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def peak_resident_bytes() -> int:
    """`getrusage` would not do: its peak is inherited from the parent process."""
    try:
        match = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    except OSError:
        match = None
    return max(resident_bytes(), int(match[1]) * 1024 if match else 0)


def reset_peak_resident() -> None:
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
