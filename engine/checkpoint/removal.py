"""Deleting a model from the Hugging Face cache, and from nowhere else. The hub is never asked."""

import os
import shlex
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from ..errors import BadSetting, Error, ModelNotFound
from .formats.gguf.format import GgufFormat
from .locate import hub_name
from .sources import lm_studio, ollama
from .sources.gguf_models import GgufModel, models_in, named
from .sources.hub_cache import cache_root, cached_ids, repository_folder
from .sources.source import Folder
from .sources.stores import stored_under
from .sources.suggestions import suggest_id

_SEE_LIST = "`llm models` lists what is here."


@dataclass(frozen=True)
class Removal:
    name: str
    folder: Path  # the repository's
    size_bytes: int
    tags: tuple[str, ...]  # of the GGUF models that go
    files: frozenset[Path] = frozenset()  # in its snapshots. If there are none, the whole folder goes
    blobs: frozenset[Path] = frozenset()

    def execute(self) -> None:
        """The hub's client also frees the blobs that its newer versions share among repositories."""
        from huggingface_hub import DeleteCacheStrategy

        for file in self.files:
            file.unlink(missing_ok=True)
        none, repos = frozenset[Path](), frozenset([] if self.files else [self.folder])
        known: dict[str, Any] = {"cache_dir": cache_root(), "expected_freed_size": self.size_bytes}
        known |= {"blobs": self.blobs, "repos": repos, "refs": none, "snapshots": none}
        taken = {each.name for each in fields(DeleteCacheStrategy)}
        DeleteCacheStrategy(**{name: value for name, value in known.items() if name in taken}).execute()
        if left := [path for path in (*self.blobs, *repos) if os.path.lexists(path)]:
            raise Error(f"{left[0]} could not be deleted.", "Check who owns it, and run this again.")


def find_removal(typed: str) -> Removal:
    """`org/repo` is all of a repository, with every revision and any unfinished download."""
    if os.path.exists(os.path.expanduser(typed)):
        found = f"{typed} is a path, and `llm rm` deletes only from the Hugging Face cache."
        raise BadSetting(found, "Delete it yourself, or give a name from `llm models`.")
    name, tag, revision = hub_name(typed.strip())
    if revision not in ("", "main") and not tag:
        raise BadSetting("`llm rm` deletes every revision of a repository.", f"Give {name} alone.")
    stored = stored_under(typed.strip().partition(":")[0]) or stored_under(name)
    others = named(stored, tag) if tag else stored
    # Ollama's name for a model from the hub is its own.
    if own := [
        each
        for each in others
        if each.repository.lower() == typed.strip().partition(":")[0].lower() != name.lower()
    ]:
        raise _belongs_to_another(own)
    twins = sorted(
        (each for each in cached_ids() if each.lower() == name.lower()), key=lambda each: each != name
    )
    if twins and (removal := _in_cache(twins[0], tag)):
        return removal
    if others:
        raise _belongs_to_another(others)
    tags = ", ".join(dict.fromkeys(each.tag for each in _gguf_models(twins[0]))) if twins else ""
    fix = f"Of {name}, it has {tags}." if tags else f"{suggest_id(typed)} {_SEE_LIST}".strip()
    raise ModelNotFound(f"The Hugging Face cache has no {typed}.", fix)


def _in_cache(repository: str, tag: str) -> Removal | None:
    folder, models = repository_folder(repository), _gguf_models(repository)
    if folder.is_symlink():
        raise BadSetting(
            f"{folder} is a link to {folder.resolve()}, outside the cache.", "Delete both yourself."
        )
    chosen = (named(models, tag) or named(models, f"UD-{tag}")) if tag else models
    if tag and not chosen:
        return None
    name = chosen[0].name if tag else repository
    tags = tuple(dict.fromkeys(model.tag for model in chosen))
    files = {file for model in chosen for file in _parts(model)}
    kept = set(_files(folder / "snapshots")) - files
    if not tag or not (kept or any(folder.glob("blobs/*.incomplete"))):
        return Removal(name, folder, _size_bytes(_files(folder)), tags)
    if not all(file.parent.resolve().is_relative_to(folder.resolve()) for file in files):
        raise BadSetting(f"{name} is in a linked folder, outside the cache.", "Delete it yourself.")
    blobs = _blobs(files, folder) - _blobs(kept, folder)
    size_bytes = _size_bytes([*blobs, *(file for file in files if not file.is_symlink())])
    return Removal(name, folder, size_bytes, tags, frozenset(files), frozenset(blobs))


def _gguf_models(repository: str) -> list[GgufModel]:
    """Of every revision, whole or not."""
    snapshots = sorted(repository_folder(repository).glob("snapshots/*"))
    return [model for snapshot in snapshots for model in models_in(snapshot, repository)]


def _parts(model: GgufModel) -> Iterator[Path]:
    assert isinstance(model.source, Folder)
    paths = (model.source.path / file for file in GgufFormat(model.file).weight_files(model.source))
    return filter(os.path.lexists, paths)


def _files(folder: Path) -> Iterator[Path]:
    return (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)


def _blobs(files: Iterable[Path], folder: Path) -> set[Path]:
    """The repository's own, that these link to. A link to anywhere else is not followed."""
    targets = (Path(os.path.normpath(file.parent / file.readlink())) for file in files if file.is_symlink())
    return {target for target in targets if target.parent == Path(os.path.normpath(folder / "blobs"))}


def _size_bytes(files: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in {file.resolve() for file in files} if path.is_file())


def _belongs_to_another(models: list[GgufModel]) -> BadSetting:
    model = (named(models, "latest") or models)[0]
    found = f"{model.name} is {model.store}'s, and `llm rm` deletes only from the Hugging Face cache."
    if model.store == ollama.STORE:
        return BadSetting(found, f"Run `ollama rm {shlex.quote(model.name)}`.")
    command = shlex.join(["rm", *map(str, _parts(model))])
    lead = "Delete it under My Models in LM Studio, or run" if model.store == lm_studio.STORE else "Run"
    return BadSetting(found, f"{lead} `{command}`.")
