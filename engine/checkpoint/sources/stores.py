"""The GGUF models on this machine: in the Hugging Face cache, Ollama, LM Studio and llama.cpp."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from .gguf_models import HUB_HOST, GgufModel, gguf_models, models_in
from .hub_cache import cached_ids, cached_snapshot
from .lm_studio import lm_studio_models
from .ollama import ollama_models
from .source import Folder

LLAMA_CPP = "llama.cpp"
# An older llama.cpp wrote owner_repo_file.gguf. A repository's name may have underscores of its own.
_FLAT_NAME = re.compile(r"([^_]+)_(.+?GGUF|[^_]+)_.+\.gguf", re.IGNORECASE)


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
    for listed in (ollama_models, lm_studio_models, _llama_cpp_models):
        with suppress(OSError, ValueError):
            models.extend(model for model in listed() if model.whole)
    return models


def stored_under(name: str) -> list[GgufModel]:
    """Those that their owner knows by this name, whatever their tag. Its own name comes before an alias."""
    models, wanted = stored_models(), name.lower()
    whole = [model for model in models if model.repository.lower() == wanted]
    bare = HUB_HOST.sub("", wanted)
    return whole or [model for model in models if bare in (model.repository.lower(), *model.aliases)]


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
