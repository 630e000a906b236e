"""A line for each request, on the logger `snugllm.requests`. It never holds a prompt or a reply."""

import logging
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..errors import BadRequest, ContextExceeded
from .failures import CannotLoad, Failure, WrongTask, route_path
from .outputs import Usage

REQUEST_LOG = "snugllm.requests"
_KEY = "snugllm.record"
_LONGEST_FIELD, _LONGEST_REASON = 120, 400
# Other refusals of a body may quote its values.
_QUOTE_NO_TEXT = (ContextExceeded, WrongTask, CannotLoad)


@dataclass
class RequestRecord:
    """Filled in as the request goes. Times are `time.monotonic`'s."""

    arrived_at: float = field(default_factory=time.monotonic)
    status: int = 0
    model: str = ""
    waited_seconds: float = 0.0  # for the model to be loaded
    input_tokens: int = 0  # of a request that generates nothing
    usages: Sequence[Usage] = ()
    choices: int = 1  # for each prompt
    first_token_at: float | None = None
    last_token_at: float = 0.0
    failure: Failure | None = None
    left: bool = False  # the client did, before the end

    def line(self, method: str, path: str) -> str:
        words = [_escaped(method), _escaped(path), str(self.status or 500)]
        facts: dict[str, object] = {"model": _escaped(self.model), "prompt_tokens": self.input_tokens}
        if self.usages and (first_at := self.first_token_at) is not None:
            prompts, generated = self.usages[:: self.choices], sum(usage.generated for usage in self.usages)
            facts["prompt_tokens"] = sum(usage.prompt for usage in prompts)
            facts["cached_tokens"] = str(sum(usage.cached for usage in prompts))
            facts |= {"output_tokens": str(generated), "ttft": f"{first_at - self.arrived_at:.2f}s"}
            if generated > len(self.usages) and self.last_token_at > first_at:
                facts["tokens/s"] = f"{(generated - len(self.usages)) / (self.last_token_at - first_at):.1f}"
        if drafted := sum(usage.drafted for usage in self.usages):
            facts["drafts_accepted"] = f"{sum(usage.accepted for usage in self.usages)}/{drafted}"
        facts["waited"] = self.waited_seconds >= 0.05 and f"{self.waited_seconds:.2f}s"
        facts["time"] = f"{time.monotonic() - self.arrived_at:.2f}s"
        words += (f"{name}={value}" for name, value in facts.items() if value)
        reason = _reason(self.failure) if self.failure else "cancelled: the client left" * self.left
        return " ".join([*words, reason]).rstrip()


def _reason(failure: Failure) -> str:
    error = failure.error
    if not isinstance(error, BadRequest) or isinstance(error, _QUOTE_NO_TEXT):
        return f"{error.code}: {_escaped(error.message, _LONGEST_REASON, spaces=True)}"
    # Deeper in, a parameter's path may go through keys that the client chose.
    parameter = re.match(r"[a-z_]{1,40}(\[\d+\])?", error.parameter or "")
    return f"{error.code}: {parameter[0] if parameter else 'the body'} was refused, and the response says why"


def _escaped(text: str, most: int = _LONGEST_FIELD, *, spaces: bool = False) -> str:
    shown = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text[:most])
    return (shown if spaces else shown.replace(" ", r"\x20")) + "..." * (len(text) > most)


def record_of(scope: Scope) -> RequestRecord:
    record: RequestRecord = scope.get(_KEY) or RequestRecord()
    return record


class RequestLog:
    """Middleware. A request that only looks at the server, as a monitor's does, is logged only if refused."""

    def __init__(self, app: ASGIApp, unlogged_paths: Sequence[str]) -> None:
        self._app, self._unlogged_paths = app, unlogged_paths
        self._log = logging.getLogger(REQUEST_LOG)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not self._log.isEnabledFor(logging.INFO):
            return await self._app(scope, receive, send)
        record = scope[_KEY] = RequestRecord()
        method, path = scope["method"], route_path(scope)

        async def noting(message: Message) -> None:
            record.status = message.get("status", record.status)
            await send(message)

        try:
            await self._app(scope, receive, noting)
        finally:
            if 400 <= record.status < 500 or (method == "POST" and path not in self._unlogged_paths):
                self._log.info("%s", record.line(method, path))
            del scope[_KEY]
