"""Reads the user's input, whether typed, pasted or piped."""

import os
import select
import stat
import sys
from collections.abc import Collection, Iterator

from ...tui.text import MAX_INPUT_BYTES, decoded
from ..terminal import note, warn


def _decoded(content: bytes) -> str:
    return decoded(content, "The input", warn)


def is_interactive() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def _input_waiting(seconds: float) -> bool:
    return sys.platform != "win32" and bool(select.select([sys.stdin], [], [], seconds)[0])


def piped_text() -> str:
    if sys.stdin is None or is_interactive():
        return ""
    if sys.platform != "win32" and not _input_waiting(1):
        note(("Waiting for standard input to end. If there is none, add </dev/null.", "dim"))
    content = sys.stdin.buffer.read(MAX_INPUT_BYTES + 1)
    if not content and not stat.S_ISCHR(os.fstat(sys.stdin.fileno()).st_mode):
        warn("The piped input was empty.")
    return _decoded(content).strip("\n")


def piped_lines() -> Iterator[str]:
    while sys.stdin and (line := sys.stdin.buffer.readline(MAX_INPUT_BYTES + 1)):
        if b"\0" in line:  # probably UTF-16, which cannot be split at a newline byte
            line += sys.stdin.buffer.read(MAX_INPUT_BYTES)
        yield from _decoded(line).rstrip("\n").split("\n")


def argument_text(argument: str | None) -> str | None:
    """Decodes an argument that is not valid UTF-8 in the same way as piped input."""
    is_broken = argument and any("\udc80" <= character <= "\udcff" for character in argument)
    return _decoded(os.fsencode(argument)) if argument and is_broken else argument


def typed_messages(commands: Collection[str]) -> Iterator[str]:
    """Yields messages until Ctrl-D. A paste of several lines is one message. Tab completes `commands`."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
    from prompt_toolkit.output import create_output

    keys = KeyBindings()

    @keys.add("enter")
    @keys.add("c-j")
    def send_unless_pasting(event: KeyPressEvent) -> None:
        # Without bracketed paste, a paste is recognised by more input already waiting.
        if event.key_processor.input_queue or _input_waiting(0.02):
            event.current_buffer.insert_text("\n")
        else:
            event.current_buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def break_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @keys.add("tab")
    def complete(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        typed = buffer.text.lower() if buffer.document.is_cursor_at_the_end else ""
        found = [name for name in commands if typed and name.startswith(typed)]
        if len(found) > 1:
            # `run_in_terminal` would leave raw mode, and the terminal would swallow a Ctrl-U typed then.
            event.app.renderer.erase()
            note(("  ".join(found), "dim"))
        else:
            buffer.insert_text(f"{found[0][len(typed) :]} " if found else "\t")

    output = create_output(sys.stderr)
    output.enable_cpr = False  # type: ignore[attr-defined]  # no menus, so no need to ask where the cursor is
    session: PromptSession[str] = PromptSession(
        [("bold", ">>> ")], multiline=True, prompt_continuation="... ", key_bindings=keys, output=output
    )
    while True:
        try:
            yield session.prompt()
        except KeyboardInterrupt:
            note(("/exit or Ctrl-D leaves.", "dim"))
        except EOFError:
            return
