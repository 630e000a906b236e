"""A loaded model: it runs requests, and streams their deltas to any thread or event loop."""

import asyncio
import contextlib
import copy
import os
import queue
import random
import weakref
from collections.abc import AsyncGenerator, Callable, Generator, Mapping
from dataclasses import replace
from functools import partial

from ..errors import Error, NotReady
from ..events import Delta
from ..hardware.reservations import Reservation
from ..runtime.sampler import Sampler
from ..scheduling.sequence import Sequence as TokenSequence
from .frontend import Frontend, Request
from .job import Job
from .loop import EngineLoop
from .memory import MemoryUse


class Service(Frontend):
    """`startup.py` makes it. The commands, the server and the public API all go through one."""

    def __init__(
        self,
        frontend: Frontend,
        loop: EngineLoop,
        memory: Mapping[str, MemoryUse],
        seed: int | None,
        reservation: Reservation | None = None,
    ) -> None:
        """`memory` is by device."""
        super().__init__(**vars(frontend))
        self.loop, self.memory, self._process_id = loop, memory, os.getpid()
        self._reservation = reservation
        self._seeds = None if seed is None else random.Random(seed)
        # Also at exit: the interpreter must not unmap the arenas under a running step.
        weakref.finalize(self, loop.close)

    @property
    def ended(self) -> Error | None:
        return self.loop.ended

    def check_ready(self) -> EngineLoop:
        if os.getpid() != self._process_id:
            raise NotReady("An engine's threads do not survive a fork.", "Make the engine in this process.")
        if self.loop.ended:
            raise NotReady(self.loop.ended.message, self.loop.ended.fix)
        return self.loop

    def close(self) -> None:
        self.loop.close()
        if self._reservation:
            self._reservation.release()

    def stream(self, request: Request) -> Generator[Delta, None, None]:
        """Starts when first read. Closing it cancels the reply."""
        events: queue.SimpleQueue[Delta | Error] = queue.SimpleQueue()
        with self._running(request, events.put):
            while True:
                yield (delta := _unwrapped(events.get()))
                if delta.finish_reason:
                    return

    async def astream(self, request: Request) -> AsyncGenerator[Delta, None]:
        events: asyncio.Queue[Delta | Error] = asyncio.Queue()
        event_loop = asyncio.get_running_loop()

        def emit(event: Delta | Error) -> None:
            with contextlib.suppress(RuntimeError):  # the event loop has closed
                event_loop.call_soon_threadsafe(events.put_nowait, event)

        with self._running(request, emit):
            while True:
                yield (delta := _unwrapped(await events.get()))
                if delta.finish_reason:
                    return

    @contextlib.contextmanager
    def _running(
        self, request: Request, emit: Callable[[Delta | Error], None]
    ) -> Generator[None, None, None]:
        loop, job = self.check_ready(), self._job(request, emit)
        try:
            loop.submit(job)
            yield
        finally:
            loop.cancel(job)

    def _job(self, request: Request, emit: Callable[[Delta | Error], None]) -> Job:
        sampling = request.sampling
        if self._seeds and sampling.seed is None:
            sampling = replace(sampling, seed=self._seeds.getrandbits(63))
        return Job(
            sequence=TokenSequence(request.prompt, self.generation.eos_ids, request.group, request.pictures),
            make_sampler=partial(Sampler, sampling, request.prompt, self.model.spec.vocab_size),
            make_output=request.make_output,
            max_tokens=request.max_tokens,
            wants_logprobs=sampling.logprobs is not None,
            emit=emit,
            prompt_logprobs=request.prompt_logprobs,
            grammar=request.grammar,
        )


def _unwrapped(event: Delta | Error) -> Delta:
    if isinstance(event, Error):
        raise copy.copy(event)  # one failure may end many replies
    return event
