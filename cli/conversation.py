"""The turns that the model can see."""

from ..engine.errors import ContextExceeded
from ..engine.sampling import Sampling
from ..engine.service import Request, Service
from ..engine.text.chat import Chat

_REPLY_ROOM = 512


class Conversation:
    def __init__(self, service: Service, system: str | None, sampling: Sampling) -> None:
        self._service, self._sampling = service, sampling
        self._opening = [{"role": "system", "content": system}] if system is not None else []
        self.turns: list[tuple[str, str]] = []

    def _request(self, question: str, forgetting: int) -> Request:
        messages = list(self._opening)
        for asked, answered in self.turns[forgetting:]:
            messages += [{"role": "user", "content": asked}, {"role": "assistant", "content": answered}]
        return self._service.chat_request(
            Chat([*messages, {"role": "user", "content": question}]), self._sampling
        )

    def _within(self, question: str, forgetting: int, tokens: int) -> Request | None:
        try:
            request = self._request(question, forgetting)
        except ContextExceeded:
            return None
        return request if len(request.prompt) <= tokens else None

    def ask(self, question: str) -> tuple[Request, int]:
        """The request, and how many old turns had to go. A question that cannot fit alone changes nothing.

        A full context is cut to half at once, so that the following turns can reuse the cache.
        """
        context, count = self._service.plan.max_model_len, len(self.turns)
        room = min(self._sampling.max_tokens or _REPLY_ROOM, context // 4)
        if request := self._within(question, 0, context - room):
            return request, 0
        alone = self._request(question, count)
        shorter = ((self._within(question, dropped, context // 2), dropped) for dropped in range(1, count))
        request, dropped = next(((found, dropped) for found, dropped in shorter if found), (alone, count))
        del self.turns[:dropped]
        return request, dropped
