"""The Hugging Face cache, read directly, so that a cached model needs neither the network nor its client."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

from .source import Folder


def cache_root() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)


def repository_folder(repository: str) -> Path:
    return cache_root() / f"models--{repository.replace('/', '--')}"


def cached_ids() -> list[str]:
    names = (path.name.removeprefix("models--") for path in cache_root().glob("models--*"))
    return sorted(name.replace("--", "/") for name in names)


def cached_snapshot(repository: str, revision: str) -> Folder | None:
    folder = repository_folder(repository)
    try:
        commit = (folder / "refs" / revision).read_text().strip()
    except (OSError, ValueError):
        commit = revision
    snapshot = folder / "snapshots" / commit
    return Folder(snapshot) if commit and snapshot.is_dir() else None


def _absence_marks(snapshot: Folder) -> Path:
    """Where the hub's client notes the files that a commit turned out not to have."""
    return snapshot.path.parent.parent / ".no_exist" / snapshot.path.name


def known_absent(snapshot: Folder) -> set[str]:
    return {mark.name for mark in _absence_marks(snapshot).glob("*")}


def mark_absent(snapshot: Folder, files: Iterable[str]) -> None:
    with contextlib.suppress(OSError):
        for file in files:
            _absence_marks(snapshot).mkdir(parents=True, exist_ok=True)
            (_absence_marks(snapshot) / file).touch()
