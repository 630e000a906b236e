"""The tokenizer interface, and the choice between its implementations."""

from collections.abc import Callable, Mapping
from typing import Protocol

from ...checkpoint.formats.hugging_face import HF
from ...checkpoint.formats.selection import Selection
from ...checkpoint.sources.source import Folder
from ...errors import Unsupported
from ...installation import reinstall
from ..chat.conversation import CheckedChat, EncodedChat
from ..options import TextOptions
from ..parsers.formats import ThinkingFormat, ToolFormat
from .hugging_face import read_tokenizer


class Tokenizer(Protocol):
    eos_id: int | None
    adds_leading_space: bool  # SentencePiece marks the start of a text with a space that is not part of it
    thinking: ThinkingFormat | None

    @property
    def control_ids(self) -> Mapping[str, int]:
        """The tokens that no client's text can become, special or not, by their text."""

    @property
    def call_format(self) -> ToolFormat: ...

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """Encodes a raw prompt. `add_special_tokens` adds those that begin a document, such as BOS."""

    def encode_chat(self, conversation: CheckedChat, admit: Callable[[str], None]) -> EncodedChat:
        """Applies the chat template and encodes. `admit` sees the text first, and raises if too long."""

    def bytes_of(self, token: int) -> bytes:
        """A token's part of the text. It may be part of a character; an id with no token gives nothing."""

    def shown_bytes_of(self, token: int) -> bytes:
        """As `bytes_of`, but empty for a special token (skip_special_tokens)."""


def open_tokenizer(
    name: str, folder: Folder, selection: Selection, vocab_size: int, options: TextOptions
) -> Tokenizer:
    files = selection.vocabulary_files
    if selection.tokenizer is HF:
        return read_tokenizer(name, folder, files, options)
    try:
        from .mistral import MistralTokenizer  # its libraries take time and memory that others need not pay
    except ImportError as error:
        found = f"{folder.describe(files[0])} needs mistral-common, which cannot be imported ({error})."
        raise Unsupported(found, reinstall("'mistral-common[sentencepiece]'")) from None
    return MistralTokenizer(folder, files[0], vocab_size, options)
