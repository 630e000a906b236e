"""From a name or a path to a GGUF checkpoint. What is on this machine comes before the hub."""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from ..errors import BadCheckpoint, BadSetting, HubFailure, ModelNotFound
from ..events import Notice
from ..home import note_path, recall, remember
from .checkpoint import Checkpoint, read_config_and_headers
from .formats.gguf.format import GgufFormat
from .formats.gguf.header import DOWNLOAD_AGAIN
from .formats.selection import FORMATS, AskedFormats
from .sources.gguf_models import (
    GgufModel,
    Quantisations,
    are_one_model,
    gguf_models,
    named,
    resembling,
    typical,
)
from .sources.ollama import Blobs, OllamaModel, pulling_hint, replacing_hint
from .sources.source import Folder, Source
from .sources.stores import cached_gguf, stored_under
from .sources.suggestions import suggest_id

if TYPE_CHECKING:
    from .sources.hub import Repository

_MOST_LISTED = 40


def open_file(name: str, path: Path) -> Checkpoint:
    weights = GgufFormat(path.name)
    parts = frozenset(weights.weight_files(Folder(path.parent)))
    return read_config_and_headers(name, Folder(path.parent.absolute(), parts), AskedFormats(weights=weights))


def open_listed(model: GgufModel) -> Checkpoint:
    if isinstance(model, OllamaModel):
        return _open_ollamas(model)
    return read_config_and_headers(model.name, model.source, AskedFormats(weights=GgufFormat(model.file)))


def _open_ollamas(model: OllamaModel) -> Checkpoint:
    contents = model.contents()
    path = contents.weights()
    blobs = Blobs(path.parent, frozenset([path.name]), model=model.name)
    try:
        checkpoint = read_config_and_headers(model.name, blobs, AskedFormats(weights=GgufFormat(path.name)))
    except BadCheckpoint as error:
        fix = replacing_hint(model.name) if error.fix == DOWNLOAD_AGAIN else error.fix
        raise BadCheckpoint(error.message, fix) from None
    return replace(
        checkpoint,
        sampling=contents.sampling(),
        notices=tuple(contents.notices()),
        projector_path=contents.projector(),
    )


def open_folder(typed: str, models: Sequence[GgufModel], tag: str = "") -> Checkpoint:
    models = [replace(model, name=os.path.join(typed, model.file)) for model in models]
    if tag:
        return open_listed(_tagged(typed, models, tag))
    if not are_one_model(models):
        names = _listing(model.name for model in models)
        raise BadSetting(f"{typed} holds several GGUF models.", f"It has {names}. Give one.")
    return _any_of(typed, models) if models[1:] else open_listed(models[0])


def open_stored(name: str, tag: str) -> Checkpoint:
    """By a name that only Ollama or LM Studio would know."""
    if not (models := stored_under(name)):
        typed = f"{name}:{tag}"
        fix = f"{suggest_id(typed)} {pulling_hint(typed)} For the hub, give owner/name:QUANT."
        found = f"There is no file {typed}, and neither Ollama nor LM Studio has such a model here."
        raise ModelNotFound(found, fix.strip())
    if tag or all(isinstance(model, OllamaModel) for model in models):
        return open_listed(_tagged(name, _distinct(models), tag or "latest"))
    return _by_default(models) or _any_of(name, models)


def stored_file(typed: str) -> GgufModel | None:
    """LM Studio also calls a model publisher/repository/file.gguf."""
    parts = typed.split("/", 2)
    return next(iter(named(stored_under("/".join(parts[:2])), parts[2])), None) if parts[2:] else None


@dataclass(frozen=True)
class HubGguf:
    """The GGUF models of one repository, wherever they are."""

    repository: str
    revision: str
    in_name: bool  # no setting holds the revision, so the name must
    typed: str  # as Ollama would list it, if it came from the hub: with hf.co/

    def tagged(self, tag: str) -> Checkpoint:
        is_default = tag.lower() == "latest" and self.typed.startswith("hf.co/")  # as Ollama lists it
        if is_default and (default := self.downloaded() or self.listed()):
            return default
        known = recall(self._note).get("tags")
        is_inexact = isinstance(known, list) and tag.upper() not in known
        if found := (resembling if is_inexact else named)(self._here, tag):
            return open_listed(_tagged(self.repository, found, tag))
        try:
            models = self._merged(self._listed())
        except (HubFailure, ModelNotFound) as error:
            if not (models := resembling(self._here, tag)):
                tags = ", ".join(model.tag for model in self._here)
                fix = f"{error.fix} This machine has {tags}." if tags else error.fix
                raise type(error)(error.message, fix) from None
        return open_listed(_tagged(self.repository, models, tag))

    @property
    def is_all_gguf(self) -> bool:
        """As far as is known without the hub. If it also has safetensors, its id alone means those."""
        return bool(recall(self._note).get("all_gguf", "gguf" in self.repository.lower()))

    def downloaded(self) -> Checkpoint | None:
        if not self._here:
            return None
        return _by_default(self._here) or _any_of(self.repository, self._here, self._every)

    def listed(self, repository: "Repository | None" = None) -> Checkpoint | None:
        if not (models := self._listed(repository)):
            return None
        models = self._merged(models)
        return _any_of(self.repository, self._here or models, lambda: models)

    def stored_notices(self) -> tuple[Notice, ...]:
        """For a name that means safetensors on the hub, and a GGUF model in another program's folder."""
        if not (stored := [model for model in self._here if model.store]):
            return ()
        model = typical(stored)
        found = f"{self.repository} means the hub's safetensors, but {model.store} has a model of that name."
        return (Notice("stored_model", "info", found, f"To run that with no download, give {model.name}."),)

    @property
    def _note(self) -> Path:
        return note_path("repositories", self.repository.lower(), self.revision)

    @cached_property
    def _here(self) -> list[GgufModel]:
        cached = [*map(self._named, cached_gguf(self.repository, self.revision))]
        stored = stored_under(self.typed) if self.revision == "main" else []
        # Ollama's name for a model from the hub is its own, and brings its parameters.
        own = [model for model in stored if model.repository.lower().startswith("hf.co/")]
        return _distinct([*(own if self.typed.startswith("hf.co/") else []), *cached, *stored])

    def _listed(self, repository: "Repository | None" = None) -> list[GgufModel]:
        from .sources.hub import Repository

        remote = repository or Repository(self.repository, self.revision)
        models = [*map(self._named, gguf_models(self.repository, remote, remote.sizes))]
        if models:
            tags = [model.tag.upper() for model in models]
            remember(self._note, {"all_gguf": not has_safetensors(remote), "tags": tags})
        return models

    def _every(self) -> list[GgufModel]:
        with suppress(HubFailure, ModelNotFound):
            return self._merged(self._listed())
        return self._here

    def _merged(self, listed: list[GgufModel]) -> list[GgufModel]:
        files = {model.file for model in self._here}
        return _distinct([*self._here, *(model for model in listed if model.file not in files)])

    def _named(self, model: GgufModel) -> GgufModel:
        if not self.in_name or self.revision == "main":
            return model
        place = f"{self.repository}/blob/{quote(self.revision, safe='')}/{quote(model.file)}"
        return replace(model, name=f"https://huggingface.co/{place}")


def has_safetensors(source: Source) -> bool:
    return any(each.weight_files(source) for each in FORMATS)


def _by_default(models: Sequence[GgufModel]) -> Checkpoint | None:
    """To Ollama, a name without a tag means `latest`."""
    latest = [model for model in named(models, "latest") if isinstance(model, OllamaModel)]
    return open_listed(latest[0]) if latest else None


def _any_of(
    name: str, models: Sequence[GgufModel], every: Callable[[], Sequence[GgufModel]] | None = None
) -> Checkpoint:
    """A typical one, until the planner chooses."""
    checkpoint = open_listed(typical([model for model in models if model.whole] or models))
    return replace(checkpoint, quantisations=Quantisations(name, models, every or (lambda: models)))


def _distinct(models: Sequence[GgufModel]) -> list[GgufModel]:
    """The first with each tag."""
    first: dict[str, GgufModel] = {}
    for model in models:
        first.setdefault(model.tag.lower(), model)
    return [*first.values()]


def _tagged(name: str, models: Sequence[GgufModel], tag: str) -> GgufModel:
    if not models:
        raise ModelNotFound(
            f"{name} has no GGUF model.", f"Give {name} alone, or a repository of GGUF files."
        )
    if not (found := resembling(models, tag)):
        is_ollamas = any(isinstance(model, OllamaModel) for model in models)
        pull = f" Or run `ollama pull {name}:{tag}`." * is_ollamas
        raise ModelNotFound(f"{name} has no {tag}.", _choose_a_tag(name, models) + pull)
    if found[1:]:
        raise BadSetting(f"{name} has {len(found)} models that are {tag}.", _choose_a_tag(name, found))
    return found[0]


def _choose_a_tag(name: str, models: Sequence[GgufModel]) -> str:
    return f"It has {_listing(model.tag for model in models)}. Give one, as in {name}:{typical(models).tag}."


def _listing(every: Iterable[str]) -> str:
    names = [*every]
    return ", ".join(names[:_MOST_LISTED]) + ", ..." * (len(names) > _MOST_LISTED)
