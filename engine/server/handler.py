"""The path of every request that has a body: admitted, read, prepared, run and answered."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from fastapi import Request
from starlette.types import Send

from ..errors import Error
from ..service.loaded import LoadedModel
from ..text.structured.deferred_checks import deferring_checks
from .admission import Admission, Ticket
from .bodies import BodyLimit, base64_bytes, read_body, with_pictures
from .endpoint import DirectEndpoint, Endpoint, Parsed, Text
from .failures import Failure
from .generating import GeneratingEndpoint, Streamable
from .metrics import Metrics
from .models import Models
from .policy import Policy
from .request_log import RequestRecord, record_of
from .running import Run
from .wire import Gone, Writer, error_response, event_pieces, while_connected

if TYPE_CHECKING:
    from ..text.structured.compiler import Grammar


_Result = TypeVar("_Result")


@dataclass(frozen=True)
class _Exchange:
    """One request that has been admitted and read."""

    kind: type[Endpoint]
    content_type: str
    content: bytearray
    ticket: Ticket
    writer: Writer
    record: RequestRecord

    def parse(self, context_tokens: int, sees: bool) -> Parsed:
        if len(self.content) > (limit := _limit(self.kind, context_tokens, sees)).most_bytes:
            raise limit.refusal  # it was read under another model's limit
        content, for_text = bytes(self.content), self.kind.limit(context_tokens)
        if (excess := len(content) - for_text.most_bytes) > 0 and excess > base64_bytes(
            content, context_tokens
        ):
            raise for_text.refusal
        return self.kind.parse(content, self.content_type, context_tokens)


def _limit(kind: type[Endpoint], context_tokens: int, sees: bool) -> BodyLimit:
    limit = kind.limit(context_tokens)
    return with_pictures(limit) if sees and kind.takes_pictures else limit


class RequestHandler:
    def __init__(self, models: Models, policy: Policy) -> None:
        self.models, self._policy = models, policy
        self.admission = Admission(self._most_requests)
        self.metrics = Metrics(models, self.admission)
        # Parsing, tokenising and decoding pictures run off the event loop, one at a time, to bound memory.
        self._preparing = ThreadPoolExecutor(1, "snugllm-requests")
        # Checking a costly schema takes up to a second, for which other requests need not wait.
        self._checking = ThreadPoolExecutor(1, "snugllm-schemas")

    def _most_requests(self) -> int:
        running = sum(each.plan.max_num_seqs for each in self.models.planned() if each.plan)
        return max(1, running) + self._policy.max_queue

    async def handle(self, kind: type[Endpoint], request: Request, send: Send) -> None:
        content, writer, record = bytearray(), Writer(send), record_of(request.scope)
        try:
            self.models.check_ready()
            with self.admission.ticket() as ticket, suppress(Gone):
                try:
                    limit = _limit(kind, self.models.most_context_tokens, self.models.may_see)
                    await read_body(request, content, limit, ticket)
                    content_type = request.headers.get("content-type", "")
                    answering = self._with_model(
                        _Exchange(kind, content_type, content, ticket, writer, record)
                    )
                    await while_connected(answering, request.receive, writer)
                    record.left = not writer.ended
                    if not writer.started:
                        await writer.unanswered()
                finally:
                    content.clear()  # or it would stay in the thread's queue, or in a traceback
        except Exception as error:
            if writer.started:
                raise
            response = error_response(error, request.scope)
            self.metrics.count_failure(record.model, response.status_code)
            await response(request.scope, request.receive, send)

    async def _with_model(self, exchange: _Exchange) -> None:
        record = exchange.record
        record.arrived_at = named_at = time.monotonic()

        async def read_name() -> str:
            """The parsed body is not kept: it is many times larger, and a load may take long."""
            most = (self.models.most_context_tokens, self.models.may_see)
            return await self._off_the_loop(lambda: exchange.parse(*most).model)

        def take_name(name: str) -> None:
            nonlocal named_at
            record.model, named_at = name, time.monotonic()

        async with self.models.using(exchange.kind, read_name, take_name) as service:
            record.waited_seconds = time.monotonic() - named_at
            await self._answer(exchange, service)

    async def _answer(self, exchange: _Exchange, service: LoadedModel) -> None:
        ticket, writer, record = exchange.ticket, exchange.writer, exchange.record
        grammars: list[Grammar] = []

        def prepare() -> Endpoint:
            body = exchange.parse(service.plan.max_model_len, bool(service.plan.capacity.pictures))
            with deferring_checks(grammars):
                return exchange.kind(service, self.models.answers_as(body.model, record.model), body)

        endpoint = await self._off_the_loop(prepare)
        exchange.content.clear()
        service.check_ready()
        ticket.admit(endpoint.size_bytes)
        if isinstance(endpoint, DirectEndpoint):
            answer = await endpoint.answer()
            record.input_tokens = endpoint.input_tokens
            ticket.leave_queue()
            await (writer.text(*answer) if isinstance(answer, Text) else writer.whole(answer))
            return
        assert isinstance(endpoint, GeneratingEndpoint)
        record.usages, record.choices = endpoint.usages, getattr(endpoint, "n", 1)
        for grammar in grammars:
            if not grammar.checked:
                await asyncio.wrap_future(self._checking.submit(grammar.check))
        async with Run(endpoint, ticket, self.metrics, record) as run:
            if endpoint.stream and isinstance(endpoint, Streamable):
                await self._stream(endpoint, run, writer, record)
            else:
                await writer.whole(endpoint.whole(await run.finished()))

    async def _off_the_loop(self, work: Callable[[], _Result]) -> _Result:
        def attempt() -> _Result | Error:
            try:
                return work()
            except Exception as error:
                # Raised, its traceback would keep the parsed body alive while the next is being parsed.
                refusal = Failure.of(error).error.with_traceback(None)
                refusal.__context__ = refusal.__cause__ = None
                return refusal

        result = await asyncio.wrap_future(self._preparing.submit(attempt))
        if isinstance(result, Error):
            raise result
        return result

    async def _stream(self, endpoint: Streamable, run: Run, writer: Writer, record: RequestRecord) -> None:
        await writer.start_events()
        await writer.write(event_pieces(endpoint.opening()))
        pings = asyncio.create_task(writer.keep_alive(endpoint.ping_event, self._policy.keep_alive_seconds))
        try:
            async for index, reply in run.news():
                await writer.write(event_pieces(endpoint.events(index, reply)))
            last = endpoint.closing()
        except Gone:
            raise
        except Exception as error:
            failure = record.failure = Failure.of(error)
            self.metrics.count_failure(record.model, failure.status)
            last = endpoint.failing(failure)
        finally:
            pings.cancel()
            await asyncio.gather(pings, return_exceptions=True)
        await writer.write(event_pieces(last), [endpoint.done_event])
        await writer.end()
