"""Decodes, escapes and formats text from users, files and models for display in a terminal."""

import re
import time
from collections.abc import Callable

from ..engine.decoding import UNICODE, UTF_8, WINDOWS_1252, decode_text
from ..engine.errors import BadRequest

MAX_INPUT_BYTES = 16 << 20

# C0 and C1 controls, bidirectional overrides, and the lone surrogates that a file name may hold.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_AGES = ((86_400, "day"), (3600, "hour"), (60, "minute"))


def printable(text: str) -> str:
    """Replaces control characters by symbols (ESC by ␛), so that they cannot drive the terminal."""
    return _CONTROLS.sub(
        lambda match: chr(0x2400 + ord(match[0])) if match[0] < " " else "\ufffd", text.replace("\r", "")
    )


def one_line(text: str, most: int = 200) -> str:
    line = " ".join(printable(text[: 8 * most]).split())
    return line if len(line) <= most else f"{line[: most - 1].rstrip()}…"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def ago(moment: float) -> str:
    seconds = time.time() - moment
    if seconds > 30 * 86_400:
        return time.strftime("%Y-%m-%d", time.localtime(moment))
    ages = (f"{counted(int(seconds // span), unit)} ago" for span, unit in _AGES if seconds >= span)
    return next(ages, "just now")


def unix_lines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def decoded(content: bytes, subject: str, warn: Callable[[str], object]) -> str:
    """Decodes UTF-8, UTF-16 or Windows-1252. `subject` names the input in warnings and errors."""
    if len(content) > MAX_INPUT_BYTES:
        limit = f"{MAX_INPUT_BYTES >> 20} MiB"
        raise BadRequest(f"{subject} is over {limit}, far past any context.", "Give a part of it.")
    text, encoding = decode_text(content, (*UNICODE, WINDOWS_1252), "replace")
    if "\0" in text:
        raise BadRequest(f"{subject} is binary, not text.", "Convert it to UTF-8 text first.")
    if encoding == WINDOWS_1252:
        warn(f"{subject} is not UTF-8, so it was read as Windows-1252. If that is wrong, use iconv.")
    elif encoding == UTF_8 and text.count("\ufffd") > content.count("\ufffd".encode()):
        warn(f"{subject} has damaged characters, which are shown as \ufffd.")
    return unix_lines(text)
