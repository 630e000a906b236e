"""Runs an endpoint's requests in the engine, reading output as it comes, however slow the client is."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import replace
from typing import Self

from .admission import Ticket
from .failures import TooSlow
from .generating import GeneratingEndpoint
from .metrics import Metrics
from .outputs import Reply
from .request_log import RequestRecord

# For each choice, beyond what the socket holds: some 25,000 tokens, or 1,400 with 20 logprobs each.
MAX_BACKLOG_BYTES = 256 << 10


class Run:
    """Leaving its `async with` cancels whatever is unfinished."""

    def __init__(
        self, endpoint: GeneratingEndpoint, ticket: Ticket, metrics: Metrics, record: RequestRecord
    ) -> None:
        self._endpoint, self._ticket, self._metrics, self._record = endpoint, ticket, metrics, record
        self._unread: dict[int, Reply] = {}
        self._held_bytes, self._unfinished = 0, len(endpoint.requests)
        self._error: Exception | None = None
        self._news = asyncio.Event()
        self._group = object()  # its choices share one request's part of the engine

    async def __aenter__(self) -> Self:
        self._tasks = [asyncio.create_task(self._follow(index)) for index in range(self._unfinished)]
        return self

    async def __aexit__(self, *_: object) -> None:
        self._cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def finished(self) -> list[Reply]:
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._ticket.leave_queue()
        if self._error:
            raise self._error
        return [self._unread[index] for index in range(len(self._tasks))]

    async def news(self) -> AsyncIterator[tuple[int, Reply]]:
        """Each choice's index with what it has added, which is several tokens if the reader was slow."""
        while self._unread or (self._unfinished and not self._error):
            if not self._unread:
                self._news.clear()
                await self._news.wait()
                continue
            index = next(iter(self._unread))
            yield index, (reply := self._unread.pop(index))
            kept = sum(len(part.content) for part in reply.parts) if self._endpoint.keeps_output else 0
            self._held_bytes -= reply.size_bytes - kept
        if self._error:
            raise self._error

    async def _follow(self, index: int) -> None:
        endpoint = self._endpoint
        usage, observe = endpoint.usages[index], self._metrics.observer(self._record)
        request = replace(endpoint.requests[index], group=self._group)
        try:
            async with aclosing(endpoint.service.astream(request)) as deltas:
                async for delta in deltas:
                    reply = self._unread.get(index) or self._unread.setdefault(index, Reply())
                    self._held_bytes -= reply.size_bytes
                    reply.add(delta)
                    self._held_bytes += reply.size_bytes
                    usage.add(delta)
                    observe(delta, usage)
                    self._ticket.hold(self._held_bytes)
                    if endpoint.stream:
                        self._news.set()
                        _check_backlog(reply)
        except Exception as error:
            self._error = self._error or error
            self._cancel()
        finally:
            self._unfinished -= 1
            self._news.set()
            if self._error or not self._unfinished:
                self._ticket.leave_queue()

    def _cancel(self) -> None:
        for task in self._tasks:
            task.cancel()


def _check_backlog(reply: Reply) -> None:
    if reply.generated_bytes > MAX_BACKLOG_BYTES and not reply.finish_reason:
        raise TooSlow("The stream was not being read, so it has been ended.", "Read it as it comes.")
