"""The engine's thread: submit, cancel, step."""

import logging
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

from ..errors import EngineFailure, Error, NotReady, StepFailure
from ..events import Delta, SampledToken
from ..planning.plan import Plan, StepCost
from ..runtime.model_runner import ModelRunner, NativeRunner
from ..runtime.sampler import Sampler
from ..runtime.step_io import Rollback
from ..scheduling.scheduler import Scheduler
from ..scheduling.sequence import Chunk, Sequence
from ..speculation.draft_model import DraftModel
from ..speculation.drafter import Wish
from ..speculation.model_drafter import ModelDrafter
from ..speculation.mtp import MtpDrafter
from ..speculation.proposer import Proposer
from .grammar_work import GrammarWork
from .job import Job, accept, alone
from .picture_work import PictureWork
from .turns import turn_for

_Batch = dict[Chunk, list[Sampler]]  # a sampler for each of a chunk's rows
_PICTURE_SECONDS = (0.05, 0.5)  # the least and the most between two steps
_log = logging.getLogger("snugllm")


@dataclass(frozen=True)
class EngineStats:
    """A job counts as waiting once `submit` returns, and no longer counts when its last event is emitted."""

    running: int = 0
    waiting: int = 0
    held_pages: int = 0
    pages: int = 0
    # The rest count from the start. A prompt counts when it first runs, with its cached tokens.
    preemptions: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0  # of the draft tokens; each saved its sequence a step
    expert_lookups: int = 0  # in an expert cache, while decoding
    expert_hits: int = 0


def _drafter(runner: ModelRunner, plan: Plan, scheduler: Scheduler) -> ModelDrafter | None:
    if not isinstance(runner, NativeRunner):
        return None
    if runner.draft and plan.draft:
        return DraftModel(runner.draft, plan.draft.capacity, runner.spec.vocab_size)
    return MtpDrafter(runner, scheduler, plan.capacity) if plan.capacity.mtp else None


class EngineLoop:
    """Owns the runner. Other threads only leave messages, which it reads between steps."""

    def __init__(self, runner: ModelRunner, plan: Plan, measured_cost: StepCost | None = None) -> None:
        self.runner, self.scheduler = runner, Scheduler(plan.capacity)
        self.ended: Error | None = None
        self.stats = EngineStats(pages=plan.capacity.pages)  # replaced whole, so any thread may read it
        self._capacity, self._generated_tokens = plan.capacity, 0
        self._turn, self._on_cpu = partial(turn_for, plan), plan.device == "cpu"
        self._proposer = Proposer(
            plan.capacity, measured_cost or plan.step_cost, _drafter(runner, plan, self.scheduler)
        )
        self._draft_tokens = self._accepted_tokens = 0
        self._jobs: dict[Sequence, Job] = {}
        self._arrived: list[Job] = []
        self._cancelled: list[Job] = []
        self._mail = threading.Condition()
        self._grammars = GrammarWork(self._wake)
        self._stalled = False  # every job waits for its grammar
        self.pictures = (
            PictureWork(runner.tower) if isinstance(runner, NativeRunner) and runner.tower else None
        )
        self._step_seconds = 0.0
        self._thread = threading.Thread(target=self._run, name="snugllm-engine", daemon=True)
        self._thread.start()

    def submit(self, job: Job) -> None:
        with self._mail:
            if not (ended := self.ended):
                self._arrived.append(job)
                self.stats = replace(self.stats, waiting=self.stats.waiting + 1)
                self._mail.notify()
                return
        job.emit(ended)

    def cancel(self, job: Job) -> None:
        """Harmless if the job is over."""
        with self._mail:
            if not self.ended:
                self._cancelled.append(job)
                self._mail.notify()

    def close(self) -> None:
        with self._mail:
            self.ended = self.ended or NotReady("The engine has been shut down.", "Start it again.")
            self._mail.notify()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def step(self) -> None:
        batch = self._speculate(self._prepare(self._next_chunks()))
        self._publish_stats()
        if not batch:
            return
        chunks, samplers = list(batch), [sampler for each in batch.values() for sampler in each]
        runner = self.runner
        if (
            isinstance(runner, NativeRunner)
            and runner.runs_ahead(len(chunks))
            and self._can_run_ahead(chunks)
        ):
            self._decode_ahead(runner, chunks, samplers)
            return
        try:
            with self._turn():
                began = time.perf_counter()
                sampled = runner.run(chunks, samplers)
                seconds = self._step_seconds = time.perf_counter() - began
        except StepFailure as failure:  # nothing is committed, so no later prompt finds these pages
            _log.error("%s", failure)
            self._deliver([(self._jobs[chunk.sequence], failure) for chunk in chunks])
            return
        drawn, scores = iter(sampled), iter(sampled[len(samplers) :])
        results = [([*islice(drawn, c.rows)], [*islice(scores, len(c.scored))]) for c in chunks]
        slots = [chunk.sequence.slots for chunk in chunks]
        self.scheduler.commit(chunks)
        events = []
        for chunk, result in zip(chunks, results, strict=True):
            job = self._jobs[chunk.sequence]
            if not self._hold_for_mask(job, *result):
                events += [(job, event) for event in accept(job, chunk.drafts, *result)]
        if self._capacity.draft_tokens:
            self._settle(chunks, slots, seconds)
        self._deliver(events)

    def _next_chunks(self) -> list[Chunk]:
        """A picture gets as much time as the other sequences, or all of it if they have nothing to do."""
        has_worked = False
        if self.pictures:
            with self._turn():
                seconds = min(_PICTURE_SECONDS[1], max(_PICTURE_SECONDS[0], self._step_seconds))
                has_worked = self.pictures.work(self.scheduler.running, seconds)
        chunks = self.scheduler.next_batch()
        waits = has_worked or any(each.next_picture and not each.paused for each in self.scheduler.running)
        self._stalled = not (chunks or waits)
        return chunks

    def _settle(self, chunks: list[Chunk], slots: list[tuple[int, int]], seconds: float) -> None:
        """Keeps the draft tokens that were accepted, and no trace of the rest. `slots` are the step's."""
        with self._turn():
            if isinstance(self.runner, NativeRunner) and any(chunk.drafts for chunk in chunks):
                kept = (max(1, len(chunk.sequence.tokens) - 1 - chunk.start) for chunk in chunks)
                self.runner.roll_back(
                    [
                        Rollback(chunk.size, count, own if chunk.drafts else (-1, -1))
                        for chunk, count, own in zip(chunks, kept, slots, strict=True)
                    ]
                )
            self._proposer.observe(chunks, seconds)
        for chunk in (chunk for chunk in chunks if chunk.drafts):
            self._draft_tokens += len(chunk.drafts)
            self._accepted_tokens += self.scheduler.settle(chunk)

    def _can_run_ahead(self, chunks: list[Chunk]) -> bool:
        with self._mail:
            if self._has_mail():
                return False
        is_plain = all(chunk.decodes and not chunk.drafts for chunk in chunks)
        is_all = [chunk.sequence for chunk in chunks] == self.scheduler.running
        return is_plain and is_all and all(self._jobs[chunk.sequence].can_run_ahead for chunk in chunks)

    def _decode_ahead(self, runner: NativeRunner, chunks: list[Chunk], samplers: list[Sampler]) -> None:
        """Queues each step before the tokens of the one before are read, for as long as nothing changes.

        A reply that stops has then run one token too many, which is never committed or delivered.
        """
        with self._turn():
            read, goes_on = self._start(runner, chunks, samplers), True
        while chunks:
            jobs = [self._jobs.get(chunk.sequence) for chunk in chunks]
            self.scheduler.commit([chunk for chunk, job in zip(chunks, jobs, strict=True) if job])
            later = self._samplers_ahead(jobs) if goes_on else []
            chunks, read_next = [], read
            with self._turn():
                if later:
                    with self.scheduler.batch_ahead() as chunks:
                        read_next = self._start(runner, chunks, later, follows=True) if chunks else read
                sampled, read = zip(jobs, read(), strict=True), read_next
            self._deliver(
                [(job, event) for job, token in sampled if job for event in accept(job, (), [token], [])]
            )
            goes_on = bool(chunks) and self._can_run_ahead(chunks) and not self._would_speculate(chunks)

    def _samplers_ahead(self, jobs: list[Job | None]) -> list[Sampler]:
        """For the tokens after the next. Empty if any job cannot say, which the next plain step reports."""
        found = [alone(job.prepare_after, [0]) for job in jobs if job]
        samplers = [each[0] for each in found if each and not isinstance(each, Error)]
        return samplers if len(samplers) == len(jobs) else []

    def _start(
        self, runner: NativeRunner, chunks: list[Chunk], samplers: list[Sampler], *, follows: bool = False
    ) -> Callable[[], list[SampledToken]]:
        for drafter in self._proposer.drafters:
            drafter.observe_ahead(chunks)
        return runner.start(chunks, samplers, follows=follows)

    def _would_speculate(self, chunks: Iterable[Chunk]) -> bool:
        return self._proposer.would_propose(self._wishes(chunks))

    def _wishes(self, chunks: Iterable[Chunk]) -> dict[Sequence, Wish]:
        jobs = (self._jobs[chunk.sequence] for chunk in chunks)
        return {job.sequence: Wish(job.sequence.prompt_length + job.max_tokens, job.sampler) for job in jobs}

    def _prepare(self, chunks: list[Chunk]) -> _Batch:
        """A job that cannot say how to choose its token leaves the batch."""
        batch: _Batch = {}
        for chunk in chunks:
            job = self._jobs[chunk.sequence]
            if not chunk.samples:
                batch[chunk] = []
            elif isinstance(sampler := alone(job.prepare), Error):
                self._deliver([(job, sampler)])
            else:
                batch[chunk] = [sampler]
        return batch

    def _speculate(self, batch: _Batch) -> _Batch:
        """Not beside a prompt, which has a better use for every row."""
        if not (self._capacity.draft_tokens and all(chunk.decodes for chunk in batch)):
            return batch
        with self._turn():
            proposed = self._proposer.propose(self._wishes(batch))
        jobs = {chunk: self._jobs[chunk.sequence] for chunk in batch}
        longer: _Batch = {}
        for chunk, job in jobs.items():
            if not (drafts := proposed.get(job.sequence)):
                longer[chunk] = batch[chunk]
            elif isinstance(later := alone(job.prepare_after, drafts), Error):
                self._deliver([(job, later)])
            else:
                extended = self.scheduler.extend(chunk, drafts[: len(later)])
                longer[extended] = batch[chunk] + later[: len(extended.drafts)]
        return longer

    def _make_matcher(self, job: Job) -> Callable[[], None]:
        """A `Task`. A job with a grammar comes to the scheduler only after it, so it keeps no place idle."""
        reply = alone(job.make_output)
        if isinstance(reply, Error):
            return partial(self._deliver, [(job, reply)])
        return partial(self._schedule, replace(job, make_output=lambda: reply))

    def _schedule(self, job: Job) -> None:
        self._jobs[job.sequence] = job
        self.scheduler.add(job.sequence)

    def _hold_for_mask(self, job: Job, tokens: list[SampledToken], scores: list[SampledToken]) -> bool:
        """A slow grammar takes its token on another thread. Steps go on without that job meanwhile."""
        if not (job.grammar and len(tokens) == 1 and (matcher := job.reply.matcher) and matcher.slow):
            return False

        def resume(failure: Error | None) -> None:
            job.sequence.paused = False
            events = [failure] if failure else accept(job, (), tokens, scores)
            self._deliver([(job, event) for event in events])

        job.sequence.paused = True
        self._grammars.compute_mask(
            job.sequence, lambda: partial(resume, alone(matcher.work_ahead, tokens[0].token))
        )
        return True

    def _wake(self) -> None:
        with self._mail:
            self._mail.notify()

    def _deliver(self, events: list[tuple[Job, Delta | Error]]) -> None:
        for job, event in events:
            self._generated_tokens += len(event.token_ids) if isinstance(event, Delta) else 0
            if isinstance(event, Error) or event.finish_reason:
                self._drop(job)
        self._publish_stats()
        deaf = set[Sequence]()
        for job, event in events:
            if job.sequence not in deaf and isinstance(failure := alone(job.emit, event), Error):
                deaf.add(job.sequence)
                self._drop(job)
                self._publish_stats()
                alone(job.emit, failure)  # or its reader might wait for ever

    def _publish_stats(self) -> None:
        scheduler, runner = self.scheduler, self.runner
        lookups, misses = runner.expert_counts if isinstance(runner, NativeRunner) else (0, 0)
        with self._mail:
            self.stats = EngineStats(
                running=len(scheduler.running),
                waiting=len(self._jobs) - len(scheduler.running) + len(self._arrived),
                held_pages=scheduler.pool.held,
                pages=scheduler.pool.capacity,
                preemptions=scheduler.preemptions,
                prompt_tokens=scheduler.prompt_tokens,
                cached_tokens=scheduler.cached_tokens,
                generated_tokens=self._generated_tokens,
                draft_tokens=self._draft_tokens,
                accepted_tokens=self._accepted_tokens,
                expert_lookups=lookups,
                expert_hits=lookups - misses,
            )

    def _run(self) -> None:
        try:
            while self._read_mail():
                if self._jobs:
                    self.step()
        except BaseException as error:  # a panic in a Rust library is no Exception
            with self._mail:
                self.ended = EngineFailure(
                    f"The engine stopped: {error!r}.", "Start it again, and report this."
                )
            _log.exception("The engine stopped")
        finally:
            self._end()

    def _end(self) -> None:
        """No more mail can come."""
        jobs = (*self._jobs.values(), *self._arrived)
        self._jobs, self._arrived, self._cancelled = {}, [], []
        self.scheduler, self._proposer = (
            Scheduler(self._capacity),
            Proposer(self._capacity, StepCost(0, 0, 0, 0)),
        )
        self._grammars.close()
        if self.pictures:
            self.pictures.close()
            self.pictures = None
        self.stats = replace(self.stats, running=0, waiting=0, held_pages=0)
        for job in jobs:
            alone(job.emit, self.ended)
        # Emptying torch's cache would spoil another model's capture of a CUDA graph.
        with nullcontext() if self._on_cpu else self._turn():
            self.runner.close()

    def _read_mail(self) -> bool:
        """Sleeps while there is nothing to do. False once the engine is to stop."""
        with self._mail:
            self._mail.wait_for(self._has_work)
            arrived, self._arrived, cancelled, self._cancelled = self._arrived, [], self._cancelled, []
        for job in arrived:
            self._jobs[job.sequence] = job
            if self.pictures:
                job.sequence.picture_rows = self.pictures.rows
            if job.prompt_logprobs is not None:
                job.sequence.score_prompt(job.prompt_logprobs)
            if job.grammar:
                self._grammars.start(job.sequence, job.grammar, partial(self._make_matcher, job))
            else:
                self.scheduler.add(job.sequence)
        for job in cancelled:
            self._drop(job)
        self._grammars.collect()
        if cancelled:
            self._publish_stats()
        return not self.ended

    def _has_mail(self) -> bool:
        return bool(self._arrived or self._cancelled or self._grammars.done or self.ended)

    def _has_work(self) -> bool:
        return self._has_mail() or bool(self._jobs and not self._stalled)

    def _drop(self, job: Job) -> None:
        if self._jobs.pop(job.sequence, None):
            self.scheduler.remove(job.sequence)
            self._grammars.drop(job.sequence)
            self._proposer.forget(job.sequence)
