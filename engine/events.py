"""What the engine tells whoever is listening. It never prints."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True)
class ToolCallPiece:
    """Part of a tool call. A call's first piece has its id and name; the arguments join to a JSON object."""

    index: int
    arguments: str
    id: str = ""
    name: str = ""


@dataclass(frozen=True)
class SampledToken:
    """A token and its logprob, with those of the likeliest by id."""

    token: int
    logprob: float
    likeliest: dict[int, float]


@dataclass(frozen=True, kw_only=True)
class Delta:
    """One step of a reply. Its text may be empty while a character or a stop string is incomplete."""

    text: str
    token_ids: tuple[int, ...]
    # If `Sampling.logprobs` is set, one entry a token: its own logprob, and those of the likeliest by id.
    logprobs: tuple[float, ...] = ()
    top_logprobs: tuple[dict[int, float], ...] = ()
    finish_reason: FinishReason | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0  # of the prompt, found in the prefix cache rather than computed
    reasoning: str = ""  # what the model thinks before it answers, which is no part of `text`
    # The rest are internal: only the server asks for them.
    calls: tuple[ToolCallPiece, ...] = ()
    draft_tokens: int = field(default=0, compare=False)  # so far, of which so many were accepted
    accepted_tokens: int = field(default=0, compare=False)
    stop_string: str | None = None  # the one that ended the reply
    prompt_logprobs: tuple[SampledToken, ...] = ()  # in the first delta, from the prompt's second token on


@dataclass(frozen=True)
class Progress:
    """How far a stage of start-up has come. Where there is a total, the unit is bytes."""

    stage: str
    done: int = 0
    total: int | None = None
    detail: str = ""


@dataclass(frozen=True)
class Notice:
    """Something that is not as the user would assume, though the model can still run."""

    code: str
    severity: Literal["warning", "info"]
    message: str
    fix: str = ""


OnProgress = Callable[[Progress], None]
OnNotice = Callable[[Notice], None]


def log_notice(notice: Notice) -> None:
    """The listener inside another program."""
    level = logging.WARNING if notice.severity == "warning" else logging.INFO
    logging.getLogger("snugllm").log(level, "%s", f"{notice.message} {notice.fix}".strip())


def ignore(*_: object) -> None:
    """The listener of a caller that does not care."""
