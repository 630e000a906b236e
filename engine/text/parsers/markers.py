"""Markers such as `<think>` in a reply. Where one has a token of its own, only that token is the marker."""

from collections.abc import Iterable

from ..tokenizer.interface import Tokenizer

_SURROGATES = 0xD800  # no decoded text holds one, so they can stand for tokens


class MarkerTokens:
    def __init__(self, markers: Iterable[str], tokenizer: Tokenizer) -> None:
        known = tokenizer.control_ids
        self.ids = {marker: known[marker] for marker in markers if marker in known}
        self.of_token = {token: chr(_SURROGATES + n) for n, token in enumerate(self.ids.values())}
        self._shown = {ord(mark): tokenizer.shown_bytes_of(t).decode() for t, mark in self.of_token.items()}

    def __getitem__(self, marker: str) -> str:
        """As a parser meets it."""
        return self.of_token[self.ids[marker]] if marker in self.ids else marker

    def shown(self, text: str) -> str:
        """For text in which a marker turned out to mark nothing."""
        return text.translate(self._shown)
