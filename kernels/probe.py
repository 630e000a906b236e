"""The doctor's child process: tries what the backends import, and reports each step as it passes."""

import os
import sys
from importlib import import_module

from .child_process import tell
from .interface import Unavailable, first_line


def _cpu() -> None:
    from .cpu.jit.isa import available, chosen

    import_module(".cpu.backend", __package__)
    tell(chosen=chosen().name, best=available()[0].name)


def _torch(device: str = "", uuid: str = "") -> None:
    import torch

    tell(version=str(torch.__version__))
    if device:
        from .gpu import Gpu

        tell(architectures=torch.cuda.get_arch_list())
        Gpu(device, uuid).close()
        tell(runs=True)


def _triton() -> None:
    tell(version=import_module("triton").__version__)


if __name__ == "__main__":
    try:
        {"cpu": _cpu, "torch": _torch, "triton": _triton}[sys.argv[1]](*sys.argv[2:])
    except Unavailable as error:
        tell(cause=error.cause, fix=error.fix)
    except MemoryError:
        tell(error="out of memory", out_of_memory=True)
    except Exception as error:
        tell(error=first_line(error))
    os._exit(0)  # torch is slow to tear down
