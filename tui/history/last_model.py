"""The model that `chat` and `serve` take when none is named."""

import os
from pathlib import Path

from ...engine.home import data_folder, recall, remember


def _note() -> Path:
    return data_folder() / "last-model.json"


def lasting_name(model: str) -> str:
    """One that finds the model from any working folder."""
    folder = os.path.expanduser(model)
    return os.path.abspath(folder) if os.path.isdir(folder) else model


def last_model() -> str | None:
    return last if isinstance(last := recall(_note()).get("model"), str) else None


def remember_model(model: str) -> None:
    remember(_note(), {"model": lasting_name(model)})
