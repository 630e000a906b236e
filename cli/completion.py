"""What the shell offers after Tab. Where we offer nothing, it falls back on its own file names."""

import os
import re
from collections.abc import Callable
from contextlib import suppress

from ..engine.settings import choices

_NEEDS_NO_QUOTES = re.compile(r"[\w.+/-]+")


def models(incomplete: str) -> list[str]:
    """Models in the cache, and beside them the checkpoints in this folder."""
    if incomplete.startswith(("/", ".", "~", "-")):
        return []
    from ..engine.diagnosis.shelf import cached_models

    with suppress(OSError):
        if cached := [name for name in cached_models() if name.startswith(incomplete)]:
            return list(filter(_NEEDS_NO_QUOTES.fullmatch, [*cached, *filter(_is_checkpoint, os.listdir())]))
    return []


def _is_checkpoint(folder: str) -> bool:
    return any(os.path.isfile(os.path.join(folder, name)) for name in ("config.json", "params.json"))


def values_of(setting: str) -> Callable[[], list[str]]:
    return lambda: choices(setting)


def allow_naming_the_shell(words: list[str]) -> None:
    """Typer either detects the shell or is told it, by this variable. Untold, it would ignore the name."""
    if len(words) == 2 and words[0] in ("--install-completion", "--show-completion"):
        os.environ["_TYPER_COMPLETE_TEST_DISABLE_SHELL_DETECTION"] = "1"
