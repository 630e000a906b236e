"""OpenAI's chat completions and completions, with vLLM's extra fields."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from itertools import starmap

from fastapi import Response

from ..errors import BadRequest
from ..service import Request, Service
from ..text.chat import Chat as Conversation
from .replies import Reply, interleaved, repeated
from .schemas import Chat, Completion, Generate
from .wire import Json, event_stream, whole

# Tokens and logprobs that an unstreamed response may have to hold: 32 MiB of the plan's allowance.
_MOST_HELD_ENTRIES = 1 << 22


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
        entries = sum(
            request.max_tokens * (1 + (request.sampling.logprobs or 0)) for request in self._requests
        )
        if not body.stream and entries > _MOST_HELD_ENTRIES:
            raise BadRequest(
                f"This could hold {entries:,} tokens and logprobs; the limit is {_MOST_HELD_ENTRIES:,}.",
                "Stream it, or set a lower max_tokens.",
                "max_tokens",
            )

    @abstractmethod
    def _content(self, index: int, reply: Reply, *, first: bool) -> Json:
        """The protocol's own part of a choice."""

    def _extras(self) -> Json:
        """For the whole response."""
        return {}

    def _opening(self) -> Iterator[Json]:
        """Chunks that come before any token."""
        return iter(())

    def response(self) -> Response:
        return event_stream(self._chunks()) if self._body.stream else whole(self._whole)

    async def _whole(self) -> Json:
        replies = [Reply() for _ in self._requests]
        async with aclosing(interleaved(self._service, self._requests)) as deltas:
            async for index, delta in deltas:
                replies[index].add(delta)
        choices = [self._choice(index, reply, first=True) for index, reply in enumerate(replies)]
        return (
            self._head
            | {"object": self.whole_object, "choices": choices, "usage": self._usage()}
            | self._extras()
        )

    async def _chunks(self) -> AsyncGenerator[Json, None]:
        head, begun = self._head | {"object": self.chunk_object}, set[int]()
        for chunk in self._opening():
            yield head | chunk
        async with aclosing(interleaved(self._service, self._requests)) as deltas:
            async for index, delta in deltas:
                yield head | {"choices": [self._choice(index, Reply(delta), first=index not in begun)]}
                begun.add(index)
        if self._body.stream_options.include_usage:
            yield head | {"choices": [], "usage": self._usage()}

    def _choice(self, index: int, reply: Reply, *, first: bool) -> Json:
        self._completion_tokens += len(reply.token_ids)
        if first and index % self._body.n == 0:
            self._cached_tokens += reply.cached_tokens
        choice = {
            "index": index,
            **self._content(index, reply, first=first),
            "finish_reason": reply.finish_reason,
        }
        return choice | ({"token_ids": reply.token_ids} if self._body.return_token_ids else {})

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


class ChatExchange(_Exchange):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, service: Service, model: str, body: Chat) -> None:
        super().__init__(
            service, model, body, [service.chat_request(Conversation(body.messages), body.sampling())]
        )

    def _extras(self) -> Json:
        return {"prompt_token_ids": self._requests[0].prompt} if self._body.return_token_ids else {}

    def _content(self, index: int, reply: Reply, *, first: bool) -> Json:
        logprobs = {"content": starmap(self._step, reply.steps())} if reply.has_logprobs else None
        if self._body.stream:
            return {"delta": {"content": reply.text}, "logprobs": logprobs}
        return {"message": {"role": "assistant", "content": reply.text}, "logprobs": logprobs}

    def _opening(self) -> Iterator[Json]:
        # The role has a chunk to itself: OpenAI's client counts a first chunk's logprobs twice.
        for index in range(len(self._requests)):
            choice = {"index": index, "delta": {"role": "assistant", "content": ""}}
            yield {"choices": [choice | {"logprobs": None, "finish_reason": None}]} | (
                {} if index else self._extras()
            )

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

    def _content(self, index: int, reply: Reply, *, first: bool) -> Json:
        content: Json = {
            "text": reply.text,
            "logprobs": self._logprobs(index, reply) if reply.has_logprobs else None,
        }
        if first and self._body.return_token_ids:
            content["prompt_token_ids"] = self._requests[index].prompt
        return content

    def _logprobs(self, index: int, reply: Reply) -> Json:
        return {
            "tokens": map(self._spelling, reply.token_ids),
            "token_logprobs": (logprob for _, logprob, _ in reply.steps()),
            "top_logprobs": (
                {self._spelling(other): value for other, value in (top | {token: logprob}).items()}
                for token, logprob, top in reply.steps()
            ),
            "text_offset": (self._advance(index, token) for token in reply.token_ids),
        }

    def _advance(self, index: int, token: int) -> int:
        """Where the token starts in its choice's text. A character is counted at its first byte."""
        offset, piece = self._offsets[index], self._service.prompts.tokenizer.shown_bytes_of(token)
        self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in piece)
        return offset
