"""Which of a repository's or a folder's files are GGUF models, and which quantisation each is."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from ..formats.gguf.format import PART
from .source import Folder, Source

_TAG = re.compile(
    r"(?<![a-z0-9])(?:UD-)?(?:[IT]?Q\d(?:_[a-z0-9]{1,3})*|BF16|FP?16|FP?32|(?:MX|NV)FP4(?:_MOE)?)(?![a-z0-9])",
    re.IGNORECASE,
)
HUB_HOST = re.compile(r"^(hf|huggingface)\.co/")
_UNQUANTISED = ("BF16", "F16", "FP16", "F32", "FP32")
# Encoders, calibration data and draft models. A model's own name may have MTP or imatrix further on.
_COMPANION = re.compile(
    r"mmproj[^/]*$|(^|/)(imatrix[^/]*$|(mtp|dflash|eagle3|dspark|draft)[-/])", re.IGNORECASE
)
_USUAL_TAGS = ("Q4_K_M", "UD-Q4_K_M", "Q4_K_S", "Q4_0", "Q8_0")


@dataclass(frozen=True)
class GgufModel:
    """One file, or the parts of one, as a listing shows it. Its header has not been read."""

    repository: str  # or a folder, or Ollama's name
    tag: str  # its quantisation, or its file where that does not tell it from the others
    name: str  # what finds it again
    source: Source
    file: str  # the first part
    size_bytes: int
    whole: bool = True  # no part is missing
    store: str = ""  # the other program whose folder has it
    aliases: tuple[str, ...] = ()  # what that program also calls its `repository`, in lower case

    @property
    def downloaded(self) -> bool:
        return isinstance(self.source, Folder)

    @property
    def quantised(self) -> bool:
        return _tag(self.file) not in _UNQUANTISED


@dataclass(frozen=True)
class Quantisations:
    """What a name that gives no quantisation leaves to choose from."""

    name: str
    at_hand: Sequence[GgufModel]  # those that are downloaded, or else all
    every: Callable[[], Sequence[GgufModel]]  # may ask the hub


def gguf_models(
    repository: str, source: Source, sizes: Mapping[str, int], store: str = ""
) -> list[GgufModel]:
    """Largest first."""
    groups: dict[str, list[str]] = {}
    for file in sorted(filter(_is_model, sizes)):
        part = PART.fullmatch(file)
        groups.setdefault(f"{part['stem']}/{part['count']}" if part else file, []).append(file)
    counts, models = Counter(_tag(first) for first, *_ in groups.values()), []
    for files in groups.values():
        tag, part = _tag(files[0]), PART.fullmatch(files[0])
        tag = tag if tag and counts[tag] == 1 else files[0]
        size_bytes, whole = sum(sizes[file] for file in files), not part or len(files) == int(part["count"])
        models.append(
            GgufModel(repository, tag, f"{repository}:{tag}", source, files[0], size_bytes, whole, store)
        )
    return sorted(models, key=lambda model: -model.size_bytes)


def models_in(folder: Path, repository: str, store: str = "", *, depth: int = 2) -> list[GgufModel]:
    """Down to `depth` subfolders. Whatever cannot be read is left out."""
    sizes = {}
    for parent, subfolders, files in os.walk(folder, followlinks=True):
        within = Path(parent).relative_to(folder)
        subfolders[:] = [name for name in subfolders if name[0] != "." and len(within.parts) < depth]
        for file in filter(_is_gguf, files):
            with suppress(OSError):
                sizes[(within / file).as_posix()] = os.path.getsize(Path(parent, file))
    return gguf_models(repository, Folder(folder, frozenset(sizes)), sizes, store)


def named(models: Iterable[GgufModel], tag: str) -> list[GgufModel]:
    """Those with just this tag or file, in any letter case."""
    wanted = _first_part(tag).lower()
    return [
        model
        for model in models
        if wanted in (model.tag.lower(), model.file.lower(), PurePosixPath(model.file).name.lower())
    ]


def resembling(models: Sequence[GgufModel], tag: str) -> list[GgufModel]:
    """Those that `tag` names, or else is a word of: Q4_K_XL finds UD-Q4_K_XL, but F16 misses BF16."""
    word = re.compile(rf"(?<![a-z0-9]){re.escape(tag)}(?![a-z0-9_])", re.IGNORECASE)
    return named(models, tag) or [model for model in models if word.search(model.file)]


def typical(models: Sequence[GgufModel]) -> GgufModel:
    """The one whose header stands for the rest."""
    by_tag = {_tag(model.file): model for model in models}
    return next((by_tag[tag] for tag in _USUAL_TAGS if tag in by_tag), models[len(models) // 2])


def are_one_model(models: Iterable[GgufModel]) -> bool:
    """Whether their names differ only in the quantisation."""
    names = (PART.sub(r"\g<stem>.gguf", PurePosixPath(model.file).name) for model in models)
    return len({re.sub(r"[\W_]", "", _TAG.sub("", name)).lower() for name in names}) == 1


def _first_part(file: str) -> str:
    return PART.sub(r"\g<stem>-00001-of-\g<count>\g<suffix>", file)


def _tag(file: str) -> str:
    return str(tags[-1]).upper() if (tags := _TAG.findall(file)) else ""


def _is_gguf(file: str) -> bool:
    return file.lower().endswith(".gguf") and not PurePosixPath(file).name.startswith(".")


def _is_model(file: str) -> bool:
    is_imatrix = "imatrix" in PurePosixPath(file).name.lower() and not _tag(file)
    return _is_gguf(file) and not is_imatrix and not _COMPANION.search(file)
