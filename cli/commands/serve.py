"""The options of `llm serve`."""

from typing import Annotated

import typer

from ..options import ModelArgument, Options, with_shared_options


@with_shared_options
def serve(
    options: Options,
    model: ModelArgument = None,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Where to listen.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(metavar="N", min=0, max=65535, help="0 picks a free one.")] = 8000,
    api_key: Annotated[str | None, typer.Option(metavar="KEY", help="Require this bearer token.")] = None,
    served_model_name: Annotated[
        list[str] | None, typer.Option(metavar="NAME...", help="What clients call the model.")
    ] = None,
) -> None:
    """Serve a model over OpenAI's HTTP API. With no MODEL: the last one used, or else SmolLM2."""
    from ..serve import run_server

    run_server(model, options, host, port, api_key, served_model_name or [])
