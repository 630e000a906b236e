"""The mmproj files beside a GGUF model, which may hold its vision tower."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from difflib import SequenceMatcher
from pathlib import Path, PurePosixPath

from ..errors import BadCheckpoint, Error, Unsupported
from .checkpoint import Checkpoint
from .config import Config
from .formats.gguf.header import read_header
from .formats.interface import StoredTensor
from .sources.source import Folder, Source

_MOST_OPENED = 6
_BEST_FIRST = ("bf16", "f16", "q8_0", "f32")


@dataclass(frozen=True)
class Projector:
    source: Source
    file: str
    keys: Config
    tensors: dict[str, StoredTensor]

    @classmethod
    def read(cls, source: Source, file: str) -> "Projector":
        header = read_header(source, file)
        return cls(source, file, Config(source.describe(file), header.values), header.tensors)

    @classmethod
    def at(cls, path: Path) -> "Projector":
        return cls.read(Folder(path.parent.absolute(), frozenset([path.name])), path.name)

    @property
    def size_bytes(self) -> int:
        return max((each.offset + each.size_bytes for each in self.tensors.values()), default=0)


def projectors_beside(checkpoint: Checkpoint) -> Iterator[Projector]:
    """The likeliest first. Each is opened only if those before it were of no use.

    One that is damaged may be another model's, so it is complained of only after the rest.
    """
    if checkpoint.projector_path:
        yield Projector.at(checkpoint.projector_path)
        return
    source, model = checkpoint.source, PurePosixPath(checkpoint.selection.shards[0])
    folders, files = {model.parent, PurePosixPath()}, source.files
    if isinstance(source, Folder):
        files = frozenset(str(each / name) for each in folders for name in _names_in(source.path / each))
    found = [file for file in files if _is_projector(file) and PurePosixPath(file).parent in folders]
    faults: list[Error] = []
    for file in sorted(found, key=lambda file: (*_unlikeness(file, model.name), file))[:_MOST_OPENED]:
        try:
            yield Projector.read(
                Folder(source.path, frozenset([file])) if isinstance(source, Folder) else source, file
            )
        except (BadCheckpoint, Unsupported) as fault:
            faults.append(fault)
    if faults:
        raise faults[0]


def _names_in(folder: Path) -> list[str]:
    with suppress(OSError):
        return [name for name in os.listdir(folder) if (folder / name).is_file()]
    return []


def _is_projector(file: str) -> bool:
    name = PurePosixPath(file).name.lower()
    return "mmproj" in name and name.endswith(".gguf") and not name.startswith(".")


def _unlikeness(file: str, model: str) -> tuple[int, int]:
    """One folder may hold several models with their own."""
    words = re.split(r"[-.]", PurePosixPath(file).name.lower())
    stem = "-".join(word for word in words if word not in (*_BEST_FIRST, "mmproj", "gguf"))
    shared = SequenceMatcher(None, stem, re.sub(r"\.", "-", model.lower())).find_longest_match().size
    return -shared, next((at for at, kind in enumerate(_BEST_FIRST) if kind in words), len(_BEST_FIRST))
