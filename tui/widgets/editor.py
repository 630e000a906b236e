"""The message editor, and the menu of slash commands above it."""

from textual import events
from textual.content import Content
from textual.geometry import Offset
from textual.message import Message
from textual.widgets import OptionList, TextArea

from ..commands import completions


class CommandMenu(OptionList, can_focus=False):
    """The commands that begin with what is typed. The editor keeps the focus, and passes keys on."""

    def __init__(self) -> None:
        super().__init__(compact=True)
        self._names: list[str] = []

    @property
    def chosen(self) -> str | None:
        return self._names[self.highlighted or 0] if self._names else None

    def offer(self, typed: str) -> None:
        found = completions(typed)
        if [*found] != self._names:
            self._names, self.display = [*found], bool(found)
            self.set_options(
                Content.assemble((f"{name:<11}", "bold"), f"{command.title:<40}", (command.key_label, "dim"))
                for name, command in found.items()
            )
            self.highlighted = 0 if found else None


class TextBox(TextArea):
    def scroll_cursor_visible(self, center: bool = False, animate: bool = False) -> Offset:
        """When undoing removes the scroll bar, Textual comes here with the cursor still on a removed line."""
        if self.cursor_location != self.clamp_visitable(self.cursor_location):
            return Offset()
        return super().scroll_cursor_visible(center, animate)


class Editor(TextBox):
    class Submitted(Message):
        pass

    class EditWanted(Message):
        pass

    def __init__(self, menu: CommandMenu) -> None:
        super().__init__(highlight_cursor_line=False, placeholder="Write a message, or / for commands")
        self.cursor_blink = False  # each blink would cost a redraw
        self._menu = menu

    @property
    def is_between_words(self) -> bool:
        """Of a message. Here a dropped file is meant as a file, not as a path in code or a command."""
        row, column = self.cursor_location
        return not self.text.startswith("/") and not self.document[row][:column][-1:].strip()

    def put(self, text: str) -> None:
        self.replace(text, (0, 0), self.document.end)
        self.move_cursor(self.document.end)

    async def on_key(self, event: events.Key) -> None:
        chosen = self._menu.chosen
        match event.key:
            case "enter":
                self.post_message(self.Submitted())
            case "shift+enter" | "alt+enter" | "ctrl+j":
                self._type("\n")
            case "tab":
                self.put(f"{chosen} ") if chosen else self._type("\t")
            case "up" | "down" if chosen:
                await self._menu.run_action(f"cursor_{event.key}")
            case "up" if not self.text:
                self.post_message(self.EditWanted())
            case "ctrl+d" if not self.text:
                await self.app.run_action("quit")
            case _:
                return
        event.stop()
        event.prevent_default()

    def _type(self, text: str) -> None:
        self.replace(text, *self.selection, maintain_selection_offset=False)
