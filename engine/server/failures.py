"""Errors as HTTP statuses, and in the shapes that OpenAI's and Anthropic's clients read."""

import logging
import traceback
from dataclasses import dataclass
from typing import Any

from starlette.types import Scope

from ..errors import BadRequest, ContextExceeded, EngineFailure, Error, ModelNotFound, NotReady

_log = logging.getLogger("snugllm")


class Unauthorised(Error):
    code = "invalid_api_key"


class Forbidden(Error):
    code = "forbidden"


class NoRoute(Error):
    code = "unknown_url"


class WrongMethod(Error):
    code = "method_not_allowed"


class TooSlow(Error):
    code = "client_too_slow"


class BodyTooLarge(BadRequest):
    code = "request_too_large"


class WrongTask(BadRequest):
    code = "wrong_task"


class CannotLoad(BadRequest):
    """It takes the code of the error that the load raised."""


class Busy(Error):
    code = "rate_limit_exceeded"


# The first that matches: a status, and Anthropic's name for it.
_STATUSES = (
    (BodyTooLarge, 413, "request_too_large"),
    (BadRequest, 400, "invalid_request_error"),
    (Unauthorised, 401, "authentication_error"),
    (Forbidden, 403, "permission_error"),
    (ModelNotFound, 404, "not_found_error"),
    (NoRoute, 404, "not_found_error"),
    (WrongMethod, 405, "invalid_request_error"),
    (TooSlow, 408, "timeout_error"),
    (Busy, 429, "rate_limit_error"),
    (NotReady, 503, "overloaded_error"),
    (Error, 500, "api_error"),
)
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}, 503: {"retry-after": "5"}}


@dataclass(frozen=True)
class Failure:
    error: Error
    status: int
    anthropic_type: str

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        if not isinstance(error, Error):
            # Without the exception's own message, which may quote a prompt.
            kind, frames = type(error).__name__, traceback.format_tb(error.__traceback__)
            _log.error("A request failed with %s:\n%s", kind, "".join(frames))
            error = EngineFailure(f"The server failed with {kind}.", "Report this, with the server's log.")
        return next(cls(error, status, name) for kind, status, name in _STATUSES if isinstance(error, kind))

    @property
    def headers(self) -> dict[str, str]:
        return _HEADERS.get(self.status, {})

    def for_openai(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        param = getattr(self.error, "parameter", None)
        return {"error": {"message": str(self.error), "type": kind, "param": param, "code": self.error.code}}

    def for_anthropic(self) -> dict[str, Any]:
        # Claude Code shortens its history when it sees these words.
        opening = "prompt is too long: " if isinstance(self.error, ContextExceeded) else ""
        return {"type": "error", "error": {"type": self.anthropic_type, "message": f"{opening}{self.error}"}}


def route_path(scope: Scope) -> str:
    """Without the path at which the app is mounted."""
    path: str = scope["path"]
    root = scope.get("root_path", "")
    return path.removeprefix(root) if path.startswith(f"{root}/") else path


def speaks_anthropic(scope: Scope) -> bool:
    return route_path(scope).startswith("/v1/messages") or b"anthropic-version" in dict(scope["headers"])
