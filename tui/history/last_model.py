"""The model that `chat` and `serve` take when none is named."""

from pathlib import Path

from ...engine.home import data_folder, recall, remember
from ...engine.server_notes import lasting_name


def _path() -> Path:
    return data_folder() / "last-model.json"


def last_model() -> str | None:
    return last if isinstance(last := recall(_path()).get("model"), str) else None


def remember_model(model: str) -> None:
    remember(_path(), {"model": lasting_name(model)})
