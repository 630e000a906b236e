"""Several replies to one HTTP request, run together."""

import asyncio
from array import array
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing
from dataclasses import replace

from ..events import Delta
from ..service import Request, Service

_IMPOSSIBLE = -9999.0  # JSON has no infinity


def repeated(request: Request, count: int) -> list[Request]:
    """Each copy gets a seed of its own, or they would all be the same."""
    seed = request.sampling.seed
    return [
        replace(
            request, sampling=replace(request.sampling, seed=None if seed is None else (seed + i) % 2**64)
        )
        for i in range(count)
    ]


async def interleaved(
    service: Service, requests: Sequence[Request]
) -> AsyncGenerator[tuple[int, Delta], None]:
    """Deltas as they come, each with its request's index. Closing this cancels them all."""
    events: asyncio.Queue[tuple[int, Delta] | Exception] = asyncio.Queue()

    async def forward(index: int, request: Request) -> None:
        try:
            async with aclosing(service.astream(request)) as deltas:
                async for delta in deltas:
                    events.put_nowait((index, delta))
        except Exception as error:
            events.put_nowait(error)

    tasks = [asyncio.create_task(forward(*numbered)) for numbered in enumerate(requests)]
    try:
        unfinished = len(tasks)
        while unfinished:
            event = await events.get()
            if isinstance(event, Exception):
                raise event
            unfinished -= bool(event[1].finish_reason)
            yield event
    finally:
        for task in tasks:
            task.cancel()


Step = tuple[int, float, dict[int, float]]  # a token, its logprob, and the likeliest tokens with theirs


class Reply:
    """Deltas joined up, in eight bytes a logprob rather than as Python objects."""

    def __init__(self, *deltas: Delta) -> None:
        self.token_ids, self._logprobs = array("i"), array("f")
        self._top_ids, self._top_logprobs = array("i"), array("f")
        self._text = bytearray()
        for delta in deltas:
            self.add(delta)

    def add(self, delta: Delta) -> None:
        self.finish_reason, self.cached_tokens = delta.finish_reason, delta.cached_tokens
        self._text += delta.text.encode()
        self.token_ids.extend(delta.token_ids)
        self._logprobs.extend(delta.logprobs)
        for top in delta.top_logprobs:
            self._top_ids.extend(top)
            self._top_logprobs.extend(top.values())

    @property
    def text(self) -> str:
        return self._text.decode()

    @property
    def has_logprobs(self) -> bool:
        return bool(self._logprobs)

    def steps(self) -> Iterator[Step]:
        width = len(self._top_ids) // len(self.token_ids)
        for index, (token, logprob) in enumerate(zip(self.token_ids, self._logprobs, strict=True)):
            row = slice(index * width, (index + 1) * width)
            top = zip(self._top_ids[row], self._top_logprobs[row], strict=True)
            yield token, max(logprob, _IMPOSSIBLE), {other: max(value, _IMPOSSIBLE) for other, value in top}
