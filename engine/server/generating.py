"""Endpoints for models that generate: they translate a body to engine requests, and their outputs to JSON."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from pydantic_core import to_json

from ..errors import BadRequest, ContextExceeded
from ..planning.overhead import most_prompt_bytes
from ..sampling import Sampling
from ..service.frontend import Request
from ..service.service import Service
from ..text.chat.request import Chat
from .admission import parsed_bytes
from .endpoint import Endpoint
from .failures import Failure
from .outputs import Reply, Usage
from .wire import Json

# Tokens and logprobs that an unstreamed response may have to hold: 32 MiB.
MAX_HELD_ENTRIES = 1 << 22
_CHOICE_BYTES = 8 << 10  # its tasks, its queue and its request in the engine
_BYTES_PER_QUEUED_TOKEN = 8  # in the engine's sequence, with its pages' prefix-cache hashes


class GeneratingEndpoint(Endpoint, ABC):
    tasks = ("generate",)
    ping_event: ClassVar[str] = ": keep-alive\n\n"  # sent when a stream has been silent
    done_event: ClassVar[str] = ""  # after a stream's last event
    keeps_output: ClassVar[bool] = False  # whether a stream repeats its output at the end

    def __init__(self, service: Service, model: str, body: Any) -> None:
        super().__init__(service, model, body)
        self.service = service
        self.stream: bool = getattr(body, "stream", False)
        self.requests: list[Request] = []
        self.usages: list[Usage] = []

    def ask(self, request: Request, copies: int = 1) -> None:
        """Adds `copies` of an engine request. Each gets its own seed, or all would give the same output."""
        prompt, seed = array("i", request.prompt), request.sampling.seed
        for index in range(copies):
            sampling = replace(request.sampling, seed=None if seed is None else (seed + index) % 2**64)
            self.requests.append(replace(request, prompt=prompt, sampling=sampling))
            self.usages.append(Usage(len(prompt)))
        self.size_bytes += 4 * len(prompt) + copies * (_BYTES_PER_QUEUED_TOKEN * len(prompt) + _CHOICE_BYTES)
        self.size_bytes += sum(picture.size_bytes for picture in request.pictures)  # which the copies share
        self.keep(list(sampling.stop), *[sampling.logit_bias] * copies)
        entries = sum(map(self._entries, self.requests))
        if entries > MAX_HELD_ENTRIES:
            raise BadRequest(
                f"This could hold {entries:,} tokens and logprobs; the limit is {MAX_HELD_ENTRIES:,}.",
                "Stream it, or ask for fewer tokens or logprobs.",
                "max_tokens",
            )

    def _entries(self, request: Request) -> int:
        scored = 0 if request.prompt_logprobs is None else len(request.prompt) * (1 + request.prompt_logprobs)
        return 0 if self.stream else scored + request.max_tokens * (1 + (request.sampling.logprobs or 0))

    def chat_request(self, chat: Chat, sampling: Sampling) -> Request:
        # Past calls' arguments are JSON inside strings, which no limit on the body has looked into.
        messages = (message for message in chat.messages if isinstance(message, dict))
        calls = [message.get("tool_calls") or message.get("function_call") for message in messages]
        check_size(self.service, len(to_json(calls)), "messages")
        # The tools and schema are kept to parse the output, and so is the grammar that is made from them.
        self.size_bytes += 2 * parsed_bytes([chat.schema, *(vars(tool) for tool in chat.tools)])
        return self.service.chat_request(chat, sampling)

    @abstractmethod
    def whole(self, replies: Sequence[Reply]) -> Json: ...


class Streamable(GeneratingEndpoint):
    def opening(self) -> Iterable[Json]:
        """The events that come before any token."""
        return ()

    @abstractmethod
    def events(self, index: int, reply: Reply) -> Iterable[Json]:
        """The events for what the request of that index has generated since its last events."""

    def closing(self) -> Iterable[Json]:
        return ()

    @abstractmethod
    def failing(self, failure: Failure) -> Iterable[Json]:
        """The events that end a failed stream, in place of `closing`."""


def check_size(service: Service, size_bytes: int, parameter: str) -> None:
    """Refuses text, to be tokenised or just detokenised, that is too large for the context."""
    context = service.plan.max_model_len
    if size_bytes > (most_bytes := most_prompt_bytes(context)):
        raise ContextExceeded(
            f"This model's maximum context length is {context} tokens,"
            f" but the text has over the {most_bytes:,} bytes allowed for that.",
            "Shorten it.",
            parameter,
        )


def token_str(piece: bytes) -> str:
    """A token as a string. One that is only part of a character is written as its bytes."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)
