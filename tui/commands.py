"""The chat screen's commands, listed once for key bindings, the palette, the help and slash commands."""

from dataclasses import dataclass

from textual.binding import Binding, BindingType

from ..engine.errors import BadRequest
from . import slashes


@dataclass(frozen=True)
class Command:
    action: str
    title: str
    keys: str = ""
    slashes: tuple[str, ...] = ()
    takes_text: bool = False  # whether its slash command takes an argument

    @property
    def key_label(self) -> str:
        return self.keys.partition(",")[0].title().replace("Escape", "Esc").replace("Page", "Page ")


GROUPS = {
    "Talking": (
        Command("stop", "Stop the reply, and keep it", "escape"),
        Command("regenerate", "Regenerate the reply", "ctrl+r", ("retry",)),
        Command("edit", "Edit your last message", "f4", ("edit",)),
        Command("next_version", "Show a message's next version", "f3", ("version",)),
        Command("attach", "Attach a picture or a text file", "ctrl+f", ("attach",), takes_text=True),
        Command("detach", "Remove the attachments", "", ("detach",)),
        Command("copy_message", "Copy the message", "ctrl+y", ("copy",)),
        Command("copy_code", "Copy a code block", "ctrl+g"),
        Command("reasoning", "Fold or unfold reasoning", "ctrl+t"),
    ),
    "Moving about": (
        Command("page(-1)", "Scroll up", "pageup"),
        Command("page(1)", "Scroll down", "pagedown"),
        Command("to_start", "Go to the first message", "ctrl+home"),
        Command("to_end", "Go to the end, and follow it", "ctrl+end"),
        Command("mark(-1)", "Choose an earlier message", "ctrl+up,alt+up"),
        Command("mark(1)", "Choose a later message", "ctrl+down,alt+down"),
    ),
    "Conversations": (
        Command("app.new", "New conversation", "ctrl+n", ("new", "clear")),
        Command(
            "app.browse",
            "Open, search or delete conversations",
            "ctrl+o",
            ("list", "search", "resume", "delete"),
            takes_text=True,
        ),
        Command("app.rename", "Rename this conversation", "f2", ("rename",), takes_text=True),
        Command("app.export", "Export as Markdown or JSON", "", ("export",), takes_text=True),
    ),
    "Model and screen": (
        Command(
            "app.pick_model", "Switch model, context or quantisation", "ctrl+l", ("model",), takes_text=True
        ),
        Command("app.settings", "System prompt, sampling and thinking", "ctrl+s", ("settings", "system")),
        Command("app.think", "Turn thinking off or on", "", ("think",), takes_text=True),
        Command("app.change_theme", "Change the theme", "", ("theme",)),
        Command("app.help", "Help", "f1", ("help", "?")),
        Command("app.quit", "Quit", "ctrl+q", ("exit", "quit", "bye")),
    ),
}
COMMANDS = [command for group in GROUPS.values() for command in group]
_BY_SLASH = {f"/{name}": command for command in COMMANDS for name in command.slashes}
BINDINGS: list[BindingType] = [Binding(c.keys, c.action, c.title, priority=True) for c in COMMANDS if c.keys]
BINDINGS += [Binding("ctrl+c", "interrupt", priority=True)]


def completions(typed: str) -> dict[str, Command]:
    """The commands that begin with `typed`, each under the first of its names that does."""
    found: dict[Command, str] = {}
    if typed.startswith("/"):
        start = typed.lower()
        # Enter runs the first: the very name typed, or else the one that can do no harm.
        for name in sorted(_BY_SLASH, key=lambda name: (name != start, name != "/help")):
            if name.startswith(start):
                found.setdefault(_BY_SLASH[name], name)
    return {name: command for command, name in found.items()}


def typed_action(line: str) -> str | None:
    """The action for a slash command, or None for a message. Raises for a mistyped command."""
    if not (typed := slashes.as_command(line, _BY_SLASH)):
        return None
    name, text = typed
    if not (command := _BY_SLASH.get(name)):
        raise slashes.unknown(name, _BY_SLASH, "Enter again sends this as text.")
    if text and not command.takes_text:
        raise BadRequest(f"{name} takes no text.", "Type it alone. Enter again sends this as text.")
    return f"{command.action}({text!r})" if text else command.action
