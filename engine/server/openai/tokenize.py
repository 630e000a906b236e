"""`/tokenize` and `/detokenize`, in vLLM's shapes."""

# ruff: noqa: RUF012  (pydantic copies a default)

from array import array
from collections.abc import Sequence
from typing import Any

from pydantic_core import to_json

from ...errors import BadRequest, ContextExceeded, brief
from ...service.service import Service
from ...text.chat.request import Chat
from ...text.pictures.parts import is_picture
from ..bodies import Body, Items
from ..generating import GeneratingEndpoint, check_size, token_str
from ..outputs import Reply
from ..wire import Json
from .chat_completions import Conversation

_PIECE_CHARACTERS = 1 << 14


class TokenizeBody(Conversation, Body):
    prompt: str | None = None
    messages: list[Any] = []
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class TokenizeEndpoint(GeneratingEndpoint):
    body_type, takes_pictures = TokenizeBody, True

    def __init__(self, service: Service, model: str, body: TokenizeBody) -> None:
        super().__init__(service, model, body)
        if (body.prompt is None) != bool(body.messages):
            raise BadRequest("There must be one thing to tokenise.", "Give prompt or messages.", "prompt")
        if body.prompt is not None:
            ids = encoded(service, body.prompt, add_special_tokens=body.add_special_tokens is not False)
        elif body.add_special_tokens:
            found = "The chat template adds its own special tokens."
            raise BadRequest(found, "Leave it out.", "add_special_tokens")
        else:
            ids = chat_encoded(service, body.chat())
        self._ids, self._returns_strs = array("i", ids), body.return_token_strs
        self.keep(self._ids)

    def whole(self, replies: Sequence[Reply]) -> Json:
        token_strs = map(token_str, map(self.service.prompts.tokenizer.bytes_of, self._ids))
        return {
            "count": len(self._ids),
            "max_model_len": self.service.plan.max_model_len,
            "tokens": self._ids,
            "token_strs": token_strs if self._returns_strs else None,
        }


class DetokenizeBody(Body):
    tokens: Items[int]


class DetokenizeEndpoint(GeneratingEndpoint):
    body_type = DetokenizeBody

    def __init__(self, service: Service, model: str, body: DetokenizeBody) -> None:
        super().__init__(service, model, body)
        vocab_size = service.model.spec.vocab_size
        for token in body.tokens:
            if not 0 <= token < vocab_size:
                fix = f"This model's token ids run from 0 to {vocab_size - 1}."
                raise BadRequest(f"tokens holds {brief(token)}.", fix, "tokens")
        self._text = decoded(service, body.tokens)
        self.keep(self._text)

    def whole(self, replies: Sequence[Reply]) -> Json:
        return {"prompt": self._text}


def encoded(service: Service, text: str, *, add_special_tokens: bool) -> list[int]:
    """Tokenises a text, which may be longer than the context."""
    _check_count(service, text, "prompt")
    return service.prompts.tokenizer.encode(text, add_special_tokens=add_special_tokens)


def chat_encoded(service: Service, chat: Chat) -> list[int]:
    """Renders and tokenises a chat, which may be longer than the context."""
    messages = [*map(_without_pictures, chat.messages)]
    _check_count(service, to_json([messages, chat.tools, chat.template_kwargs]).decode(), "messages")
    try:
        return service.prompts.chat(chat, _most_counted(service), service.sight).ids
    except ContextExceeded:  # which would give that limit as the context
        raise _uncounted(service, "messages") from None


def decoded(service: Service, tokens: Sequence[int]) -> str:
    tokenizer, text = service.prompts.tokenizer, bytearray()
    drops_space = tokenizer.adds_leading_space
    for token in tokens:
        piece = tokenizer.bytes_of(token)
        if drops_space and tokenizer.shown_bytes_of(token):
            piece, drops_space = piece.removeprefix(b" "), False
        text += piece
        check_size(service, len(text), "tokens")
    return text.decode(errors="replace")


def _without_pictures(message: object) -> object:
    if isinstance(message, dict) and isinstance(parts := message.get("content"), list):
        return message | {"content": [part for part in parts if not is_picture(part)]}
    return message


def _most_counted(service: Service) -> int:
    """Tokenising costs memory by the token too, and the plan allows for about this many."""
    return 4 * service.plan.max_model_len + _PIECE_CHARACTERS


def _uncounted(service: Service, parameter: str) -> ContextExceeded:
    context, most = service.plan.max_model_len, _most_counted(service)
    found = f"This model's maximum context length is {context} tokens, and no more than {most:,} are counted."
    return ContextExceeded(found, "Send the text in parts.", parameter)


def _check_count(service: Service, text: str, parameter: str) -> None:
    check_size(service, size_bytes := len(text.encode()), parameter)
    most, encode = _most_counted(service), service.prompts.tokenizer.encode
    pieces = (text[start : start + _PIECE_CHARACTERS] for start in range(0, len(text), _PIECE_CHARACTERS))
    if size_bytes > most and sum(len(encode(each, add_special_tokens=False)) for each in pieces) > most:
        raise _uncounted(service, parameter)
