"""Reads the text files and pictures that go with a message, and puts them as a model reads them."""

import os
import re
import shlex
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

from ...engine.errors import BadRequest
from ...engine.text.pictures import decoding
from ..text import MAX_INPUT_BYTES, decoded, one_line
from .records import Attached, AttachedPicture, Attachment, Message

_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"RIFF....WEBP",
}
_SUFFIXES = (".png", ".jpg", ".jpeg", ".gif", ".webp")
_OTHER_SUFFIXES = (".avif", ".bmp", ".heic", ".tif", ".tiff")  # which are refused as pictures, not as text
_LONGEST_PATH = 4096


def typed_path(typed: str) -> Path:
    """Dropping a file on a terminal types its path quoted, escaped or as a URL."""
    spellings = [typed.strip(), unquote(typed.strip().removeprefix("file://"))]
    with suppress(ValueError):
        spellings += words if len(words := shlex.split(typed)) == 1 else []
    paths = [Path(os.path.expanduser(spelling)) for spelling in spellings]
    return next(filter(os.path.exists, paths), paths[-1 if typed.strip()[:1] in ("'", '"') else 0])


def is_dropped_picture(pasted: str) -> bool:
    """Whether the text is only a picture's full path, as a terminal types it for a dropped file."""
    if len(pasted) > _LONGEST_PATH or not any(suffix in pasted.lower() for suffix in _SUFFIXES):
        return False
    path = typed_path(pasted)
    return path.is_absolute() and path.suffix.lower() in _SUFFIXES and os.path.isfile(path)


def read_attachment(typed: str, warn: Callable[[str], object]) -> Attached:
    content = _read(path := typed_path(typed))
    if _media_type(content) or path.suffix.lower() in _SUFFIXES + _OTHER_SUFFIXES:
        return _picture(path, content)
    if not (text := decoded(content, path.name, warn)).strip():
        raise BadRequest(f"{path.name} is empty.", "Choose another file.")
    return Attachment(one_line(path.name), text)


def read_picture(typed: str) -> AttachedPicture:
    if re.match("https?://", typed, re.IGNORECASE):
        raise BadRequest(f"{typed} is a URL, and snugllm never fetches a picture.", "Download it first.")
    path = typed_path(typed)
    return _picture(path, _read(path))


def _read(path: Path) -> bytes:
    """One byte past a limit is enough to refuse it."""
    try:
        if path.exists() and not path.is_file():  # reading a pipe might never end
            raise BadRequest(f"{path} is not a file.", "Give a file's path.")
        with path.open("rb") as stream:
            return stream.read(max(MAX_INPUT_BYTES, decoding.MOST_PICTURE_BYTES) + 1)
    except BadRequest:
        raise
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise BadRequest(f"Cannot read {path}: {cause}.", "Check the path.") from None


def _media_type(content: bytes) -> str:
    return next((kind for kind, start in _SIGNATURES.items() if re.match(start, content, re.DOTALL)), "")


def _picture(path: Path, content: bytes) -> AttachedPicture:
    """It is decoded now, so that a bad one is refused by its name."""
    with decoding.decoded(content, name := one_line(path.name)):
        return AttachedPicture(name, _media_type(content), content)


def with_attachments(message: Message, picture_note: str = "") -> str:
    """The message's text after its text files. Each picture is put as `picture_note`, with its name in it."""
    parts = [picture_note.format(picture.name) for picture in message.pictures]
    for attachment in message.text_files:
        fence = "`" * (1 + max(map(len, re.findall("`+", attachment.text + " ``"))))
        parts.append(f"{attachment.name}:\n{fence}\n{attachment.text.rstrip()}\n{fence}")
    return "\n\n".join(filter(None, (*parts, message.text)))
