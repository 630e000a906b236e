"""A checkpoint's JSON files, read so that every complaint names the file and the key."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ..errors import BadCheckpoint, brief

MAX_JSON_BYTES = 32 << 20
_MAX_JSON_VALUES = 1_500_000
_RESTORE = "Correct it, or download the file again."


def refuse_lfs_pointer(name: str, start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise BadCheckpoint(
            f"{name} is a Git LFS pointer, not the file itself.",
            "Run `git lfs install && git lfs pull` in its folder, or give the model's hub id instead.",
        )


def refuse_oversized(name: str, size_bytes: int) -> None:
    if size_bytes > MAX_JSON_BYTES:
        raise BadCheckpoint(f"{name} is larger than {MAX_JSON_BYTES >> 20} MiB.", _RESTORE)


def parse_json(name: str, content: bytes) -> dict[str, Any]:
    refuse_lfs_pointer(name, content)
    refuse_oversized(name, len(content))
    if content.count(b",") > _MAX_JSON_VALUES:  # each may take a hundred bytes once it is parsed
        raise BadCheckpoint(f"{name} has more than {_MAX_JSON_VALUES:,} values.", _RESTORE)
    try:
        values = json.loads(content)  # given bytes, this takes a BOM and UTF-16 in its stride
    except (ValueError, RecursionError) as error:
        raise BadCheckpoint(f"{name} is not valid JSON ({error}).", _RESTORE) from None
    if not isinstance(values, dict):
        raise BadCheckpoint(f"{name} does not hold a JSON object.", _RESTORE)
    return values


def _is_moderate(value: float) -> bool:
    """Neither it nor its inverse can overflow what is computed from it. NaN is not."""
    return value == 0 or 1e-30 < abs(value) < 1e30


@dataclass(frozen=True)
class Config:
    """A key that is null counts as missing. One with no default is required."""

    file: str
    values: Mapping[str, Any]
    prefix: str = ""
    spellings: Mapping[str, str] = field(default_factory=dict)  # the file's own names for keys

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def with_defaults(self, **defaults: object) -> "Config":
        """Fill keys that are absent, as its class in transformers would. An explicit null stays."""
        return replace(self, values={**defaults, **self.values})

    def overridden(self, **values: object) -> "Config":
        return replace(self, values={**self.values, **values})

    def aliased(self, key: str, own: str, default: object = None) -> "Config":
        """With the value of `own` under `key`. A complaint about it names `own`."""
        values = {name: value for name, value in self.values.items() if name != key}
        if (value := self._get(own, default)) is not None:
            values[key] = value
        return replace(self, values=values, spellings={**self.spellings, key: own})

    def complaint(self, key: str, expected: str) -> BadCheckpoint:
        found = f"is {brief(self.values[key])}" if key in self.values else "is missing"
        name = self.prefix + self.spellings.get(key, key)
        return BadCheckpoint(f"In {self.file}, {name} {found}; it should be {expected}.", _RESTORE)

    def _get(self, key: str, default: object) -> Any:
        return self.values[key] if self.has(key) else default

    def integer(self, key: str, default: int | None = None, *, least: int = 1, most: int = 1 << 24) -> int:
        value = self._get(key, default)
        if type(value) not in (int, float) or not least <= value <= most or value % 1:
            raise self.complaint(key, f"a whole number from {least:,} to {most:,}")
        return int(value)

    def number(self, key: str, default: float | None = None, *, above: float = 0) -> float:
        value = self._get(key, default)
        if type(value) not in (int, float) or not (above < value and _is_moderate(value)):
            raise self.complaint(key, f"a number above {above}")
        return float(value)

    def boolean(self, key: str, default: bool = False) -> bool:
        value = self._get(key, default)
        if value not in (True, False):
            raise self.complaint(key, "true or false")
        return bool(value)

    def text(self, key: str, default: str | None = None) -> str:
        value = self._get(key, default)
        if not isinstance(value, str):
            raise self.complaint(key, "a string")
        return value

    def numbers(self, key: str) -> list[float]:
        values = self._get(key, [])
        if not isinstance(values, list) or not all(
            type(v) in (int, float) and v >= 0 and _is_moderate(v) for v in values
        ):
            raise self.complaint(key, "a list of numbers")
        return values

    def texts(self, key: str) -> list[str]:
        values = self._get(key, [])
        if not isinstance(values, list) or not all(isinstance(value, str) for value in values):
            raise self.complaint(key, "a list of strings")
        return values

    def token_ids(self, key: str) -> frozenset[int]:
        value = self._get(key, [])
        ids = value if isinstance(value, list) else [value]
        if not all(type(token) is int for token in ids):
            raise self.complaint(key, "a token id or a list of them")
        return frozenset(ids)

    def section(self, key: str) -> "Config":
        value = self._get(key, {})
        if not isinstance(value, dict):
            raise self.complaint(key, "an object")
        return Config(self.file, value, f"{self.prefix}{key}.")
