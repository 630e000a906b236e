"""Where a user's own state lives. Models are not here: they stay in the Hugging Face cache."""

import contextlib
import hashlib
import json
import os
import threading
from pathlib import Path
from typing import Any


def _folder(name: str) -> Path:
    if home := os.environ.get("SNUGLLM_HOME"):
        return Path(home).expanduser() / name
    import platformdirs  # not before: the GPU check runs from a checkout, without it

    find = platformdirs.user_data_path if name == "data" else platformdirs.user_cache_path
    return find("snugllm", appauthor=False)


def data_folder() -> Path:
    return _folder("data")


def cache_folder() -> Path:
    return _folder("cache")


def experts_folder() -> Path:
    """For the experts of a model that is offloaded to disk."""
    return cache_folder() / "experts"


def note_path(topic: str, *identity: object) -> Path:
    """For something that holds only as long as all of `identity` does."""
    return cache_folder() / topic / f"{hashlib.sha256(repr(identity).encode()).hexdigest()[:24]}.json"


def recall(path: Path) -> dict[str, Any]:
    """A note left by `remember`. Notes are conveniences, so a missing or damaged one is just empty."""
    try:
        note = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return note if isinstance(note, dict) else {}


def remember(path: Path, note: dict[str, Any]) -> None:
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}-{threading.get_ident()}.partial")
        partial.write_text(json.dumps(note))
        partial.replace(path)
