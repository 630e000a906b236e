"""Why the hub refused, in its own words where it gives any, and another try where the trouble may pass."""

import errno
import json
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from huggingface_hub import constants, errors
from huggingface_hub.utils import parse_ratelimit_headers

from ...errors import DiskFull, Error, HubFailure, ModelNotFound
from .hub_cache import cache_root
from .suggestions import suggest_id

_LOG_IN = "run `hf auth login` or set HF_TOKEN"
_BACKOFF_SECONDS = (0.5, 1, 2, 4)
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
_BAD_TOKEN = re.compile(r"invalid credentials|token.*(expired|invalid|revoked)|invalid.*token", re.IGNORECASE)
_Found = TypeVar("_Found")


@dataclass(frozen=True)
class Patience:
    seconds: float  # of all the waits for one request
    # By name, because the hub's client changed its HTTP library between versions.
    transport_errors: tuple[str, ...]


# A machine without a network learns so at once, and may have the model in its cache.
PLANNING = Patience(30, ("RemoteProtocolError", "ReadError"))
# The hub counts requests in windows of five minutes.
DOWNLOADING = Patience(330, ("RemoteProtocolError", "NetworkError", "TimeoutException"))


def retried(
    ask: Callable[[], _Found],
    patience: Patience,
    on_second: Callable[[float], None] = lambda left: None,
    progress: Callable[[], int] = lambda: 0,
) -> _Found:
    """The client's own backoff waits however long it is asked to, and cannot be cancelled.

    `on_second` hears how much of a wait is left. A new high in `progress` starts the count again.
    """
    waits, best = list[float](), progress()
    while True:
        try:
            return ask()
        except Exception as error:
            if progress() > best:
                waits, best = [], progress()
            if len(waits) == len(_BACKOFF_SECONDS) or not _may_pass(error, patience):
                raise
            waits.append(left := max(_asked_wait_seconds(error), _BACKOFF_SECONDS[len(waits)]))
            if sum(waits) > patience.seconds:
                raise
        while left > 0:
            on_second(left)
            time.sleep(min(left, 1))
            left -= 1


def _may_pass(error: Exception, patience: Patience) -> bool:
    if isinstance(error, errors.HfHubHTTPError):
        is_used_up = error.response.headers.get("X-Error-Code") == "EgressLimitReached"
        return error.response.status_code in _PASSING_STATUSES and not is_used_up
    return any(kind.__name__ in patience.transport_errors for kind in type(error).__mro__)


def _asked_wait_seconds(error: Exception) -> int:
    if not isinstance(error, errors.HfHubHTTPError):
        return 0
    limit, after = parse_ratelimit_headers(headers := error.response.headers), headers.get("Retry-After", "")
    if limit and not limit.remaining:
        return int(limit.reset_in_seconds) + 1  # which was rounded down
    return int(after) if after.isdecimal() else 0


@contextmanager
def explained(repository: str, revision: str) -> Iterator[None]:
    try:
        yield
    except Error:  # explained already, by an inner call
        raise
    except Exception as raised:  # the hub's HTTP library, and so its errors, vary with its version
        error = (isinstance(raised, errors.LocalEntryNotFoundError) and raised.__cause__) or raised
        if isinstance(error, errors.HfHubHTTPError):
            raise _refusal(repository, revision, error) from None
        raise _failure(repository, error) from raised


def _refusal(repository: str, revision: str, error: errors.HfHubHTTPError) -> Error:
    status, code = error.response.status_code, error.response.headers.get("X-Error-Code")
    reason = _plain(error.server_message or "")
    says = f" It says: {reason.rstrip('.')}." * bool(reason)
    answer = f"The hub answered HTTP {status} for {repository}.{says}"
    if isinstance(error, errors.RevisionNotFoundError):
        return ModelNotFound(
            f"{repository} has no revision {revision}.", "Give one of its branches, tags or commits."
        )
    if status == 401 and _BAD_TOKEN.search(reason):
        if os.environ.get("HF_TOKEN"):
            return HubFailure(answer, "Set HF_TOKEN to a valid token, or unset it.")
        return HubFailure(answer, "Run `hf auth login` with a valid token, or `hf auth logout`.")
    if isinstance(error, errors.GatedRepoError):
        says = says.replace(" It ", " The hub ", 1)
        return HubFailure(
            f"{repository} is gated, and this machine has no token with access to it.{says}",
            f"Accept its terms at {_endpoint()}/{repository}, then {_LOG_IN}.",
        )
    if isinstance(error, errors.DisabledRepoError):
        return HubFailure(answer, "Use another copy of the model.")
    if code == "EntryNotFound":
        return HubFailure(
            f"The hub lists a file of {repository} that it does not serve: {error.response.url.path}.",
            "If HF_ENDPOINT names a mirror, try another.",
        )
    # So as not to reveal private models, the hub answers a missing one as if the login had failed.
    is_hidden = status == 401 and (not reason or reason.lower().startswith("invalid username"))
    if status == 404 or isinstance(error, errors.RepositoryNotFoundError) or is_hidden:
        says *= code != "RepoNotFound" and not re.match("invalid username|.*not found", reason.lower())
        return ModelNotFound(
            f"There is no folder {repository}, and the hub shows no such model (HTTP {status}).{says}",
            f"{suggest_id(repository) or 'Check the spelling.'} If it is private, {_LOG_IN}.",
        )
    if status < 500 and status not in _PASSING_STATUSES:
        return HubFailure(answer, "Check your token's permissions, any proxy and HF_ENDPOINT.")
    wait = f"{seconds:,} s" if (seconds := _asked_wait_seconds(error)) else "a few minutes"
    is_anonymous = status == 429 and "authorization" not in error.response.request.headers
    return HubFailure(answer, f"Try again in {wait}." + f" For a higher limit, {_LOG_IN}." * is_anonymous)


def _failure(repository: str, error: BaseException) -> Error:
    if isinstance(error, errors.OfflineModeIsEnabled):
        return HubFailure(
            f"{repository} is not whole in the cache, and HF_HUB_OFFLINE is set.",
            f"{suggest_id(repository)} Unset HF_HUB_OFFLINE to download it.".strip(),
        )
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return disk_full("has run out of room")
    if isinstance(error, OSError) and error.filename:
        return HubFailure(
            f"Cannot write {error.filename}: {error.strerror}.", "Set HF_HOME to a folder that you can write."
        )
    if isinstance(error, json.JSONDecodeError):
        return HubFailure(
            f"{_endpoint()} answered for {repository} with something other than the hub's JSON.",
            "If this network or a proxy has a login page, log in there. Otherwise check HF_ENDPOINT.",
        )
    cause = _plain(str(error)) or type(error).__name__
    return HubFailure(
        f"Cannot reach {_endpoint()} for {repository}, which is not whole in the cache ({cause}).",
        f"{suggest_id(repository)} Check the network, any proxy and HF_ENDPOINT, or give a folder.".strip(),
    )


def disk_full(state: str) -> DiskFull:
    return DiskFull(
        f"The disk that holds {cache_root()} {state}.",
        "Free some space, or set HF_HOME to a folder on another disk.",
    )


def _endpoint() -> str:
    return _plain(constants.ENDPOINT)


def _plain(text: str) -> str:
    """Its first line, without control characters or a URL's login."""
    line = re.sub(r"(?<=://)\S*@", "", text.partition("\n")[0])
    return "".join(filter(str.isprintable, line))[:400]
