"""--chat-template, --tool-call-parser and --reasoning-parser, checked before anything is downloaded."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from ..decoding import decode_text
from ..errors import BadSetting, brief
from ..settings import Settings, flag
from .chat.template import MAX_TEMPLATE_BYTES, ChatTemplate
from .parsers.formats import REASONING_PARSERS, TOOL_CALL_PARSERS, ThinkingFormat, ToolFormat

_AUTO_TOOL_CALLS = "the model's tool call format is detected, or else it is taught one"
_AUTO_REASONING = "the model's markers, such as <think>, are detected"


@dataclass(frozen=True)
class TextOptions:
    template: ChatTemplate | None = None
    tool_call_parser: str = "auto"
    reasoning_parser: str = "auto"

    def call_format(self, found: ToolFormat) -> ToolFormat:
        """The format to use. If the named parser covers several, the one `found` in the template wins."""
        asked = TOOL_CALL_PARSERS.get(self.tool_call_parser, found)
        return found if asked.parser == found.parser else asked

    def thinking(self, has_marker: Callable[[str], bool]) -> ThinkingFormat | None:
        if self.reasoning_parser != "auto":
            return REASONING_PARSERS.get(self.reasoning_parser)
        return next((each for each in REASONING_PARSERS.values() if has_marker(each.sign)), None)


def text_options(settings: Settings) -> TextOptions:
    return TextOptions(
        None if settings.chat_template is None else _template(os.fspath(settings.chat_template)),
        _name("tool_call_parser", settings.tool_call_parser, TOOL_CALL_PARSERS, _AUTO_TOOL_CALLS),
        _name("reasoning_parser", settings.reasoning_parser, (*REASONING_PARSERS, "none"), _AUTO_REASONING),
    )


def _name(setting: str, value: str, known: Iterable[str], if_unset: str) -> str:
    name, choices = str(value).strip().lower().replace("-", "_"), ("auto", *known)
    if name not in choices:
        fix = f"Leave it out, and {if_unset}. Or choose from {', '.join(choices)}."
        raise BadSetting(f"{flag(setting)} is {brief(value)}.", fix)
    return name


def _template(given: str) -> ChatTemplate:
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
