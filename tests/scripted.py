"""An engine that plans and tokenises for real but says what it is told to, and a user at the chat screen."""

import asyncio
import functools
import threading
import time
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

from textual import events

from snugllm.engine.events import Delta, Progress
from snugllm.engine.hardware.device import find_host
from snugllm.engine.service.memory import MemoryUse
from snugllm.engine.service.service import Service
from snugllm.engine.service.startup import PreparedGenerator
from snugllm.tui.app import ChatApp
from snugllm.tui.history.records import Record
from snugllm.tui.history.store import History
from snugllm.tui.keyboard import PasteParser
from snugllm.tui.model_manager import Cancelled


class Thought(str):
    """A piece of reasoning."""


@dataclass
class Script:
    """A reply is a text, or a list of texts, thoughts, errors to raise and events to wait for."""

    replies: list = field(default_factory=list)
    chats: list = field(default_factory=list)  # the messages of each request that ran
    requests: list = field(default_factory=list)
    log: list = field(default_factory=list)
    loaded: threading.Event | None = None

    def install(script, monkeypatch):
        """In place of the second half of a start."""

        def load(prepared):
            frontend = prepared.frontend
            script.log.append(f"start {Path(frontend.plan.model).name}")
            try:
                while script.loaded and not script.loaded.wait(0.005):
                    prepared.start.listener.on_progress(Progress("Loading weights", 1 << 20, 4 << 20))
            except Cancelled:
                script.log.append(f"cancel {Path(frontend.plan.model).name}")
                raise
            memory = {"cpu": MemoryUse(find_host(), frontend.plan.buffer_bytes)}
            return Scripted(frontend, SimpleNamespace(ended=None, close=lambda: None), memory, None)

        class Scripted(Service):
            def close(self):
                script.log.append(f"close {Path(self.plan.model).name}")

            def chat_request(self, chat, sampling):
                request = super().chat_request(chat, sampling)
                vars(self).setdefault("chats", {})[tuple(request.prompt)] = chat.messages
                return request

            def stream(self, request):
                script.requests.append(request)
                script.chats.append(self.chats[tuple(request.prompt)])
                reply = script.replies.pop(0) if script.replies else "Fine."
                for piece in [reply] if isinstance(reply, str) else reply:
                    if isinstance(piece, BaseException):
                        raise piece
                    if isinstance(piece, Thought):
                        piece = Delta(text="", reasoning=piece, token_ids=(2,))
                    yield Delta(text=piece, token_ids=(2,)) if isinstance(piece, str) else piece
                yield Delta(text="", token_ids=(1,), finish_reason="stop")

            async def astream(self, request):
                for piece in self.stream(request):
                    if isinstance(piece, asyncio.Event):
                        await piece.wait()
                    else:
                        yield piece

        monkeypatch.setattr(PreparedGenerator, "load", load)


class User:
    def __init__(self, app, pilot):
        self.app, self.pilot = app, pilot

    @property
    def screen(self):
        update = self.app.screen._compositor.render_update(True, screen_stack=self.app._background_screens)
        return "\n".join("".join(strip.text for strip in line).rstrip() for line in update.strips)

    @property
    def draft(self):
        return self.app.chat.editor.text

    async def until(self, holds):
        deadline = time.monotonic() + 120
        while not holds():
            assert time.monotonic() < deadline and self.app.return_code is None, self.screen
            await asyncio.sleep(0.02)
        await self.pilot.pause(0.01)

    async def sees(self, *texts):
        await self.until(lambda: all(text in screen for screen in [self.screen] for text in texts))

    async def press(self, *keys):
        """At a hand's pace. The pilot's own waits for the process to idle, which a real engine prevents."""
        for key in keys:
            self.app.post_message(events.Key(key, None))
            await self._taken()
            await self.pilot.pause(0.02)

    async def burst(self, sent):
        """What a terminal sends, all in one read."""
        found = list(PasteParser().feed(sent))
        for event in found:
            event.time = found[0].time
            self.app.post_message(event)
        await self._taken()

    async def _taken(self):
        """An app that has crashed answers nothing, so it is watched meanwhile."""
        draining = asyncio.create_task(self._drain())
        try:
            async with asyncio.timeout(120):
                while not draining.done() and self.app.return_code is None:
                    await asyncio.wait([draining], timeout=0.1)
        finally:
            draining.cancel()

    async def _drain(self):
        await self.app.keys.settle()
        while len(self.app.keys):
            await asyncio.sleep(0.005)
        await self.app.keys.settle()

    async def paste(self, text):
        self.app.post_message(events.Paste(text))
        await self._taken()
        await self.pilot.pause(0.02)

    async def send(self, text):
        await self.paste(text)
        await self.press("enter")

    async def say(self, text):
        count = len(self.app.conversation.record.messages)
        await self.send(text)
        await self.until(lambda: len(self.app.conversation.record.messages) > count)
        await self.sees("Enter send")

    async def click(self, text):
        y, line = next((y, line) for y, line in enumerate(self.screen.split("\n")) if text in line)
        await self.pilot.click(offset=(line.index(text), y))


@asynccontextmanager
async def chatting(model, record=None, *, until="Ready", size=(80, 24), saves=True, **options):
    with closing(History(saves=saves)) as history:
        app = ChatApp(model and str(model), options, record or Record(), history)
        async with app.run_test(size=size, notifications=True) as pilot:
            user = User(app, pilot)
            await user.sees(until)
            yield user
            app.exit()


def synchronous(test):
    @functools.wraps(test)
    def run(*arguments, **fixtures):
        asyncio.run(test(*arguments, **fixtures))

    return run
