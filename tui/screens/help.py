"""The help dialog, which lists every key and command."""

from textual.app import ComposeResult
from textual.containers import VerticalScroll
from textual.content import Content
from textual.widgets import Static

from ..commands import GROUPS
from .dialogs import Dialog

_WRITING = (
    ("Enter", "Send; a paste never does", ""),
    ("Shift+Enter", "Break the line; so does Ctrl+J", ""),
    ("Up", "Edit your last message, if nothing is typed", ""),
    ("Ctrl+C", "Copy the selection, stop, or clear the editor", ""),
    ("/", "List the commands; // sends one as text", ""),
    ("Ctrl+P", "Search all commands", ""),
)
_NOTE = (
    "Copying, editing, regenerating and versions act on the chosen message, or else on the last. "
    "Drag to select text. Click a code block's top to copy it."
)


class Help(Dialog[None]):
    def compose(self) -> ComposeResult:
        groups = {"Writing": _WRITING} | {
            title: [(c.key_label, c.title, "".join(f"/{name}" for name in c.slashes[:1])) for c in commands]
            for title, commands in GROUPS.items()
        }
        with self.frame("Help", {"↑↓": "scroll", "Esc": "close"}, classes="tall"), VerticalScroll():
            for title, rows in groups.items():
                lines = [
                    Content.assemble((f"{key:<13}", "bold"), f"{what:<40}", (slash, "dim"))
                    for key, what, slash in rows
                ]
                heading = Content.styled(title, "bold $text-primary")
                yield Static(Content("\n").join([heading, *lines]), classes="group")
            yield Static(_NOTE, classes="hint")

    def key_f1(self) -> None:
        self.leave(None)
