"""A model that a running `llm serve` has, for `llm chat` to use in place of a copy of its own.

Only the tokenizer is opened here. The prompt goes to the server as token ids and the reply comes back as ids,
so fitting the context, thinking and parsing are the same as with a model in this process. Ids cannot
carry a picture, so a chat that has one goes as its messages, from which the server makes the same prompt.
"""

import asyncio
import base64
import json
import os
import socket
import threading
from collections.abc import AsyncGenerator, Callable, Generator, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from http.client import HTTPConnection, HTTPException, HTTPResponse
from typing import Any, TypeVar
from urllib.parse import quote

from ..diagnosis.cached_models import cached_models
from ..errors import BadRequest, Error, ModelNotFound, NotReady, TooManyPictures
from ..events import Delta, Notice, OnNotice, ignore
from ..models.model import open_model
from ..planning.problem import pose
from ..planning.solver import solve
from ..sampling import Sampling
from ..server_notes import (
    KEY_VARIABLES,
    NotedModel,
    RunningServer,
    lasting_name,
    lasting_options,
    running_servers,
)
from ..settings import TEXT_SETTINGS, VISION_SETTINGS, Settings, flag
from ..text.chat.request import Chat
from ..text.options import text_options_for
from ..text.pictures.parts import MOST_BASE64_BYTES
from ..units import format_size
from .frontend import Frontend, Request, open_frontend
from .memory import MemoryUse
from .service import Service

_Found = TypeVar("_Found")
_CONNECT_SECONDS = 10
_FOR_THE_FRONTEND = (
    *("revision", "trust_remote_code", "hf_overrides", "tokenizer_mode", "config_format", "load_format"),
    *TEXT_SETTINGS,
    *VISION_SETTINGS,
)


@dataclass(frozen=True, kw_only=True)
class _WithPictures(Request):
    chat: Chat  # whose pictures are bytes


@dataclass(frozen=True)
class ServedModel:
    """A model that a running server would let the chat use, and the server's limits for it."""

    server: RunningServer
    noted: NotedModel
    max_model_len: int
    max_pictures: int


class RemoteService(Frontend):
    def __init__(self, frontend: Frontend, server: RunningServer, name: str) -> None:
        super().__init__(**vars(frontend))
        self.server, self._name = server, name
        self.memory: Mapping[str, MemoryUse] = {}  # none of this process's
        self.ended: Error | None = None  # the server went away during the last reply

    def close(self) -> None:
        """The model stays the server's."""

    def chat_request(self, chat: Chat, sampling: Sampling) -> Request:
        request = super().chat_request(chat, sampling)
        size_bytes, most_bytes = sum(each.size_bytes for each in request.pictures), MOST_BASE64_BYTES * 3 // 4
        if size_bytes > most_bytes:
            found = (
                f"The pictures have {format_size(size_bytes)}, and a server takes {format_size(most_bytes)}."
            )
            raise TooManyPictures(found, "Send fewer, or save them smaller.")
        return _WithPictures(**vars(request), chat=chat) if request.pictures else request

    def stream(self, request: Request) -> Generator[Delta, None, None]:
        """Closing it closes the connection, which cancels the reply."""
        with closing(_connection(self.server)) as connection:
            yield from self._deltas(connection, request)

    async def astream(self, request: Request) -> AsyncGenerator[Delta, None]:
        events: asyncio.Queue[Delta | Exception] = asyncio.Queue()
        event_loop, connection = asyncio.get_running_loop(), _connection(self.server)

        def read() -> None:
            with suppress(RuntimeError), closing(connection):  # the event loop may have closed
                try:
                    for delta in self._deltas(connection, request):
                        event_loop.call_soon_threadsafe(events.put_nowait, delta)
                except Exception as error:
                    event_loop.call_soon_threadsafe(events.put_nowait, error)

        with self._failing(), _explained(self.server):
            connection.connect()
        opened, self.ended = connection.sock.dup(), None
        threading.Thread(target=read, name="snugllm-remote", daemon=True).start()
        try:
            while True:
                with self._failing():
                    if isinstance(event := await events.get(), Exception):
                        raise event
                yield event
                if event.finish_reason:
                    return
        finally:
            with suppress(OSError), opened:
                opened.shutdown(socket.SHUT_RDWR)  # which wakes the thread

    @contextmanager
    def _failing(self) -> Iterator[None]:
        try:
            yield
        except NotReady as error:
            self.ended = error
            raise

    def _deltas(self, connection: HTTPConnection, request: Request) -> Iterator[Delta]:
        sampling = {name: value for name, value in vars(request.sampling).items() if value is not None}
        path, prompt = _prompt_fields(request)
        body = {
            **sampling,
            **prompt,
            "model": self._name,
            "max_tokens": request.max_tokens,
            "stream": True,
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
            "return_token_ids": True,
        }
        reply = request.make_output()
        with _explained(self.server):
            for line in _ask(connection, path, body):
                if not line.startswith(b"data: {"):
                    continue
                if "error" in (chunk := json.loads(line.removeprefix(b"data: "))):
                    raise NotReady(f"The server says: {chunk['error']['message']}")
                [choice], cached = chunk["choices"], chunk["usage"]["prompt_tokens_details"]["cached_tokens"]
                for count, token in enumerate(choice.get("token_ids", ()), 1):
                    ending = choice["finish_reason"] if count == len(choice["token_ids"]) else None
                    piece = reply.read(token, last=bool(ending))
                    piece = replace(piece, finish_reason=piece.finish_reason or ending)
                    yield Delta(
                        **vars(piece),
                        token_ids=(token,),
                        prompt_tokens=len(request.prompt),
                        cached_tokens=cached,
                    )
                    if piece.finish_reason:
                        return
            raise ConnectionResetError


ChatService = Service | RemoteService


def _prompt_fields(request: Request) -> tuple[str, dict[str, Any]]:
    if not isinstance(request, _WithPictures):
        return "/v1/completions", {"prompt": list(request.prompt)}
    return "/v1/chat/completions", {
        "messages": request.chat.messages,
        "chat_template_kwargs": request.chat.template_kwargs,
        "continue_final_message": request.chat.continues,
    }


def _data_url(picture: bytes) -> str:
    return f"data:;base64,{base64.b64encode(picture).decode()}"


def find_remote(settings: Settings, on_notice: OnNotice) -> RemoteService | None:
    """Tells `on_notice` that a server is used, or why one that has the model is not."""
    return _first_usable(settings, on_notice, _connect)


def find_served(settings: Settings) -> ServedModel | None:
    """What `find_remote` would use. It opens none of the model's files, so it is quick."""
    return _first_usable(settings, ignore, lambda served: served)


def _first_usable(
    settings: Settings, on_notice: OnNotice, use: Callable[[ServedModel], _Found]
) -> _Found | None:
    found = (
        (server, noted) for server in running_servers() if (noted := _match(server, str(settings.model)))
    )
    for server, noted in sorted(found, key=lambda each: not each[1].loaded):
        try:
            used = use(_served(server, noted, settings))
        except ModelNotFound:
            continue
        except Error as error:
            unused = f"The server at {server.url} has {noted.checkpoint}, but is not used. {error.message}"
            on_notice(Notice("server_not_used", "info", unused, error.fix))
            continue
        state = f"has {noted.checkpoint} loaded" if noted.loaded else f"loads {noted.checkpoint} on demand"
        on_notice(Notice("server_used", "info", f"Using the server at {server.url}, which {state}."))
        return used
    return None


def _match(server: RunningServer, typed: str) -> NotedModel | None:
    wanted = lasting_name(typed)
    for noted in server.models:
        if wanted == noted.checkpoint or _names(wanted, noted.checkpoint):
            return noted
        if "/" not in wanted and wanted == noted.name:  # one with an owner may be another model's name
            return noted
    if server.on_demand is None:
        return None
    known = (name for name in cached_models() if _names(wanted, name))
    return next((NotedModel(name, name, server.on_demand, loaded=False) for name in known), None)


def _names(typed: str, checkpoint: str) -> bool:
    return not os.path.isabs(typed) and checkpoint.lower() in (typed.lower(), f"{typed.lower()}:latest")


def _served(server: RunningServer, noted: NotedModel, asked: Settings) -> ServedModel:
    if differing := [
        name for name, value in lasting_options(asked).items() if noted.options.get(name) != value
    ]:
        flags = " and ".join(map(flag, differing))
        raise BadRequest(f"It was not started with the same {flags}.", "Leave that out to use the server.")
    with closing(_connection(server)) as connection, _explained(server):
        served = json.load(_ask(connection, f"/v1/models/{quote(noted.name)}"))
        return ServedModel(server, noted, served["max_model_len"], served.get("max_images", 0))


def _connect(served: ServedModel) -> RemoteService:
    server, noted = served.server, served.noted
    options = {name: value for name, value in noted.options.items() if name in _FOR_THE_FRONTEND}
    settings = Settings(noted.checkpoint, **options, max_model_len=served.max_model_len, device="cpu")
    if (model := open_model(settings)).task != "generate":
        raise ModelNotFound(f"{noted.checkpoint} does not generate.")
    # Nothing is allocated from this plan. It gives the context, the names and the limit on pictures.
    plan = solve(pose(model, settings, "chat"))
    plan = replace(plan, capacity=replace(plan.capacity, pictures=served.max_pictures))
    plan = replace(plan, quantization=noted.options.get("quantization", plan.quantization))
    return RemoteService(
        open_frontend(model, plan, text_options_for(model, settings), ignore), server, noted.name
    )


def _connection(server: RunningServer) -> HTTPConnection:
    """Unlike urllib, it goes through no proxy."""
    return HTTPConnection(server.host, server.port, timeout=_CONNECT_SECONDS)


def _ask(connection: HTTPConnection, path: str, body: dict[str, Any] | None = None) -> HTTPResponse:
    key = next(filter(None, map(os.environ.get, KEY_VARIABLES)), "")
    headers = {"authorization": f"Bearer {key}".encode()} if key else {}
    content = json.dumps(body, default=_data_url) if body else None
    connection.request("POST" if body else "GET", path, content, headers)
    if body:  # which may wait for a load, or for other replies
        connection.sock.settimeout(None)
    if (response := connection.getresponse()).status == 200:
        return response
    if response.status == 401:
        raise BadRequest("It needs an API key.", f"Put the key in {KEY_VARIABLES[0]}.")
    raise BadRequest(f"The server says: {json.load(response)['error']['message']}")


@contextmanager
def _explained(server: RunningServer) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except (OSError, HTTPException, ValueError, LookupError):
        fix = "Start it again, or start the chat again to load the model here."
        raise NotReady(f"The server at {server.url} has stopped answering.", fix) from None
