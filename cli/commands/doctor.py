"""The options of `llm doctor`."""

from typing import Annotated

import typer

from ..options import ModelArgument, Options, with_shared_options


@with_shared_options
def doctor(
    options: Options,
    model: ModelArgument = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Say whether a model fits, and with which settings, without downloading it."""
    from ..doctor import run_doctor

    run_doctor(model, options, as_json)
