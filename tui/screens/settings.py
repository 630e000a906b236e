"""The dialog for a conversation's system prompt, sampling and thinking."""

from contextlib import suppress
from typing import Any, ClassVar, NamedTuple

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Grid
from textual.widgets import Input, Label, Static, TextArea

from ...engine.errors import BadRequest
from ...engine.sampling import Sampling
from .. import thinking
from ..history.records import SAMPLING_FIELDS, sampling_values
from ..text import printable
from ..widgets.editor import TextBox
from ..widgets.stepper import Stepper
from .dialogs import Dialog

_LABELS = ("Temperature", "Top-p", "Top-k", "Min-p", "Repetition penalty", "Longest reply", "Seed")
_UNSET = {"max_tokens": "no limit", "seed": "random"}


class ChatSettings(NamedTuple):
    system: str | None
    sampling: Sampling
    thinking: bool | None


class _Complaint(Static):
    def on_resize(self) -> None:
        """On a small terminal it may have covered the field that it is about."""
        if isinstance(self.screen, Dialog):
            self.screen.show_focus()


class SettingsDialog(Dialog[ChatSettings]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("ctrl+s,enter", "save")]

    def __init__(self, current: ChatSettings, defaults: Sampling | None) -> None:
        super().__init__()
        (self._system, self._sampling, self._thinking), self._defaults = current, defaults

    def compose(self) -> ComposeResult:
        values = sampling_values(self._sampling)
        defaults = _UNSET | sampling_values(self._defaults or Sampling())
        with self.frame("Settings of this conversation", {"Tab": "next", "Ctrl+S": "save", "Esc": "cancel"}):
            yield Label("System prompt")
            system = printable(self._system or "")
            yield TextBox(system, placeholder="The model's own", compact=True, highlight_cursor_line=False)
            with Grid():
                for name, label in zip(SAMPLING_FIELDS, _LABELS, strict=True):
                    default = str(defaults.get(name, "off" if self._defaults else "default"))
                    yield Label(label)
                    yield Input(str(values.get(name, "")), default, id=name, compact=True)
                yield Label("Thinking")
                yield Stepper("thinking", "")
            yield Static("An empty field takes the default that it shows.", classes="hint")
            yield _Complaint(classes="complaint")

    def on_mount(self) -> None:
        self.query_one(Stepper).offer(thinking.LABELS, self._thinking)

    def on_stepper_changed(self, event: Stepper.Changed) -> None:
        self._thinking = None if event.value is None else bool(event.value)

    def on_input_submitted(self) -> None:
        self.action_save()

    def action_save(self) -> None:
        typed: dict[str, Any] = {str(field.id): _number(field.value) for field in self.query(Input)}
        try:
            sampling = Sampling(**typed)
        except BadRequest as error:
            self.complain(error)
            self.query_one(f"#{error.parameter}").focus()
            return
        system = self.query_one(TextArea).text
        prompt = self._system if system == printable(self._system or "") else system or None
        self.leave(ChatSettings(prompt, sampling, self._thinking))


def _number(typed: str) -> int | float | str | None:
    """Text that is not a number is returned as it is, for `Sampling` to refuse."""
    for kind in (int, float):
        with suppress(ValueError):
            return kind(typed.replace(",", ".") if typed.startswith("0,") else typed)
    return typed.strip() or None
