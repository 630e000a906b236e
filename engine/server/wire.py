"""Writing responses for every protocol: JSON in bounded blocks, server-sent events (SSE), disconnects."""

import asyncio
import json
import math
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from itertools import chain
from typing import Any

from fastapi import Response
from starlette.types import Receive, Scope, Send

from .failures import Failure, speaks_anthropic
from .request_log import record_of

Json = dict[str, Any]

STALLED_SECONDS = 300  # a client that reads nothing for this long is dropped
_BLOCK_CHARACTERS = 1 << 14
_CLIENT_LEFT = 499  # as nginx logs it
# Escaped to ASCII, so that no character can pass for the end of a line.
_dump = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def json_response(content: Json) -> Response:
    return Response(_dump(content), media_type="application/json")


def error_response(error: Exception, scope: Scope) -> Response:
    failure = record_of(scope).failure = Failure.of(error)
    body = failure.for_anthropic() if speaks_anthropic(scope) else failure.for_openai()
    return Response(_dump(body), failure.status, failure.headers, "application/json")


class Deferred(Response):
    """Lets a route speak ASGI itself."""

    def __init__(self, respond: Callable[[Send], Awaitable[None]]) -> None:
        super().__init__()
        self._respond = respond

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._respond(send)


async def while_connected(work: Coroutine[None, None, None], receive: Receive, writer: "Writer") -> None:
    """Cancels the work when the client goes, or stops reading for good. The body must have been read."""

    async def disconnect() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    tasks = [asyncio.create_task(each) for each in (work, disconnect(), writer.until_stalled())]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    if not tasks[0].cancelled():
        tasks[0].result()


def json_pieces(value: object) -> Iterator[str]:
    """An iterator stands for a long list, whose items are made only as they are written."""
    try:
        yield _dump(value)
    except TypeError:
        if isinstance(value, dict):
            for index, (key, item) in enumerate(value.items()):
                yield f"{',' if index else '{'}{_dump(key)}:"
                yield from json_pieces(item)
            yield "}"
        elif isinstance(value, Iterable):
            yield "["
            for index, item in enumerate(value):
                yield "," if index else ""
                yield from json_pieces(item)
            yield "]"
        else:
            raise


def event_pieces(events: Iterable[Json]) -> Iterator[str]:
    """Server-sent events. One that has a type is named by it."""
    for event in events:
        yield f"event: {event['type']}\ndata: " if "type" in event else "data: "
        yield from json_pieces(event)
        yield "\n\n"


def _blocks(pieces: Iterable[str]) -> Iterator[bytes]:
    block = ""
    for piece in pieces:
        block += piece
        if len(block) >= _BLOCK_CHARACTERS:
            yield block.encode()
            block = ""
    if block:
        yield block.encode()


class Gone(Exception):
    """The client has disconnected, which some ASGI servers report when they are given more to send."""


class Writer:
    """Writes one successful response, whole or streamed."""

    def __init__(self, send: Send) -> None:
        self._send, self._clock = send, asyncio.get_running_loop().time
        self._turn, self._written_at = asyncio.Lock(), self._clock()
        self._sending_since, self.started, self.ended = math.inf, False, False

    async def whole(self, content: Json) -> None:
        await self._start({"content-type": "application/json"})
        await self.write(json_pieces(content))
        await self.end()

    async def text(self, content: str, media_type: str) -> None:
        await self._start({"content-type": f"{media_type}; charset=utf-8"})
        await self.write([content])
        await self.end()

    async def start_events(self) -> None:
        # The last asks nginx not to buffer.
        await self._start(
            {"content-type": "text/event-stream", "cache-control": "no-cache", "x-accel-buffering": "no"}
        )

    async def write(self, *pieces: Iterable[str]) -> None:
        async with self._turn:
            for block in _blocks(chain(*pieces)):
                await self._body(block, more=True)
                self._written_at = self._clock()
                if len(block) >= _BLOCK_CHARACTERS:
                    await asyncio.sleep(0)  # other requests get a turn

    async def keep_alive(self, ping_event: str, seconds: float) -> None:
        """Sends `ping_event` after every silence of `seconds`, until it is cancelled."""
        while seconds:
            await asyncio.sleep(self._written_at + seconds - self._clock())
            if self._clock() >= self._written_at + seconds:
                await self.write([ping_event])

    async def until_stalled(self) -> None:
        """One timer for the response, as one for each send would add to the cost of every token."""
        while (left := self._sending_since + STALLED_SECONDS - self._clock()) > 0:
            await asyncio.sleep(min(left, STALLED_SECONDS))

    async def end(self) -> None:
        self.ended = True
        await self._body(b"", more=False)

    async def unanswered(self) -> None:
        """For a client that left first. Middleware would treat no response at all as our failure."""
        await self._start({}, _CLIENT_LEFT)
        await self.end()

    async def _start(self, headers: dict[str, str], status: int = 200) -> None:
        self.started = True
        encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
        try:
            await self._send({"type": "http.response.start", "status": status, "headers": encoded})
        except OSError as error:
            raise Gone from error

    async def _body(self, block: bytes, *, more: bool) -> None:
        self._sending_since = self._clock()
        try:
            await self._send({"type": "http.response.body", "body": block, "more_body": more})
        except OSError as error:
            raise Gone from error
        finally:
            self._sending_since = math.inf
