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
from .decoding import MOST_PICTURE_BYTES

PICTURE_TYPES = ("image_url", "image", "input_image")
# Stands for a picture in a message's text. These are Unicode non-characters, which no client's text keeps.
MARK = "\ufdd3\ufdee\ufde3\ufdd7"
_DATA_URL = re.compile(r"\s*data:[^,]{0,200};base64,", re.IGNORECASE)
_URL_SAFE = str.maketrans("-_", "+/")


class Attached(NamedTuple):
    content: bytes
    where: str  # in the request


def attached(part: Mapping[str, object], where: str) -> Attached:
    """JSON can give only a data: URL. A Python caller may also give bytes, a `Path` or a Pillow image."""
    given = part.get("image_url") or part.get("image") or part.get("url")
    given = given.get("url") if isinstance(given, Mapping) else given
    if isinstance(given, bytes | bytearray | memoryview):
        return Attached(bytes(given), where)
    if isinstance(given, os.PathLike):
        return Attached(read_picture(Path(given)), os.fspath(given))
    if save := getattr(given, "save", None):
        save(file := io.BytesIO(), "PNG", compress_level=1)
        return Attached(file.getvalue(), where)
    if not (isinstance(given, str) and (prefix := _DATA_URL.match(given))):
        found = f"{where} is {brief(given)}, and snugllm never fetches a URL or reads a path for a client."
        raise BadRequest(found, "Send the picture itself, as data:image/png;base64,...", where)
    try:
        return Attached(base64.b64decode(given[prefix.end() :].translate(_URL_SAFE) + "=="), where)
    except (binascii.Error, ValueError):
        raise BadRequest(f"{where} is not valid base64.", "Send it again.", where) from None


def read_picture(path: Path) -> bytes:
    """One byte past the limit is enough to refuse it."""
    try:
        with path.open("rb") as file:
            return file.read(MOST_PICTURE_BYTES + 1)
    except OSError as error:
        raise BadRequest(f"Cannot read {path}: {error.strerror}.", "Check the path.") from None
