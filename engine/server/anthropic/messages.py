"""Anthropic's Messages API."""

import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from pydantic_core import from_json

from ...service.service import Service
from ..failures import Failure
from ..generating import GeneratingEndpoint, Streamable
from ..openai.tokenize import chat_encoded
from ..outputs import Part, Reply
from ..wire import Json
from .messages_body import CountBody, MessageBody

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
# A part's kind: the type of its deltas, and the key of their text.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
# Clients drop a thinking block that has no signature. Nothing checks this one when it comes back.
_SIGNATURE = "unsigned"


class CountTokensEndpoint(GeneratingEndpoint):
    body_type, takes_pictures = CountBody, True

    def __init__(self, service: Service, model: str, body: CountBody) -> None:
        super().__init__(service, model, body)
        self._count = len(chat_encoded(service, body.chat()))

    def whole(self, replies: Sequence[Reply]) -> Json:
        return {"input_tokens": self._count}


class MessagesEndpoint(Streamable):
    body_type, takes_pictures = MessageBody, True
    ping_event = 'event: ping\ndata: {"type":"ping"}\n\n'

    def __init__(self, service: Service, model: str, body: MessageBody) -> None:
        super().__init__(service, model, body)
        sampling = body.sampling_with(max_tokens=body.max_tokens or None, stop=body.stop_sequences)
        request = self.chat_request(body.chat(), sampling)
        self.ask(replace(request, max_tokens=0) if body.max_tokens == 0 else request)
        self._open: Part | None = None  # the stream's current block
        self._index = -1

    def whole(self, replies: Sequence[Reply]) -> Json:
        [reply] = replies
        return self._message([_block(part, part.text) for part in reply.parts]) | _ending(reply)

    def opening(self) -> Iterable[Json]:
        return [{"type": "message_start", "message": self._message([])}]

    def events(self, index: int, reply: Reply) -> Iterator[Json]:
        for part in reply.parts:
            if not (self._open and part.continues(self._open)):
                yield from self._close()
                self._open, self._index = Part(part.kind, part.index), self._index + 1
                yield {"type": "content_block_start", "index": self._index, "content_block": _block(part, "")}
            if part.content:
                yield self._delta(*_DELTAS[part.kind], part.text)
        if reply.finish_reason:
            yield from self._close()
            yield {"type": "message_delta", "delta": _ending(reply), "usage": self._usage()}
            yield {"type": "message_stop"}

    def failing(self, failure: Failure) -> Iterable[Json]:
        return [failure.for_anthropic()]

    def _delta(self, kind: str, key: str, text: str) -> Json:
        return {"type": "content_block_delta", "index": self._index, "delta": {"type": kind, key: text}}

    def _close(self) -> Iterator[Json]:
        if self._open:
            if self._open.kind == "reasoning":
                yield self._delta("signature_delta", "signature", _SIGNATURE)
            yield {"type": "content_block_stop", "index": self._index}

    def _message(self, content: list[Json]) -> Json:
        return {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _usage(self) -> Json:
        """The three counts of input tokens add up to the prompt's length."""
        [usage] = self.usages
        return {
            "input_tokens": usage.prompt - usage.cached,
            "cache_read_input_tokens": usage.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.generated,
        }


def _block(part: Part, text: str) -> Json:
    if part.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": _SIGNATURE if text else ""}
    if part.kind == "text":
        return {"type": "text", "text": text}
    arguments = {}
    with suppress(ValueError):  # a truncated tool call keeps the arguments that are complete
        arguments = from_json(text, allow_partial=True, allow_inf_nan=False)
    return {"type": "tool_use", "id": part.id, "name": part.name, "input": arguments}


def _ending(reply: Reply) -> Json:
    if reply.stop_string and reply.finish_reason == "stop":
        return {"stop_reason": "stop_sequence", "stop_sequence": reply.stop_string}
    return {"stop_reason": _STOP_REASONS[reply.finish_reason or "stop"], "stop_sequence": None}
