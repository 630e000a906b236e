"""Decodes a log (gzip, UTF-16, ANSI colours, JSON records) to rows of plain text, in bounded batches.

A row is a line, or part of one. A row that is not its line's last ends in `BREAK` or `FOLD`.
"""

import codecs
import json
import re
import zlib
from collections.abc import Iterator
from itertools import chain
from typing import BinaryIO

from ...decoding import UNICODE, decode_text
from ...errors import BadSetting

BREAK = "\r"  # a progress bar's next state, or a new line inside a JSON string
FOLD = "\v"  # the text runs straight on
CHUNK_BYTES = 1 << 18
_ROW_CHARACTERS = 2048
_GZIP = b"\x1f\x8b\x08"
_ENCODINGS = (*UNICODE, "utf_16_le", "utf_16_be")
# What the escape character becomes in syslog, a pager and a browser.
_ESCAPES = ("#033[", "^[[", "\\x1b[", "\\033[", "\u241b[", "\ufffd[")
_SEQUENCE = re.compile(r"\x1b(?:\[[0-?]{0,32}+[ -/]{0,2}+[@-~]|\][^\x07\x1b\n]{0,256}+\x07?|\(B|\\)")
_BARE_COLOUR = re.compile(r"\[\d{1,2}(?:;\d{1,3}){0,5}m")
_RETURNS = re.compile(r"\r\r++")
_JSON_MESSAGE_KEYS = ("log", "message", "msg", "MESSAGE", "textPayload")
_JSON_ERROR_KEYS = ("error", "exc_text", "exc_info", "exception")
_FLAT_TRACEBACK = "(most recent call last):\\n"


def batches(stream: BinaryIO) -> Iterator[list[str]]:
    rest, newline = "", ""
    for text in _texts(stream):
        text = rest + text.replace("\0", "").replace("\ufeff", "").replace(FOLD, " ")
        newline = newline or ("\r" if "\r" in text and "\n" not in text else "\n")
        if newline == "\r" and "\n" not in text:
            text = text.replace("\r", "\n")
        lines, ended, rest = text.rpartition("\n")
        if ended:
            yield _rows(lines)
        if len(rest) > CHUNK_BYTES:
            yield _rows(rest[:-_ROW_CHARACTERS] + FOLD)
            rest = rest[-_ROW_CHARACTERS:]
    if rest:
        yield _rows(rest)


def _chunks(stream: BinaryIO) -> Iterator[bytes]:
    """Yields chunks of one size, however little a pipe gives at a time."""
    held = bytearray()
    while piece := stream.read(CHUNK_BYTES - len(held)):
        held += piece
        if len(held) == CHUNK_BYTES:
            yield bytes(held)
            held.clear()
    yield bytes(held)


def _inflated(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """An archive that is cut short gives what it has, since a log may be copied while it is written."""
    inflater, whole = zlib.decompressobj(wbits=31), False
    for chunk in chunks:
        while chunk:
            try:
                yield inflater.decompress(chunk, CHUNK_BYTES)
            except zlib.error as error:
                if whole:  # padding after the last member
                    return
                raise BadSetting(f"The log is a damaged gzip file ({error}).", "Copy it again.") from None
            chunk, whole = inflater.unconsumed_tail, inflater.eof
            if whole:
                chunk, inflater = inflater.unused_data, zlib.decompressobj(wbits=31)
    yield inflater.flush()


def _texts(stream: BinaryIO) -> Iterator[str]:
    chunks = _chunks(stream)
    first = next(chunks)
    if first.startswith(_GZIP):
        chunks = _inflated(chain([first], chunks))
        first = next(chunks)
    head = first[: min(4096, len(first) // 4 * 4)]  # whole code units
    encoding = decode_text(head, _ENCODINGS, "replace", scored_bytes=len(head)).encoding
    return codecs.iterdecode(chain([first], chunks), encoding, "replace")


def _rows(text: str) -> list[str]:
    if text.startswith("{") or "\n{" in text:
        text = "\n".join(map(_from_json, text.split("\n")))
    if _FLAT_TRACEBACK in text:
        text = "\n".join(x.replace("\\n", BREAK) if _FLAT_TRACEBACK in x else x for x in text.split("\n"))
    for spelling in _ESCAPES:
        if spelling[0] in text:
            text = text.replace(spelling, "\x1b[")
    text = _BARE_COLOUR.sub("", _SEQUENCE.sub("", text))
    if BREAK in text:
        text = _RETURNS.sub(BREAK, text).removesuffix(BREAK)
        text = text.replace("\r\n", "\n").replace(BREAK, BREAK + "\n")
    rows = text.split("\n")
    return rows if max(map(len, rows)) <= _ROW_CHARACTERS else [*chain.from_iterable(map(_folded, rows))]


def _folded(row: str) -> list[str]:
    starts = range(0, len(row.rstrip(BREAK + FOLD)) or 1, _ROW_CHARACTERS)
    return [*(row[start : start + _ROW_CHARACTERS] + FOLD for start in starts[:-1]), row[starts[-1] :]]


def _from_json(line: str) -> str:
    """The text of a record of Docker's, journald's or a JSON logger's."""
    if len(line) < 16 or not line.startswith(('{"', '{ "')):
        return line
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return line
    values = map(record.get, _JSON_MESSAGE_KEYS + _JSON_ERROR_KEYS)
    texts = [value.rstrip() for value in values if isinstance(value, str)]
    if not texts:
        return line
    level = record.get("levelname") or record.get("level")
    label = f"[{level.upper()}] " if isinstance(level, str) else ""
    return (label + "\n".join(texts)).replace("\n", BREAK)
