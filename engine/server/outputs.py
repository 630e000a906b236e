"""Accumulates a request's output compactly: for a whole response, or while a stream's reader is behind."""

from array import array
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

from ..events import Delta, FinishReason

_IMPOSSIBLE = -9999.0  # JSON has no infinity
_PART_BYTES = 400

Step = tuple[int, float, dict[int, float]]  # a token, its logprob, and the likeliest tokens with theirs


class Logprobs:
    """Each token's logprob and top logprobs, in eight bytes each rather than as Python objects."""

    def __init__(self) -> None:
        # Each step's own token, and then its likeliest.
        self._tokens, self._logprobs, self._widths = array("i"), array("f"), array("B")

    def add(self, token: int, logprob: float, likeliest: Mapping[int, float]) -> None:
        self._tokens.extend((token, *likeliest))
        self._logprobs.extend(max(value, _IMPOSSIBLE) for value in (logprob, *likeliest.values()))
        self._widths.append(1 + len(likeliest))

    def __len__(self) -> int:
        return len(self._widths)

    def __iter__(self) -> Iterator[Step]:
        start = 0
        for width in self._widths:
            top = slice(start + 1, start + width)
            likeliest = dict(zip(self._tokens[top], self._logprobs[top], strict=True))
            yield self._tokens[start], self._logprobs[start], likeliest
            start += width

    @property
    def size_bytes(self) -> int:
        return 8 * len(self._tokens) + len(self._widths)


@dataclass
class Part:
    """A stretch of reasoning, of text, or of one call's arguments. A call's first has its id and name."""

    kind: Literal["reasoning", "text", "call"]
    index: int = 0  # among the calls
    id: str = ""
    name: str = ""
    content: bytearray = field(default_factory=bytearray)

    @property
    def text(self) -> str:
        return self.content.decode()

    def continues(self, earlier: "Part") -> bool:
        return (self.kind, self.index) == (earlier.kind, earlier.index)


class Reply:
    """What one choice has generated since it was last read, in order."""

    def __init__(self) -> None:
        self.parts: list[Part] = []
        self.token_ids, self.logprobs, self.prompt_logprobs = array("i"), Logprobs(), Logprobs()
        self.finish_reason: FinishReason | None = None
        self.stop_string: str | None = None
        self._part_bytes = 0

    def add(self, delta: Delta) -> None:
        self.finish_reason, self.stop_string = delta.finish_reason, delta.stop_string
        self.token_ids.extend(delta.token_ids)
        for step in zip(delta.token_ids, delta.logprobs, delta.top_logprobs, strict=False):
            self.logprobs.add(*step)
        for each in delta.prompt_logprobs:
            self.prompt_logprobs.add(each.token, each.logprob, each.likeliest)
        # The end of an open call comes before any text that the same token brought.
        ending = [call for call in delta.calls[:1] if not call.id]
        for call in ending:
            self._append(Part("call", call.index), call.arguments)
        if delta.reasoning:
            self._append(Part("reasoning"), delta.reasoning)
        if delta.text:
            self._append(Part("text"), delta.text)
        for call in delta.calls[len(ending) :]:
            self._append(Part("call", call.index, call.id, call.name), call.arguments)

    def _append(self, part: Part, text: str) -> None:
        if not (self.parts and part.continues(self.parts[-1])):
            self.parts.append(part)
            self._part_bytes += _PART_BYTES
        self.parts[-1].content += (encoded := text.encode())
        self._part_bytes += len(encoded)

    def joined(self, kind: str) -> str:
        return "".join(part.text for part in self.parts if part.kind == kind)

    @property
    def generated_bytes(self) -> int:
        return self._part_bytes + 4 * len(self.token_ids) + self.logprobs.size_bytes

    @property
    def size_bytes(self) -> int:
        return self.generated_bytes + self.prompt_logprobs.size_bytes


@dataclass
class Usage:
    """One choice's token counts so far."""

    prompt: int
    cached: int = 0
    generated: int = 0
    reasoning: int = 0  # the tokens up to the last one that gave reasoning text
    drafted: int = 0
    accepted: int = 0

    def add(self, delta: Delta) -> None:
        self.cached, self.drafted, self.accepted = (
            delta.cached_tokens,
            delta.draft_tokens,
            delta.accepted_tokens,
        )
        self.generated += len(delta.token_ids)
        if delta.reasoning:
            self.reasoning = self.generated
