"""Tokenizes a chat or a completion prompt, and checks that it fits in the context."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ..errors import BadRequest, ContextExceeded, TooManyPictures, brief, check_unicode
from ..planning.overhead import most_prompt_bytes
from ..scheduling.sequence import Picture
from .chat.conversation import CheckedChat, ThinkingStage, checked
from .chat.request import Chat
from .parsers.formats import ThinkingFormat
from .pictures.prompting import PicturePrompts
from .tokenizer.interface import Tokenizer

_PIECE_CHARACTERS = 1 << 14
_TAG_TOKENS = 64


@dataclass(frozen=True)
class ChatPrompt:
    ids: list[int]
    stage: ThinkingStage
    conversation: CheckedChat
    thinking: ThinkingFormat | None
    pictures: tuple[Picture, ...] = ()


@dataclass(frozen=True)
class Sight:
    prompts: PicturePrompts
    most_pictures: int


_BLIND = BadRequest("This model reads only text.", "Leave the picture out.")


class Prompts:
    def __init__(
        self, tokenizer: Tokenizer, vocab_size: int, template_kwargs: Mapping[str, Any] | None = None
    ) -> None:
        self.tokenizer, self._vocab_size = tokenizer, vocab_size
        self._template_kwargs = template_kwargs  # defaults, which a request's replace key by key

    def chat(self, chat: Chat, context_tokens: int, sight: Sight | BadRequest = _BLIND) -> ChatPrompt:
        """For a model that sees no pictures, `sight` is their refusal."""
        # Empty messages have no text to count, but each costs time and memory.
        if isinstance(chat.messages, list | tuple) and len(chat.messages) > context_tokens:
            raise _too_long(context_tokens, f"{len(chat.messages):,} messages, which is more", "messages")
        if self._template_kwargs and isinstance(chat.template_kwargs, Mapping):
            chat = replace(chat, template_kwargs={**self._template_kwargs, **chat.template_kwargs})
        conversation = checked(chat, None if isinstance(sight, Sight) else sight)
        characters = sum(map(len, conversation.texts()))
        _check_bytes(characters, context_tokens, "messages")  # before a template works on all of it
        admit = partial(self._admit, context_tokens=context_tokens, parameter="messages")
        pictures: tuple[Picture, ...] = ()
        if conversation.pictures and isinstance(sight, Sight):
            _check_count(len(conversation.pictures), sight.most_pictures)
            count = partial(_check_picture_tokens, context_tokens)
            ids, stage, pictures = sight.prompts.encode(conversation, admit, count)
            conversation = replace(conversation, pictures=())  # which outlives the prompt
        else:
            ids, stage = self.tokenizer.encode_chat(conversation, admit)
        ids, thinking = self._checked(ids, context_tokens, "messages"), self.tokenizer.thinking
        if thinking and stage == "undecided":
            ending = b"".join(map(self.tokenizer.bytes_of, ids[-_TAG_TOKENS:])).decode(errors="replace")
            if variant := thinking.variant_ending(ending):
                return ChatPrompt(ids, "thinking", conversation, variant, pictures)
        return ChatPrompt(ids, stage, conversation, thinking, pictures)

    def completion(self, prompt: str | Sequence[int], context_tokens: int) -> list[int]:
        if isinstance(prompt, str):
            self._admit(check_unicode(prompt, "prompt"), context_tokens, "prompt")
            prompt = self.tokenizer.encode(prompt, add_special_tokens=True)
        if not isinstance(prompt, list | tuple | range):
            raise BadRequest(f"prompt is {brief(prompt)}.", "Give a text, or a list of token ids.", "prompt")
        return self._checked(list(prompt), context_tokens, "prompt")

    def _admit(self, text: str, context_tokens: int, parameter: str) -> None:
        _check_bytes(len(text.encode()), context_tokens, parameter)
        if self._surely_exceeds(text, context_tokens):
            raise _too_long(context_tokens, f"{len(text):,} characters, which is more", parameter)

    def _surely_exceeds(self, text: str, tokens: int) -> bool:
        """Counts tokens piece by piece and stops early, so a huge text costs neither time nor memory."""
        if len(text) <= _PIECE_CHARACTERS:
            return False
        count = 0
        for start in range(0, len(text), _PIECE_CHARACTERS):
            # A cut can split a word or a control token, which adds a few tokens.
            piece = text[start : start + _PIECE_CHARACTERS]
            count += len(self.tokenizer.encode(piece, add_special_tokens=False)) - 32
            if count > tokens:
                return True
        return False

    def _checked(self, ids: list[int], context_tokens: int, parameter: str) -> list[int]:
        if not ids:
            raise BadRequest("The prompt is empty.", "Give at least one token.", parameter)
        if len(ids) >= context_tokens:
            raise _too_long(context_tokens, f"{len(ids)} and the reply needs at least one", parameter)
        for token in ids:
            if type(token) is not int or not 0 <= token < self._vocab_size:
                fix = f"This model's token ids are plain ints from 0 to {self._vocab_size - 1}."
                raise BadRequest(f"The prompt holds the token {brief(token)}.", fix, parameter)
        return ids


def _check_count(pictures: int, most: int) -> None:
    if pictures > most:
        found = f"The prompt has {pictures:,} pictures, and the limit is {most:,}."
        raise TooManyPictures(found, "Send fewer, or raise --limit-mm-per-prompt.", "messages")


def _check_picture_tokens(context_tokens: int, tokens: int) -> None:
    if tokens >= context_tokens:
        raise _too_long(context_tokens, f"{tokens:,} or more in its pictures alone", "messages")


def _check_bytes(size: int, context_tokens: int, parameter: str) -> None:
    """Runs of one character make few tokens, but cost the tokenizer memory by the byte."""
    if size > (most_bytes := most_prompt_bytes(context_tokens)):
        raise _too_long(context_tokens, f"over the {most_bytes:,} bytes allowed for that", parameter)


def _too_long(context_tokens: int, found: str, parameter: str) -> ContextExceeded:
    # Agents recognise OpenAI's opening words, and shorten their history when they see them.
    return ContextExceeded(
        f"This model's maximum context length is {context_tokens} tokens, but the prompt has {found}.",
        "Shorten it; `llm doctor` says whether a larger --max-model-len is possible.",
        parameter,
    )
