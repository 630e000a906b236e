"""The base class of modal dialogs, and the generic ones that ask for a text or a choice."""

import glob
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, TypeVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.content import Content
from textual.screen import ModalScreen
from textual.suggester import Suggester
from textual.widgets import Input, OptionList, Static
from textual.worker import Worker

from ...engine.errors import Error
from .. import background
from ..text import one_line, printable
from ..widgets.bars import hints

_T = TypeVar("_T")


class Dialog(ModalScreen[_T | None]):
    """Esc dismisses it with None. Leaving cancels its workers first, as they would outlive its widgets."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "leave")]
    _has_left = False

    def on_resize(self) -> None:
        self.show_focus()  # keys may have moved it before the layout for a small terminal was applied

    def show_focus(self) -> None:
        """Scrolls to the focused widget once a change of layout has taken effect."""
        self.call_after_refresh(self._scroll_to_focus)

    def _scroll_to_focus(self) -> None:
        if self.focused:
            self.focused.scroll_visible(animate=False)

    def action_leave(self) -> None:
        self.leave(None)

    def leave(self, result: _T | None) -> None:
        if self.is_active:  # a key may have been pressed twice
            self._has_left = True
            self.workers.cancel_node(self)
            self.dismiss(result)

    def run_worker(self, *arguments: Any, **options: Any) -> Worker[Any]:
        worker: Worker[Any] = super().run_worker(*arguments, **options)
        if self._has_left:
            worker.cancel()
        return worker

    def frame(self, title: str, keys: dict[str, str], classes: str = "") -> Vertical:
        box = Vertical(classes=f"dialog {classes}")
        box.border_title, box.border_subtitle = Content(one_line(title)), hints(keys)
        return box

    @contextmanager
    def showing_errors(self) -> Iterator[None]:
        """An `Error` raised inside is shown in the dialog, and goes no further."""
        try:
            yield
        except Error as error:
            self.complain(error)

    def complain(self, error: Error) -> None:
        for complaint in self.query(".complaint").results(Static):  # none, once the dialog has closed
            complaint.display = True
            complaint.update(Content(printable(str(error))))


class ListDialog(Dialog[_T]):
    """The arrow keys move through the first list while an input keeps the focus."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up", "in_list('cursor_up')"),
        Binding("down", "in_list('cursor_down')"),
        Binding("pageup", "in_list('page_up')"),
        Binding("pagedown", "in_list('page_down')"),
    ]

    async def action_in_list(self, action: str) -> None:
        await self.query(OptionList).first().run_action(action)


class Ask(Dialog[_T]):
    """Asks for a text, and runs `take` on it in a thread. An error is shown, and the dialog stays open."""

    def __init__(
        self, title: str, take: Callable[[str], _T], value: str = "", *, hint: str = "", is_path: bool = False
    ) -> None:
        super().__init__()
        self._title, self._take, self._hint = title, take, hint
        self._input = Input(printable(value), suggester=_Paths() if is_path else None, compact=True)

    def compose(self) -> ComposeResult:
        with self.frame(self._title, {"Enter": "accept", "Esc": "cancel"}):
            yield self._input
            if self._hint:
                yield Static(Content(self._hint), classes="hint")
            yield Static(classes="complaint")

    def key_tab(self) -> None:
        self._input.action_cursor_right()

    async def on_input_submitted(self, event: Input.Submitted) -> None:
        with self.showing_errors():
            if event.value.strip():
                self.leave(await background.run(lambda: self._take(event.value)))


class Choose(Dialog[int]):
    def __init__(self, title: str, choices: Sequence[str]) -> None:
        super().__init__()
        self._title, self._choices = title, choices

    def compose(self) -> ComposeResult:
        with self.frame(self._title, {"Enter": "choose", "Esc": "cancel"}):
            yield OptionList(*(Content(one_line(choice)) for choice in self._choices), compact=True)

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self.leave(event.option_index)


class _Paths(Suggester):
    def __init__(self) -> None:
        super().__init__(use_cache=False, case_sensitive=True)

    async def get_suggestion(self, value: str) -> str | None:
        start = os.path.expanduser(value)
        found = min(await background.run(lambda: glob.glob(glob.escape(start) + "*")), default=None)
        if found is None or not found.isprintable():
            return None
        return value + found[len(start) :] + os.sep * os.path.isdir(found)
