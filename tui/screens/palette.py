"""A list that typing narrows down: the commands, or the themes."""

from collections.abc import Mapping

from textual.app import ComposeResult
from textual.content import Content
from textual.fuzzy import Matcher
from textual.widgets import Input, OptionList

from .dialogs import ListDialog


class Palette(ListDialog[str]):
    """Textual's own searches in the background, so it loses an Enter that comes with the typing."""

    def __init__(self, title: str, notes: Mapping[str, str]) -> None:
        """`notes` has each choice, and what is shown beside it."""
        super().__init__()
        self._title, self._notes, self._found = title, notes, [*notes]
        self._list = OptionList(compact=True)
        self._list.can_focus = False

    def compose(self) -> ComposeResult:
        with self.frame(self._title, {"↑↓": "choose", "Enter": "accept", "Esc": "close"}, classes="tall"):
            yield Input(placeholder="Search", compact=True)
            yield self._list

    def on_mount(self) -> None:
        self._filter("")

    def on_input_changed(self, event: Input.Changed) -> None:
        self._filter(event.value.strip())

    def _filter(self, typed: str) -> None:
        scores = {name: Matcher(typed).match(name) if typed else 1 for name in self._notes}
        self._found = sorted(filter(scores.get, scores), key=lambda name: -scores[name])
        self._list.set_options(Content.assemble(f"{n:<44}", (self._notes[n], "dim")) for n in self._found)
        self._list.highlighted = 0 if self._found else None

    def on_input_submitted(self) -> None:
        self._list.action_select()

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self.leave(self._found[event.option_index])
