"""Finds known phrases in a log, even where a terminal has wrapped them.

Text and phrases are both squeezed: white space goes, so a line break cannot part a phrase.
"""

import re
from collections.abc import Iterable, Iterator
from functools import cache

Values = dict[str, str | float]

_QUOTES = bytes.maketrans(b'"`', b"''")
_BLANKS = bytes([*range(10), *range(11, 33), 127]) + b"\\"
_FIELD = re.compile(r"(\{\w+(?::\w+)?\}|~)")
_NUMBER = r"-?\d{1,12}+(?:,\d{3}(?!\d)){0,3}+(?:\.\d{1,9}+)?+"
_KINDS = {
    "": _NUMBER,
    "size": rf"{_NUMBER}(?:[kmgt]i?b|bytes|b)",
    "text": r"[^']{1,240}?",
    "word": r"[\w-]{1,40}",
    "if": "",
}
_GRAM = 8


def squeezed(text: str) -> bytes:
    """Keeps only new lines and printable ASCII, without blanks or backslashes, and with one kind of quote."""
    return text.encode("ascii", "ignore").translate(_QUOTES, _BLANKS)


@cache
def _pattern(phrase: str) -> re.Pattern[bytes]:
    """`{name}` is a number, `{name:size}` has a unit, `{name:text}` has no quote, and `~` is a gap.

    `{name:word}` is one identifier. `{name:if}` matches nothing, and records that the phrase was seen.
    """
    pattern = ""
    for index, part in enumerate(_FIELD.split(phrase)):
        if index % 2 == 0:
            pattern += re.escape(squeezed(part).decode())
        elif part == "~":
            pattern += ".{0,300}?"
        else:
            name, _, kind = part[1:-1].partition(":")
            pattern += f"(?P<{name}__{kind}>{_KINDS[kind]})"
    return re.compile(pattern.encode(), re.IGNORECASE)


def search(phrase: str, text: bytes, start: int, end: int) -> re.Match[bytes] | None:
    return _pattern(phrase).search(text, max(0, start), end)


def values(found: re.Match[bytes]) -> Values:
    """Sizes are in bytes. These programs all divide by 1,024, even where they print GB."""
    result: Values = {}
    for group, value in found.groupdict().items():
        name, _, kind = group.partition("__")
        text = value.decode()
        if kind in ("text", "word", "if"):
            result[name] = text
            continue
        number = text.lower().rstrip("kmgtibyes")
        power = "bkmgt".index(text[len(number)].lower()) if kind else 0
        result[name] = float(number.replace(",", "")) * 1024**power
    return result


def respaced(value: str, line: str) -> str:
    """Restores a squeezed value to its spelling in the line."""
    start = squeezed(line).decode().find(value)
    if start < 0 or not value or (value in line and line.isascii() and "\\" not in line):
        return value
    kept = [-1, *(index for index, x in enumerate(line) if " " < x < "\x7f" and x != "\\"), len(line)]
    return line[kept[start] + 1 : kept[start + len(value) + 1]].strip()


class Sieve:
    """Looks for many phrases in one pass, by their opening words.

    Wherever 15 bytes lie, they cover one aligned word of 8. So the text is read as 64-bit integers, and
    only an opening that has one of its 8 possible words among them is searched for.
    """

    def __init__(self, phrases: Iterable[str]) -> None:
        self._phrases: dict[bytes, list[str]] = {}
        for phrase in dict.fromkeys(phrases):
            self._phrases.setdefault(squeezed(_FIELD.split(phrase)[0]).lower(), []).append(phrase)
        self._short = {opening for opening in self._phrases if len(opening) < 2 * _GRAM - 1}
        self._by_word: dict[int, list[bytes]] = {}
        for opening in self._phrases.keys() - self._short:
            for start in range(_GRAM):
                self._by_word.setdefault(_words(opening[start:])[0], []).append(opening)
        self._words = frozenset(self._by_word)

    def find(self, text: bytes, start: int, end: int, most: int) -> Iterator[tuple[str, re.Match[bytes]]]:
        """The matches that begin in `start:end`: for each opening, the first `most` and the last `most`."""
        lower = text.lower()
        likely = {x for word in self._words.intersection(_words(lower)) for x in self._by_word[word]}
        for opening in sorted(likely | self._short):
            for place in _places(lower, opening, start, end + len(opening) - 1, most):
                for phrase in self._phrases[opening]:
                    if found := _pattern(phrase).match(text, place):
                        yield phrase, found


def _words(text: bytes) -> memoryview:
    return memoryview(text)[: len(text) // _GRAM * _GRAM].cast("Q")


def _places(text: bytes, opening: bytes, start: int, end: int, most: int) -> Iterator[int]:
    for _ in range(most):
        if (place := text.find(opening, start, end)) < 0:
            return
        yield place
        start = place + 1
    for _ in range(most):
        if (place := text.rfind(opening, start, end)) < 0:
            return
        yield place
        end = place + len(opening) - 1
