"""The path of every request that has a body: admitted, read, prepared, run and answered."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TYPE_CHECKING

from fastapi import Request
from starlette.types import Send

from ..errors import Error, ModelNotFound, brief
from ..text.structured.deferred_checks import deferring_checks
from .admission import Admission, Ticket
from .bodies import read_body
from .endpoint import DirectEndpoint, Endpoint, Text
from .failures import Failure
from .generating import GeneratingEndpoint, Streamable
from .metrics import Metrics
from .policy import Policy
from .running import Run
from .slot import ModelSlot
from .wire import Gone, Writer, error_response, event_pieces, while_connected

if TYPE_CHECKING:
    from ..text.structured.compiler import Grammar


class RequestHandler:
    def __init__(self, slot: ModelSlot, policy: Policy) -> None:
        self.slot, self._policy = slot, policy
        self.names = policy.model_names or (slot.plan.model,)
        self.admission = Admission(lambda: slot.plan.max_num_seqs + policy.max_queue)
        self.metrics = Metrics(slot, self.names[0], self.admission)
        # Parsing and tokenising are done off the event loop, and one at a time, which bounds their memory.
        self._preparing = ThreadPoolExecutor(1, "snugllm-requests")
        # Checking a costly schema takes up to a second, for which other requests need not wait.
        self._checking = ThreadPoolExecutor(1, "snugllm-schemas")

    def served(self, name: str) -> str:
        for known in self.names:
            if not name or name.lower() == known.lower():
                return known
        fix = f"Ask for {' or '.join(self.names)}, or add the name to --served-model-name."
        raise ModelNotFound(f"The model {brief(name)} is not served here.", fix)

    async def handle(self, kind: type[Endpoint], request: Request, send: Send) -> None:
        content, writer = bytearray(), Writer(send)
        try:
            self.slot.ready()
            with self.admission.ticket() as ticket, suppress(Gone):
                try:
                    await read_body(request, content, kind.limit(self.slot.plan.max_model_len), ticket)
                    answering = self._answer(
                        kind, request.headers.get("content-type", ""), content, ticket, writer
                    )
                    await while_connected(answering, request.receive, writer)
                    if not writer.started:
                        await writer.unanswered()
                finally:
                    content.clear()  # or it would stay in the thread's queue, or in a traceback
        except Exception as error:
            if writer.started:
                raise
            response = error_response(error, request.scope)
            self.metrics.count_failure(response.status_code)
            await response(request.scope, request.receive, send)

    async def _answer(
        self, kind: type[Endpoint], content_type: str, content: bytearray, ticket: Ticket, writer: Writer
    ) -> None:
        arrived_at = time.monotonic()
        grammars: list[Grammar] = []
        endpoint = await asyncio.wrap_future(
            self._preparing.submit(self._prepare, kind, content_type, content, grammars)
        )
        content.clear()
        if isinstance(endpoint, Error):
            raise endpoint
        self.slot.ready()
        ticket.admit(endpoint.size_bytes)
        if isinstance(endpoint, DirectEndpoint):
            answer = await endpoint.answer()
            ticket.leave_queue()
            await (writer.text(*answer) if isinstance(answer, Text) else writer.whole(answer))
            return
        assert isinstance(endpoint, GeneratingEndpoint)
        for grammar in grammars:
            if not grammar.checked:
                await asyncio.wrap_future(self._checking.submit(grammar.check))
        async with Run(endpoint, ticket, self.metrics, arrived_at) as run:
            if endpoint.stream and isinstance(endpoint, Streamable):
                await self._stream(endpoint, run, writer)
            else:
                await writer.whole(endpoint.whole(await run.finished()))

    def _prepare(
        self, kind: type[Endpoint], content_type: str, content: bytearray, grammars: "list[Grammar]"
    ) -> Endpoint | Error:
        try:
            body = kind.parse(bytes(content), content_type, self.slot.plan.max_model_len)
            with deferring_checks(grammars):
                return kind(self.slot.ready(), self.served(body.model), body)
        except Exception as error:
            # Raised, its traceback would keep the parsed body alive while the next is being parsed.
            refusal = Failure.of(error).error.with_traceback(None)
            refusal.__context__ = refusal.__cause__ = None
            return refusal

    async def _stream(self, endpoint: Streamable, run: Run, writer: Writer) -> None:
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
            failure = Failure.of(error)
            self.metrics.count_failure(failure.status)
            last = endpoint.failing(failure)
        finally:
            pings.cancel()
            await asyncio.gather(pings, return_exceptions=True)
        await writer.write(event_pieces(last), [endpoint.done_event])
        await writer.end()
