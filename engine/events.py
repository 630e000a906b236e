"""What the engine tells whoever is listening. It never prints."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

FinishReason = Literal["stop", "length"]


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
    cached_tokens: int = 0  # of the prompt, found in the cache rather than computed


@dataclass(frozen=True)
class Progress:
    """How far a stage of start-up has come. Where there is a total, the unit is bytes."""

    stage: str
    done: int = 0
    total: int | None = None
    detail: str = ""


OnProgress = Callable[[Progress], None]


def ignore(_: object) -> None:
    """The listener of a caller that does not care."""
