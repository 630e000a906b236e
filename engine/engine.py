"""The engine's thread: submit, cancel, step."""

import logging
import math
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from .errors import EngineFailure, Error, NotReady
from .events import Delta, Pick
from .planning.plan import Plan
from .runtime.runner import Runs
from .runtime.sampler import Sampler
from .scheduling.scheduler import Scheduler
from .scheduling.sequence import Sequence
from .text.reply import Reply

_log = logging.getLogger("snugllm")


@dataclass(frozen=True)
class Job:
    """One reply under way. `emit` is called on the engine's thread, and must not block."""

    sequence: Sequence
    make_sampler: Callable[[], Sampler]
    make_reply: Callable[[], Reply]
    max_tokens: int
    wants_logprobs: bool
    emit: Callable[[Delta | Error], None]
    prompt_logprobs: int | None = None  # if the prompt is to be scored, with this many of the likeliest

    @cached_property
    def reply(self) -> Reply:
        return self.make_reply()

    @cached_property
    def sampler(self) -> Sampler:
        """Made at the first token: with a penalty it is as large as the prompt, and the queue may be long."""
        return self.make_sampler()

    def advance(self, pick: Pick) -> Delta:
        self.sequence.tokens.append(pick.token)
        self.sampler.observe(pick.token)
        piece = self.reply.read(pick.token, last=self.sequence.generated >= self.max_tokens)
        return Delta(
            **vars(piece),
            token_ids=(pick.token,),
            logprobs=(pick.logprob,) if self.wants_logprobs else (),
            top_logprobs=(pick.likeliest,) if self.wants_logprobs else (),
            prompt_tokens=self.sequence.prompt_length,
            cached_tokens=self.sequence.cached_tokens or 0,
        )


@dataclass(frozen=True)
class Load:
    """As of the last step."""

    running: int = 0
    waiting: int = 0
    held_pages: int = 0
    pages: int = 0
    # The rest count from the start.
    set_aside: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0


class Loop:
    """Owns the runner. Other threads only leave messages, which it reads between steps."""

    def __init__(self, runner: Runs, plan: Plan) -> None:
        self.runner, self.scheduler = runner, Scheduler(plan.capacity)
        self.ended: Error | None = None
        self.load = Load(pages=plan.capacity.pages)
        self._jobs: dict[Sequence, Job] = {}
        self._arrived: list[Job] = []
        self._cancelled: list[Job] = []
        self._mail = threading.Condition()
        self._thread = threading.Thread(target=self._run, name="snugllm-engine", daemon=True)
        self._thread.start()

    def submit(self, job: Job) -> None:
        with self._mail:
            if self.ended:
                job.emit(self.ended)
            else:
                self._arrived.append(job)
                self._mail.notify()

    def cancel(self, job: Job) -> None:
        """Harmless if the job is over."""
        with self._mail:
            self._cancelled.append(job)
            self._mail.notify()

    def close(self) -> None:
        with self._mail:
            self.ended = self.ended or NotReady("The engine has been shut down.", "Start it again.")
            self._mail.notify()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def step(self) -> None:
        chunks = self.scheduler.next_batch()
        jobs = [self._jobs[chunk.sequence] for chunk in chunks if chunk.samples]
        picks = self.runner.run(chunks, [job.sampler for job in jobs])
        self.scheduler.commit(chunks)
        for job, pick in zip(jobs, picks, strict=True):
            event = _overflow() if math.isnan(pick.logprob) else job.advance(pick)
            if isinstance(event, Error) or event.finish_reason:
                self._drop(job)
            job.emit(event)

    def _run(self) -> None:
        try:
            while self._read_mail():
                if self._jobs:
                    self.step()
        except BaseException as error:  # a panic in a Rust library is no Exception
            _log.exception("The engine stopped")
            with self._mail:
                self.ended = EngineFailure(
                    f"The engine stopped: {error!r}.", "Start it again, and report this."
                )
        for job in (*self._jobs.values(), *self._arrived):
            self.submit(job)  # which now only tells it why it ends
        self.runner.close()

    def _read_mail(self) -> bool:
        """Sleeps while there is nothing to do. False once the engine is to stop."""
        with self._mail:
            self._mail.wait_for(lambda: self._jobs or self._arrived or self._cancelled or self.ended)
            arrived, self._arrived, cancelled, self._cancelled = self._arrived, [], self._cancelled, []
        for job in arrived:
            self._jobs[job.sequence] = job
            self.scheduler.add(job.sequence)
        for job in cancelled:
            self._drop(job)
        return not self.ended

    def _drop(self, job: Job) -> None:
        if self._jobs.pop(job.sequence, None):
            self.scheduler.remove(job.sequence)


def _overflow() -> Error:
    return EngineFailure(
        "The model computed values that are not numbers.",
        "If its type is float16, try --dtype bfloat16; otherwise its weights may be damaged.",
    )
