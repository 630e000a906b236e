"""The message editor."""

from textual import events
from textual.message import Message
from textual.timer import Timer
from textual.widgets import TextArea

# Key presses closer together than this are taken to be a paste.
_PASTE_SECONDS = 0.02


class Editor(TextArea):
    class Submitted(Message):
        pass

    class EditWanted(Message):
        pass

    def __init__(self) -> None:
        super().__init__(highlight_cursor_line=False, placeholder="Write a message")
        self.cursor_blink = False  # each blink would cost a redraw
        self._last_key_at, self._is_pasting = 0.0, False
        self._held_enter: Timer | None = None

    def put(self, text: str) -> None:
        self.replace(text, (0, 0), self.document.end)
        self.move_cursor(self.document.end)

    async def on_key(self, event: events.Key) -> None:
        """Without bracketed paste, a paste arrives as keys, so Enter waits to see if more follow."""
        is_quick, self._last_key_at = event.time - self._last_key_at < _PASTE_SECONDS, event.time
        self._is_pasting = is_quick and (self._is_pasting or self._held_enter is not None)
        if self._held_enter:
            self._held_enter.stop()
            self._held_enter = None
            self._type("\n") if is_quick else self.post_message(self.Submitted())
        match event.key:
            case "enter" if not self._is_pasting:
                self._held_enter = self.set_timer(1.5 * _PASTE_SECONDS, self._submit)
            case "enter" | "shift+enter" | "alt+enter" | "ctrl+j":
                self._type("\n")
            case "tab":
                self._type("\t")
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

    def _submit(self) -> None:
        if self._held_enter:
            self._held_enter = None
            self.post_message(self.Submitted())
