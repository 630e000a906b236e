"""Checks the NVIDIA driver and each GPU, by the rules that the planner uses."""

from collections.abc import Iterator

from ...errors import Error
from ...hardware.device import Device, gpu_device
from ...hardware.nvml import survey
from ...hardware.processes import holders
from ...hardware.torch_build import torch_build
from ...planning.backend_selection import REFERENCE_COST, obstacle, why_no_triton
from ...units import format_size
from .checks import Check

_NAMED_HOLDERS = 3


class Gpus:
    def __init__(self) -> None:
        self.present = False
        self.usable: list[Device] = []  # as far as can be told without starting CUDA

    @property
    def chosen(self) -> Device | None:
        """The GPU that a model would run on."""
        return max(self.usable, key=lambda gpu: (not why_no_triton(gpu), gpu.spare_bytes), default=None)

    @property
    def use_triton(self) -> bool:
        return any(not why_no_triton(device) for device in self.usable)

    def checks(self) -> Iterator[Check]:
        found = survey()
        self.present = bool(found.gpus)
        if found.driver:
            cuda = "{}.{}".format(*found.driver_cuda)
            yield Check("driver", "Driver", "ok", f"{found.driver}, for CUDA up to {cuda}")
        yield from (Check.of("GPU", notice) for notice in found.notices)
        if not found.gpus and not found.notices:
            yield Check("no_gpu", "GPU", "info", "No NVIDIA GPU, so models run on the CPU.")
        try:
            torch_build()
        except Error:  # the torch probe reports this
            return
        for gpu in found.gpus:
            device = gpu_device(gpu, found)
            topic = f"GPU {gpu.index}" if device.one_of_several else "GPU"
            if hindrance := obstacle(gpu, found):
                yield Check.of(topic, hindrance)
                continue
            self.usable.append(device)
            memory = f"{format_size(device.free_bytes)} free of {format_size(device.total_bytes)}"
            yield Check("gpu", topic, "ok", f"{device.name}, {memory}" + " (shared RAM)" * device.unified)
            if not device.unified:
                yield from _holder_checks(topic, device)
            if lack := why_no_triton(device):
                yield Check(lack.code, topic, "warning", f"{lack.message} {REFERENCE_COST}", lack.fix)


def _holder_checks(topic: str, device: Device) -> Iterator[Check]:
    others, crowded = holders(device), device.free_bytes < device.total_bytes * 3 // 4
    names = []
    for each in others[:_NAMED_HOLDERS]:
        size = f", {format_size(each.size_bytes)}" if each.size_bytes else ""
        names.append(f"{each.name} (pid {each.process_id}{size})")
    if len(others) > _NAMED_HOLDERS:
        names.append(f"{len(others) - _NAMED_HOLDERS} more")
    if names:
        cause = f"In use by {', '.join(names)}."
        fix = "Stop what you do not need, to fit a larger model." * crowded
    else:
        used = format_size(device.total_bytes - device.free_bytes)
        cause = f"Programs that cannot be seen from here hold {used}."
        fix = "They may be in another container, or in Windows."
    if names or crowded:
        yield Check("gpu_in_use", topic, "warning" if crowded else "info", cause, fix)
