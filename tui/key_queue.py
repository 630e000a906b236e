"""Hands keys to the app one at a time, each after the last has taken effect.

Textual gives each widget a queue of its own. A letter is handled by the widget at once, but Backspace first
bubbles up to the app, so of keys that arrive together, as over SSH, the letters would overtake the rest. And
keys that follow one that opens a dialog, or moves the focus, would go to the widget that had it before.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from itertools import takewhile
from typing import Protocol, runtime_checkable

from textual.app import App
from textual.events import Key, Paste
from textual.widgets import Input, TextArea

from .widgets.editor import Editor

# Keys closer together than this form a burst, which may be a paste that the terminal did not bracket.
_BURST_SECONDS = 0.02
# A stuck disk or network must not take the keyboard with it.
_LONGEST_WAIT_SECONDS = 5
_POLL_SECONDS = 0.005
_MOST_ROUNDS = 12
_NEVER_HELD = ("escape", "ctrl+c")
_SPACES = {"enter": "\r", "tab": "\t", "ctrl+j": "\n"}


@runtime_checkable
class HoldsKeys(Protocol):
    """A screen on which a key's effect may be finished in the background."""

    def holds(self, key: str) -> bool:
        """Whether this key has to wait for that. A paste is called `paste`."""


class KeyQueue:
    def __init__(self, app: App[None], deliver: Callable[[Key | Paste], Awaitable[None]]) -> None:
        self._app, self._deliver = app, deliver
        self._events = deque[Key | Paste]()
        self._arrived = asyncio.Event()
        self._last: Key | Paste | None = None
        self._is_pasting = self._is_typing = self._is_stuck = self._has_letters = False  # of this burst

    def __len__(self) -> int:
        return len(self._events)

    def put(self, event: Key | Paste) -> None:
        self._events.append(event)
        self._arrived.set()

    async def run(self) -> None:
        while await self._arrived.wait():
            while self._events:
                self._app.call_later(self._deliver, await self._next())
                self._last = self._events.popleft()
            self._arrived.clear()

    async def _next(self) -> Key | Paste:
        event, last = self._events[0], self._last
        if last is None or event.time - last.time >= _BURST_SECONDS:
            self._is_pasting = self._is_typing = self._is_stuck = self._has_letters = False
        self._is_typing |= _is_command(event)
        self._has_letters |= _is_letter(event)
        if _is_letter(last) and _is_letter(event) and isinstance(self._app.focused, Input | TextArea):
            return event  # letters go through one queue, and so keep their order
        key = event.key if isinstance(event, Key) else "paste"
        if key == "enter" and not self._is_pasting:
            await asyncio.sleep(1.5 * _BURST_SECONDS)  # to see what follows
        if not self._is_stuck:
            self._is_stuck = True
            with suppress(TimeoutError):
                async with asyncio.timeout(_LONGEST_WAIT_SECONDS):
                    await self._ready_for(key)
                self._is_stuck = False
        if key == "enter" and isinstance(self._app.focused, Editor):
            self._is_pasting = self._is_pasting or self._starts_paste()
            return self._pasted() if self._is_pasting else event
        return event

    def _pasted(self) -> Paste:
        """The text at the head of the queue as one edit, as the editor takes milliseconds over each key."""
        keys = [self._events[0], *takewhile(_text, self._rest_of_burst())]
        for _ in keys[1:]:  # `run` takes the last
            self._events.popleft()
        return Paste("".join(map(_text, keys)))

    def _starts_paste(self) -> bool:
        """Whether the Enter at the head of the queue is a pasted line break, and so must not send."""
        rest = list(self._rest_of_burst())
        if not (self._has_letters or any(map(_is_letter, rest))):  # a key that repeats
            return False
        return (
            bool(rest) and isinstance(rest[0], Key) and not (self._is_typing or any(map(_is_command, rest)))
        )

    def _rest_of_burst(self) -> Iterator[Key | Paste]:
        before, *rest = self._events
        for event in rest:
            if event.time - before.time >= _BURST_SECONDS:
                return
            yield (before := event)

    async def _ready_for(self, key: str) -> None:
        await self.settle()
        while (
            key not in _NEVER_HELD and isinstance(screen := self._app.screen, HoldsKeys) and screen.holds(key)
        ):
            await asyncio.sleep(_POLL_SECONDS)
            await self.settle()

    async def settle(self) -> None:
        """Follows messages from the focused widget up to the app, until two rounds in a row find none."""
        app, quiet_rounds = self._app, 0
        for _ in range(_MOST_ROUNDS):
            screen, focused = app.screen, app.focused
            for node in (focused or screen).ancestors_with_self:
                reached = asyncio.Event()
                if node.call_later(reached.set):
                    await reached.wait()
            is_busy = any(node.message_queue_size for node in screen.walk_children(with_self=True))
            quiet_rounds = (
                0 if is_busy or (screen, focused) != (app.screen, app.focused) else quiet_rounds + 1
            )
            if quiet_rounds == 2:
                return


def _is_letter(event: Key | Paste | None) -> bool:
    return isinstance(event, Key) and event.is_printable


def _text(event: Key | Paste) -> str:
    if not isinstance(event, Key):
        return ""
    return _SPACES.get(event.key) or (event.character or "") * event.is_printable


def _is_command(event: Key | Paste) -> bool:
    """Whether it is a key that no pasted text would give. A colour code in a paste can look like Alt."""
    if not isinstance(event, Key) or event.is_printable:
        return False
    return event.key not in _SPACES and not event.key.startswith("alt+")
