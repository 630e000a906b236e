"""A model from its name to its replies. The command, the server and the public API all go through this.

It starts in stages, cheapest first, so that whatever can be refused is refused before weights are read:
the plan (on construction), `open_text`, then `start`.
"""

import asyncio
import contextlib
import copy
import os
import queue
import random
import weakref
from collections.abc import AsyncGenerator, Callable, Generator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from ..checkpoint.formats.selection import MISTRAL
from ..errors import BadRequest, BadSetting, Error, NotReady, brief
from ..events import Delta, OnNotice, OnProgress, ignore, log_notice
from ..models.model import Model
from ..planning.plan import Plan
from ..planning.solver import Purpose, pose
from ..runtime.sampler import Sampler
from ..sampling import Sampling, with_defaults
from ..scheduling.sequence import Sequence as TokenSequence
from ..settings import Settings
from ..text.chat.request import Chat, Schema
from ..text.generation_config import read_generation_config
from ..text.options import text_options
from ..text.output import OutputProcessor
from ..text.output_factory import OutputFactory
from ..text.prompts import Prompts
from ..text.tokenizer.interface import open_tokenizer
from .loop import EngineLoop, Job
from .startup import Startup


@dataclass(frozen=True)
class Request:
    """Checked, and known to fit. Every protocol translates to this."""

    prompt: Sequence[int]
    sampling: Sampling
    max_tokens: int  # within the room that the context leaves
    make_output: Callable[[], OutputProcessor]
    prompt_logprobs: int | None = None  # as in `Job`


class Service:
    def __init__(
        self,
        model: Model,
        settings: Settings,
        purpose: Purpose,
        *,
        owns_process: bool = False,
        on_notice: OnNotice = log_notice,
        beside_bytes: int = 0,
        first_in_process: bool = True,
    ) -> None:
        """`beside_bytes` is the RAM of whatever else the process holds, such as a screen."""
        self.model, self._process_id, self._on_notice = model, os.getpid(), on_notice
        if model.fallback and model.fallback.obstacle:  # which no amount of memory would cure
            raise model.fallback.obstacle
        self._text_options = text_options(settings)
        if self._text_options.template and model.checkpoint.selection.formats.tokenizer_mode == MISTRAL:
            raise BadSetting(
                "Mistral's tokenizer builds its prompts without a template.",
                "Leave out --chat-template, or add --tokenizer-mode hf.",
            )
        self._seeds = None if settings.seed is None else random.Random(settings.seed)
        problem = pose(model, settings, purpose)
        for notice in problem.notices:
            on_notice(notice)
        # With a screen in it, or a model before it, this process says nothing of the next start.
        typical = first_in_process and not (beside_bytes and problem.device.in_ram)
        self.startup = Startup(problem.beside(beside_bytes), owns_process=owns_process, remembers=typical)
        self.loop: EngineLoop | None = None
        model.check_runnable()
        self.download_bytes = model.checkpoint.download_bytes()

    @property
    def plan(self) -> Plan:
        """Starting may replace it."""
        return self.startup.plan

    def open_text(self, on_progress: OnProgress = ignore) -> None:
        """After this, requests can be made and checked, though not yet run."""
        checkpoint = self.model.checkpoint
        folder = checkpoint.source.fetch(checkpoint.small_files, on_progress)
        vocab_size = self.model.spec.vocab_size
        tokenizer = open_tokenizer(
            checkpoint.name, folder, checkpoint.selection, vocab_size, self._text_options
        )
        self.prompts = Prompts(tokenizer, vocab_size)
        self.generation = read_generation_config(folder, checkpoint.config, tokenizer)
        self._outputs = OutputFactory(tokenizer, vocab_size, self.generation.end_ids)

    def start(self, on_progress: OnProgress = ignore) -> None:
        checkpoint = self.model.checkpoint
        self.startup.try_device(on_progress, self._on_notice)
        folder = checkpoint.source.fetch([*self.model.code_files, *checkpoint.shard_bytes], on_progress)
        if folder is not checkpoint.source:  # the repository may have moved on since it was planned
            checkpoint = checkpoint.read_again(folder)
        self.model.check_files(folder, checkpoint)

        runner = self.startup.open_runner(on_progress, self._on_notice, downloaded=self.download_bytes > 0)
        try:
            runner.load(folder, checkpoint.tensors)
        except BaseException:
            runner.close()
            raise
        self.loop = EngineLoop(runner, self.plan)
        # Also at exit: the interpreter must not unmap the arenas under a running step.
        weakref.finalize(self, self.loop.close)

    def check_ready(self) -> EngineLoop:
        if os.getpid() != self._process_id:
            raise NotReady("An engine's threads do not survive a fork.", "Make the engine in this process.")
        if self.loop is None:
            raise NotReady("The model is still loading.", "Wait until /health answers 200.")
        if self.loop.ended:
            raise NotReady(self.loop.ended.message, self.loop.ended.fix)
        return self.loop

    def close(self) -> None:
        if self.loop:
            self.loop.close()

    def chat_request(self, chat: Chat, sampling: Sampling) -> Request:
        self._check_sampling(sampling)
        prompt = self.prompts.chat(chat, self.plan.max_model_len)
        return self._request(prompt.ids, sampling, self._outputs.chat(chat, prompt, sampling))

    def completion_request(
        self, prompt: str | Sequence[int], sampling: Sampling, *, schema: Schema | None = None
    ) -> Request:
        self._check_sampling(sampling)
        ids = self.prompts.completion(prompt, self.plan.max_model_len)
        return self._request(ids, sampling, self._outputs.completion(schema, sampling))

    def _check_sampling(self, sampling: Sampling) -> None:
        if not isinstance(sampling, Sampling):
            raise BadRequest(f"sampling is {brief(sampling)}.", "Give a Sampling.", "sampling")
        vocab_size = self.model.spec.vocab_size
        if (token := max(sampling.logit_bias or (), default=0)) >= vocab_size:
            fix = f"This model's token ids run from 0 to {vocab_size - 1}."
            raise BadRequest(f"logit_bias names the token {token}.", fix, "logit_bias")

    def _request(
        self, prompt: list[int], sampling: Sampling, make_output: Callable[[], OutputProcessor]
    ) -> Request:
        room = self.plan.max_model_len - len(prompt)
        max_tokens = min(room, sampling.max_tokens or room)
        return Request(prompt, with_defaults(sampling, self.generation.defaults), max_tokens, make_output)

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
            sequence=TokenSequence(request.prompt, self.generation.end_ids),
            make_sampler=partial(Sampler, sampling, request.prompt, self.model.spec.vocab_size),
            make_output=request.make_output,
            max_tokens=request.max_tokens,
            wants_logprobs=sampling.logprobs is not None,
            emit=emit,
            prompt_logprobs=request.prompt_logprobs,
        )


def _unwrapped(event: Delta | Error) -> Delta:
    if isinstance(event, Error):
        raise copy.copy(event)  # one failure may end many replies
    return event
