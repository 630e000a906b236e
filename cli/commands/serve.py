"""The options of `llm serve`."""

import os
from functools import partial
from typing import Annotated, Any

import typer

from ...engine.checkpoint.sources.suggestions import DEFAULT_MODELS
from ...engine.errors import BadSetting
from ...engine.server.policy import Policy
from ...engine.server_notes import KEY_VARIABLES
from ...tui.history.last_model import last_model
from ..options import ModelArgument, MoreModels, Options, with_shared_options
from ..terminal import LABELS, note

_SECONDS_TO_END_REPLIES = 5
_MOST_IDLE_SECONDS = 365 * 86_400
_Several = list[str] | None


def _client(placeholder: str, text: str) -> Any:
    return typer.Option(metavar=placeholder, help=text, rich_help_panel="Clients")


@with_shared_options
def serve(
    context: typer.Context,
    options: Options,
    model: ModelArgument = None,
    more: MoreModels = None,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Where to listen.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(metavar="N", help="0 picks a free one.")] = 8000,
    served_model_name: Annotated[
        _Several,
        typer.Option(metavar="NAME...", help="The model's names in the API, or a name for each model."),
    ] = None,
    config: Annotated[  # only for --help: `translate` has already consumed it
        str | None,
        typer.Option(metavar="FILE", help="Options in YAML, as vLLM takes them, and a list of models."),
    ] = None,
    on_demand: Annotated[
        bool,
        typer.Option(
            "--on-demand", help="Load any downloaded model that a request names, evicting idle ones."
        ),
    ] = False,
    idle_unload: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Unload a model that has been idle this long.")
    ] = None,
    disable_log_requests: Annotated[
        bool, typer.Option("--disable-log-requests", help="Do not log a line for each request.")
    ] = False,
    api_key: Annotated[_Several, _client("KEY...", "Require one of these. Or set SNUGLLM_API_KEY.")] = None,
    allowed_hosts: Annotated[_Several, _client("NAME...", "More names to accept in the Host header.")] = None,
    allowed_origins: Annotated[_Several, _client("URL...", "CORS origins to allow.")] = None,
    max_queue: Annotated[int, _client("N", "How many requests may queue.")] = Policy.max_queue,
    keep_alive: Annotated[
        float, _client("SECONDS", "Idle time before a stream gets an SSE comment; 0 is never.")
    ] = Policy.keep_alive_seconds,
    shutdown_timeout: Annotated[float, _client("SECONDS", "Time for requests to finish at shutdown.")] = 5,
) -> None:
    """Serve models over OpenAI's and Anthropic's HTTP APIs. It takes the command lines of `vllm serve`.

    With no MODEL, and without --on-demand: the last one used, or else SmolLM2.
    """
    from ..serve.signals import ending_on_signals

    if not 0 <= port <= 65535:
        raise BadSetting(f"--port is {port}.", "Give a number from 0 to 65535.")
    if not 0 <= shutdown_timeout <= 86_400:
        raise BadSetting(f"--shutdown-timeout is {shutdown_timeout}.", "Give seconds, from 0 to 86,400.")
    if idle_unload is not None and not 0 < idle_unload <= _MOST_IDLE_SECONDS:
        raise BadSetting(f"--idle-unload is {idle_unload:g}.", "Give seconds, above 0 and up to a year's.")
    keys = api_key or _key_in_environment()
    policy = Policy(
        served_model_name or (), keys, allowed_hosts or (), allowed_origins or (), max_queue, keep_alive
    )
    with ending_on_signals(shutdown_timeout + _SECONDS_TO_END_REPLIES):
        from ..serve.logs import logging_requests
        from ..serve.run import run_multiplexed, run_server

        with logging_requests(enabled=not disable_log_requests):
            if not (more or context.obj or on_demand or idle_unload):
                run_server(model, options, host, port, policy, shutdown_timeout)
                return
            from ..lineup import lineup
            from ..serve.several import Lineup

            typed, in_file = (
                [model, *(more or ())] if model is not None else [],
                context.obj.listed if context.obj else [],
            )
            if not (typed or in_file or on_demand):
                typed = [last_model() or DEFAULT_MODELS[0]]
            listed = lineup(typed, in_file, policy.model_names, on_demand=on_demand)
            start = partial(Lineup, listed, options, idle_unload, on_demand=on_demand)
            run_multiplexed(start, host, port, policy, shutdown_timeout)


def _key_in_environment() -> list[str]:
    for name in KEY_VARIABLES:
        if key := os.environ.get(name):
            note(LABELS["info"], f"Clients must send the key that is in {name}.")
            return [key]
    return []
