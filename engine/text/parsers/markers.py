"""Marker tokens such as `<think>`. If a marker has a token, only that token counts, not its spelling."""

from collections.abc import Iterable

from ..tokenizer.interface import Tokenizer
from .formats import HARMONY_MARKERS

_SURROGATES = 0xD800  # decoded text holds no surrogates, so they serve as placeholders for marker tokens


class MarkerTokens:
    def __init__(self, markers: Iterable[str], tokenizer: Tokenizer) -> None:
        known = tokenizer.control_ids
        self.ids = {marker: known[marker] for marker in markers if marker in known}
        self.of_token = {token: chr(_SURROGATES + n) for n, token in enumerate(self.ids.values())}
        self._shown = {ord(char): tokenizer.shown_bytes_of(t).decode() for t, char in self.of_token.items()}
        # A vocabulary may not flag these as special, but they are never text.
        self._shown |= {ord(self[marker]): "" for marker in HARMONY_MARKERS if marker in self.ids}

    def __getitem__(self, marker: str) -> str:
        """The marker as a parser sees it: its token's placeholder, or else its own text."""
        return self.of_token[self.ids[marker]] if marker in self.ids else marker

    def shown(self, text: str) -> str:
        """Turns placeholders back into text, where a marker turned out to be plain content."""
        return text.translate(self._shown)
