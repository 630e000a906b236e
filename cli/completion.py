"""Tab completion. Where it offers nothing, the shell falls back on file names."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..engine.settings import choices

_NEEDS_NO_QUOTES = re.compile(r"[\w.+/:-]+")


def models(incomplete: str) -> list[str]:
    """Models on this machine, plus any checkpoints in the working folder."""
    if incomplete.startswith(("/", ".", "~", "-")):
        return []
    from ..engine.diagnosis.cached_models import cached_models

    with suppress(OSError):
        if cached := [name for name in cached_models() if name.startswith(incomplete)]:
            return list(filter(_NEEDS_NO_QUOTES.fullmatch, [*cached, *filter(_is_checkpoint, os.listdir())]))
    return []


def removable_models(incomplete: str) -> list[str]:
    """Repositories in the Hugging Face cache, and their GGUF models."""
    from ..engine.checkpoint.sources.hub_cache import cached_ids
    from ..engine.checkpoint.sources.stores import cached_gguf

    with suppress(OSError):
        names = [*cached_ids(), *(model.name for each in cached_ids() for model in cached_gguf(each, "main"))]
        return [
            name for name in sorted(names) if name.startswith(incomplete) and _NEEDS_NO_QUOTES.fullmatch(name)
        ]
    return []


def suggested_models(incomplete: str) -> list[str]:
    from ..engine.diagnosis.catalogue import CATALOGUE

    tagged = (f"{each.repository}:{build.tag}" for each in CATALOGUE for build in each.builds)
    return sorted(
        name for name in (*(each.repository for each in CATALOGUE), *tagged) if name.startswith(incomplete)
    )


def _is_checkpoint(path: str) -> bool:
    configs = (os.path.join(path, name) for name in ("config.json", "params.json"))
    return path.lower().endswith(".gguf") or any(map(os.path.isfile, configs))


def values_of(setting: str) -> list[str]:
    if not setting.endswith("_parser"):
        return choices(setting)
    from ..engine.text.parsers.formats import REASONING_PARSERS, TOOL_CALL_PARSERS

    return ["auto", *(TOOL_CALL_PARSERS if setting == "tool_call_parser" else (*REASONING_PARSERS, "none"))]


@contextmanager
def typer_completion_fixes(words: list[str]) -> Iterator[None]:
    """Works around two bugs in Typer's --install-completion and --show-completion."""
    if len(words) == 2 and words[0] in ("--install-completion", "--show-completion"):
        # Without this variable, Typer ignores the shell that was named and tries to detect one.
        os.environ["_TYPER_COMPLETE_TEST_DISABLE_SHELL_DETECTION"] = "1"
    try:
        yield
    finally:
        if words[:1] == ["--install-completion"]:
            _complete_on_first_tab(Path(sys.argv[0]).name)


def _complete_on_first_tab(program: str) -> None:
    """Typer's zsh script only defines its function on a session's first Tab, so add a call to it."""
    script, call = Path.home() / ".zfunc" / f"_{program}", f"_{program}_completion"
    with suppress(OSError, ValueError):
        if (text := script.read_text()).endswith(f"compdef {call} {program}"):
            script.write_text(f'{text}\n{call} "$@"\n')
