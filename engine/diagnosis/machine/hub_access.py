"""Checks that the Hugging Face Hub can be reached, and that it accepts the token.

`ask` runs in a subprocess, because a DNS look-up has no time limit of its own. No error's text is passed
on, since it may quote a header or a proxy's address.
"""

import os
import re
import socket
import ssl
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ....kernels.child_process import Outcome, tell
from ...checkpoint.sources.suggestions import DEFAULT_MODELS
from .checks import Check

_REQUEST_SECONDS = 3
_UNTRUSTED = "its certificate is not trusted"
_CAUSES = {"ProxyError": "the proxy refused", "UnsupportedProtocol": "its URL must start with https://"}
_SETTINGS = re.compile("(?i)(https?|all)_proxy|HF_ENDPOINT")
_TOKEN_VARIABLES = ("HF_OIDC_RESOURCE", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")


def _host(url: str) -> str:
    """Only the URL's host: a password may hold any character, and a path or query may hold a key."""
    return re.split(r"[/?#]", url.rpartition("@")[2].split("://", 1)[-1])[0]


def ask() -> None:
    from huggingface_hub import constants

    tell(host=_host(constants.ENDPOINT), offline=constants.HF_HUB_OFFLINE)
    token = _token(constants.HF_TOKEN_PATH, offline=constants.HF_HUB_OFFLINE)
    if constants.HF_HUB_OFFLINE:
        return
    try:
        tell(status=_status("HEAD", f"{constants.ENDPOINT}/{DEFAULT_MODELS[0]}/resolve/main/config.json"))
    except Exception as error:
        tell(failure=_why(error))
        return
    if token and not constants.HF_HUB_DISABLE_IMPLICIT_TOKEN:
        with suppress(Exception):
            url = f"{constants.ENDPOINT}/api/whoami-v2"
            tell(token_status=_status("GET", url, Authorization=f"Bearer {token}"))


def _token(path: str, *, offline: bool) -> str | None:
    from huggingface_hub import get_token

    source = next((name for name in _TOKEN_VARIABLES if os.environ.get(name, "").strip()), path)
    if offline:  # the client might try to renew it
        tell(source=source if source != path or os.path.isfile(path) else None)
        return None
    try:
        token = get_token()
        if token and not re.fullmatch(r"[!-~]+", token):
            raise ValueError
    except Exception:
        tell(source=source, malformed=True)
        return None
    tell(source=source if token else None)
    return token


def _status(method: str, url: str, **headers: str) -> int:
    from huggingface_hub.utils import get_session

    hub = get_session()
    with hub.stream(method, url, headers=headers, timeout=_REQUEST_SECONDS, follow_redirects=False) as reply:
        return reply.status_code


def _why(error: BaseException) -> str:
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, ssl.SSLCertVerificationError):
            return _UNTRUSTED
        if isinstance(cause, socket.gaierror):
            return "the name was not found"
        if isinstance(cause, TimeoutError):
            return f"no answer in {_REQUEST_SECONDS} seconds"
        if isinstance(cause, FileNotFoundError):
            return "SSL_CERT_FILE names no file"
        if isinstance(cause, OSError) and cause.errno and not isinstance(cause, ssl.SSLError):
            return os.strerror(cause.errno).lower()
        cause = cause.__cause__ or cause.__context__
    return _CAUSES.get(type(error).__name__, type(error).__name__)


def hub_checks(outcome: Outcome) -> Iterator[Check]:
    facts = outcome.facts
    if "host" not in facts:
        fix = "Check HF_ENDPOINT and the HF_HUB_* variables."
        yield Check("unchecked", "Hub", "warning", "Its client failed, or was too slow, to start.", fix)
        return
    yield _reach(facts)
    if "source" in facts:
        yield _token_check(facts)


def _reach(facts: dict[str, Any]) -> Check:
    if facts["offline"]:
        return Check("hub_offline", "Hub", "info", "Not asked: HF_HUB_OFFLINE allows only cached models.")
    host, status = facts["host"] or "HF_ENDPOINT", facts.get("status")
    private_mirror = status == 401 and facts.get("token_status") == 200
    if (status and status < 400) or private_mirror:
        return Check("hub", "Hub", "ok", f"{host} answers")
    why = f"HTTP {status}" if status else facts.get("failure", "no answer")
    settings = [name for name in os.environ if _SETTINGS.fullmatch(name)]
    fix = "Check the network" + f", and {', '.join(sorted(settings))}" * bool(settings) + "."
    if why == _UNTRUSTED:
        fix = "If a proxy signs it, set SSL_CERT_FILE to that proxy's certificate."
    cause = f"Cannot use {host} ({why})."
    return Check("hub_unreachable", "Hub", "warning", cause, f"{fix} Cached models still run.")


def _token_check(facts: dict[str, Any]) -> Check:
    source, status = facts["source"], facts.get("token_status")
    if not source:
        return Check("hub_token", "Token", "info", "None; only gated and private models need one.")
    fix = f"Replace or remove {source}; huggingface.co/settings/tokens makes new ones."
    if facts.get("malformed"):
        return Check("bad_token", "Token", "warning", f"The one in {source} cannot be read or sent.", fix)
    if status == 401:
        return Check("bad_token", "Token", "warning", f"The hub rejects the one in {source}.", fix)
    return Check("hub_token", "Token", "ok", f"From {source}" + ", and accepted" * (status == 200))


if __name__ == "__main__":
    ask()
