"""Reads a JSON schema as its client meant it, and prepares it for llguidance to enforce."""

import re
from typing import Any

from ...errors import BadRequest, brief
from ..chat.request import Schema

_KNOWN_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
_ALWAYS_TRUE = (("uniqueItems", False), ("propertyNames", {"type": "string"}))
_DATA = ("const", "enum", "default", "examples")
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_OPENS_AN_OBJECT = {"additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "$ref"}
_ONE_SCHEMA = ("items", "additionalProperties", "additionalItems", "contains", "propertyNames", "not")
_SCHEMA_LISTS = ("allOf", "anyOf", "oneOf", "prefixItems")
_LISTS = ("required", "enum", "examples", *_SCHEMA_LISTS)
_COUNTS = ("minItems", "maxItems", "minLength", "maxLength", "minProperties", "maxProperties")
_PYTHON_TYPES = {
    "dict": "object",
    "list": "array",
    "tuple": "array",
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
}
_LOOKS_AROUND = re.compile(r"\(\?<?[=!]")


def as_meant(schema: Any) -> Any:
    """Mends what serialisers do to a schema. One that is already valid keeps its meaning and its order.

    PHP and Lua have one type for lists and objects, so they write either empty one as the other. Go and Java
    write null for a keyword that is not set. Gemini's clients write types in capitals and counts as text,
    and schemas made from Python signatures often keep Python's names for types.
    """
    if not isinstance(schema, dict):
        return {} if schema == [] else schema
    meant: dict[str, Any] = {}
    for key, value in schema.items():
        if value is None and key not in ("const", "default"):
            continue
        if key in _LISTS and value == {}:
            value = []
        if key in _BY_NAME and (value == [] or isinstance(value, dict)):
            value = {name: as_meant(each) for name, each in (value or {}).items()}
        elif key in (*_SCHEMA_LISTS, "items") and value and isinstance(value, list):
            value = [as_meant(each) for each in value]
        elif key in _ONE_SCHEMA:
            value = as_meant(value)
        elif key == "type":
            value = [*map(_type_name, value)] if isinstance(value, list) else _type_name(value)
        elif key in _COUNTS and isinstance(value, str) and re.fullmatch(r"[0-9]{1,18}", value):
            value = int(value)
        meant[key] = value
    return _with_required_listed(meant)


def _type_name(written: object) -> object:
    return _PYTHON_TYPES.get(written.lower(), written.lower()) if isinstance(written, str) else written


def _with_required_listed(schema: dict[str, Any]) -> dict[str, Any]:
    """JSON Schema's draft 3 put `"required": true` in the property itself."""
    named, required = schema.get("properties"), schema.get("required")
    for name, each in named.items() if isinstance(named, dict) else ():
        if isinstance(each, dict) and isinstance(each.get("required"), bool) and each.pop("required"):
            required = required if isinstance(required, list) else []
            schema["required"] = required = required if name in required else [*required, name]
    return schema


def of_arguments(parameters: Schema) -> dict[str, Any]:
    """The schema for a tool's arguments: an object, with no properties but those declared."""
    closed = "properties" in parameters and not _OPENS_AN_OBJECT & parameters.keys()
    return {**parameters, "type": "object"} | ({"additionalProperties": False} if closed else {})


def enforceable(root: dict[str, Any], parameter: str) -> dict[str, Any]:
    """The same schema, without keywords that constrain nothing but that llguidance would refuse."""
    root, sound = as_meant(root), set[str]()

    def check_reference(reference: object) -> None:
        followed: set[str] = set()
        while isinstance(reference, str) and reference not in sound:
            if not reference.startswith("#"):
                found = f"The schema refers to {brief(reference)}, and nothing is ever fetched."
                raise BadRequest(found, "Put that schema under $defs, and refer to #/$defs/NAME.", parameter)
            if reference in followed:
                found = f"The schema's reference {brief(reference)} leads back to itself."
                raise BadRequest(found, "Let it end in a schema.", parameter)
            followed.add(reference)
            target = referred(root, reference)
            reference = target.get("$ref") if isinstance(target, dict) else None
        sound.update(followed)

    def prepared(schema: Any) -> Any:
        if isinstance(schema, list):
            return [prepared(item) for item in schema]
        if not isinstance(schema, dict):
            return schema
        check_reference(schema.get("$ref"))
        kept: dict[str, Any] = {}
        for key, value in schema.items():
            if key in _BY_NAME and isinstance(value, dict):
                kept[key] = {name: prepared(each) for name, each in value.items()}
            elif not _constrains_nothing(key, value):
                kept[key] = value if key in _DATA else prepared(value)
        if "anyOf" not in kept and _are_distinct_constants(kept.get("oneOf")):
            kept["anyOf"] = kept.pop("oneOf")  # the same, and llguidance can enforce it
        if isinstance(kept.get("anyOf"), list):
            kept["anyOf"] = _without_look_around(kept["anyOf"])
        return kept

    return dict(prepared(root))


def _without_look_around(branches: list[Any]) -> list[Any]:
    """pydantic's Decimal is a number, or a string whose pattern llguidance lacks. The number alone is valid.

    If only null would be left, the branches stay and are refused: the field could never be filled.
    """
    kept = [
        each
        for each in branches
        if not (isinstance(each, dict) and _LOOKS_AROUND.search(str(each.get("pattern"))))
    ]
    return branches if all(each == {"type": "null"} for each in kept) else kept


def _constrains_nothing(key: str, value: object) -> bool:
    if key == "format":  # in JSON Schema, an unknown format is only an annotation
        return str(value) not in _KNOWN_FORMATS
    return key in ("description", "$schema") or (key, value) in _ALWAYS_TRUE


def _are_distinct_constants(schemas: object) -> bool:
    if not isinstance(schemas, list) or not all(isinstance(each, dict) for each in schemas):
        return False
    constants = {each["const"] for each in schemas if isinstance(each.get("const"), str | int)}
    return len(constants) == len(schemas)


def referred(root: Any, reference: object) -> Any:
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    for step in reference.split("/")[1:]:
        root = root.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(root, dict) else None
    return root
