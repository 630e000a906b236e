"""Reads the values that are plainly right, and leaves the rest to Typer.

Typer would import pydantic even to pass a string through, which is a third of the doctor's time.
"""

import inspect
import re
from collections.abc import Callable
from functools import partial
from typing import Any, get_args

_NUMBERS = {int: r"[0-9]{1,18}", float: r"[0-9]{1,18}(\.[0-9]{1,18})?"}


def read_plain_values(command: Any, function: Callable[..., None], context: Any) -> None:
    """`command` is what Typer made of `function`, and `context` names its help option."""
    declared = inspect.signature(function).parameters
    for parameter in command.get_params(context):
        annotation = declared[parameter.name].annotation if parameter.name in declared else None
        if not (parameter.multiple or parameter.required):
            parameter.process_value = partial(_process, parameter, annotation, parameter.process_value)


def _process(parameter: Any, annotation: Any, typers: Callable[..., Any], context: Any, value: Any) -> Any:
    if value is None:
        return parameter.callback(context, parameter, value) if parameter.callback else value
    if annotation is None or parameter.callback:
        return typers(context, value)
    optional, option = get_args(annotation)
    kind = (*get_args(optional), optional)[0]
    if kind in (str, bool) and type(value) is kind:
        return value
    if kind in _NUMBERS and re.fullmatch(_NUMBERS[kind], str(value)):
        number = kind(value)
        if (option.min is None or number >= option.min) and (option.max is None or number <= option.max):
            return number
    return typers(context, value)
