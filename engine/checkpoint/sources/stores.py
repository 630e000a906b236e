"""The GGUF models on this machine: in the Hugging Face cache, Ollama, LM Studio and llama.cpp."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ...home import recall
from .gguf_models import GgufModel, gguf_models, models_in
from .hub_cache import cached_ids, cached_snapshot
from .ollama import OllamaModel, ollama_models, other_names
from .source import Folder

LM_STUDIO, LLAMA_CPP = "LM Studio", "llama.cpp"
# An older llama.cpp wrote owner_repo_file.gguf. A repository's name may have underscores of its own.
_FLAT_NAME = re.compile(r"([^_]+)_(.+?GGUF|[^_]+)_.+\.gguf", re.IGNORECASE)
_HUB_HOST = re.compile(r"^(hf|huggingface)\.co/")


def downloaded_models() -> list[GgufModel]:
    """Of two with one name, the first is the one that runs."""
    models = [*(model for name in cached_ids() for model in cached_gguf(name, "main")), *stored_models()]
    first: dict[str, GgufModel] = {}
    for model in models:
        first.setdefault(model.name.lower(), model)
    return [*first.values()]


def cached_gguf(repository: str, revision: str, root: Path | None = None, store: str = "") -> list[GgufModel]:
    """Those that are whole."""
    snapshot = cached_snapshot(repository, revision, root)
    return [model for model in models_in(snapshot.path, repository, store) if model.whole] if snapshot else []


def stored_models() -> list[GgufModel]:
    """In the other programs' folders."""
    models: list[GgufModel] = []
    for listed in (ollama_models, _lm_studio_models, _llama_cpp_models):
        with suppress(OSError, ValueError):
            models.extend(model for model in listed() if model.whole)
    return models


def stored_under(name: str) -> list[GgufModel]:
    """Those that their owner knows by this name, whatever their tag. The whole name comes before a key."""
    models, wanted = stored_models(), name.lower()
    whole = [model for model in models if model.repository.lower() == wanted]
    return whole or [model for model in models if _HUB_HOST.sub("", wanted) in _other_names(model)]


def _other_names(model: GgufModel) -> set[str]:
    name = _HUB_HOST.sub("", model.repository.lower())
    if isinstance(model, OllamaModel):
        return {name, *other_names(model.repository.lower())}
    key = re.sub(r"[-_.]gguf$", "", name.rpartition("/")[2])
    return {name, key} if model.store == LM_STUDIO else {name}


def _lm_studio_folders() -> Iterator[Path]:
    if named := os.environ.get("SNUGLLM_LM_STUDIO_MODELS"):
        yield Path(os.path.expanduser(named)).absolute()
        return
    home = Path(os.path.expanduser("~"))
    homes = [home / ".lmstudio", home / ".cache" / "lm-studio"]
    with suppress(OSError, ValueError):
        if pointed := (home / ".lmstudio-home-pointer").read_text().strip():
            homes.insert(0, Path(pointed))
    for each in homes:
        if (moved := recall(each / "settings.json").get("downloadsFolder")) and isinstance(moved, str):
            yield Path(os.path.expanduser(moved))
        yield each / "models"


def _lm_studio_models() -> Iterator[GgufModel]:
    for store in dict.fromkeys(_lm_studio_folders()):
        with suppress(OSError, ValueError):
            for folder in sorted(store.glob("[!.]*/[!.]*")):
                yield from models_in(folder, folder.relative_to(store).as_posix(), LM_STUDIO)


def _llama_cpp_folder() -> Path:
    """A current build uses the Hugging Face cache instead, unless LLAMA_CACHE is set."""
    usual = "~/Library/Caches" if sys.platform == "darwin" else os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(os.environ.get("LLAMA_CACHE") or f"{usual}/llama.cpp")).absolute()


def _llama_cpp_models() -> Iterator[GgufModel]:
    store, sizes = _llama_cpp_folder(), dict[str, dict[str, int]]()
    for repository in cached_ids(store):
        yield from cached_gguf(repository, "main", store, LLAMA_CPP)
    for path in sorted(store.glob("*.gguf")):
        if flat := _FLAT_NAME.fullmatch(path.name):
            with suppress(OSError):
                sizes.setdefault(f"{flat[1]}/{flat[2]}", {})[path.name] = path.stat().st_size
    for repository, files in sizes.items():
        yield from gguf_models(repository, Folder(store, frozenset(files)), files, LLAMA_CPP)
