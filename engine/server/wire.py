"""Requests in and responses out, whatever the protocol: bounded bodies, errors and disconnects."""

import asyncio
import json
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import aclosing
from itertools import islice
from typing import Any, TypeVar

from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, ValidationError
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from ..errors import BadRequest, Error, ModelNotFound, NotReady, brief

Body = TypeVar("Body", bound=BaseModel)
Json = dict[str, Any]

# Escaped to ASCII, so that even an error that quotes broken Unicode can be sent.
_dump = json.JSONEncoder(separators=(",", ":"), default=list).encode
_PIECES_A_BLOCK = 256


class BodyTooLarge(BadRequest):
    code = "request_too_large"


class Unauthorised(Error):
    code = "invalid_api_key"


_STATUSES = (
    (BodyTooLarge, 413),
    (BadRequest, 400),
    (Unauthorised, 401),
    (ModelNotFound, 404),
    (NotReady, 503),
)


def body_limit_bytes(context_tokens: int) -> int:
    return (4 << 20) + 16 * context_tokens


async def read_body(request: Request, schema: type[Body], limit_bytes: int) -> Body:
    """Whatever its content type says: `curl -d` calls JSON a form."""
    content = bytearray()
    try:
        async for piece in request.stream():
            content += piece
            if len(content) > limit_bytes:
                raise BodyTooLarge(
                    f"The request is over {limit_bytes:,} bytes, far past the maximum context length.",
                    "Shorten the prompt.",
                )
    except ClientDisconnect:
        raise BadRequest("The request was cut short.", "Send it again.") from None
    try:
        values = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise BadRequest(f"The body is not valid JSON in UTF-8 ({error}).", "Send a JSON object.") from None
    if not isinstance(values, dict):
        raise BadRequest(f"The body is {brief(values)}.", "Send a JSON object.")
    try:
        # Clients send null for what they leave unset.
        return schema.model_validate({key: value for key, value in values.items() if value is not None})
    except ValidationError as error:
        first = error.errors()[0]
        name = ".".join(map(str, first["loc"]))
        found = "is missing" if first["type"] == "missing" else f"is {brief(first['input'])}"
        raise BadRequest(f"{name} {found}.", f"{first['msg']}.", name) from None


def json_response(content: Json, status: int = 200) -> Response:
    return Response(_dump(content), status, media_type="application/json")


def error_object(message: str, status: int, code: str | None = None, parameter: str | None = None) -> Json:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": parameter, "code": code}}


def _explain(error: Error) -> tuple[Json, int]:
    status = next((status for kind, status in _STATUSES if isinstance(error, kind)), 500)
    return error_object(str(error), status, error.code, getattr(error, "parameter", None)), status


def error_response(error: Error) -> Response:
    return json_response(*_explain(error))


class WhileConnected(Response):
    """Works on a response only for as long as the client waits for it."""

    def __init__(self, respond: Callable[[Send], Awaitable[None]]) -> None:
        super().__init__()
        self._respond = respond

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        work, watch = asyncio.ensure_future(self._respond(send)), asyncio.ensure_future(disconnect())
        try:
            await asyncio.wait((work, watch), return_when=asyncio.FIRST_COMPLETED)
        finally:
            work.cancel()
            watch.cancel()
            await asyncio.wait((work, watch))
        if not work.cancelled():
            work.result()


def _json_pieces(value: object) -> Iterator[str]:
    """An iterator stands for a long list, whose items are made only as they are written."""
    if isinstance(value, dict):
        for index, (key, item) in enumerate(value.items()):
            yield f"{',' if index else '{'}{_dump(key)}:"
            yield from _json_pieces(item)
        yield "}" if value else "{}"
    elif isinstance(value, Iterator) or (isinstance(value, list) and value and isinstance(value[0], dict)):
        yield "["
        for index, item in enumerate(value):
            yield "," if index else ""
            yield from _json_pieces(item) if isinstance(value, list) else [_dump(item)]
        yield "]"
    else:
        yield _dump(value)


def whole(build: Callable[[], Awaitable[Json]]) -> Response:
    async def blocks(content: Json) -> AsyncGenerator[str, None]:
        pieces = _json_pieces(content)
        while block := "".join(islice(pieces, _PIECES_A_BLOCK)):
            yield block
            await asyncio.sleep(0)  # other requests get a turn

    async def respond(send: Send) -> None:
        try:
            content, status = await build(), 200
        except Error as error:
            content, status = _explain(error)
        await StreamingResponse(blocks(content), status, media_type="application/json").stream_response(send)

    return WhileConnected(respond)


def event_stream(chunks: AsyncGenerator[Json, None]) -> Response:
    async def lines() -> AsyncGenerator[str, None]:
        try:
            async for chunk in chunks:
                yield f"data: {_dump(chunk)}\n\n"
        except Error as error:
            yield f"data: {_dump(_explain(error)[0])}\n\n"
        yield "data: [DONE]\n\n"

    async def respond(send: Send) -> None:
        async with aclosing(chunks), aclosing(lines()) as body:
            response = StreamingResponse(
                body, media_type="text/event-stream", headers={"cache-control": "no-cache"}
            )
            await response.stream_response(send)

    return WhileConnected(respond)
