"""vLLM's `min_tokens` and `stop_token_ids`, as a wrapper around a request's output processor."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ...errors import BadRequest, brief
from ...service.frontend import Request
from ...service.service import Service
from ...text.output import OutputPiece, OutputProcessor

if TYPE_CHECKING:
    from ...text.structured.compiler import GrammarMatcher


def with_stop_conditions(
    service: Service, request: Request, min_tokens: int, stop_ids: Collection[int]
) -> Request:
    if not min_tokens and not stop_ids:
        return request
    vocab_size = service.model.spec.vocab_size
    eos_ids = {token for token in service.generation.eos_ids if token < vocab_size}
    if not all(0 <= token < vocab_size for token in stop_ids):
        fix = f"This model's token ids run from 0 to {vocab_size - 1}."
        raise BadRequest(f"stop_token_ids is {brief(stop_ids)}.", fix, "stop_token_ids")
    if stop_ids and not eos_ids:
        raise BadRequest("This model has no end token to stand for.", "Use stop instead.", "stop_token_ids")
    if min_tokens and request.sampling.stop:
        raise BadRequest("min_tokens cannot be used with stop.", "Leave one of them out.", "min_tokens")
    barred = {*stop_ids, *(() if request.sampling.ignore_eos else eos_ids)}
    if min_tokens and len(barred) >= vocab_size:
        raise BadRequest("stop_token_ids leaves no token.", "Give fewer.", "stop_token_ids")
    make_output, stops = request.make_output, frozenset(stop_ids)

    def make() -> OutputProcessor:
        mask = bytearray(b"\xff" * (-(-vocab_size // 32) * 4))
        for token in barred:
            mask[token // 8] &= ~(1 << token % 8)
        return _StopConditions(make_output(), min_tokens, memoryview(mask), stops, min(eos_ids, default=0))

    return replace(request, make_output=make)


@dataclass
class _StopConditions:
    inner: OutputProcessor
    tokens_owed: int
    no_stop_mask: memoryview
    stop_ids: frozenset[int]
    eos_id: int

    @property
    def matcher(self) -> "GrammarMatcher | None":
        return self.inner.matcher

    def allowed(self) -> memoryview | None:
        return self._narrowed(self.inner.allowed(), 0)

    def allowed_after(self, tokens: Sequence[int]) -> Iterator[memoryview | None]:
        for count, allowed in enumerate(self.inner.allowed_after(tokens), 1):
            yield self._narrowed(allowed, count)

    def _narrowed(self, allowed: memoryview | None, tokens_ahead: int) -> memoryview | None:
        """A grammar has the last word, since it may allow nothing but the end."""
        return self.no_stop_mask if allowed is None and self.tokens_owed > tokens_ahead else allowed

    def read(self, token: int, *, last: bool) -> OutputPiece:
        self.tokens_owed -= 1
        if token not in self.stop_ids:
            return self.inner.read(token, last=last)
        piece = self.inner.read(self.eos_id, last=True)
        return replace(piece, finish_reason="stop") if piece.finish_reason == "length" else piece
