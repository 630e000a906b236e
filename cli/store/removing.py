"""`llm rm`."""

import sys

import typer

from ...engine.checkpoint.removal import Removal, find_removal
from ...engine.errors import BadSetting
from ...engine.server_notes import loaded_models
from ...engine.units import format_size
from ..terminal import console, note, styled


def remove_model(name: str, *, asks: bool) -> None:
    removal = find_removal(name)
    if asks and not _confirmed(removal):
        note("Nothing was deleted.")
        raise typer.Exit(1)
    removal.execute()
    console().print(styled(f"Deleted {removal.name} ({format_size(removal.size_bytes)})."), soft_wrap=True)


def _confirmed(removal: Removal) -> bool:
    tags = f", with {', '.join(removal.tags)}" * bool(removal.tags and ":" not in removal.name)
    what = f"{removal.name} ({format_size(removal.size_bytes)}{tags})"
    if not (sys.stdin and sys.stdin.isatty()):
        raise BadSetting(f"There is no terminal on which to ask before deleting {what}.", "Add --yes.")
    if any(
        removal.name.lower() in (each, each.partition(":")[0]) for each in map(str.lower, loaded_models())
    ):
        note("A running server has it loaded, and could not load it again.")
    question = styled(f"Delete {what} from the Hugging Face cache, which other programs share? [y/N] ")
    console(stderr=True).print(question, end="")
    return sys.stdin.readline().strip().lower() in ("y", "yes")
