"""Saved conversations: search, open, rename, delete and export."""

import asyncio
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from textual import work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.content import Content
from textual.message import Message
from textual.widgets import Input, OptionList, Static

from ...engine.errors import BadRequest
from .. import background
from ..entry import short_name
from ..history.files import export, export_name
from ..history.records import Record
from ..history.store import History, Summary
from ..text import ago, counted, one_line
from .dialogs import Ask, Choose, ListDialog

_MOST_SHOWN = 200
_TYPING_SECONDS = 0.1
_LIST_KEYS = ("up", "down", "pageup", "pagedown", "enter", "f2", "ctrl+d", "ctrl+e")


class Export(Ask[None]):
    def __init__(self, record: Record, path: str = "") -> None:
        if not record.messages:
            raise BadRequest("There is nothing to export yet.")
        hint = "End the name in .json for JSON, which holds every version."
        super().__init__("Export to", partial(self._write, record), export_name(record, path), hint=hint)

    def _write(self, record: Record, typed: str) -> None:
        self.notify(f"Wrote {export(record, typed).absolute()}")


class Conversations(ListDialog[Record]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("f2", "rename"),
        Binding("ctrl+d", "delete", priority=True),
        Binding("ctrl+e", "export", priority=True),
    ]

    @dataclass
    class Changed(Message):
        id: str
        title: str | None  # None if it was deleted

    def __init__(self, history: History, current: str, query: str = "") -> None:
        super().__init__()
        self._history, self._current, self._found = history, current, list[Summary]()
        self._input = Input(query, "Search titles, messages and attachments", compact=True)
        self._list = OptionList(compact=True)
        self._list.can_focus = False

    def compose(self) -> ComposeResult:
        keys = {"Enter": "open", "F2": "rename", "Ctrl+E": "export", "Ctrl+D": "delete", "Esc": "close"}
        with self.frame("Conversations", keys, classes="tall"):
            yield self._input
            yield Static(classes="complaint")
            yield Static(classes="hint")
            yield self._list

    def on_mount(self) -> None:
        self._search(0)

    def holds(self, key: str) -> bool:
        """A key that acts on the list waits until the list shows the search, and any change."""
        return key in _LIST_KEYS and any(each.node is self and not each.is_finished for each in self.workers)

    def on_input_changed(self) -> None:
        self._search(_TYPING_SECONDS)

    @work(exclusive=True, group="search")
    async def _search(self, delay: float, place: int = 0) -> None:
        await asyncio.sleep(delay)
        query = self._input.value
        with self.showing_errors():
            found = await background.run(lambda: self._history.search(query))
            self._found = found[:_MOST_SHOWN]
            self._list.set_options(map(self._prompt, self._found))
            self._list.highlighted = min(place, len(self._found) - 1) if found else None
            hint = self.query_one(".hint", Static)
            hint.display = not found or len(found) > _MOST_SHOWN
            too_many = f"The newest {_MOST_SHOWN} of {len(found):,}; search for the others."
            none = "No saved conversation holds that." if query.strip() else "No conversation has been saved."
            hint.update(too_many if found else none)

    def _prompt(self, summary: Summary) -> Content:
        facts = f"{ago(summary.updated)}, {counted(summary.messages, 'message')}, {short_name(summary.model)}"
        return Content.assemble(
            (one_line(summary.title), "bold"),
            ("  open now" * (summary.id == self._current), "italic"),
            (f"\n{summary.excerpt or facts}", "dim not bold"),
        )

    @property
    def _chosen(self) -> Summary | None:
        return None if self._list.highlighted is None else self._found[self._list.highlighted]

    async def _load(self) -> Record | None:
        with self.showing_errors():
            if chosen := self._chosen:
                return await background.run(partial(self._history.load, chosen.id))
        return None

    async def on_input_submitted(self) -> None:
        await self.on_option_list_option_selected()

    async def on_option_list_option_selected(self) -> None:
        if record := await self._load():
            self.leave(record)

    @work
    async def action_rename(self) -> None:
        if chosen := self._chosen:

            def rename(title: str) -> str:
                self._history.rename(chosen.id, one_line(title))
                return one_line(title)

            if title := await self.app.push_screen_wait(Ask("Rename", rename, chosen.title)):
                self._changed(chosen, title)

    @work
    async def action_delete(self) -> None:
        if chosen := self._chosen:
            question = Choose(f"Delete “{one_line(chosen.title, 48)}”?", ("Delete it for good", "Keep it"))
            if await self.app.push_screen_wait(question) == 0:
                with self.showing_errors():
                    await background.run(partial(self._history.delete, chosen.id))
                    self._changed(chosen, None)

    async def action_export(self) -> None:
        if record := await self._load():
            self.app.push_screen(Export(record))

    def _changed(self, summary: Summary, title: str | None) -> None:
        self.post_message(self.Changed(summary.id, title))
        self._search(0, self._list.highlighted or 0)
