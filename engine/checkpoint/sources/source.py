"""Somewhere that a model's files are: a folder here, or a repository on the hub."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from io import BufferedReader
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
    """Its files as they were when each was first opened. One that changes after that is refused."""

    path: Path
    only: frozenset[str] | None = None  # if the rest are not this model's; these may be in subfolders
    _versions: dict[str, tuple[int, int, int]] = field(default_factory=dict, compare=False, repr=False)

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
        with self.open(file) as stream:
            size = os.fstat(stream.fileno()).st_size
            stream.seek(min(start, size))
            return stream.read(min(size, most_bytes)), size

    @contextmanager
    def open(self, file: str) -> Iterator[BufferedReader]:
        try:
            with open(self.path / file, "rb") as stream:
                self._compare(file, os.fstat(stream.fileno()))
                yield stream
                self._compare(file, os.fstat(stream.fileno()))  # it may have been written to meanwhile
        except OSError as error:
            raise unreadable(self.path / file, error) from None

    def check_unchanged(self) -> None:
        """After another library has read the files by their paths."""
        for file in [*self._versions]:
            self.read(file, 0)

    def _compare(self, file: str, status: os.stat_result) -> None:
        version = (status.st_ino, status.st_size, status.st_mtime_ns)
        if self._versions.setdefault(file, version) != version:
            raise changed(self.path / file)

    def fetch(self, files: Sequence[str], on_progress: OnProgress) -> "Folder":
        return self

    def check_room(self, sizes: dict[str, int]) -> int:
        return 0


def changed(path: Path) -> BadCheckpoint:
    return BadCheckpoint(f"{path} changed while it was being read.", "Start again once it is complete.")


def unreadable(path: Path, error: OSError) -> BadCheckpoint:
    return BadCheckpoint(f"Cannot read {path}: {error.strerror}.", "Check that it exists and is readable.")
