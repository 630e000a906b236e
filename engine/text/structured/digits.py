"""Bounds the digits of a JSON number, which a schema cannot, so that a model cannot write one for ever."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

MAX_DIGITS = 20  # before the point, and after it: enough for 64-bit integers and for doubles

_FULL = re.compile(rb"(?:(\.)\d*)?\d{%d}\Z|\d[eE][+-]?\d{3,}\Z" % MAX_DIGITS)
_KEPT_BYTES = 4 * MAX_DIGITS
_ENDS = (b"", b",", b"}", b"]")  # the first is an EOS token


@dataclass
class DigitLimit:
    """Follows a reply's last bytes, and narrows its grammar's bitmask once a number is full."""

    bytes_of: Callable[[int], bytes]
    eos_ids: frozenset[int]
    recent: bytes = b""

    def advance(self, text: bytes) -> None:
        """A token with no text, such as the marker that closes a thought, ends any run of digits."""
        self.recent = (self.recent + text)[-_KEPT_BYTES:] if text else b""

    def narrowed(self, mask: memoryview) -> memoryview:
        if not (self.recent[-1:].isdigit() and (full := _FULL.search(self.recent))):
            return mask
        allowed: dict[int, bytes] = {}
        for token in _tokens(mask):
            allowed[token] = text = b"" if token in self.eos_ids else self.bytes_of(token)
            if text[:1] == b'"' or (text[:1].isalpha() and text[:1] not in b"eE"):
                return mask  # the digits are in a string, or in reasoning
        if any(text[:1] in _ENDS for text in allowed.values()):
            banned = [token for token, text in allowed.items() if text[:1].isdigit()]
        elif full[1]:  # with an exclusiveMinimum of 0, no run of zeros is a whole number yet
            banned = [token for token, text in allowed.items() if text and not text.strip(b"0")]
        else:
            return mask
        narrowed = bytearray(mask)
        for token in banned:
            narrowed[token // 8] &= ~(1 << token % 8)
        return memoryview(narrowed) if len(banned) < len(allowed) else mask


def _tokens(mask: memoryview) -> Iterator[int]:
    for index, byte in enumerate(mask):
        if byte:
            yield from (8 * index + bit for bit in range(8) if byte >> bit & 1)
