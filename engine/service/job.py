"""One reply under way, and its own code, whose failure ends no other reply."""

import logging
import math
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import zip_longest
from typing import TYPE_CHECKING, TypeVar

from ..errors import BadRequest, EngineFailure, Error
from ..events import Delta, SampledToken
from ..runtime.sampler import Sampler
from ..sampling import Sampling
from ..scheduling.sequence import Sequence
from ..text.output import OutputProcessor

if TYPE_CHECKING:
    from ..text.structured.compiler import Grammar

_Result = TypeVar("_Result")
_log = logging.getLogger("snugllm")


@dataclass(frozen=True)
class Job:
    """One reply under way. `emit` is called on the engine's thread, and must not block."""

    sequence: Sequence
    make_sampler: Callable[[], Sampler]
    make_output: Callable[[], OutputProcessor]
    max_tokens: int  # with 0, one delta without a token follows the prompt
    wants_logprobs: bool
    emit: Callable[[Delta | Error], None]
    prompt_logprobs: int | None = None  # if the prompt is to be scored, with this many of the likeliest
    grammar: "Grammar | None" = None  # if there is one, `make_output` is called on another thread
    _prompt_logprobs: list[SampledToken] = field(default_factory=list, init=False, repr=False, compare=False)

    @cached_property
    def reply(self) -> OutputProcessor:
        return self.make_output()

    @cached_property
    def sampler(self) -> Sampler:
        """Made at the first token: with a penalty it is as large as the prompt, and the queue may be long."""
        return self.make_sampler()

    @property
    def can_run_ahead(self) -> bool:
        """Whether the token after the next can be sampled without knowing the next."""
        is_last = self.sequence.generated + 1 >= self.max_tokens
        return not (is_last or self.grammar or self.sampler.penalises)

    def prepare(self) -> Sampler:
        """For the next token."""
        if not self.max_tokens:
            return Sampler(Sampling(temperature=0), (), 1)  # its token is thrown away
        self.sampler.restrict(self.reply.allowed())
        return self.sampler

    def prepare_after(self, drafts: list[int]) -> list[Sampler]:
        """The samplers that would follow these tokens one by one, as far as the reply could hold them."""
        samplers = []
        with suppress(BadRequest):  # a dead end, which matters only if the reply gets there
            for allowed, sampler in zip(
                self.reply.allowed_after(drafts), self.sampler.after(drafts), strict=False
            ):
                sampler.restrict(allowed)
                samplers.append(sampler)
        return samplers

    def advance(self, sampled: SampledToken | None, scores: list[SampledToken]) -> Delta | None:
        """Takes what a step gave it. There is no token, and no delta, until the prompt has ended."""
        if any(math.isnan(each.logprob) for each in (sampled, *scores) if each):
            raise _overflow()
        self._prompt_logprobs.extend(scores)
        if sampled is None:
            return None
        delta = partial(
            Delta,
            prompt_tokens=self.sequence.prompt_length,
            cached_tokens=self.sequence.cached_tokens or 0,
            prompt_logprobs=tuple(self._prompt_logprobs),
            draft_tokens=self.sequence.draft_tokens,
            accepted_tokens=self.sequence.accepted_tokens,
        )
        self._prompt_logprobs.clear()
        if not self.max_tokens:
            return delta(text="", token_ids=(), finish_reason="length")
        self.sequence.tokens.append(sampled.token)
        self.sampler.observe(sampled.token)
        last = self.sequence.generated >= self.max_tokens
        piece = self.reply.read(sampled.token, last=last)
        if last and not piece.finish_reason:  # outgrowing the context would stop the whole engine
            piece = replace(piece, finish_reason="length")
        return delta(
            **vars(piece),
            token_ids=(sampled.token,),
            logprobs=(sampled.logprob,) if self.wants_logprobs else (),
            top_logprobs=(sampled.likeliest,) if self.wants_logprobs else (),
        )


def accept(
    job: Job, drafts: tuple[int, ...], tokens: list[SampledToken], scores: list[SampledToken]
) -> list[Delta | Error]:
    """A token counts if those before it were the draft tokens, for then plain decoding would sample it."""
    events: list[Delta | Error] = []
    job.sequence.draft_tokens += len(drafts)
    for sampled, draft in zip_longest(tokens, (*drafts, None)):
        if event := alone(job.advance, sampled, scores):
            events.append(event)
        if not isinstance(event, Delta) or event.finish_reason or event.token_ids != (draft,):
            break
        job.sequence.accepted_tokens += 1
    return events


def alone(action: Callable[..., _Result], *arguments: object) -> _Result | Error:
    """Runs one job's own code. What it raises is returned, to end that job and no other."""
    try:
        return action(*arguments)
    except Error as error:
        return error
    except BaseException as error:
        # Its message may quote the prompt or the reply, so only its kind and its place are told.
        kind, frames = type(error).__name__, "".join(traceback.format_tb(error.__traceback__))
        _log.error("A reply failed with %s, at:\n%s", kind, frames.rstrip())
        return EngineFailure(f"This reply failed inside the engine, with {kind}.", "Please report this.")


def _overflow() -> Error:
    return EngineFailure(
        "The model computed values that are not numbers.",
        "If its type is float16, try --dtype bfloat16; otherwise its weights may be damaged.",
    )
