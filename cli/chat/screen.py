"""Runs the full-screen chat, and keeps other output off the terminal meanwhile."""

import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO

import typer

from ...engine.settings import Settings
from ...tui import background, keyboard
from ...tui.app import ChatApp
from ...tui.history.records import Attached, Record
from ...tui.history.store import History
from ..options import Options
from ..terminal import note, warn

_MOST_STRAY_BYTES = 16 << 10


def run_screen(
    model: str | None, options: Options, record: Record, history: History, attachments: Sequence[Attached]
) -> None:
    Settings("any" if model is None else model, **options)  # reports a bad option before the screen opens
    app = ChatApp(model, options, record, history, attachments)
    keyboard.patch_textual()
    with _terminal_reserved():
        app.run()
    if history.saves and app.conversation.record.messages:
        saved = (("Saved. To go on: ", "dim"), "llm chat --continue")
        note(*saved) if app.conversation.is_saved else warn("The conversation could not be saved.")
    history.close()
    if not background.all_done(within_seconds=0.5):
        # An ordinary exit would wait for the hub to answer, or unload LLVM under a running compiler.
        os._exit(app.return_code or 0)
    raise typer.Exit(app.return_code or 0)


def _scratch_file() -> IO[bytes]:
    try:
        return tempfile.TemporaryFile()
    except OSError:  # a full disk is no reason not to chat
        return open(os.devnull, "r+b")


@contextmanager
def _terminal_reserved() -> Iterator[None]:
    """Defers the output of native code and subprocesses until exit. Textual captures only Python's."""
    if sys.platform == "win32":
        yield
        return
    streams, descriptors = (sys.__stdout__, sys.__stderr__), {number: os.dup(number) for number in (1, 2)}
    with (
        _scratch_file() as stray,
        open(descriptors[2], "w", encoding="utf-8", errors="replace", closefd=False) as terminal,
    ):
        vars(sys).update(__stdout__=terminal, __stderr__=terminal)  # where Textual measures and draws
        for number in descriptors:
            os.dup2(stray.fileno(), number)
        try:
            yield
        finally:
            vars(sys).update(__stdout__=streams[0], __stderr__=streams[1])
            for number, original in descriptors.items():
                os.dup2(original, number)
            stray.seek(max(0, stray.seek(0, os.SEEK_END) - _MOST_STRAY_BYTES))
            if text := stray.read().decode(errors="replace").strip():
                note(text)
