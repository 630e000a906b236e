"""What is asked of a transcription, and what comes back. Times are seconds from the start of the audio."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    language: str | None = None  # a code. None detects it
    prompt: Sequence[int] = ()
    temperature: float = 0.0  # 0 is greedy, and is raised for a window that goes wrong
    seed: int | None = None
    times_words: bool = False


@dataclass(frozen=True, slots=True)
class Word:
    word: str
    start: float
    end: float


@dataclass(frozen=True, slots=True)
class Segment:
    """Its fields are OpenAI's. The last four are those of its whole window."""

    seek: int  # where that window starts, in hundredths of a second
    start: float
    end: float
    text: str
    tokens: Sequence[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


@dataclass(frozen=True)
class Transcript:
    language: str  # its English name, in lower case
    seconds: float
    segments: Sequence[Segment]
    words: Sequence[Word]

    @property
    def text(self) -> str:
        return "".join(segment.text for segment in self.segments).strip()
