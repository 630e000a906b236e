"""A widget that steps through a few values with Left and Right."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from textual import events
from textual.binding import Binding, BindingType
from textual.content import Content
from textual.message import Message
from textual.widget import Widget

from ..text import one_line


class Stepper(Widget, can_focus=True):
    ALLOW_SELECT = False
    BINDINGS: ClassVar[list[BindingType]] = [Binding("left", "step(-1)"), Binding("right,space", "step(1)")]

    @dataclass
    class Changed(Message):
        option: str
        value: object

    def __init__(self, option: str, label: str) -> None:
        super().__init__(id=option)
        self._option, self._label = option, label
        self._labels: dict[object, str] = {None: ""}
        self._value: object = None

    def offer(self, labels: Mapping[object, str], value: object) -> None:
        self._labels, self._value = {**labels}, value
        self._labels.setdefault(value, one_line(str(value)))
        self.refresh(layout=True)

    def action_step(self, step: int) -> None:
        values = [*self._labels]
        self.offer(self._labels, values[(values.index(self._value) + step) % len(values)])
        self.post_message(self.Changed(self._option, self._value))

    def on_click(self, event: events.Click) -> None:
        self.action_step(-1 if event.x <= len(self._label) + 3 else 1)

    def render(self) -> Content:
        return Content.assemble(f"{self._label} ‹ ".lstrip(), (self._labels[self._value], "bold"), " ›")
