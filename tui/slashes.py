"""Tells a slash command from a message, in the same way on the full screen and line by line."""

import os
import re
from collections.abc import Collection
from difflib import get_close_matches

from ..engine.errors import BadRequest

_COMMAND = re.compile(r"(/(?:[a-zA-Z][\w-]*|\?|$))(?:[ \t]+(.*))?", re.ASCII)


def as_command(line: str, known: Collection[str]) -> tuple[str, str] | None:
    """The command's name, which may be unknown, and its text. None for a message, as `/tmp is full` is."""
    if not (match := _COMMAND.fullmatch(line.strip())):
        return None
    name, text = match[1].lower(), match[2] or ""
    return None if name not in known and text and os.path.exists(match[1]) else (name, text)


def unknown(name: str, known: Collection[str], fix: str) -> BadRequest:
    near = [each for each in known if each.startswith(name) and name != "/"]
    near = near or get_close_matches(name, known, 1, 0.7)
    return BadRequest(f"There is no command {name}.", f"Did you mean {near[0]}? {fix}" if near else fix)


def unescaped(line: str) -> str:
    """`//help` is the message `/help`. Any other text keeps its slashes, as `// a comment` does."""
    return (
        line[1:] if line.startswith("//") and len(line) > 2 and _COMMAND.fullmatch(line[1:].strip()) else line
    )


def escaped(message: str) -> str:
    return f"/{message}" if unescaped(f"/{message}") == message else message
