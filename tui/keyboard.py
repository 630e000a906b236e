"""Patches three faults in how Textual reads the terminal.

After an ESC in a paste, as in a coloured log, its parser treats the rest as key presses, including Enter.
An Esc that arrives together with the next keys is lost, as their Alt. And a byte that is not UTF-8 crashes
the app.
"""

import codecs
import re
import sys
from collections.abc import Iterator
from functools import partial

from textual._xterm_parser import XTermParser
from textual.events import Key
from textual.message import Message

from .text import printable

_ESCAPE, _START, _END = "\x1b", "\x1b[200~", "\x1b[201~"
# Before a Ctrl key, or before a word, ESC is the Esc key. That leaves Alt with one key, the sequences that
# begin with O, P or [, and the Alt+B, Alt+D and Alt+F that move and delete by words.
_ESC_KEYS = re.compile(r"(\x1b+)(?=[\x01-\x07\x0b\x0c\x0e-\x1a]|(?![OPbdf_])[\w/][^\x1b])")


class PasteParser(XTermParser):
    _is_pasting = False
    _recent = ""  # already passed on, because a lone ESC is a key press and cannot wait
    _held = ""  # possibly the start of the end-of-paste sequence

    def feed(self, data: str) -> Iterator[Message]:
        if not data:  # the end of the input
            yield from super().feed(data)
        while data:
            passed, data = self._pasted(data) if self._is_pasting else self._typed(data)
            for at, part in enumerate(_ESC_KEYS.split(passed)):
                if at % 2:
                    yield from (Key("escape", _ESCAPE) for _ in part)
                elif part:
                    yield from super().feed(part)

    def _typed(self, data: str) -> tuple[str, str]:
        before, start, rest = (self._recent + data).partition(_START)
        self._is_pasting, self._recent = bool(start), "" if start else before[-len(_START) :]
        return data[: len(data) - len(rest)], rest

    def _pasted(self, data: str) -> tuple[str, str]:
        text, end, rest = (self._held + data).partition(_END)
        self._is_pasting, self._held = not end, ""
        if not end and (at := text.rfind(_ESCAPE)) >= 0 and _END.startswith(text[at:]):
            text, self._held = text[:at], text[at:]
        return text.replace(_ESCAPE, printable(_ESCAPE)) + end, rest


def patch_textual() -> None:
    if sys.platform != "win32":
        from textual.drivers import linux_driver

        vars(linux_driver).update(
            XTermParser=PasteParser,
            getincrementaldecoder=lambda name: partial(codecs.getincrementaldecoder(name), "replace"),
        )
