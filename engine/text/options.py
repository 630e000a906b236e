"""The options for templates, parsers and sampling defaults, checked before anything is downloaded."""

import difflib
import os
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from ..checkpoint.formats.mistral import MISTRAL
from ..decoding import decode_text
from ..errors import BadSetting, brief
from ..events import Notice
from ..models.model import Model
from ..settings import Settings, flag, refuse_all
from .chat.template import MAX_TEMPLATE_BYTES, RESERVED_NAMES, ChatTemplate
from .generation_config import GenerationOptions, generation_options
from .parsers.formats import REASONING_PARSERS, TOOL_CALL_PARSERS, ThinkingFormat, ToolFormat

_AUTO_TOOL_CALLS = "the model's tool call format is detected, or else it is taught one"
_AUTO_REASONING = "the model's markers, such as <think>, are detected"
_PARSERS: dict[str, tuple[Collection[str], str]] = {
    "tool_call_parser": (TOOL_CALL_PARSERS, _AUTO_TOOL_CALLS),
    "reasoning_parser": ((*REASONING_PARSERS, "none"), _AUTO_REASONING),
}
# Formats made of one family's own tokens, which a prompt cannot teach another. Detection still finds them.
_OWNERS = {"openai": "gpt_oss", "openai_gptoss": "gpt_oss", "lfm2": "lfm2"}


@dataclass(frozen=True)
class TextOptions:
    template: ChatTemplate | None = None
    tool_call_parser: str = "auto"
    reasoning_parser: str = "auto"
    template_kwargs: Mapping[str, Any] = field(default_factory=dict, hash=False)  # a request's come first
    generation: GenerationOptions = field(default_factory=GenerationOptions)
    notices: tuple[Notice, ...] = ()

    def call_format(self, found: ToolFormat) -> ToolFormat:
        """The format to use. If the named parser covers several, the one `found` in the template wins."""
        asked = TOOL_CALL_PARSERS.get(self.tool_call_parser, found)
        return found if asked.parser == found.parser else asked

    def thinking(self, has_marker: Callable[[str], bool]) -> ThinkingFormat | None:
        if self.reasoning_parser != "auto":
            return REASONING_PARSERS.get(self.reasoning_parser)
        return next((each for each in REASONING_PARSERS.values() if has_marker(each.sign)), None)


def _checked(settings: Settings) -> tuple[dict[str, Any], list[BadSetting]]:
    checked: dict[str, Any] = {}
    errors = []
    checks: dict[str, Callable[[Settings], Any]] = {
        "template": _template,
        "template_kwargs": _template_kwargs,
        "generation": generation_options,
        **{setting: partial(_parser_name, setting) for setting in _PARSERS},
    }
    for name, check in checks.items():
        try:
            checked[name] = check(settings)
        except BadSetting as error:
            errors.append(error)
    return checked, errors


def text_option_errors(settings: Settings) -> list[BadSetting]:
    return _checked(settings)[1]


def text_options(settings: Settings) -> TextOptions:
    checked, errors = _checked(settings)
    refuse_all(errors)
    notices = []
    for setting, (known, if_unset) in _PARSERS.items():
        if checked[setting] not in ("auto", *known):
            notices.append(_lacked_parser(setting, checked.pop(setting), known, if_unset))
    return TextOptions(**checked, notices=(*notices, *checked["generation"].notices))


def text_options_for(model: Model, settings: Settings) -> TextOptions:
    options = _without_foreign_parsers(text_options(settings), model.spec.architecture)
    if model.checkpoint.selection.tokenizer is not MISTRAL:
        return options
    cause = "Mistral's tokenizer builds its prompts without a template"
    if options.template:
        raise BadSetting(f"{cause}.", "Leave out --chat-template, or add --tokenizer-mode hf.")
    if unread := sorted(options.template_kwargs.keys() - {"enable_thinking"}):
        message = f"{cause}, so {brief(unread[0])} in --default-chat-template-kwargs has no effect."
        unused = Notice("unused_option", "warning", message)
        return replace(options, notices=(*options.notices, unused))
    return options


def _without_foreign_parsers(options: TextOptions, architecture: str) -> TextOptions:
    for setting, (_, if_unset) in _PARSERS.items():
        name = getattr(options, setting)
        if not architecture.startswith(owner := _OWNERS.get(name, "")):
            message = (
                f"{flag(setting)} {name} is for {owner} models and this is {architecture}, so {if_unset}."
            )
            notices = (*options.notices, Notice("unused_option", "warning", message))
            unset: dict[str, Any] = {setting: "auto"}
            options = replace(options, notices=notices, **unset)
    return options


def _parser_name(setting: str, settings: Settings) -> str:
    """Any name is taken. What cannot be one, such as `?`, is answered with the list."""
    name: str = getattr(settings, setting).replace("-", "_")
    if not re.fullmatch(r"\w[\w.]*", name):
        names = ", ".join(("auto", *_PARSERS[setting][0]))
        raise BadSetting(f"{flag(setting)} is {brief(name)}, which is not a name.", f"Give one of {names}.")
    return name


def _lacked_parser(setting: str, name: str, known: Collection[str], if_unset: str) -> Notice:
    """vLLM has a parser for nearly every family, and gains more. Detection needs none of their names."""
    close = difflib.get_close_matches(name[:60], known, 1, 0.8)
    message = f"{flag(setting)} is {brief(name)}, which snugllm lacks, so {if_unset}."
    return Notice("unused_option", "warning", message, f"Did you mean {close[0]}?" if close else "")


def _template_kwargs(settings: Settings) -> dict[str, Any]:
    values = settings.default_chat_template_kwargs
    values = values if isinstance(values, dict) else {}
    if reserved := [key for key in values if key in RESERVED_NAMES]:
        found = f"--default-chat-template-kwargs sets {reserved[0]}, which snugllm gives the template itself."
        raise BadSetting(found, "Leave it out.")
    return values


def _template(settings: Settings) -> ChatTemplate | None:
    if settings.chat_template is None:
        return None
    given = os.fspath(settings.chat_template)
    source = given if ("{{" in given or "{%" in given) and not os.path.exists(given) else _read(given)
    if "{{" not in source and "{%" not in source:
        raise BadSetting(f"--chat-template {given} holds no Jinja.", "Give a chat template.")
    return ChatTemplate(source.removeprefix("\ufeff"), "--chat-template", BadSetting)


def _read(name: str) -> str:
    try:
        with Path(name).expanduser().open("rb") as file:
            content = file.read(MAX_TEMPLATE_BYTES + 1)
    except (OSError, ValueError, RuntimeError) as error:
        cause = getattr(error, "strerror", None) or error
        found = f"--chat-template is {brief(name)}, which cannot be read: {cause}."
        raise BadSetting(found, "Give a Jinja template's file, or its text.") from None
    try:
        return decode_text(content).text
    except UnicodeError:
        raise BadSetting(f"--chat-template {name} is not UTF-8 text.", "Save it as UTF-8.") from None
