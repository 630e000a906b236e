"""Refuses a bad number before Typer does, whose usage error has no fix and names no config file."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, get_args

from ...engine.errors import BadSetting, brief
from ...engine.settings import checked_setting
from ..options import TYPES
from .words import GivenOption


def bad_number(given: GivenOption, command: Any) -> Iterator[BadSetting]:
    """Nothing if the value is sound, or if the option of this Typer command takes no number."""
    name = next((option.name for option in command.params if given.flag in option.opts), "")
    if not (parameter := inspect.signature(command.callback).parameters.get(name)):
        return
    declared, option = get_args(parameter.annotation)[:2]
    kind, text = (get_args(declared) or [declared])[0], given.values[0]  # int, of `int | None`
    if kind not in (int, float):
        return
    least, most = option.min, option.max
    with suppress(ValueError):
        number = kind(text)
        if (least is None or number >= least) and (most is None or number <= most):
            return
    limits = f" from {least}" * (least is not None) + f" to {most}" * (most is not None)
    fix = f"Give a {'whole ' * (kind is int)}number{limits}."
    if TYPES.get(name) is float:  # a setting knows its own range
        try:
            checked_setting(name, text)
        except BadSetting as error:
            fix = error.fix
    yield given.error(f"{given.flag} is {brief(text)}.", fix)
