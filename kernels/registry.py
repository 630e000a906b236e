"""Backends by name: ours, and those that other packages offer. Each is imported only when it is opened."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .cpu.layout import CpuLayout
from .cuda.layout import CudaLayout
from .interface import Backend, Resources, Unavailable, first_line
from .layouts import Layout, ReferenceLayout

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

GROUP = "snugllm.backends"
# For each kind of device, the first that supports it is the default.
BUILT_IN: dict[str, Layout] = {"cpu": CpuLayout(), "cuda": CudaLayout(), "reference": ReferenceLayout()}


def _plug_ins() -> dict[str, "EntryPoint"]:
    from importlib.metadata import entry_points  # slow, so only a name that is not ours gets this far

    return {point.name.lower(): point for point in entry_points(group=GROUP)}


def backend_names() -> list[str]:
    return list(dict.fromkeys((*BUILT_IN, *sorted(_plug_ins()))))


def find_layout(name: str) -> Layout:
    if name in BUILT_IN:
        return BUILT_IN[name]
    try:
        layout = _plug_ins()[name].load()()
        if not isinstance(layout, Layout) or not hasattr(layout, "backend_class"):
            raise TypeError("its entry point is not a Layout with a backend_class")
    except Exception as error:
        raise _broken(name, error) from error
    return layout


def open_backend(name: str, resources: Resources) -> Backend[Any]:
    path = find_layout(name).backend_class
    try:
        module, attribute = path.split(":")
        backend_class = getattr(import_module(module), attribute)
    except Exception as error:
        raise _broken(name, error) from error
    backend: Backend[Any] = backend_class(resources)
    return backend


def _broken(name: str, error: Exception) -> Unavailable:
    packages = "torch and Triton" if name in BUILT_IN else "the package that provides it"
    cause = f"The {name} backend could not be imported ({first_line(error)})."
    return Unavailable(cause, f"Reinstall {packages}.")
