"""A machine with a GPU, for a machine without. The product runs on it unchanged.

NVML and `torch.cuda` are replaced, and kernels run in Triton's interpreter or are only compiled. It knows
nothing of speed or of what a real context weighs, and of races only what `races.py` says.
"""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self
from unittest.mock import patch

import pynvml

from snugllm.engine.hardware import torch_build

from .fake_nvml import FakeGpu, FakeNvml
from .machine import Machine

if TYPE_CHECKING:
    from .fake_cuda import FakeCuda

_VARIABLE = "SNUGLLM_STAND_IN"
_HERE = Path(__file__).parent


@dataclass
class StandIn(Machine):
    def __post_init__(self) -> None:
        self.cuda: FakeCuda | None = None
        self._patches = ExitStack()

    def environment(self) -> dict[str, str]:
        """For another process to see the same."""
        paths = (_HERE / "site", _HERE.parent, os.environ.get("PYTHONPATH"))
        return {
            _VARIABLE: json.dumps(asdict(self)),
            "PYTHONPATH": os.pathsep.join(map(str, filter(None, paths))),
            "TRITON_INTERPRET": str(int(self.triton == "interpret")),
            "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(len(self.gpus)))),
        }

    @classmethod
    def from_environment(cls) -> Self:
        fields = json.loads(os.environ[_VARIABLE])
        return cls(**fields | {"gpus": [FakeGpu(**gpu) for gpu in fields["gpus"]]})

    @contextmanager
    def installed(self) -> Iterator[Self]:
        """In this process and its children. Triton must have been imported in the mode that is wanted."""
        with self._patches, patch.dict(os.environ, self.environment()):
            self._patches.enter_context(patch.object(sys, "path", [str(_HERE / "site"), *sys.path]))
            self._install_nvml()
            self._install_cuda()
            yield self

    def install_for_good(self) -> None:
        """torch is left unimported until the product imports it."""
        self._install_nvml()
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, *_: object) -> None:
        if name == "snugllm.kernels.gpu" and not self.cuda:
            self._install_cuda()

    def _install_nvml(self) -> None:
        def our_bytes(index: int) -> int:
            return self.cuda.used_bytes(index) if self.cuda else 0

        library = FakeNvml(self.gpus, self.driver_cuda, self.nvml_error, self.has_memory_v2, our_bytes)
        cuda = self.torch_cuda and tuple(self.torch_cuda)
        build = torch_build.TorchBuild("2.11.0" + "+cpu" * (not cuda), bool(cuda), cuda)
        for change in (
            patch.object(pynvml, "nvmlLib", library),
            patch.object(pynvml, "_nvmlGetFunctionPointer_cache", {}),
            patch.object(torch_build, "TorchBuild", lambda *_: build),
        ):
            self._patches.enter_context(change)
        torch_build.torch_build.cache_clear()
        self._patches.callback(torch_build.torch_build.cache_clear)

    def _install_cuda(self) -> None:
        """These import torch, which the doctor must be seen to do without."""
        from .fake_cuda import FakeCuda
        from .fake_triton import launches

        self.cuda = FakeCuda(self)
        self._patches.enter_context(self.cuda.patches())
        self._patches.enter_context(launches(self.cuda))
