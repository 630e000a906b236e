"""LM Studio's folders, which are only ever read. A model is in publisher/repository, as on the hub."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ...home import recall
from .gguf_models import GgufModel, models_in

STORE = "LM Studio"


def lm_studio_models() -> Iterator[GgufModel]:
    catalogue = [*_catalogue()]
    for store in dict.fromkeys(_folders()):
        with suppress(OSError, ValueError):
            for folder in sorted(store.glob("[!.]*/[!.]*")):
                repository = folder.relative_to(store).as_posix()
                key = re.sub(r"[-_.]gguf$", "", folder.name.lower())
                for model in models_in(folder, repository, STORE):
                    places = (repository.lower(), f"{repository}/{model.file}".lower())
                    names = (name for name, place in catalogue if place in places)
                    yield replace(model, aliases=(key, *names))


def _homes() -> list[Path]:
    home = Path(os.path.expanduser("~"))
    homes = [home / ".lmstudio", home / ".cache" / "lm-studio"]
    with suppress(OSError, ValueError):
        if pointed := (home / ".lmstudio-home-pointer").read_text().strip():
            homes.insert(0, Path(pointed))
    return homes


def _folders() -> Iterator[Path]:
    if named := os.environ.get("SNUGLLM_LM_STUDIO_MODELS"):
        yield Path(os.path.expanduser(named)).absolute()
        return
    for home in _homes():
        if (moved := recall(home / "settings.json").get("downloadsFolder")) and isinstance(moved, str):
            yield Path(os.path.expanduser(moved))
        yield home / "models"


def _catalogue() -> Iterator[tuple[str, str]]:
    """Names such as qwen/qwen3-8b, each with a repository or a file that it stands for."""
    for home in _homes():
        with suppress(OSError, ValueError):
            for manifest in sorted(home.glob("hub/models/*/*/manifest.json")):
                name = "/".join(manifest.parts[-3:-1]).lower()
                with suppress(AttributeError, KeyError, TypeError):  # a manifest of another shape
                    for dependency in recall(manifest)["dependencies"]:
                        yield from ((name, key.lower()) for key in dependency.get("modelKeys", ()))
