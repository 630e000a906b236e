"""The options of `llm models`, `llm pull` and `llm rm`."""

from typing import Annotated

import typer

from ...engine.errors import BadSetting
from ...engine.settings import Settings
from .. import completion
from ..options import Options, with_shared_options

_LIST = "Use `llm models`, which lists the models here and shows which are loaded."
# Other tools' commands.
POINTERS = {
    **dict.fromkeys(("list", "ls", "ps"), _LIST),
    "run": "Use `llm chat MODEL`, or `llm chat MODEL -p PROMPT` for one answer.",
    "show": "Use `llm doctor MODEL`.",
    "stop": "Stop `llm serve` with Ctrl+C, or start it with --idle-unload SECONDS to have models unloaded.",
    "download": "Use `llm pull MODEL`.",
    **dict.fromkeys(("remove", "delete"), "Use `llm rm MODEL`."),
}


def point_to_ours(words: list[str]) -> None:
    if words and words[0] in POINTERS:
        raise BadSetting(f"There is no `llm {words[0]}`.", POINTERS[words[0]])


def models(as_json: Annotated[bool, typer.Option("--json", help="Print the list as JSON.")] = False) -> None:
    """List the models on this machine, with the longest context that fits."""
    from ..store.listing import list_models

    list_models(as_json)


@with_shared_options
def pull(
    options: Options,
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="A hub id (org/repo or org/repo:QUANT) or a hub URL.",
            show_default=False,
            autocompletion=completion.suggested_models,
        ),
    ],
) -> None:
    """Download the files that a start with the same options would."""
    from ..store.pulling import pull_model

    pull_model(Settings(model, **options))


def rm(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="org/repo for a whole repository, or org/repo:QUANT for one GGUF model.",
            show_default=False,
            autocompletion=completion.removable_models,
        ),
    ],
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Delete without asking.")] = False,
) -> None:
    """Delete a model from the Hugging Face cache."""
    from ..store.removing import remove_model

    remove_model(model, asks=not yes)
