"""Validates and copies the JSON that a client sends: schemas, tool arguments and chat_template_kwargs."""

import json
import math
from collections.abc import Callable, Mapping
from typing import Any

from ..errors import BadRequest, brief, check_unicode

MAX_DEPTH = 64


def plain_json(value: object, where: str, depth: int = 0) -> Any:
    """A copy made of JSON's own types, so that a template can reach no other object through it."""
    if isinstance(value, str):
        return check_unicode(str(value), where)
    if value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if depth >= MAX_DEPTH:
        raise BadRequest(f"{where} is nested more than {MAX_DEPTH} deep.", "Flatten it.", where)
    if isinstance(value, list | tuple):
        return [plain_json(item, where, depth + 1) for item in value]
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {check_unicode(key, where): plain_json(item, where, depth + 1) for key, item in value.items()}
    raise BadRequest(f"{where} holds {brief(value)}.", "Give only what JSON can hold.", where)


def plain_object(value: object, where: str) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise BadRequest(f"{where} is {brief(value)}.", "Give an object.", where)
    plain: dict[str, Any] = plain_json(value, where)
    return plain


def plain_text(value: object, where: str) -> str:
    """Checks a string. Null counts as the empty string."""
    if not isinstance(value, str | None):
        raise BadRequest(f"{where} is {brief(value)}.", "Give a string.", where)
    return check_unicode(value or "", where)


def map_strings(value: Any, change: Callable[[str], str], change_key: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, list):
        return [map_strings(item, change, change_key) for item in value]
    if isinstance(value, dict):
        return {change_key(key): map_strings(item, change, change_key) for key, item in value.items()}
    return value


def to_json(value: object) -> str:
    """JSON with Unicode left unescaped, as models were trained to write it."""
    return json.dumps(value, ensure_ascii=False)
