"""A GGUF file's header: its keys, and where its tensors are. The vocabulary is skipped until it is needed."""

import math
import struct
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ....errors import BadCheckpoint, Unsupported, brief
from ....home import note_path, recall, remember
from ...block_types import BLOCK_TYPES, unknown_type
from ...config import refuse_lfs_pointer
from ...sources.source import Folder, Source
from ..interface import StoredTensor

MAGIC = b"GGUF"
_FIRST_READ_BYTES, _MOST_HEADER_BYTES = 2 << 20, 128 << 20
_MOST_ENTRIES = 1 << 16  # keys or tensors
_MOST_LISTED = 4096  # a longer array is part of a vocabulary
_LEAST_REMEMBERED = 50_000
_NUMBERS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
DOWNLOAD_AGAIN = "Delete the file and download it again."


@dataclass(frozen=True)
class LongArray:
    """An array that has not been read. `read_array` reads it."""

    kind: int
    count: int
    start: int
    end: int


@dataclass(frozen=True)
class Header:
    values: dict[str, Any]
    tensors: dict[str, StoredTensor]  # shapes are in torch's order, and a `dtype` is a block type's name


class _Cursor:
    """Reads more of the file as it goes, since no field gives the header's length."""

    def __init__(self, source: Source, file: str) -> None:
        self._source, self._file, self.name, self.at = source, file, source.describe(file), 0
        self.content, self.file_bytes = source.read(file, _FIRST_READ_BYTES)

    def damaged(self, fault: str) -> BadCheckpoint:
        return BadCheckpoint(f"The header of {self.name} is damaged: {fault}.", DOWNLOAD_AGAIN)

    def need(self, end: int) -> None:
        if end > _MOST_HEADER_BYTES:
            raise self.damaged(f"it claims more than {_MOST_HEADER_BYTES >> 20} MiB")
        if len(self.content) < end <= (self.file_bytes or end):
            held = len(self.content)
            self.content += self._source.read(self._file, max(end - held, 2 * held), held)[0]
        if end > len(self.content):
            raise BadCheckpoint(f"{self.name} is incomplete: it ends inside its header.", DOWNLOAD_AGAIN)

    def take(self, size_bytes: int) -> bytes:
        self.need(end := self.at + size_bytes)
        taken, self.at = self.content[self.at : end], end
        return taken

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(code)))[0]

    def string(self) -> str:
        return self.take(self.number("Q")).decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind != _ARRAY:
            return self.items(kind, 1)[0]
        kind, count, start = self.number("I"), self.number("Q"), self.at
        if count <= _MOST_LISTED:
            return self.items(kind, count)
        if kind == _STRING:
            self._skip_vocabulary(count)
        else:
            self.take(count * struct.calcsize(self._code(kind)))
        return LongArray(kind, count, start, self.at)

    def items(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return [self.string() for _ in range(count)]
        layout = f"<{count}{self._code(kind)}"
        return list(struct.unpack(layout, self.take(struct.calcsize(layout))))

    def _code(self, kind: int) -> str:
        if kind not in _NUMBERS:
            raise self.damaged(f"a value has the type {kind}")
        return _NUMBERS[kind]

    def _skip_vocabulary(self, count: int) -> None:
        """It takes 0.1 s for 500,000 strings, so where they end in a local file is remembered."""
        note = self._note() if count >= _LEAST_REMEMBERED else None
        if note and type(end := recall(note).get("end")) is int and end > self.at:
            self.need(end)
            self.at = end
            return
        self._skip_strings(count)
        if note:
            remember(note, {"end": self.at})

    def _note(self) -> Path | None:
        if isinstance(self._source, Folder):
            with suppress(OSError):
                found = (self._source.path / self._file).stat()
                identity = (found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)
                return note_path("gguf", self.name, *identity, self.at)
        return None

    def _skip_strings(self, count: int) -> None:
        self.need(self.at + _LENGTH.size * count)
        at, length_at = self.at, _LENGTH.unpack_from
        for _ in range(count):
            try:
                at += 8 + length_at(self.content, at)[0]
            except (struct.error, OverflowError):
                self.need(at + 8)
                at += 8 + length_at(self.content, at)[0]
        self.need(at)
        self.at = at


def read_header(source: Source, file: str) -> Header:
    cursor = _Cursor(source, file)
    refuse_lfs_pointer(cursor.name, cursor.content)
    if cursor.take(len(MAGIC)) != MAGIC:
        raise BadCheckpoint(f"{cursor.name} is not a GGUF file.", DOWNLOAD_AGAIN)
    if (version := cursor.number("I")) not in (2, 3):
        found = f"{cursor.name} is in version {version} of GGUF, and snugllm reads versions 2 and 3."
        raise Unsupported(found, "Download a current little-endian file, or convert the model again.")
    tensor_count, key_count = cursor.number("Q"), cursor.number("Q")
    if max(tensor_count, key_count) > _MOST_ENTRIES:
        raise cursor.damaged(f"it claims {key_count:,} keys and {tensor_count:,} tensors")
    values = {cursor.string(): cursor.value(cursor.number("I")) for _ in range(key_count)}
    entries = {cursor.string(): _entry(cursor) for _ in range(tensor_count)}
    if (len(values), len(entries)) != (key_count, tensor_count):
        raise cursor.damaged("a key or a tensor is listed twice")
    alignment = values.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise cursor.damaged(f"its alignment is {brief(alignment)}")
    start = cursor.at + -cursor.at % alignment
    tensors = {name: _tensor(cursor, file, name, start, *entry) for name, entry in entries.items()}
    end = max((tensor.offset + tensor.size_bytes for tensor in tensors.values()), default=0)
    if cursor.file_bytes is not None and cursor.file_bytes < end:
        raise BadCheckpoint(
            f"{cursor.name} is incomplete: it has {cursor.file_bytes:,} of its {end:,} bytes.", DOWNLOAD_AGAIN
        )
    return Header(values, tensors)


def _entry(cursor: _Cursor) -> tuple[tuple[int, ...], int, int]:
    """A tensor's shape, type and offset."""
    if not 0 < (rank := cursor.number("I")) <= 4:
        raise cursor.damaged(f"a tensor has {rank} axes")
    return tuple(cursor.number("Q") for _ in range(rank))[::-1], cursor.number("I"), cursor.number("Q")


def _tensor(
    cursor: _Cursor, file: str, name: str, start: int, shape: tuple[int, ...], kind: int, offset: int
) -> StoredTensor:
    if not (block := BLOCK_TYPES.get(kind)):
        raise unknown_type(f"In {cursor.name}, {brief(name)}", kind)
    if shape[-1] % block.weights:
        raise cursor.damaged(f"the rows of {brief(name)} are not whole blocks of {block.name}")
    size_bytes = math.prod(shape) // block.weights * block.size_bytes
    return StoredTensor(file, block.name, shape, start + offset, size_bytes)


def read_array(source: Source, file: str, value: LongArray | list[Any]) -> list[Any]:
    if isinstance(value, list):
        return value
    content, _ = source.read(file, value.end - value.start, value.start)
    try:
        if value.kind != _STRING:
            return list(struct.unpack(f"<{value.count}{_NUMBERS[value.kind]}", content))
        texts, end, length_at = [], 0, _LENGTH.unpack_from
        for _ in range(value.count):
            start = end + 8
            end = start + length_at(content, end)[0]
            texts.append(content[start:end].decode("utf-8", "replace"))
        return texts
    except (struct.error, OverflowError):
        raise BadCheckpoint(
            f"{source.describe(file)} changed while it was being read.", "Try again."
        ) from None
