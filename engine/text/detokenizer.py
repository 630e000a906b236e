"""The incremental detokenizer: it never splits a character or leaks the start of a stop string."""

import codecs
from collections.abc import Sequence


class Detokenizer:
    def __init__(self, *, drop_leading_space: bool = False) -> None:
        self._drop_space = drop_leading_space
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def feed(self, piece: bytes, *, last: bool = False) -> str:
        if piece and self._drop_space:
            piece, self._drop_space = piece.removeprefix(b" "), False
        return self._decoder.decode(piece, final=last)


class StopStrings:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held = stops, ""
        self.found: str | None = None

    def feed(self, text: str, *, last: bool = False) -> str:
        """Returns the text that is now known not to be part of a stop string."""
        text = self._held + text
        # The stop that ends first wins, so the result does not depend on where tokens were cut.
        if found := [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]:
            end, at = min(found)
            self.found, self._held = text[at:end], ""
            return text[:at]
        safe = len(text) if last else possible_start(text, self._stops)
        self._held = text[safe:]
        return text[:safe]


def possible_start(text: str, wanted: Sequence[str], start: int = 0) -> int:
    """The index at which `text` ends in a prefix of one of `wanted`, or else its length."""
    earliest = len(text)
    for whole in wanted:
        at = text.find(whole[0], max(start, len(text) - len(whole)))
        while 0 <= at < earliest and not whole.startswith(text[at:]):
            at = text.find(whole[0], at + 1)
        earliest = earliest if at < 0 else min(at, earliest)
    return earliest
