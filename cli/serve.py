"""`llm serve`: claim the port, load behind a /health that says 503, and run until a signal."""

import errno
import ipaddress
import os
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

import uvicorn

from ..engine.errors import BadSetting, EngineFailure
from ..engine.server.app import build_app
from ..engine.server.policy import Policy
from ..engine.service import Service
from .launch import load, planned
from .options import Options
from .terminal import note

_GRACE_SECONDS = 5


class _Terminated(BaseException):
    """SIGTERM, which unlike Ctrl-C is an ordinary way for a server to end."""


def run_server(
    model: str | None, options: Options, host: str, port: int, api_key: str | None, names: list[str]
) -> None:
    def terminate(*_: object) -> None:
        raise _Terminated

    if model is None and names[1:] and ("/" in names[-1] or os.path.isdir(names[-1])):
        raise BadSetting(
            f"--served-model-name took {names[-1]} as another name.", "Put MODEL before the options."
        )
    signal.signal(signal.SIGTERM, terminate)
    with (
        suppress(_Terminated),
        _listener(host, port) as listener,
        closing(planned(model, options, "serve")) as service,
    ):
        address, port = listener.getsockname()[:2]
        if not api_key and not ipaddress.ip_address(address).is_loopback:
            note((f"Anyone who can reach {host} can use this server. Consider --api-key.", "yellow"))
        config = uvicorn.Config(
            build_app(service, Policy(names, () if api_key is None else api_key)),
            log_level="warning",
            ws="none",
            timeout_graceful_shutdown=_GRACE_SECONDS + 2,
        )
        with _serving(uvicorn.Server(config), listener, service) as stopped:
            load(service)
            note(("Ready", "bold green"), f" at http://{f'[{host}]' if ':' in host else host}:{port}/v1")
            while not stopped.wait(1):  # a signal that reaches another thread is seen only between waits
                pass
            raise EngineFailure("The HTTP server stopped.", "Start it again, and report this.")


@contextmanager
def _serving(server: uvicorn.Server, listener: socket.socket, service: Service) -> Iterator[threading.Event]:
    stopped = threading.Event()

    def serve() -> None:
        try:
            server.run([listener])
        finally:
            stopped.set()

    threading.Thread(target=serve, name="snugllm-http", daemon=True).start()
    try:
        yield stopped
    finally:
        # Replies under way get a moment to finish; closing the engine then ends the rest with an error.
        server.should_exit = True
        stopped.wait(_GRACE_SECONDS)
        service.close()
        stopped.wait(3)


def _listener(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError, ValueError) as error:
        code = getattr(error, "errno", None)
        if code == errno.EADDRINUSE:
            fix = f"Stop the program that has it, or use --port {port % 65535 + 1}."
            raise BadSetting(f"Port {port} is already in use on {host}.", fix) from None
        if code == errno.EACCES:
            raise BadSetting(
                f"This user may not listen on port {port}.", "Use a --port above 1023."
            ) from None
        fix = "Give --host an address of this machine, such as 127.0.0.1."
        raise BadSetting(f"Cannot listen on {host}: it is not an address here.", fix) from None
