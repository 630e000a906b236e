"""What the shell offers after Tab. Where we offer nothing, it falls back on its own file names."""

import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..engine.settings import choices

_NEEDS_NO_QUOTES = re.compile(r"[\w.+/-]+")


def models(incomplete: str) -> list[str]:
    """Models in the cache, and beside them the checkpoints in this folder."""
    if incomplete.startswith(("/", ".", "~", "-")):
        return []
    from ..engine.diagnosis.cached_models import cached_models

    with suppress(OSError):
        if cached := [name for name in cached_models() if name.startswith(incomplete)]:
            return list(filter(_NEEDS_NO_QUOTES.fullmatch, [*cached, *filter(_is_checkpoint, os.listdir())]))
    return []


def _is_checkpoint(folder: str) -> bool:
    return any(os.path.isfile(os.path.join(folder, name)) for name in ("config.json", "params.json"))


def values_of(setting: str) -> Callable[[], list[str]]:
    def values() -> list[str]:
        if not setting.endswith("_parser"):
            return choices(setting)
        from ..engine.text.parsers.formats import REASONING_PARSERS, TOOL_CALL_PARSERS

        return [
            "auto",
            *(TOOL_CALL_PARSERS if setting == "tool_call_parser" else (*REASONING_PARSERS, "none")),
        ]

    return values


@contextmanager
def mending_typer(words: list[str]) -> Iterator[None]:
    """Around a run of the command, in case it is one of Typer's two for completion."""
    if len(words) == 2 and words[0] in ("--install-completion", "--show-completion"):
        # Typer either detects the shell or, by this variable, is told it. Untold, it would ignore the name.
        os.environ["_TYPER_COMPLETE_TEST_DISABLE_SHELL_DETECTION"] = "1"
    try:
        yield
    finally:
        if words[:1] == ["--install-completion"]:
            _complete_on_first_tab(Path(sys.argv[0]).name)


def _complete_on_first_tab(program: str) -> None:
    """zsh runs the file at the first Tab of a session, and as Typer writes it, that only loads it."""
    script, call = Path.home() / ".zfunc" / f"_{program}", f"_{program}_completion"
    with suppress(OSError, ValueError):
        if (text := script.read_text()).endswith(f"compdef {call} {program}"):
            script.write_text(f'{text}\n{call} "$@"\n')
