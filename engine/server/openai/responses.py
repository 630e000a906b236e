"""OpenAI's Responses API, without stored state."""

import json
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count

from pydantic_core import from_json

from ...service.service import Service
from ...text.chat.request import Tool
from ..failures import Failure
from ..generating import Streamable
from ..outputs import Part, Reply
from ..wire import Json
from .responses_body import ResponseBody
from .responses_tools import CUSTOM_ARGUMENT, SEARCH, Offered

# An item's type: the start of its ids, the name of its deltas' events, and the key of its whole text.
_ITEMS = {
    "reasoning": ("rs", "reasoning_text", "text"),
    "message": ("msg", "output_text", "text"),
    "function_call": ("fc", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input", "input"),
    "tool_search_call": ("tsc", "", "arguments"),
}
_CALLS = {"function": "function_call", "custom": "custom_tool_call", SEARCH: "tool_search_call"}


class _Item:
    """One entry of the output."""

    def __init__(self, part: Part, tool: Offered | None) -> None:
        self.part, self._tool, self.status = replace(part, content=bytearray()), tool, "in_progress"
        call = _CALLS[tool.type if tool else "function"]
        self.type = {"reasoning": "reasoning", "text": "message", "call": call}[part.kind]
        prefix, self.event, self.key = _ITEMS[self.type]
        self.id = f"{prefix}_{uuid.uuid4().hex}"

    @property
    def text(self) -> str:
        if self.type == "custom_tool_call":
            with suppress(ValueError):
                match from_json(self.part.content, allow_partial="trailing-strings"):
                    case dict(arguments) if isinstance(text := arguments.get(CUSTOM_ARGUMENT), str):
                        return text
        return self.part.text

    @property
    def broken(self) -> bool:
        """Whether a tool call's arguments are bad JSON. A long call is streamed before that is known."""
        try:
            return self.part.kind == "call" and not isinstance(json.loads(self.part.content), dict)
        except (ValueError, RecursionError):
            return True

    def content(self) -> Json:
        extras: Json = {"annotations": [], "logprobs": []} if self.type == "message" else {}
        return {"type": self.event, "text": self.text, **extras}

    def json(self) -> Json:
        item: Json = {"id": self.id, "type": self.type, "status": self.status}
        if self.part.kind != "call":
            item["content"] = [self.content()] if self.part.content else []
            return item | {"role": "assistant"} if self.type == "message" else item | {"summary": []}
        if self.type == "tool_search_call":
            arguments = {} if self.broken else json.loads(self.part.content)
            return item | {"call_id": self.part.id, "execution": "client", "arguments": arguments}
        item |= {"call_id": self.part.id, "name": self._tool.name if self._tool else self.part.name}
        if self._tool and self._tool.namespace:
            item["namespace"] = self._tool.namespace
        return item | {self.key: self.text}


class ResponsesEndpoint(Streamable):
    body_type, takes_pictures = ResponseBody, True
    keeps_output = True

    def __init__(self, service: Service, model: str, body: ResponseBody) -> None:
        super().__init__(service, model, body)
        chat = body.chat()
        self.ask(self.chat_request(chat, body.sampling_with(max_tokens=body.max_output_tokens)))
        self._tools = {tool.name: body.toolset.known[tool.name] for tool in chat.tools}
        self._items: list[_Item] = []
        self._numbers = count()
        choice = chat.tool_choice
        self._head: Json = {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "instructions": body.instructions or None,
            "metadata": body.metadata,
            "tools": [{"type": "function", **vars(tool)} for tool in chat.tools],
            "tool_choice": {"type": "function", "name": choice.name} if isinstance(choice, Tool) else choice,
            **body.model_dump(include={"max_output_tokens", "parallel_tool_calls", "temperature", "top_p"}),
            "store": False,
            "truncation": "disabled",
        }
        self.keep(self._head)

    def whole(self, replies: Sequence[Reply]) -> Json:
        *_, last = self.events(0, replies[0])
        response: Json = last["response"]
        return response

    def opening(self) -> Iterator[Json]:
        for name in ("created", "in_progress"):
            yield self._event(name, response=self._response("in_progress"))

    def events(self, index: int, reply: Reply) -> Iterator[Json]:
        for part in reply.parts:
            if not (self._items and part.continues(self._items[-1].part)):
                yield from self._close("completed")
                yield from self._open(part)
            item = self._items[-1]
            item.part.content += part.content
            # A custom tool's text is known only from whole JSON.
            if part.content and item.event and item.type != "custom_tool_call":
                yield self._text_event("delta", delta=part.text)
        if reply.finish_reason:
            status = "incomplete" if reply.finish_reason == "length" else "completed"
            yield from self._close(status)
            yield self._event(status, response=self._response(status))

    def failing(self, failure: Failure) -> Iterator[Json]:
        """OpenAI's SDKs raise on the first event, and Codex reads the second."""
        error = failure.for_openai()["error"]
        yield error | {"type": "error", "error": error, "sequence_number": next(self._numbers)}
        code = "rate_limit_exceeded" if failure.status == 429 else "server_error"
        failed = self._response("failed") | {"error": {"code": code, "message": error["message"]}}
        yield self._event("failed", response=failed)

    def _open(self, part: Part) -> Iterator[Json]:
        self._items.append(item := _Item(part, self._tools.get(part.name)))
        yield self._event("output_item.added", output_index=len(self._items) - 1, item=item.json())
        if part.kind != "call":
            yield self._item_event("content_part.added", part=item.content())

    def _close(self, status: str) -> Iterator[Json]:
        for item in self._items[-1:]:
            item.status = "incomplete" if item.broken else status
            if item.type == "custom_tool_call":
                yield self._text_event("delta", delta=item.text)
            if item.event:
                yield self._text_event("done", **{item.key: item.text})
            if item.part.kind != "call":
                yield self._item_event("content_part.done", part=item.content())
            yield self._event("output_item.done", output_index=len(self._items) - 1, item=item.json())

    def _text_event(self, stage: str, **fields: object) -> Json:
        item = self._items[-1]
        event = self._item_event(f"{item.event}.{stage}", **fields)
        return event | {"logprobs": []} if item.type == "message" else event

    def _item_event(self, name: str, **fields: object) -> Json:
        item = self._items[-1]
        event = self._event(name, item_id=item.id, output_index=len(self._items) - 1, **fields)
        return event if item.part.kind == "call" else event | {"content_index": 0}

    def _event(self, name: str, **fields: object) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def _response(self, status: str) -> Json:
        [tokens] = self.usages
        usage = {
            "input_tokens": tokens.prompt,
            "input_tokens_details": {"cached_tokens": tokens.cached, "cache_write_tokens": 0},
            "output_tokens": tokens.generated,
            "output_tokens_details": {"reasoning_tokens": tokens.reasoning},
            "total_tokens": tokens.prompt + tokens.generated,
        }
        return self._head | {
            "status": status,
            "output": [item.json() for item in self._items],
            "usage": None if status == "in_progress" else usage,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
        }
