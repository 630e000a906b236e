"""The config file's `models` list, in which each model has its own name, options and default sampling."""

from typing import Any

from ...engine.errors import BadSetting, brief
from ...engine.planning.lineup import Listed
from ...engine.settings import Settings, checked_setting
from ..options import TYPES
from .config_file import ConfigEntry
from .words import GivenOption, KnownOptions

_SHORTHANDS = {"name": "served-model-name", "sampling": "override-generation-config"}


def listed_model(entries: list[ConfigEntry], known: KnownOptions) -> Listed:
    model, names, options = "", list[str](), dict[str, Any]()
    for entry in entries:
        key = entry.key.strip().removeprefix("--")
        given = known.option(f"--{_SHORTHANDS.get(key, key)}", entry.values, entry.place)
        name = given.flag.removeprefix("--").replace("-", "_")
        if given.flag not in known.arities:
            raise known.refusal(given)
        if name == "model":
            model = given.values[0]
        elif name == "served_model_name":
            names = [value.strip() for value in given.values]
        elif name in TYPES and not given.keys:
            options[name] = _value(name, given)
        else:
            fix = "Write its value whole." if given.keys else "Put it at the top level of the file."
            raise given.error(f"{key} cannot be set for one model.", fix)
    place = GivenOption("--model", [], place=entries[0].place)
    if not model.strip() or not all(names):
        lacking = "an empty name" if model.strip() else "no `model`"
        raise place.error(
            f"this entry has {lacking}.", "Write it as `- model: MODEL`, with its options below."
        )
    try:
        Settings(model, **options)
    except BadSetting as error:
        raise place.error(error.message, error.fix) from None
    return Listed(model, tuple(names), options)


def _value(name: str, given: GivenOption) -> Any:
    kind, text = TYPES[name], given.values[0]
    try:
        return checked_setting(name, text == "true" if kind is bool else kind(text))
    except BadSetting as error:
        raise given.error(error.message, error.fix) from None
    except ValueError:
        raise given.error(f"{given.flag} is {brief(text)}.", "Give a number.") from None
