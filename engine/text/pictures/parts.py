"""The parts of a message that are pictures. A client's picture is always in the request itself."""

import base64
import binascii
import io
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from ...errors import BadRequest, brief
from ...units import MIB
from .decoding import MOST_PICTURE_BYTES

PICTURE_TYPES = ("image_url", "image", "input_image")
MOST_BASE64_BYTES = 20 * MIB  # of all the pictures in one HTTP request
# Stands for a picture in a message's text. These are Unicode non-characters, which no client's text keeps.
MARK = "\ufdd3\ufdee\ufde3\ufdd7"
_DATA_URL = re.compile(r"\s*data:[^,]{0,200};base64,", re.IGNORECASE)
_URL_SAFE = str.maketrans("-_", "+/")


class Attached(NamedTuple):
    content: bytes
    where: str  # in the request


def attached(part: Mapping[str, object], where: str) -> Attached:
    """JSON can give only base64. A Python caller may also give bytes, a `Path` or a Pillow image."""
    given = _given(part)
    if isinstance(given, bytes | bytearray | memoryview):
        return Attached(bytes(given), where)
    if isinstance(given, os.PathLike):
        return Attached(read_picture(Path(given)), os.fspath(given))
    if save := getattr(given, "save", None):
        save(file := io.BytesIO(), "PNG", compress_level=1)
        return Attached(file.getvalue(), where)
    form = "in a source of type base64." if "source" in part else "as data:image/png;base64,..."
    if not isinstance(given, str):
        raise BadRequest(f"{where} holds no picture.", f"Send one {form}", where)
    if not (prefix := _DATA_URL.match(given)):
        found = (
            f"{where} is {brief(given[:60])}, and snugllm never fetches a URL or reads a path or a file id."
        )
        raise BadRequest(found, f"Send the picture itself, {form}", where)
    return _from_base64(given[prefix.end() :], where)


def is_picture(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in PICTURE_TYPES


def is_elsewhere(part: Mapping[str, object]) -> bool:
    """It is named by a URL, a path or a file id."""
    return isinstance(given := _given(part), str) and not _DATA_URL.match(given)


def _given(part: Mapping[str, object]) -> object:
    given = next(filter(None, map(part.get, ("image_url", "image", "url", "file_id", "source"))), None)
    match given:
        case {"type": "base64", "data": str(text)}:  # Anthropic's source
            return f"data:;base64,{text}"
        case {"url": inner} | {"file_id": inner}:
            return inner
    return given


def _from_base64(text: str, where: str) -> Attached:
    try:
        return Attached(base64.b64decode(text.translate(_URL_SAFE) + "=="), where)
    except (binascii.Error, ValueError):
        raise BadRequest(f"{where} is not valid base64.", "Send it again.", where) from None


def read_picture(path: Path) -> bytes:
    """One byte past the limit is enough to refuse it."""
    try:
        with path.open("rb") as file:
            return file.read(MOST_PICTURE_BYTES + 1)
    except OSError as error:
        raise BadRequest(f"Cannot read {path}: {error.strerror}.", "Check the path.") from None
