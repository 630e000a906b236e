"""Middleware that checks each request before any route sees it: its Host, its Origin (CORS), its API key."""

import hashlib
import hmac
import ipaddress
import socket

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..errors import brief
from .failures import Forbidden, Unauthorised, route_path
from .policy import ANY, Policy, host_name
from .wire import error_response

HEALTH_PATHS = ("/health", "/ping")
_CONTAINER_NAMES = ("host.docker.internal", "host.containers.internal")
# Desktop programs built on a browser. No web page can have such an origin.
_DESKTOP_SCHEMES = ("app", "tauri", "vscode-file", "vscode-webview")


class Guards:
    """Plain ASGI, as Starlette's BaseHTTPMiddleware would hide disconnects from the routes."""

    def __init__(self, app: ASGIApp, policy: Policy) -> None:
        self._app, self._policy = app, policy
        self._hosts = {*policy.allowed_hosts, *_CONTAINER_NAMES, socket.gethostname().lower()}
        self._keys = [_digest(key.encode()) for key in policy.api_keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._app
        if scope["type"] == "http":
            headers = Headers(scope=scope)
            preflight = scope["method"] == "OPTIONS" and "access-control-request-method" in headers
            # The address that the client reached. A web page that the owner visits can reach loopback.
            reached = str((scope.get("server") or ("",))[0])
            try:
                self._check_host(headers.get("host", ""), reached)
                if self._check_origin(headers, strictly=preflight or _is_local(reached)):
                    send = _with_cors_headers(headers["origin"], send)
                if preflight:  # browsers send it without the key
                    answer = _preflight_response(headers)
                elif self._keys and route_path(scope) not in HEALTH_PATHS:
                    self._check_key(headers)
            except (Forbidden, Unauthorised) as error:
                answer = error_response(error, scope)
        await answer(scope, receive, send)

    def _check_host(self, host: str, reached: str) -> None:
        """Stops DNS rebinding: a page can point its own name at this machine, but that name is still sent."""
        if ANY in self._hosts or not (self._policy.allowed_hosts or _is_local(reached)):
            return
        name = host_name(host)
        if not name or not (name in self._hosts or name == reached or _is_local(name)):
            raise Forbidden(
                f"The Host header is {brief(host)}, which is not a name of this server.",
                "If it should be, start the server with --allowed-hosts NAME.",
            )

    def _check_origin(self, headers: Headers, *, strictly: bool) -> bool:
        """Whether a web page sent the request, and CORS should let it read the response."""
        if "origin" not in headers:
            return False
        origin, allowed = headers["origin"].lower(), self._policy.allowed_origins
        scheme, _, authority = origin.partition("://")
        if (
            not {ANY, origin, f"{scheme}://{ANY}"}.isdisjoint(allowed)
            or scheme in _DESKTOP_SCHEMES
            or _is_local(host_name(authority) or "")
            or (authority and authority == headers.get("host", "").lower())
        ):
            return True
        if strictly or allowed:
            raise Forbidden(
                f"The Origin header is {brief(origin)}, a page that may not use this server.",
                "If it should, start the server with --allowed-origins ORIGIN.",
            )
        return False

    def _check_key(self, headers: Headers) -> None:
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        offers = (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        digests = [_digest(offer.encode("latin-1").strip()) for offer in offers]
        # Digests are all of one length, and every pair is compared, so the time taken tells nothing.
        if not sum(hmac.compare_digest(digest, key) for digest in digests for key in self._keys):
            raise Unauthorised(
                "The API key is missing or wrong.",
                "Send the header `Authorization: Bearer KEY` or `x-api-key: KEY`.",
            )


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


def _is_local(name: str) -> bool:
    try:
        address = ipaddress.ip_address(name.removeprefix("::ffff:"))
    except ValueError:
        return name == "localhost" or name.endswith(".localhost")
    return address.is_loopback or address.is_unspecified


def _preflight_response(headers: Headers) -> Response:
    """Allows whatever headers are asked for, since each release of an SDK brings new ones."""
    granted = {
        "access-control-allow-methods": "GET, HEAD, POST",
        "access-control-allow-headers": headers.get("access-control-request-headers", ""),
        "access-control-max-age": "600",
    }
    if "access-control-request-private-network" in headers:
        granted["access-control-allow-private-network"] = "true"
    return Response(headers=granted)


def _with_cors_headers(origin: str, send: Send) -> Send:
    async def share(message: Message) -> None:
        if message["type"] == "http.response.start":
            headers = MutableHeaders(scope=message)
            headers["access-control-allow-origin"] = origin
            headers["access-control-expose-headers"] = "retry-after"
            headers.add_vary_header("Origin")
        await send(message)

    return share
