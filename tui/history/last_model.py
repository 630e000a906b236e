"""The model that `chat` and `serve` take when none is named."""

import os
from pathlib import Path

from ...engine.home import data_folder, recall, remember


def _path() -> Path:
    return data_folder() / "last-model.json"


def lasting_name(model: str) -> str:
    """A name that finds the model from any working folder."""
    path = os.path.expanduser(model)
    return os.path.abspath(path) if os.path.exists(path) else model


def last_model() -> str | None:
    return last if isinstance(last := recall(_path()).get("model"), str) else None


def remember_model(model: str) -> None:
    remember(_path(), {"model": lasting_name(model)})
