"""Whisper's tokens: text, then control tokens and languages, then a timestamp for every 20 ms."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from transformers import WhisperTokenizer
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from ..errors import BadRequest, brief

_UNSPACED = ("zh", "yue", "ja", "th", "lo", "my")
_MULTILINGUAL_TOKENS = 51_865


class Vocabulary:
    def __init__(self, folder: Path, size: int) -> None:
        self._tokenizer = WhisperTokenizer.from_pretrained(folder).backend_tokenizer
        names = ("endoftext", "startoftranscript", "startofprev", "transcribe", "notimestamps")
        ids = [self._tokenizer.token_to_id(f"<|{name}|>") for name in names]
        if None in ids:
            raise LookupError(f"its tokenizer lacks <|{names[ids.index(None)]}|>")
        self.end, self.start, self._previous, self._transcribe, self.no_timestamps = map(int, ids)
        self.no_speech, self.first_timestamp = self.no_timestamps - 1, self.no_timestamps + 1
        listed = {code: self._tokenizer.token_to_id(f"<|{code}|>") for code in LANGUAGES}
        # Empty for a model that knows only English.
        self.languages: dict[str, int] = {
            code: token for code, token in listed.items() if token and size >= _MULTILINGUAL_TOKENS
        }

    def language_code(self, asked: str) -> str:
        """From a code, a locale such as en-US, or an English name."""
        name = asked.strip().lower()
        code: str = TO_LANGUAGE_CODE.get(name) or name.replace("_", "-").partition("-")[0]
        if code not in (self.languages or ["en"]):
            fix = (
                "Give an ISO 639-1 code such as en, or leave it out." if self.languages else "It has only en."
            )
            raise BadRequest(f"The model does not know the language {brief(asked)}.", fix, "language")
        return code

    def language_name(self, code: str) -> str:
        return str(LANGUAGES[code])

    def opening(self, prompt: Sequence[int], language: str) -> list[int]:
        task = [self.languages[language], self._transcribe] if self.languages else []
        return [*([self._previous, *prompt] if prompt else []), self.start, *task]

    def encode(self, text: str) -> list[int]:
        """Past the tokenizer's added tokens, so that text which spells a control token stays text."""
        pieces = self._tokenizer.pre_tokenizer.pre_tokenize_str(text)
        return [token.id for piece, _ in pieces for token in self._tokenizer.model.tokenize(piece)]

    def decode(self, tokens: Iterable[int]) -> str:
        return str(self._tokenizer.decode([token for token in tokens if token < self.end]))

    def words(self, tokens: Sequence[int], language: str) -> Iterator[tuple[str, int]]:
        """Each word of some text, and how many tokens it has. Punctuation stays with the word before."""
        word, count, first = "", 0, 0
        for end in range(1, len(tokens) + 1):
            text = self.decode(tokens[first:end])
            if text.endswith("\ufffd") and end < len(tokens):  # part of a character
                continue
            if word.strip() and (text.startswith(" ") or (language in _UNSPACED and text[:1].isalnum())):
                yield word.strip(), count
                word, count = "", 0
            word, count, first = word + text, count + end - first, end
        if word.strip():
            yield word.strip(), count
