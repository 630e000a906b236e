"""The options of `llm serve`."""

import os
from typing import Annotated, Any

import typer

from ...engine.errors import BadSetting
from ...engine.server.policy import Policy
from ..options import ModelArgument, Options, with_shared_options
from ..terminal import LABELS, note

_KEY_VARIABLES = ("SNUGLLM_API_KEY", "VLLM_API_KEY")
_SECONDS_TO_END_REPLIES = 5
_Several = list[str] | None


def _client(placeholder: str, text: str) -> Any:
    return typer.Option(metavar=placeholder, help=text, rich_help_panel="Clients")


@with_shared_options
def serve(
    options: Options,
    model: ModelArgument = None,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Where to listen.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(metavar="N", help="0 picks a free one.")] = 8000,
    served_model_name: Annotated[
        _Several, typer.Option(metavar="NAME...", help="The model's name in the API.")
    ] = None,
    config: Annotated[  # only for --help: `translate` has already consumed it
        str | None, typer.Option(metavar="FILE", help="Options in YAML, as vLLM takes them.")
    ] = None,
    api_key: Annotated[_Several, _client("KEY...", "Require one of these. Or set SNUGLLM_API_KEY.")] = None,
    allowed_hosts: Annotated[_Several, _client("NAME...", "More names to accept in the Host header.")] = None,
    allowed_origins: Annotated[_Several, _client("URL...", "CORS origins to allow.")] = None,
    max_queue: Annotated[int, _client("N", "How many requests may queue.")] = Policy.max_queue,
    keep_alive: Annotated[
        float, _client("SECONDS", "Idle time before a stream gets an SSE comment; 0 is never.")
    ] = Policy.keep_alive_seconds,
    shutdown_timeout: Annotated[float, _client("SECONDS", "Time for requests to finish at shutdown.")] = 5,
) -> None:
    """Serve a model over OpenAI's and Anthropic's HTTP APIs. It takes the command lines of `vllm serve`.

    With no MODEL: the last one used, or else SmolLM2.
    """
    from ..serve.signals import ending_on_signals

    if not 0 <= port <= 65535:
        raise BadSetting(f"--port is {port}.", "Give a number from 0 to 65535.")
    if not 0 <= shutdown_timeout <= 86_400:
        raise BadSetting(f"--shutdown-timeout is {shutdown_timeout}.", "Give seconds, from 0 to 86,400.")
    keys = api_key or _key_in_environment()
    policy = Policy(
        served_model_name or (), keys, allowed_hosts or (), allowed_origins or (), max_queue, keep_alive
    )
    with ending_on_signals(shutdown_timeout + _SECONDS_TO_END_REPLIES):
        from ..serve.run import run_server

        run_server(model, options, host, port, policy, shutdown_timeout)


def _key_in_environment() -> list[str]:
    for name in _KEY_VARIABLES:
        if key := os.environ.get(name):
            note(LABELS["info"], f"Clients must send the key that is in {name}.")
            return [key]
    return []
