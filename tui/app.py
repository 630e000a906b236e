"""The chat screen's application: which model and which conversation are open."""

import asyncio
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from functools import partial
from typing import Any

from rich.text import Text
from textual import events, work
from textual.app import App
from textual.widgets import Input

from ..engine.errors import Error
from ..engine.sampling import Sampling
from ..engine.server_notes import lasting_name
from . import background, themes, thinking
from .clipboard import copy_with_tool
from .commands import COMMANDS
from .conversation import ChatSession, sampling_for
from .history.last_model import last_model, remember_model
from .history.records import Attached, Record
from .history.store import History
from .key_queue import KeyQueue
from .model_manager import Cancelled, Loading, ModelChoice, ModelManager, Options
from .preferences import Preferences
from .screens.chat import ChatScreen
from .screens.conversations import Conversations, Export
from .screens.dialogs import Ask
from .screens.help import Help
from .screens.palette import Palette
from .screens.picker import Picker
from .screens.settings import ChatSettings, SettingsDialog
from .text import printable, unix_lines
from .widgets.plan import LoadPanel

_PROGRESS_SECONDS = 0.1
# These apply only to the model named on the command line, not to one that is picked later.
_PER_MODEL_OPTIONS = (
    *("trust_remote_code", "revision", "hf_overrides", "chat_template", "reasoning_parser"),
    *("tokenizer_mode", "config_format", "load_format", "mmproj"),
)


class ChatApp(App[None]):
    TITLE = "snugllm"
    CSS_PATH = "screen.tcss"
    NOTIFICATION_TIMEOUT = 8
    HORIZONTAL_BREAKPOINTS = [(0, "-narrow"), (76, "-wide")]  # noqa: RUF012
    VERTICAL_BREAKPOINTS = [(0, "-short"), (22, "-tall")]  # noqa: RUF012

    def __init__(
        self,
        model: str | None,
        options: Options,
        record: Record,
        history: History,
        attachments: Sequence[Attached] = (),
    ) -> None:
        super().__init__(ansi_color=True if os.environ.get("NO_COLOR") else None)
        self.models, self._history, self._options = ModelManager(), history, options
        per_model = _PER_MODEL_OPTIONS if model else ()
        self._general = {name: value for name, value in options.items() if name not in per_model}
        self._preferences = Preferences(saves=history.saves)
        model = model or record.model or last_model()
        self._first = self._preferences.restored(model, options) if model else None
        self.keys = KeyQueue(self, self._take_key)
        self.chat = ChatScreen(self.models, ChatSession(record, history, self._report_unsaved), attachments)
        self.animation_level = "none"
        self.register_theme(themes.DARK)
        self.register_theme(themes.LIGHT)
        self.ansi_theme_dark = themes.terminal_colours(themes.DARK)
        self.ansi_theme_light = themes.terminal_colours(themes.LIGHT)
        chosen = self._preferences.theme
        is_known = isinstance(chosen, str) and chosen in self.available_themes
        self._first_theme = str(chosen) if is_known and not self.no_color else themes.first_theme()
        self.theme = self._first_theme

    @property
    def conversation(self) -> ChatSession:
        return self.chat.conversation

    def get_default_screen(self) -> ChatScreen:
        return self.chat

    def on_ready(self) -> None:
        if not self.is_headless and sys.platform != "win32":  # a clean exit restores the terminal
            leave = partial(self.exit, return_code=128 + signal.SIGTERM)
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, leave)
        self._check_history()
        self._load(self._first) if self._first else self.action_pick_model()
        self.run_worker(self.keys.run())

    def exit(self, *arguments: Any, **options: Any) -> None:
        self.workers.cancel_all()  # before the widgets that they write to are taken down
        super().exit(*arguments, **options)

    def on_unmount(self) -> None:
        if self.chat.attempt:
            self.chat.attempt.cancel()
        if self.theme != self._first_theme:
            self._preferences.keep_theme(self.theme)
        self.models.close()

    async def on_event(self, event: events.Event) -> None:
        if isinstance(event, events.Key | events.Paste) and not event.is_forwarded:
            self.keys.put(event)
        else:
            await super().on_event(event)

    async def _take_key(self, event: events.Key | events.Paste) -> None:
        if isinstance(event, events.Paste):
            event.text = printable(unix_lines(event.text))
            if isinstance(self.focused, Input):  # which would keep only the first line
                event.text = event.text.strip("\n").replace("\n", " ")
            elif self.focused is self.chat.editor and await self.chat.attach_if_dropped(event.text):
                return
        await super().on_event(event)

    async def run_action(self, *arguments: Any, **options: Any) -> bool:
        try:
            return await super().run_action(*arguments, **options)
        except Error as error:
            self.notify(str(error), severity="warning", timeout=4)
            return True

    def notify(self, message: str, **options: Any) -> None:
        """Never parses markup, because most messages quote a file or model name."""
        options["markup"] = False
        super().notify(printable(message), **options)

    def copy_to_clipboard(self, text: str) -> None:
        """Escapes control characters, because the text may be pasted into a shell."""
        super().copy_to_clipboard(text := printable(text))
        if not self.is_headless:
            self.run_worker(background.run(partial(copy_with_tool, text)))

    def _fatal_error(self) -> None:
        """Textual's own report lists every variable, and so would put the conversation into a bug report."""
        self.panic(Text(traceback.format_exc()))

    def action_command_palette(self) -> None:
        async def run(title: str | None) -> None:
            if title:
                await self.run_action(
                    next(each.action for each in COMMANDS if each.title == title), self.chat
                )

        if self.chat.is_active:  # its commands act on the chat screen
            self.push_screen(Palette("Commands", {each.title: each.key_label for each in COMMANDS}), run)

    def action_help_quit(self) -> None:
        self.notify("Esc goes back, and Ctrl+Q leaves.")

    def _flags(self, model: str) -> Options:
        return self._options if self._first and model == self._first.model else self._general

    def _restored(self, model: str) -> ModelChoice:
        return self._preferences.restored(model, self._flags(model))

    def _report_unsaved(self, error: Error) -> None:
        self.notify(str(error), title="This conversation is not being saved", severity="error", timeout=20)

    @work
    async def _check_history(self) -> None:
        await background.run(self.conversation.check_history)
        self.chat.show()

    @work(exclusive=True, group="load")
    async def _load(self, choice: ModelChoice) -> None:
        chat = self.chat
        await chat.settle()
        if chat.attempt:
            chat.attempt.cancel()
        loading = chat.attempt = Loading(choice)
        self.models.retire()
        attempt, failure = asyncio.ensure_future(background.run(partial(self.models.load, loading))), None
        chat.show()
        try:
            # A cancelled load may take a while to stop, so do not wait for it.
            while not (attempt.done() or loading.is_cancelled):
                if chat.is_active:
                    chat.query_one(LoadPanel).show(loading)
                await asyncio.wait([attempt], timeout=_PROGRESS_SECONDS)
            if attempt.done():
                attempt.result()
        except Error as error:
            failure = error
        except Cancelled:
            pass
        finally:
            attempt.cancel()
        chat.attempt = None
        if self.models.service:
            chat.query_one(LoadPanel).show(loading, is_ready=True)
            if self._history.saves:
                remember_model(loading.settled.model)
            await chat.send_waiting()
        else:
            chat.query_one(LoadPanel).display = False
            chat.show()
            self._pick(choice, failure)

    def action_pick_model(self, typed: str = "") -> None:
        self._pick(self._in_use() or self._first, None, typed)

    def _in_use(self) -> ModelChoice | None:
        return self.chat.attempt.choice if self.chat.attempt else self.models.choice

    def _pick(self, first: ModelChoice | None, failure: Error | None, typed: str = "") -> None:
        def picked(choice: ModelChoice | None) -> None:
            service = self.models.service
            if choice:
                self._preferences.keep_choice(choice, self._flags(choice.model))
            if choice and (choice != self._in_use() or (service and service.ended)):
                self._load(choice)

        if not any(isinstance(screen, Picker) for screen in self.screen_stack):
            choices = [choice for choice in (first, self._first) if choice]
            self.push_screen(Picker(self.models, self._restored, choices, failure, typed), picked)

    async def action_new(self) -> None:
        await self.chat.switch_to(self.conversation.fresh())

    async def action_browse(self, words: str = "") -> None:
        async def opened(record: Record | None) -> None:
            if record:
                await self.chat.switch_to(ChatSession(record, self._history, self._report_unsaved))
                if (choice := self._in_use()) and lasting_name(choice.model) != record.model:
                    self.notify(f"This conversation was with {record.model}. Ctrl+L switches model.")

        await self.chat.settle()  # or a running reply's next save would restore a deleted conversation
        self.push_screen(Conversations(self._history, self.conversation.record.id, words), opened)

    async def on_conversations_changed(self, event: Conversations.Changed) -> None:
        if event.id != self.conversation.record.id:
            return
        if event.title is None:
            await self.action_new()
        else:
            self.conversation.record.title = event.title

    def action_rename(self, title: str = "") -> None:
        self.push_screen(Ask("Rename", self.conversation.rename, title or self.conversation.record.title))

    def action_export(self, path: str = "") -> None:
        self.push_screen(Export(self.conversation.record, path))

    def action_settings(self) -> None:
        conversation, service = self.conversation, self.models.service
        record = conversation.record

        async def apply(settings: ChatSettings | None) -> None:
            if settings:
                record.system, record.sampling, record.thinking = settings
                await background.run(conversation.save)
                self.chat.show()

        defaults = sampling_for(service, Sampling()) if service else None
        current = ChatSettings(record.system, record.sampling, record.thinking)
        self.push_screen(SettingsDialog(current, defaults), apply)

    async def action_think(self, typed: str = "") -> None:
        record = self.conversation.record
        record.thinking = thinking.switched(typed, record.thinking)
        self.chat.show()
        self.notify(thinking.described(record.thinking, self.models.service), timeout=4)
        await background.run(self.conversation.save)

    def action_change_theme(self) -> None:
        def change(theme: str | None) -> None:
            self.theme = theme or self.theme

        themes = {name: "in use" * (name == self.theme) for name in sorted(self.available_themes)}
        self.push_screen(Palette("Themes", themes), change)

    def action_help(self) -> None:
        self.push_screen(Help())
