"""OpenAI's chat completions and completions, with vLLM's extra fields."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing

from fastapi import Response

from ..events import Delta
from ..service import Request, Service
from .replies import interleaved, joined, repeated
from .schemas import Chat, Completion, Generate
from .wire import Json, event_stream, whole

_IMPOSSIBLE = -9999.0  # JSON has no infinity


class _Exchange(ABC):
    """One HTTP request and its answer. Construction checks everything, before any header is sent."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, service: Service, model: str, body: Generate, prompts: list[Request]) -> None:
        self._service, self._body = service, body
        self._requests = [copy for request in prompts for copy in repeated(request, body.n)]
        self._head = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }
        self._prompt_tokens = sum(len(request.prompt) for request in prompts)
        self._completion_tokens = self._cached_tokens = 0

    @abstractmethod
    def _content(self, index: int, delta: Delta, *, first: bool) -> Json:
        """The protocol's own part of a choice."""

    def _extras(self) -> Json:
        """For the whole response, or its first chunk."""
        return {}

    def response(self) -> Response:
        return event_stream(self._chunks()) if self._body.stream else whole(self._whole)

    async def _whole(self) -> Json:
        replies: list[list[Delta]] = [[] for _ in self._requests]
        async with aclosing(interleaved(self._service, self._requests)) as deltas:
            async for index, delta in deltas:
                replies[index].append(delta)
        choices = [self._choice(index, joined(reply), first=True) for index, reply in enumerate(replies)]
        return (
            self._head
            | {"object": self.whole_object, "choices": choices, "usage": self._usage()}
            | self._extras()
        )

    async def _chunks(self) -> AsyncGenerator[Json, None]:
        head, begun = self._head | {"object": self.chunk_object}, set[int]()
        async with aclosing(interleaved(self._service, self._requests)) as deltas:
            async for index, delta in deltas:
                choice = self._choice(index, delta, first=index not in begun)
                yield head | {"choices": [choice]} | ({} if begun else self._extras())
                begun.add(index)
        if self._body.stream_options.include_usage:
            yield head | {"choices": [], "usage": self._usage()}

    def _choice(self, index: int, delta: Delta, *, first: bool) -> Json:
        self._completion_tokens += len(delta.token_ids)
        if first and index % self._body.n == 0:
            self._cached_tokens += delta.cached_tokens
        choice = {
            "index": index,
            **self._content(index, delta, first=first),
            "finish_reason": delta.finish_reason,
        }
        return choice | ({"token_ids": delta.token_ids} if self._body.return_token_ids else {})

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }

    def _spelling(self, token: int) -> str:
        piece = self._service.prompts.tokenizer.bytes_of(token)
        try:
            return piece.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def _steps(delta: Delta) -> Iterator[tuple[int, float, dict[int, float]]]:
    for token, logprob, top in zip(delta.token_ids, delta.logprobs, delta.top_logprobs, strict=True):
        yield (
            token,
            max(logprob, _IMPOSSIBLE),
            {other: max(value, _IMPOSSIBLE) for other, value in top.items()},
        )


class ChatExchange(_Exchange):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, service: Service, model: str, body: Chat) -> None:
        super().__init__(service, model, body, [service.chat_request(body.messages, body.sampling())])

    def _extras(self) -> Json:
        return {"prompt_token_ids": self._requests[0].prompt} if self._body.return_token_ids else {}

    def _content(self, index: int, delta: Delta, *, first: bool) -> Json:
        message = ({"role": "assistant"} if first else {}) | {"content": delta.text}
        logprobs = {"content": [self._step(*step) for step in _steps(delta)]} if delta.logprobs else None
        return {"delta" if self._body.stream else "message": message, "logprobs": logprobs}

    def _step(self, token: int, logprob: float, top: dict[int, float]) -> Json:
        return self._entry(token, logprob) | {"top_logprobs": [self._entry(*other) for other in top.items()]}

    def _entry(self, token: int, logprob: float) -> Json:
        piece = self._service.prompts.tokenizer.bytes_of(token)
        return {"token": self._spelling(token), "logprob": logprob, "bytes": list(piece)}


class CompletionExchange(_Exchange):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, service: Service, model: str, body: Completion) -> None:
        sampling = body.sampling()
        super().__init__(
            service, model, body, [service.completion_request(p, sampling) for p in body.prompts()]
        )
        self._offsets = [0] * len(self._requests)

    def _content(self, index: int, delta: Delta, *, first: bool) -> Json:
        content: Json = {
            "text": delta.text,
            "logprobs": self._logprobs(index, delta) if delta.logprobs else None,
        }
        if first and self._body.return_token_ids:
            content["prompt_token_ids"] = self._requests[index].prompt
        return content

    def _logprobs(self, index: int, delta: Delta) -> Json:
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, logprob, top in _steps(delta):
            columns["tokens"].append(self._spelling(token))
            columns["token_logprobs"].append(logprob)
            columns["top_logprobs"].append(
                {self._spelling(t): value for t, value in (top | {token: logprob}).items()}
            )
            columns["text_offset"].append(self._offsets[index])
            # A character is counted at its first byte.
            piece = self._service.prompts.tokenizer.shown_bytes_of(token)
            self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in piece)
        return columns
