"""JSON for frozen dataclasses, driven by their fields and annotations."""

import json
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from functools import cache
from types import UnionType
from typing import Any, Literal, Self, Union, get_args, get_origin, get_type_hints

from .errors import BadSetting, Error, brief


class JsonData:
    """For a dataclass. Its JSON also shows its properties, which are not read back."""

    def to_json(self) -> str:
        shown = {name: getattr(self, name) for name in _properties(type(self))}
        return json.dumps(shown | _plain(self), default=_plain)

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        try:
            decoded: Self = _decoded(cls, json.loads(text))
        except Error:
            raise
        except (ValueError, TypeError, RecursionError) as error:
            fix = "Give what to_json wrote, in this version of snugllm."
            raise BadSetting(f"This is not the JSON of {cls.__name__}: {error}.", fix) from None
        return decoded


def _properties(kind: type) -> list[str]:
    return [name for name, member in vars(kind).items() if isinstance(member, property)]


def _plain(value: Any) -> Any:
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value) if field.init}
    return dict(value) if isinstance(value, Mapping) else sorted(value)


@cache
def _annotations(kind: Any) -> dict[str, Any]:
    hints = get_type_hints(kind)
    return {field.name: hints[field.name] for field in fields(kind) if field.init}


def _decoded(kind: Any, value: Any) -> Any:
    origin, parts = get_origin(kind) or kind, get_args(kind)
    if origin in (Union, UnionType):
        for part in parts:
            try:
                return _decoded(part, value)
            except TypeError:
                continue
    elif origin is Literal:
        if value in parts:
            return value
    elif is_dataclass(kind) and isinstance(value, dict):
        return _instance(kind, value)
    elif origin in (tuple, list, frozenset) and isinstance(value, list):
        kinds = parts if origin is tuple and ... not in parts else parts[:1] * len(value)
        return origin(_decoded(*pair) for pair in zip(kinds, value, strict=True))
    elif origin in (dict, Mapping) and isinstance(value, dict):
        return {(int(key) if parts[0] is int else key): _decoded(parts[1], value[key]) for key in value}
    elif kind is Any or type(value) is kind or (kind is float and type(value) is int):
        return value
    raise TypeError(f"{brief(value)} is of the wrong type")


def _instance(kind: Any, given: dict[str, Any]) -> Any:
    known, values = _annotations(kind), {}
    for name, value in given.items():
        if name in known:
            try:
                values[name] = _decoded(known[name], value)
            except TypeError as error:
                raise TypeError(f"{name}: {error}") from None
        elif name not in _properties(kind):
            raise TypeError(f"it has no field {brief(name)}")
    return kind(**values)
