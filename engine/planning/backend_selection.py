"""Which device, backend and type the settings come to on this machine, and what was passed over."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec

from ...kernels.interface import Unavailable
from ...kernels.layouts import Layout
from ...kernels.registry import backend_names, find_layout
from ..errors import BadSetting, Unsupported
from ..events import Notice
from ..hardware.device import Device, find_host, gpu_device, plug_in_device, without_desktop
from ..hardware.gpu_catalog import MOST_GPUS
from ..hardware.nvml import GpuInfo, Survey, survey, unusable
from ..hardware.torch_build import torch_build
from ..installation import package_fix
from ..models.model import Model
from ..settings import Settings, gpu_count, gpu_indices

REFERENCE_COST = (
    "Plain torch takes the place of the tuned kernels and of CUDA graphs, at a fraction of the speed."
)


@dataclass(frozen=True)
class BackendChoice:
    device: Device
    backend: str
    notices: tuple[Notice, ...] = ()
    more_gpus: tuple[Device, ...] = ()  # those asked for, or else all that could help
    host: Device | None = None  # if the decoder can be split


def oldest(gpus: Sequence[Device]) -> Device:
    return min(gpus, key=lambda gpu: gpu.capability or (8, 0))


def layout_of(backend: str) -> Layout:
    try:
        return find_layout(backend)
    except Unavailable as failure:
        raise BadSetting(failure.cause, failure.fix) from None


def choose(settings: Settings, elsewhere: Sequence[Device] = (), *, splits: bool = True) -> BackendChoice:
    choice = _on_other_machine(settings, elsewhere) if elsewhere else _on_this_machine(settings)
    if not splits:
        choice = replace(choice, more_gpus=(), host=None)
    asked, count = gpu_count(settings) or 1, 1 + len(choice.more_gpus)
    if asked > count:
        found = "no GPU" if choice.device.kind == "cpu" else f"only {count}"
        fewer = f"{asked} GPUs were asked for, but {found} can be used for this model."
        return replace(choice, notices=(*choice.notices, Notice("too_few_gpus", "warning", fewer)))
    if (settings.tensor_parallel_size or 1) > 1:
        by_layers = (
            f"The model is split over {count} GPUs by layers, not by tensors: that adds room, not speed."
        )
        return replace(choice, notices=(*choice.notices, Notice("split_by_layers", "info", by_layers)))
    return choice


def _on_this_machine(settings: Settings) -> BackendChoice:
    kind, _, number = settings.device.partition(":")
    kinds = ("cuda", "cpu") if settings.backend == "auto" else layout_of(settings.backend).devices
    if kind == "auto":  # whatever else a backend can use, it prefers to the CPU
        kind, may_fall_back = min(kinds, key=lambda kind: kind == "cpu"), "cpu" in kinds
    elif settings.backend == "auto" or kind in kinds:
        may_fall_back = False
    else:
        raise BadSetting(
            f"The {settings.backend} backend runs on {' and '.join(kinds)}, not on {kind}.",
            "Leave --backend or --device unset.",
        )
    if kind == "cpu":
        return on_host(settings)
    try:
        return _on_gpus(settings) if kind == "cuda" else _on_other(settings, kind, int(number or 0))
    except _NoDevice as absence:
        if may_fall_back:
            host, moved = on_host(settings), budget_moves(settings)
            passed_over = (
                replace(n, message=n.message + moved * (n.severity == "warning")) for n in absence.notices
            )
            return replace(host, notices=(*passed_over, *host.notices))
        cause = absence.notices[0] if absence.notices else absence.otherwise
        raise Unsupported(cause.message, cause.fix) from None


def budget_moves(settings: Settings) -> str:
    """What to add when a GPU is given up for the CPU."""
    is_set = settings.gpu_memory_utilization or settings.memory_limit
    return " The budget that you set now applies to RAM." if is_set else ""


class _NoDevice(Exception):
    def __init__(self, notices: tuple[Notice, ...], message: str, fix: str) -> None:
        self.notices, self.otherwise = notices, unusable(message, fix)


def on_host(settings: Settings, absent: Device | None = None) -> BackendChoice:
    backend = "cpu" if settings.backend == "auto" else settings.backend
    layout = layout_of(backend)
    unused = Notice("unused_option", "info", "--enforce-eager has no effect on the CPU.")
    host = absent or find_host(settings.threads, needs_torch=layout.needs_torch)
    return BackendChoice(host, backend, (unused,) * (settings.enforce_eager and not layout.captures))


def _on_other(settings: Settings, kind: str, index: int) -> BackendChoice:
    names = backend_names() if settings.backend == "auto" else [settings.backend]
    broken: BadSetting | None = None
    for name in names:
        try:
            layout = layout_of(name)
        except BadSetting as error:  # it matters only if no other has the device
            broken = error
            continue
        if kind in layout.devices:
            if memory := layout.find_device(kind, index):
                return BackendChoice(plug_in_device(kind, index, memory), name)
            raise _NoDevice((), f"The {name} backend finds no {kind}:{index}.", "Choose another --device.")
    fix = "Choose from auto, cpu, cuda and cuda:N, or install the plug-in for that device."
    raise broken or BadSetting(f"--device is {kind!r}, which no backend knows.", fix)


def _on_gpus(settings: Settings) -> BackendChoice:
    found, indices = survey(), gpu_indices(settings)
    by_index = {gpu.index: gpu for gpu in found.gpus}
    if found.gpus and (missing := [index for index in indices if index not in by_index]):
        listed = ", ".join(f"cuda:{gpu.index} ({gpu.name})" for gpu in found.gpus)
        raise BadSetting(f"There is no cuda:{missing[0]}.", f"Choose from {listed}.")
    gpus = [by_index[index] for index in indices] if found.gpus and indices else found.gpus
    obstacles = {gpu: obstacle(gpu, found) for gpu in gpus}
    notices = tuple(dict.fromkeys((*filter(None, obstacles.values()), *found.notices)))
    devices = [gpu_device(gpu, found) for gpu in gpus if not obstacles[gpu]]
    if len(devices) < max(1, len(indices)):
        fix = "Check that `nvidia-smi` lists it, or leave --device and --backend unset."
        raise _NoDevice(notices, "No NVIDIA GPU was found.", fix)
    host = find_host(settings.threads, needs_torch=True)
    return _with_backend(settings, _ranked(settings, devices), host, () if indices else notices)


def _on_other_machine(settings: Settings, devices: Sequence[Device]) -> BackendChoice:
    gpus, host = [d for d in devices if d.kind != "cpu"], next((d for d in devices if d.kind == "cpu"), None)
    kind, place = ("cuda", "GPU") if gpus else ("cpu", "CPU")
    runs_on = (kind,) if settings.backend == "auto" else layout_of(settings.backend).devices
    if settings.device.partition(":")[0] not in ("auto", kind) or kind not in runs_on:
        raise BadSetting(f"The plan is for another machine's {place}.", "Leave --device and --backend unset.")
    if not gpus:
        return on_host(settings, host)
    first, indices = gpus[0], gpu_indices(settings)
    if (
        not gpus[1:] and (count := min(MOST_GPUS, gpu_count(settings) or 1)) > 1
    ):  # one name stands for them all
        idle = without_desktop(first)
        labels = enumerate(indices or range(count))
        gpus = [replace(idle if at else first, index=n, limited_by=f"cuda:{n}") for at, n in labels]
    elif gpus[1:] and indices:
        if max(indices) >= len(gpus):
            raise BadSetting(f"There is no cuda:{max(indices)}.", f"The list has only {len(gpus)} GPUs.")
        gpus = [gpus[index] for index in indices]
    if first.free_bytes < first.total_bytes:
        assumed = f"This assumes that the {first.name} drives a display, which takes 1 GiB."
        notice = Notice("other_machine", "info", assumed, "If it does not, add --no-display.")
    else:
        state = "that the GPU is idle" if first.capability else "an idle GPU, RTX 30 or later"
        notice = Notice("other_machine", "info", f"This assumes {state}. A desktop takes about 1 GiB.")
    host = host or find_host(settings.threads, needs_torch=True)
    return _with_backend(settings, _ranked(settings, gpus), host, (notice,))


def _ranked(settings: Settings, gpus: list[Device]) -> list[Device]:
    """The GPUs to use, in their order. If no number was asked for, the first and those that could join it."""
    if gpu_indices(settings):
        return gpus
    first, *others = sorted(
        gpus,
        key=lambda gpu: (bool(why_no_triton(gpu)), -(gpu.total_bytes if gpu.absent else gpu.spare_bytes)),
    )
    if count := gpu_count(settings):
        return sorted([first, *others][:count], key=lambda gpu: gpu.index or 0)
    return [first, *(gpu for gpu in others if bool(why_no_triton(gpu)) <= bool(why_no_triton(first)))]


def _with_backend(
    settings: Settings, gpus: list[Device], host: Device, notices: tuple[Notice, ...]
) -> BackendChoice:
    device = gpus[0]
    if settings.threads and host.can_pin and not (settings.offload or settings.cpu_offload_gb):
        notices += (Notice("unused_option", "info", f"--threads has no effect on {device.label}."),)
    splits = settings.backend in ("auto", "cuda", "reference") and not device.unified
    others = (tuple(gpus[1:]), host) if splits else ((), None)
    lack = why_no_triton(oldest(gpus)) if settings.backend in ("auto", "cuda") else None
    if lack and settings.backend == "cuda":
        raise Unsupported(lack.message, f"{lack.fix} Or use --backend reference.".strip())
    if lack:
        slower = replace(lack, message=f"{lack.message} {REFERENCE_COST}")
        return BackendChoice(device, "reference", (*notices, slower), *others)
    return BackendChoice(device, "cuda" if settings.backend == "auto" else settings.backend, notices, *others)


def obstacle(gpu: GpuInfo, found: Survey) -> Notice | None:
    """Why the installed torch cannot use the GPU. What this misses, the first start finds."""
    build, newest = torch_build(), "{}.{}".format(*found.driver_cuda)
    reinstall = package_fix(
        "Replace it with a build of torch for CUDA {}; pytorch.org/get-started has the command.",
        "Install snugllm as a Python package, with a build of torch for CUDA {}.",
    )
    if build.cuda is None:
        cause = f"The {gpu.name} cannot be used: torch {build.version} was built without CUDA."
        fix = package_fix(reinstall.format(f"{newest} or older"), "This file is for CPUs: use the CUDA one.")
        return unusable(cause, fix)
    if build.cuda[0] > found.driver_cuda[0]:
        cause = (
            f"The {gpu.name} cannot be used: torch {build.version} needs a driver for CUDA {build.cuda[0]}, "
            f"and driver {found.driver} knows only {newest}."
        )
        fix = f"Update the driver, or install a build of torch for CUDA {newest} or older."
        return unusable(cause, package_fix(fix, "Update the driver."))
    too_old = gpu.capability < (7, 5) and build.cuda >= (12, 8)
    if too_old or (gpu.capability >= (10, 0) and build.cuda < (12, 8)):
        capability = "{}.{}".format(*gpu.capability)
        cause = f"torch {build.version} has no code for the {gpu.name} (compute capability {capability})."
        return unusable(cause, reinstall.format("12.6" if too_old else "12.8 or newer"))
    return None


def why_no_triton(device: Device) -> Notice | None:
    if device.capability and device.capability < (7, 0):
        return Notice("slow_back_end", "warning", f"The {device.name} is too old for Triton.")
    if not device.absent and not find_spec("triton"):
        fix = "Run `pip install triton`." if sys.platform == "linux" else "It needs Linux or WSL2."
        return Notice("slow_back_end", "warning", "Triton is not installed.", fix)
    return None


def usable_dtypes(device: Device, layout: Layout) -> tuple[str, ...]:
    before_ampere = device.capability is not None and device.capability < (8, 0)
    return tuple(dtype for dtype in layout.dtypes if not (before_ampere and dtype == "bfloat16"))


def nearest_dtype(wanted: str, usable: tuple[str, ...]) -> str:
    return next(dtype for dtype in (wanted, "bfloat16", "float16", "float32") if dtype in usable)


def automatic_dtype(model: Model, device: Device, layout: Layout) -> str:
    """As stored, or the nearest that works."""
    usable = usable_dtypes(device, layout)
    safe = tuple(dtype for dtype in usable if not overflows(dtype, model, device, layout))
    return nearest_dtype(_preferred_dtype(model, device), safe or usable)


def _preferred_dtype(model: Model, device: Device) -> str:
    """Most encoders are stored in float32, which would leave a GPU's tensor cores idle."""
    narrows = model.spec.encoder and model.stored_dtype == "float32" and device.kind == "cuda"
    return "float16" if narrows else model.stored_dtype


def overflows(dtype: str, model: Model, device: Device, layout: Layout) -> bool:
    return model.spec.overflows_float16 and layout.activation_dtype(dtype, device.kind) == "float16"


def checked_types(
    settings: Settings, choice: BackendChoice, model: Model, formats: set[str]
) -> BackendChoice:
    """Refuses a type that was set and cannot run, and notes one that was not set and must change."""
    layout = layout_of(choice.backend)
    if missing := sorted(formats.difference(layout.formats)):
        raise Unsupported(
            f"The {choice.backend} backend reads {' and '.join(layout.formats)} weights, not {missing[0]}.",
            "Choose another --backend or model.",
        )
    device = oldest((choice.device, *choice.more_gpus)) if gpu_count(settings) else choice.device
    usable = usable_dtypes(device, layout)

    def lacks(dtype: str) -> str:
        owner = device.name if dtype in layout.dtypes else f"{choice.backend} backend"
        return f"The {owner} has no {dtype}"

    for name, dtype in (("--dtype", settings.dtype), ("--kv-cache-dtype", settings.kv_cache_dtype)):
        if dtype not in ("auto", *usable) and not (dtype == "fp8" and layout.fp8_cache):
            raise BadSetting(f"{lacks(dtype)}.", f"Use {name} {nearest_dtype(dtype, usable)}.")
    stored, dtype = _preferred_dtype(model, device), automatic_dtype(model, device, layout)
    overflow = f"The activations of {model.spec.architecture} overflow float16"
    if settings.dtype != "auto" and overflows(settings.dtype, model, choice.device, layout):
        fix = f"Use --dtype {dtype}."
        notice = Notice("dtype_unsafe", "warning", f"{overflow}, so replies may fail.", fix)
    elif settings.dtype == "auto" and dtype != stored:
        fix = "If a reply fails with values that are not numbers, use --dtype float32." * (dtype == "float16")
        cause = overflow if stored in usable else lacks(stored)
        notice = Notice("dtype_changed", "info", f"{cause}, so the model runs in {dtype}.", fix)
    else:
        return choice
    return replace(choice, notices=(*choice.notices, notice))
