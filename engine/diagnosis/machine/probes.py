"""Checks that run in subprocesses, where importing torch or Triton can do no harm (`kernels/probe.py`)."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

from ....kernels.child_process import Outcome
from ...errors import Error
from ...hardware.device import Device, find_host
from ...hardware.torch_build import torch_build
from ...installation import package_fix, reinstall
from .checks import Check
from .gpus import Gpus
from .hub_access import hub_checks

_MODULE = "snugllm.kernels.probe"
_MOST_SECONDS = 45  # a CUDA build of torch is gigabytes, perhaps on a cold disk
_HUB_SECONDS = 15


@dataclass(frozen=True)
class Probe:
    topic: str
    command: tuple[str, ...]  # a module and its arguments
    most_seconds: float
    read: Callable[[Outcome], Iterable[Check]]


def kernels() -> Probe:
    return Probe("Kernels", (_MODULE, "cpu"), _MOST_SECONDS, _kernel_checks)


def hub() -> Probe:
    return Probe("Hub", (hub_checks.__module__,), _HUB_SECONDS, hub_checks)


def triton(gpus: Gpus) -> Probe | None:
    return Probe("Triton", (_MODULE, "triton"), _MOST_SECONDS, _triton_checks) if gpus.use_triton else None


def torch(gpus: Gpus) -> Probe:
    device = gpus.chosen
    command = (_MODULE, "torch", *((device.label, device.uuid) if device else ()))
    return Probe("torch", command, _MOST_SECONDS, partial(_torch_checks, gpus))


def _failure(outcome: Outcome) -> str:
    return f"failed ({outcome.facts['error']})" if "error" in outcome.facts else outcome.failure


def _kernel_checks(outcome: Outcome) -> Iterator[Check]:
    match outcome.facts:
        case {"chosen": chosen, "best": best} if chosen != best:
            cause = f"Built for {chosen}, though this CPU has {best}."
            yield Check("cpu_kernels", "Kernels", "info", cause, "Unset SNUGLLM_CPU_ISA for full speed.")
        case {"chosen": "sse2" | "generic"}:
            fix = "In a virtual machine, set the CPU's type to `host`."
            yield Check("slow_cpu", "Kernels", "warning", "This CPU has no AVX2 or NEON, so it is slow.", fix)
        case {"chosen": chosen}:
            yield Check("cpu_kernels", "Kernels", "ok", f"Built for this CPU's {chosen}")
        case {"cause": cause, "fix": fix}:
            yield Check("kernels_broken", "Kernels", "error", cause, fix)
        case _:
            cause = f"Importing the CPU kernels {_failure(outcome)}."
            yield Check("kernels_broken", "Kernels", "error", cause, reinstall("llvmlite numpy"))


def _triton_checks(outcome: Outcome) -> Iterator[Check]:
    if version := outcome.facts.get("version"):
        yield Check("triton", "Triton", "ok", version)
    else:
        cause = f"Importing it {_failure(outcome)}, so the GPU runs slowly."
        yield Check("triton_broken", "Triton", "warning", cause, reinstall("triton"))


def _torch_checks(gpus: Gpus, outcome: Outcome) -> Iterator[Check]:
    facts, device = outcome.facts, gpus.chosen
    try:
        build = torch_build()
    except Error as error:
        yield _no_torch(gpus, error.message, error.fix)
        return
    if "version" not in facts:
        fix = reinstall("torch")
        if (limit := find_host(needs_torch=True).limited_by).startswith("ulimit"):
            fix = f"Its libraries need gigabytes of address space, so first lift `{limit}`. {fix}"
        yield _no_torch(gpus, f"Importing torch {_failure(outcome)}.", fix)
        return
    built = f"{facts['version']}, " + ("for CUDA {}.{}".format(*build.cuda) if build.cuda else "without CUDA")
    architectures = facts.get("architectures") or []
    lacking = [gpu for gpu in gpus.usable if architectures and not has_code(architectures, gpu)]
    yield from (_no_code(gpu, architectures) for gpu in lacking)
    if not device:
        yield Check("torch", "torch", "ok", built)
    elif facts.get("runs"):
        yield Check("torch", "torch", "ok", f"{built}, runs on {device.label}")
    elif device not in lacking:
        yield _no_start(device, outcome)


def _no_torch(gpus: Gpus, cause: str, fix: str) -> Check:
    if gpus.present:
        return Check("torch_broken", "torch", "error", f"{cause} The GPU needs it.", fix)
    return Check("torch_broken", "torch", "warning", f"{cause} Only native models can run.", fix)


def has_code(architectures: list[str], gpu: Device) -> bool:
    """`sm_86` runs on 8.6 to 8.9, and `sm_90a` only on 9.0. `compute_86` runs on any later GPU."""
    capability = gpu.capability or (0, 0)
    for kind, major, minor, suffix in re.findall(r"(sm|compute)_(\d+)(\d)([af]?)", " ".join(architectures)):
        built = int(major), int(minor)
        covers_major = capability[0] == built[0] or (kind == "compute" and not suffix)
        if capability == built or (capability > built and suffix != "a" and covers_major):
            return True
    return False


def _no_code(gpu: Device, architectures: list[str]) -> Check:
    needed = "sm_{}{}".format(*gpu.capability or "??")
    cause = f"It has no code for the {gpu.name} ({needed}), only {' '.join(architectures)}."
    fix = package_fix(f"Install a build of torch with {needed}; pytorch.org/get-started has the command.")
    return Check("torch_architecture", "torch", "error", cause, fix)


def _no_start(device: Device, outcome: Outcome) -> Check:
    facts = outcome.facts
    if facts.get("out_of_memory"):
        fix = "Stop what holds the GPU, and lift any `ulimit -v`."
        return Check("gpu_full", "torch", "warning", f"It found no room to start on {device.label}.", fix)
    cause = facts.get("cause", f"Starting it on {device.label} {_failure(outcome)}.")
    return Check("cuda_broken", "torch", "error", cause, facts.get("fix", "See what `nvidia-smi` says."))
