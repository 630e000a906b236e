"""The chat screen's commands, listed once for key bindings, the palette, the help and slash commands."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from textual.await_complete import AwaitComplete
from textual.binding import Binding, BindingType
from textual.command import CommandPalette, DiscoveryHit, Hit, Hits, Provider
from textual.content import Content

from ..engine.errors import BadRequest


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
        Command("attach", "Attach a text file", "ctrl+f", ("attach",), takes_text=True),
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
        Command("app.pick_model", "Switch model, context or quantisation", "ctrl+l", ("model",)),
        Command("app.settings", "System prompt and sampling settings", "ctrl+s", ("settings", "system")),
        Command("app.change_theme", "Change the theme", "", ("theme",)),
        Command("app.help", "Help", "f1", ("help", "?")),
        Command("app.quit", "Quit", "ctrl+q", ("exit", "quit", "bye")),
    ),
}
COMMANDS = [command for group in GROUPS.values() for command in group]
_BY_SLASH = {f"/{name}": command for command in COMMANDS for name in command.slashes}
BINDINGS: list[BindingType] = [Binding(c.keys, c.action, c.title, priority=True) for c in COMMANDS if c.keys]
BINDINGS += [Binding("ctrl+c", "interrupt", priority=True)]


def typed_action(line: str) -> str | None:
    """The action for a slash command, or None for a message. Raises for a mistyped command."""
    name, _, text = line.strip().partition(" ")
    if "\n" in text:
        return None
    if not (command := _BY_SLASH.get(name.lower())):
        if re.fullmatch("/[a-zA-Z]+", name) and not text:
            raise BadRequest(f"There is no command {name}.", "F1 lists them.")
        return None
    if text and not command.takes_text:
        raise BadRequest(f"{name} takes no text.", "Type it alone.")
    return f"{command.action}({text.strip()!r})" if text else command.action


class ChatPalette(CommandPalette):
    def __init__(self) -> None:
        super().__init__([_Commands], id="--command-palette")

    def dismiss(self, result: None = None) -> AwaitComplete:
        """Ignores a second quick Enter, with which Textual would also close the screen below."""
        return super().dismiss(result) if self.is_active else AwaitComplete()


class _Commands(Provider):
    async def discover(self) -> Hits:
        for command in COMMANDS:
            yield DiscoveryHit(_with_key(Content(command.title), command), self._runner(command))

    async def search(self, query: str) -> Hits:
        matcher = self.matcher(query)
        for command in COMMANDS:
            if score := matcher.match(command.title):
                yield Hit(score, _with_key(matcher.highlight(command.title), command), self._runner(command))

    def _runner(self, command: Command) -> Callable[[], object]:
        return partial(self.app.run_action, command.action, self.app.screen_stack[0])


def _with_key(title: Content, command: Command) -> Content:
    return Content.assemble(title, " " * (44 - len(command.title)), (command.key_label, "dim"))
