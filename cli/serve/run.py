"""`llm serve`: bind the port, load the model while /health returns 503, and run until a signal."""

import errno
import ipaddress
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import uvicorn

from ...engine.errors import BadSetting, EngineFailure, NotReady
from ...engine.server.app import build_app
from ...engine.server.policy import Policy
from ...engine.server.slot import ModelSlot
from ...engine.server_notes import NotedModel, RunningServer, announce, withdraw
from ...engine.service.catalogue import Catalogue
from ...engine.settings import Settings
from ..launch import Launch
from ..options import Options
from ..terminal import LABELS, note
from .connections import PATIENCE_SECONDS, bounded_protocol, room_for_connections
from .several import Lineup

_SPARE_CONNECTIONS = 768
_MOST_HEADER_BYTES = 32 << 10
_SECONDS_TO_SEND_ERRORS = 2


def run_server(
    model: str | None, options: Options, host: str, port: int, policy: Policy, grace_seconds: float
) -> None:
    with _listener(host, port) as listener:
        launch = Launch(model, options, "serve")
        if model and not policy.model_names and (checkpoint := launch.model.checkpoint).is_gguf:
            policy = replace(policy, model_names=(checkpoint.name, model))  # clients may use either
        slot = ModelSlot(launch.plan)
        with _serving(slot, policy, listener, grace_seconds) as stopped:
            slot.service = service = launch.load()
            name = policy.model_names[0] if policy.model_names else service.plan.model
            noted = NotedModel.of(name, service.plan.model, Settings(name, **options), loaded=True)
            announce(RunningServer(*_reachable(listener), (noted,)))
            _run_until(stopped, service.check_ready, host, listener)


def run_multiplexed(
    start: Callable[[], Lineup], host: str, port: int, policy: Policy, grace_seconds: float
) -> None:
    with _listener(host, port) as listener:
        lineup = start()
        with _serving(lineup.catalogue, policy, listener, grace_seconds) as stopped:
            address = _reachable(listener)
            lineup.on_change = lambda: announce(lineup.running(*address))
            lineup.load()
            _run_until(stopped, lineup.catalogue.multiplexer.check_ready, host, listener)


def _reachable(listener: socket.socket) -> tuple[str, int]:
    """From this machine."""
    address, port = listener.getsockname()[:2]
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address), port


def _run_until(
    stopped: threading.Event, check_ready: Callable[[], object], host: str, listener: socket.socket
) -> None:
    address, port = listener.getsockname()[:2]
    note(("Ready", "bold green"), f" at {RunningServer(host or address, port, ()).url}/v1")
    while not stopped.wait(0.5):  # Python handles a signal sent to another thread only between waits
        try:
            check_ready()
        except NotReady as ended:  # a server without its engine exits, so that a supervisor can start another
            raise EngineFailure(ended.message, ended.fix) from None
    raise EngineFailure("The HTTP server stopped.", "Start it again, and report this.")


def _server(served: ModelSlot | Catalogue, policy: Policy) -> uvicorn.Server:
    plans = [entry.plan for entry in served.listed] if isinstance(served, Catalogue) else [served.plan]
    running = sum(plan.max_num_seqs for plan in plans)
    connections = room_for_connections(running + policy.max_queue + _SPARE_CONNECTIONS)
    config = uvicorn.Config(
        build_app(served, policy),
        log_level="error",
        log_config=None,
        ws="none",
        http=bounded_protocol(connections),
        backlog=connections,
        h11_max_incomplete_event_size=_MOST_HEADER_BYTES,
        # Longer than clients keep an idle connection, or one would be closed just as it is used again.
        timeout_keep_alive=PATIENCE_SECONDS,
    )
    return uvicorn.Server(config)


@contextmanager
def _serving(
    served: ModelSlot | Catalogue, policy: Policy, listener: socket.socket, grace_seconds: float
) -> Iterator[threading.Event]:
    address = listener.getsockname()[0]
    if not policy.api_keys and not ipaddress.ip_address(address).is_loopback:
        note(LABELS["warning"], f"Anyone who can reach {address} can use this server. Consider --api-key.")
    server, stopped = _server(served, policy), threading.Event()

    def serve() -> None:
        try:
            server.run([listener])
        finally:
            stopped.set()

    threading.Thread(target=serve, name="snugllm-http", daemon=True).start()
    try:
        yield stopped
    finally:
        # Running requests get the grace period; closing the engine then fails the rest.
        server.should_exit = True
        try:
            stopped.wait(grace_seconds)
        finally:  # a second signal only cuts the wait short
            if models := served.multiplexer if isinstance(served, Catalogue) else served.service:
                models.close()
            withdraw()
            stopped.wait(_SECONDS_TO_SEND_ERRORS)


def _listener(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
        # Connections inherit TCP_NODELAY. Without it, a token may wait 40 ms for the previous one's ACK.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return listener
    except (OSError, TypeError, ValueError) as error:
        code = getattr(error, "errno", None)
        if code == errno.EADDRINUSE:
            fix = f"Stop the program that has it, or use --port {port % 65535 + 1}."
            raise BadSetting(f"Port {port} is already in use on {host}.", fix) from None
        if code == errno.EACCES:
            fix = "Use a --port above 1023."
            raise BadSetting(f"This user may not listen on port {port}.", fix) from None
        fix = "Give --host an address of this machine, such as 127.0.0.1."
        raise BadSetting(f"Cannot listen on {host}: it is not an address here.", fix) from None
