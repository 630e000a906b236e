"""Ollama's folders, which are only ever read. A model is a manifest that names its blobs."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...errors import BadCheckpoint, Error, Unsupported
from ...events import Notice
from .gguf_models import HUB_HOST, GgufModel
from .source import Folder, read_config

STORE = "Ollama"
_SERVICE_FOLDERS = ("/usr/share/ollama/.ollama/models", "/var/lib/ollama/models", "/var/lib/ollama")
_REGISTRY, _LAYER = "registry.ollama.ai/", "application/vnd.ollama.image."
_DIGEST = re.compile(r"sha256[:-]([0-9a-f]{64})")
_SAMPLING = {
    **{name: name for name in ("temperature", "top_k", "top_p", "min_p")},
    **{name: name for name in ("presence_penalty", "frequency_penalty")},
    "repeat_penalty": "repetition_penalty",
}
_PROMPTS = {"system": "a system prompt", "messages": "example messages"}


@dataclass(frozen=True)
class OllamaModel(GgufModel):
    """Its `source` is the store, and its `file` the manifest."""

    def contents(self) -> "Contents":
        assert isinstance(self.source, Folder)
        return Contents(self.name, self.source.path, self.file)


@dataclass(frozen=True)
class Blobs(Folder):
    """Messages call a blob by its model's name, because its own is a hash."""

    model: str = ""

    def describe(self, file: str) -> str:
        return f"Ollama's {self.model}"


class Contents:
    """What a manifest lists."""

    def __init__(self, name: str, store: Path, manifest: str) -> None:
        self._name, self._blobs = name, store / "blobs"
        self._again = f"Run `ollama pull {name}`, or create the model again."
        layers = _json(store / manifest).get("layers") or []
        if not isinstance(layers, list) or not all(isinstance(layer, dict) for layer in layers):
            raise BadCheckpoint(f"Ollama's manifest for {name} is damaged.", self._again)
        self._digests = {
            str(each.get("mediaType")).removeprefix(_LAYER): each.get("digest") for each in layers
        }

    def weights(self) -> Path:
        if "adapter" in self._digests:
            raise Unsupported(
                f"Ollama's {self._name} has a LoRA adapter, which snugllm does not apply.",
                "Merge it into its base model with llama-export-lora, and give the result.",
            )
        if "tensor" in self._digests:
            raise Unsupported(f"Ollama's {self._name} is not in GGUF.", "Pull one of its GGUF tags.")
        if "model" not in self._digests:
            found = f"Ollama's {self._name} has no weights here, as with a cloud model."
            raise Unsupported(found, "Pull a tag that runs locally.")
        return self._blob("model")

    def projector(self) -> Path | None:
        """The model still reads text if that blob is lost."""
        with suppress(BadCheckpoint):
            return self._blob("projector") if "projector" in self._digests else None
        return None

    def sampling(self) -> dict[str, Any]:
        """Under the names of `Sampling`."""
        return {_SAMPLING[key]: value for key, value in self._parameters().items() if key in _SAMPLING}

    def notices(self) -> Iterator[Notice]:
        if unused := sorted(self._parameters().keys() - _SAMPLING.keys()):
            found = f"Of Ollama's parameters for {self._name}, these are not applied: {', '.join(unused)}."
            yield Notice("ollama_parameters", "info", found)
        if unused := [text for kind, text in _PROMPTS.items() if kind in self._digests]:
            found = f"Ollama gives {self._name} {' and '.join(unused)}, which snugllm does not apply."
            fix = f"`ollama show --modelfile {self._name}` prints the text, for --system or a request."
            yield Notice("ollama_prompt", "warning", found, fix)

    def _parameters(self) -> dict[str, Any]:
        return _json(self._blob("params")) if "params" in self._digests else {}

    def _blob(self, kind: str) -> Path:
        if not (digest := _DIGEST.fullmatch(str(self._digests[kind]))):
            raise BadCheckpoint(f"Ollama's manifest for {self._name} is damaged.", self._again)
        if not os.path.isfile(path := self._blobs / f"sha256-{digest[1]}"):
            raise BadCheckpoint(f"Ollama's {self._name} lacks {path}, or it cannot be read.", self._again)
        return path


def replacing_hint(name: str) -> str:
    """A pull alone would keep a blob that is there."""
    return f"Run `ollama rm {name}`, then pull or create the model again."


def pulling_hint(name: str) -> str:
    return unreadable_hint() or f"If it is Ollama's, run `ollama pull {name}`."


def _aliases(repository: str) -> tuple[str, ...]:
    """Ollama also takes a name with its default namespace and registry."""
    full = repository if "/" in repository else f"library/{repository}"
    return (full, _REGISTRY + full) if full.count("/") == 1 else (HUB_HOST.sub("", full),)


def _json(path: Path) -> dict[str, Any]:
    return dict(read_config(Folder(path.parent, frozenset([path.name])), path.name).values)


def folders() -> list[Path]:
    """As in Ollama, OLLAMA_MODELS replaces the usual ones."""
    named = os.environ.get("OLLAMA_MODELS")
    usual = ("~/.ollama/models", *_SERVICE_FOLDERS)
    return [Path(os.path.expanduser(each)).absolute() for each in ([named] if named else usual)]


def ollama_models() -> Iterator[OllamaModel]:
    """By the names that `ollama list` shows. One that cannot run has no size."""
    for store in folders():
        with suppress(OSError):
            for manifest in sorted(store.glob("manifests/*/*/*/[!.]*")):
                place = manifest.parent.relative_to(store / "manifests").as_posix()
                repository = place.removeprefix(f"{_REGISTRY}library/").removeprefix(_REGISTRY)
                name, file = f"{repository}:{manifest.name}", manifest.relative_to(store).as_posix()
                size_bytes = 0
                with suppress(Error, OSError):
                    size_bytes = Contents(name, store, file).weights().stat().st_size
                yield OllamaModel(
                    repository,
                    manifest.name,
                    name,
                    Folder(store),
                    file,
                    size_bytes,
                    store=STORE,
                    aliases=_aliases(repository.lower()),
                )


def unreadable_hint() -> str:
    """The Linux service's folder is often closed to other users."""
    for store in folders():
        try:
            os.listdir(store / "manifests")
        except PermissionError:
            return f"Ollama's folder {store} cannot be read; ask to join the group that owns it."
        except OSError:
            continue
    return ""
