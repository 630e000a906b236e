"""Back ends by name. Each is imported only when it is asked for."""

from importlib import import_module
from typing import Any

from .interface import Backend, Resources
from .layouts import LAYOUTS


def open_backend(name: str, resources: Resources) -> Backend[Any]:
    module, attribute = LAYOUTS[name].backend_class.split(":")
    backend: Backend[Any] = getattr(import_module(module, __package__), attribute)(resources)
    return backend
