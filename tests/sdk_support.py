"""The least value of each type that an SDK can send."""

from collections.abc import Iterable
from types import UnionType
from typing import Annotated, Literal, Required, Union, get_args, get_origin

from typing_extensions import get_type_hints, is_typeddict


def least(kind):
    origin, arguments = get_origin(kind), get_args(kind)
    if is_typeddict(kind):
        hints = get_type_hints(kind, include_extras=True).items()
        return {name: least(hint) for name, hint in hints if name == "type" or get_origin(hint) is Required}
    if origin is Literal:
        return arguments[0]
    if origin in (Required, Annotated, Union, UnionType):
        return least(arguments[0])
    if origin and origin is not dict and issubclass(origin, Iterable):
        return [least(arguments[0])]
    return {str: "x", int: 1, float: 1, bool: False}.get(kind, {})


def members(union):
    return [least(kind) for kind in get_args(union) if is_typeddict(kind)]
