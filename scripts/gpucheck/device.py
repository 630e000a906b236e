"""The GPU that the checks run on. It imports no torch, since launches are timed from before that."""

from contextlib import AbstractContextManager, closing
from pathlib import Path
from typing import Any

from snugllm import Settings
from snugllm.engine.hardware.device import Device
from snugllm.engine.planning.backend_selection import choose, usable_dtypes
from snugllm.kernels.interface import Resources
from snugllm.kernels.registry import BUILT_IN, open_backend

ON_GPU = {"device": "cuda", "backend": "cuda"}


def the_gpu() -> Device:
    return choose(Settings("any", **ON_GPU)).device


def gpu_dtypes() -> tuple[str, ...]:
    """The best comes first."""
    return usable_dtypes(the_gpu(), BUILT_IN["cuda"])


def open_gpu() -> AbstractContextManager[Any]:
    """The `cuda` backend."""
    device = the_gpu()
    return closing(open_backend("cuda", Resources(1, Path(), lambda _: None, device.label, device.uuid)))
