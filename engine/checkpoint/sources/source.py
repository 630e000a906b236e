"""Somewhere that a model's files are: a folder here, or a repository on the hub."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Protocol

from ...errors import BadCheckpoint
from ...events import OnProgress
from ..config import MAX_JSON_BYTES, Config, parse_json, refuse_oversized


class Source(Protocol):
    @property
    def files(self) -> frozenset[str]: ...

    def describe(self, file: str) -> str:
        """The file's name, for a message."""

    def read(self, file: str, most_bytes: int, start: int = 0) -> tuple[bytes, int | None]:
        """A file's bytes from `start` on, and its whole size if that is known."""

    def fetch(self, files: Sequence[str], on_progress: OnProgress) -> "Folder":
        """A folder on this machine that has these files."""

    def check_room(self, sizes: dict[str, int]) -> int:
        """How many bytes of these files are still to be downloaded. Raises if the disk cannot hold them."""


def read_config(source: Source, file: str) -> Config:
    """A JSON file. One that is absent reads as empty."""
    name = source.describe(file)
    if file not in source.files:
        return Config(name, {})
    if isinstance(source, Folder):  # where its size costs nothing to ask
        refuse_oversized(name, source.read(file, 0)[1] or 0)
    return Config(name, parse_json(name, source.read(file, MAX_JSON_BYTES + 1)[0]))


@dataclass(frozen=True)
class Folder:
    path: Path
    only: frozenset[str] | None = None  # if the rest are not this model's; these may be in subfolders

    @cached_property
    def files(self) -> frozenset[str]:
        if self.only is not None:
            return frozenset(file for file in self.only if os.path.isfile(self.path / file))
        try:
            return frozenset(entry.name for entry in self.path.iterdir() if entry.is_file())
        except OSError as error:
            raise unreadable(self.path, error) from None

    def describe(self, file: str) -> str:
        return str(self.path / file)

    def read(self, file: str, most_bytes: int, start: int = 0) -> tuple[bytes, int | None]:
        try:
            with open(self.path / file, "rb") as stream:
                size = os.fstat(stream.fileno()).st_size
                stream.seek(min(start, size))
                return stream.read(min(size, most_bytes)), size
        except OSError as error:
            raise unreadable(self.path / file, error) from None

    def fetch(self, files: Sequence[str], on_progress: OnProgress) -> "Folder":
        return self

    def check_room(self, sizes: dict[str, int]) -> int:
        return 0


def unreadable(path: Path, error: OSError) -> BadCheckpoint:
    return BadCheckpoint(f"Cannot read {path}: {error.strerror}.", "Check that it exists and is readable.")
