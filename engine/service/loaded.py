"""What every loaded model has, whatever its task."""

from collections.abc import Mapping
from typing import Protocol

from ..models.model import Model
from ..planning.plan import Plan
from .memory import MemoryUse


class LoadedModel(Protocol):
    model: Model
    plan: Plan
    memory: Mapping[str, MemoryUse]  # by device

    def check_ready(self) -> object:
        """Raises `NotReady` if it has been closed, or has failed."""

    def close(self) -> None:
        """Ends any request under way with an error, and gives the memory back."""
