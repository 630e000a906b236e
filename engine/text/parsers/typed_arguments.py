"""Gives tool call arguments that a model wrote as bare text the types that the tool's schema asks for."""

import json
import re
from typing import Any

from ..chat.request import Schema
from ..json_values import to_json
from ..structured.schemas import referred

_KINDS = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
_WORDS = {"true": True, "false": False, "null": None, "none": None}


def kinds_of(parameters: Schema, key: str) -> set[str]:
    """JSON Schema's types for one argument. An empty set means that any will do."""
    objects = [each.get("properties") for each in _alternatives(parameters, [parameters])]
    found = [each[key] for each in objects if isinstance(each, dict) and key in each]
    kinds: set[str] = set()
    for schema in _alternatives(parameters, found or [parameters.get("additionalProperties")]):
        kinds.update(kind for kind in _listed(schema.get("type")) if isinstance(kind, str))
        kinds.update(map(_kind, _listed(schema.get("enum"))))
        if "const" in schema:
            kinds.add(_kind(schema["const"]))
    return kinds


def typed_json(text: str, kinds: set[str]) -> str:
    """The text as JSON of one of these types. If it is of none of them, it stays a string."""
    bare = text.strip()
    try:
        if bare.lower() in _WORDS:
            value: Any = _WORDS[bare.lower()]
        elif kinds and "string" not in kinds and re.fullmatch(r"[+-]?[0-9]+(\.0*)?", bare):
            value = int(bare.partition(".")[0])
        else:
            value = json.loads(bare, strict=False)
        kind = _kind(value)
        if kind != "string" and (not kinds or kind in kinds or (kind == "integer" and "number" in kinds)):
            return json.dumps(value, ensure_ascii=False, allow_nan=False).encode().decode()
    except (ValueError, RecursionError):
        pass
    return to_json(text)


def _kind(value: object) -> str:
    return _KINDS.get(type(value), "null")


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _alternatives(root: Schema, waiting: list[Any]) -> list[Schema]:
    """These schemas, and all that they combine or refer to."""
    found: dict[int, Schema] = {}
    while waiting:
        if isinstance(schema := waiting.pop(), dict) and id(schema) not in found:
            found[id(schema)] = schema
            waiting += [part for key in ("anyOf", "oneOf", "allOf") for part in _listed(schema.get(key))]
            waiting.append(referred(root, schema.get("$ref")))
    return list(found.values())
