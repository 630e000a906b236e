"""Where a user's own state lives. Models are not here: they stay in the Hugging Face cache."""

import contextlib
import json
import os
import threading
from pathlib import Path
from typing import Any

import platformdirs


def _folder(name: str, default: Path) -> Path:
    home = os.environ.get("SNUGLLM_HOME")
    return Path(home).expanduser() / name if home else default


def data_folder() -> Path:
    return _folder("data", platformdirs.user_data_path("snugllm", appauthor=False))


def cache_folder() -> Path:
    return _folder("cache", platformdirs.user_cache_path("snugllm", appauthor=False))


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
