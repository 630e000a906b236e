"""Plan a language model's memory, then run it within that.

The public API is the names exported here and `ray_serve.build`, as docs/reference/python.md describes them.
Everything else is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .engine.api import Engine, create_app, plan
    from .engine.errors import Error
    from .engine.events import Delta
    from .engine.planning.plan import Plan
    from .engine.sampling import Sampling
    from .engine.settings import Settings

__all__ = ["Delta", "Engine", "Error", "Plan", "Sampling", "Settings", "create_app", "plan"]

_HOMES = {
    "Delta": "events",
    "Engine": "api",
    "Error": "errors",
    "Plan": "planning.plan",
    "Sampling": "sampling",
    "Settings": "settings",
    "create_app": "api",
    "plan": "api",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".engine.{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return __all__
