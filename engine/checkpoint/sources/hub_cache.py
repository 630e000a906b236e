"""The Hugging Face cache, read directly, so that a cached model needs neither the network nor its client."""

import contextlib
import os
import uuid
from collections.abc import Iterable
from pathlib import Path

from .source import Folder


def cache_root() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)


def repository_folder(repository: str, root: Path | None = None) -> Path:
    return (root or cache_root()) / f"models--{repository.replace('/', '--')}"


def cached_ids(root: Path | None = None) -> list[str]:
    names = (path.name.removeprefix("models--") for path in (root or cache_root()).glob("models--*"))
    return sorted(name.replace("--", "/") for name in names)


def cached_snapshot(repository: str, revision: str, root: Path | None = None) -> Folder | None:
    folder = repository_folder(repository, root)
    try:
        commit = (folder / "refs" / revision).read_text().strip()
    except (OSError, ValueError):
        commit = revision
    snapshot = folder / "snapshots" / commit
    return Folder(snapshot) if commit and os.path.isdir(snapshot) else None


def point_ref(repository: str, revision: str, commit: str) -> None:
    """The hub's client does this itself only when it is asked for the revision, not for the commit."""
    snapshot = cached_snapshot(repository, revision)
    if revision != commit and not (snapshot and snapshot.path.name == commit):
        ref = repository_folder(repository) / "refs" / revision
        ref.parent.mkdir(parents=True, exist_ok=True)
        whole = ref.with_name(f"{ref.name}.{uuid.uuid4().hex}.tmp")  # another start may be reading it
        whole.write_text(commit)
        whole.replace(ref)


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


def origin_of(snapshot: Path) -> tuple[str, str] | None:
    """The repository and the commit, if this folder is a snapshot in the cache."""
    repository = snapshot.parent.parent.name.removeprefix("models--").replace("--", "/")
    is_cached = snapshot.parent == repository_folder(repository) / "snapshots"
    return (repository, snapshot.name) if is_cached else None
