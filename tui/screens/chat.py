"""The main screen: the transcript, the editor and the reply being generated."""

import asyncio
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType
from textual.content import Content
from textual.screen import Screen
from textual.widgets import Static

from ...engine.errors import BadRequest, ContextExceeded, Error
from .. import background, commands, slashes, thinking
from ..conversation import ChatSession, ReplyRecorder, check_sees
from ..entry import Entry, short_name
from ..history.attachments import is_dropped_picture, read_attachment
from ..history.records import Attached, Message
from ..model_manager import Loading, ModelManager
from ..streaming import stream
from ..text import counted, one_line, printable
from ..widgets.bars import StatusLine, TitleBar, hints
from ..widgets.editor import CommandMenu, Editor
from ..widgets.plan import LoadPanel
from ..widgets.transcript import Transcript
from .dialogs import Ask, Choose

if TYPE_CHECKING:
    from ...engine.service.remote import ChatService

_FRAMES_A_STATUS = 4


class ChatScreen(Screen[None]):
    BINDINGS: ClassVar[list[BindingType]] = commands.BINDINGS
    AUTO_FOCUS = "Editor"

    def __init__(
        self, models: ModelManager, conversation: ChatSession, attachments: Sequence[Attached]
    ) -> None:
        super().__init__()
        self.conversation, self._models = conversation, models
        self.attempt: Loading | None = None
        self._menu = CommandMenu()
        self.transcript, self.editor = Transcript(), Editor(self._menu)
        self._refused: str | None = None  # a mistyped command, which a second Enter sends as text
        self._is_sending = False  # the message is still in the editor
        self._attachments = [*attachments]
        self._editing: Message | None = None
        self._draft: tuple[str, list[Attached]] = ("", [])  # the unsent message, kept during an edit
        self._waiting: str | None = None  # a message submitted while the model was busy
        self._replying: asyncio.Task[None] | None = None
        self._live: Message | None = None
        self._stopping = asyncio.Event()

    def compose(self) -> ComposeResult:
        yield TitleBar()
        keys = hints({"Ctrl+O": "conversations", "Ctrl+L": "model", "Ctrl+S": "settings"})
        yield Static(Content.assemble(("snugllm\n\n", "bold $text-primary"), keys), id="welcome")
        yield self.transcript
        yield LoadPanel()
        yield self._menu
        yield self.editor
        yield StatusLine()

    def on_mount(self) -> None:
        self.show()

    def on_screen_resume(self) -> None:
        self.show()

    async def on_unmount(self) -> None:
        await self.settle()
        await background.run(self.conversation.save_what_failed)

    def holds(self, key: str) -> bool:
        return self._is_sending

    @property
    def _is_up(self) -> bool:
        """Whether the widgets still exist. At exit, a reply's task outlives them until it is saved."""
        return self.app.is_running and bool(self.query(StatusLine))

    def show(self) -> None:
        if not self._is_up:
            return
        record, service = self.conversation.record, self._models.service
        self.query_one("#welcome").display = not record.messages
        self.transcript.display = bool(record.messages)
        self.transcript.show(record, live=self._live)
        model = short_name(service.plan.model) if service else ""
        if service and (kind := service.plan.quantization) and kind.lower() not in model.lower():
            model += f", {kind}"
        if service and service.prompts.tokenizer.thinking and record.thinking is not None:
            model += f", thinking {thinking.LABELS[record.thinking]}"
        title = record.title or "New conversation"
        self.query_one(TitleBar).show(title, model, is_saved=self.conversation.is_saved)
        self._show_status()
        self._show_state()

    def _show_status(self) -> None:
        if (service := self._models.service) is None:
            text = "Loading…" if self.attempt else "No model is loaded. Ctrl+L chooses one."
            self.query_one(StatusLine).say(text)
            return
        figures = self.transcript.entries[-1].message.details if self.transcript.entries else {}
        plan, used_bytes = service.plan, self._models.used_bytes(service)
        self.query_one(StatusLine).show(figures, plan, used_bytes)

    def _show_state(self) -> None:
        state = [f"+ {one_line(attachment.name, 30)}" for attachment in self._attachments]
        writing, always = {"Enter": "send", "Ctrl+J": "new line"}, {"Ctrl+P": "commands", "F1": "help"}
        keys = writing | always
        if self._menu.chosen:
            keys = {"↑↓": "choose", "Tab": "complete", "Enter": "run", "Esc": "close"}
        elif self._waiting is not None:
            state, keys = ["Will be sent when the model is ready", *state], {"Esc": "do not send"}
        elif self._replying or self.attempt:
            keys = {"Esc": "stop" if self._replying else "cancel loading"} | always
        elif self.transcript.marked:
            keys = {"Ctrl+Y": "copy", "Ctrl+G": "code", "F4": "edit", "Ctrl+R": "again", "Esc": "back"}
        elif self._editing:
            state, keys = ["Editing; the old version is kept", *state], writing | {"Esc": "cancel"}
        elif self._attachments:
            keys = writing | {"/detach": "remove", "F1": "help"}
        self.editor.border_title, self.editor.border_subtitle = Content("  ".join(state)), hints(keys)

    def _hide_plan(self) -> None:
        if not self.attempt:
            self.query_one(LoadPanel).display = False

    async def switch_to(self, conversation: ChatSession) -> None:
        self._waiting = None
        await self.settle()
        self._end_edit()
        self.conversation = conversation
        self._hide_plan()
        self.show()

    async def settle(self) -> None:
        """Stops any reply, and waits until it is saved."""
        if self._replying:
            self._stopping.set()
            await asyncio.shield(self._replying)

    async def send_waiting(self) -> None:
        waiting, self._waiting = self._waiting, None
        if waiting == self.editor.text and self._models.service:
            await self.on_editor_submitted()
        self.show()

    async def on_editor_submitted(self) -> None:
        text = self.editor.text
        try:
            action = None if text == self._refused else commands.typed_action(self._menu.chosen or text)
        except BadRequest as error:
            self._refused = text
            self.notify(str(error), severity="warning")
            return
        if action:
            self.editor.clear()
            await self.run_action(action)
        elif not (text.strip() or self._attachments):
            return
        elif self._replying or self._models.service is None:
            self._waiting = text
            self._show_state()
            if not (self._replying or self.attempt):
                await self.app.run_action("pick_model")
        else:
            question = self.conversation.question(slashes.unescaped(text), self._attachments, self._editing)
            self._reply_to(question, typed=text)

    async def on_option_list_option_selected(self) -> None:
        await self.on_editor_submitted()

    def on_text_area_changed(self) -> None:
        text, before = self.editor.text, (self._waiting, self._menu.chosen)
        self._waiting = text if self._waiting == text else None
        if self._refused not in (None, text):
            self._refused = None
            self.app.clear_notifications()  # Enter no longer does what the warning says
        self._menu.offer(text)
        if before != (self._waiting, self._menu.chosen):
            self._show_state()

    def _reply_to(self, question: Message, *, typed: str | None = None) -> None:
        if (service := self._models.service) is None:
            raise BadRequest("No model is loaded.", "Ctrl+L chooses one.")
        self._stopping.clear()
        self._is_sending = typed is not None
        self._replying = asyncio.create_task(self._converse(service, question, typed))
        self.run_worker(asyncio.shield(self._replying))  # so that Textual reports an unexpected exception
        self._show_state()

    async def _converse(self, service: "ChatService", question: Message, typed: str | None) -> None:
        conversation = self.conversation
        try:
            turn = await background.run(
                lambda: conversation.begin(service, conversation.prompt(service, question))
            )
            if typed is not None and self._is_up:  # only now that it is saved
                self._waiting, rest = None, self.editor.text.removeprefix(typed)
                self._attachments = []
                self.editor.put(rest)
                self._end_edit()
            self._is_sending = False
            await self._stream(service, turn)
            if conversation.ignored_thinking_off(turn.reply):
                self.notify(thinking.STILL_THINKS, severity="warning")
        except ContextExceeded:
            fit = f"That does not fit in the context of {service.plan.max_model_len:,} tokens, even alone."
            self.notify(f"{fit} Shorten it, or choose a longer context with Ctrl+L.", severity="error")
        except Error as error:
            self.notify(str(error), severity="error")
        finally:
            self._replying = self._live = None
            self._is_sending = False
        if self._stopping.is_set():
            self._waiting = None
        await self.send_waiting()

    async def _stream(self, service: "ChatService", turn: ReplyRecorder) -> None:
        self._live = turn.reply
        if self._is_up:
            self._hide_plan()
            self.show()
            self.transcript.follow()
        await stream(service, turn, self._stopping, self._draw_frame)

    def _draw_frame(self, number: int) -> None:
        if self.is_active and self.app.is_running:  # behind a dialog, a frame would repaint everything
            self.transcript.redraw()
            if number % _FRAMES_A_STATUS == 0:
                self._show_status()

    def _entry(self) -> Entry:
        """The entry that commands act on: the marked one, or else the last."""
        if not self.transcript.entries:
            raise BadRequest("Nothing has been said yet.")
        return self.transcript.marked or self.transcript.entries[-1]

    def _question(self) -> Message:
        message = self._entry().message
        return message if message.role == "user" else self.conversation.record.messages[str(message.parent)]

    def action_stop(self) -> None:
        if self._menu.chosen:
            self._menu.offer("")
        elif self._replying:
            self._stopping.set()
        elif self._waiting is not None:
            self._waiting = None
        elif self.attempt:
            self.attempt.cancel()
        elif self._editing and not self.transcript.marked:
            self._end_edit()
        else:
            self.clear_selection()
            self._hide_plan()
            self.transcript.follow()
        self._show_state()

    def action_interrupt(self) -> None:
        if text := self.get_selected_text() or self.editor.selected_text:
            self._copy(text, "the selection")
            self.clear_selection()
        elif (self._replying or self.attempt or self._editing) and not self._menu.chosen:
            self.action_stop()
        elif self.editor.text:
            self.editor.clear()
        elif self._attachments:
            self.action_detach()
        else:
            self.notify("Ctrl+Q or Ctrl+D leaves.")

    async def action_regenerate(self) -> None:
        await self.settle()
        self._reply_to(self._question())

    async def on_editor_edit_wanted(self) -> None:
        if self.transcript.entries and not self._replying:
            await self.action_edit()

    async def action_edit(self) -> None:
        await self.settle()
        question = self._question()
        if not self._editing:
            self._draft = (self.editor.text, self._attachments)
        self._editing, self._attachments = question, [*question.attachments]
        self.editor.put(slashes.escaped(printable(question.text)))
        self.transcript.marked = None
        self.show()

    def _end_edit(self) -> None:
        if self._editing:
            self._editing, (text, self._attachments) = None, self._draft
            self.editor.put(text)

    async def action_next_version(self) -> None:
        marked = self.transcript.marked
        await self._next_version(marked.message if marked else self.conversation.last_with_versions())

    async def on_transcript_version_wanted(self, event: Transcript.VersionWanted) -> None:
        await self._next_version(event.message)

    async def _next_version(self, message: Message) -> None:
        await self.settle()
        was_marked, version = self.transcript.marked, self.conversation.show_next_version(message)
        self.show()
        place = self.conversation.record.branch().index(version)
        self.transcript.mark(place) if was_marked else self.transcript.reveal(place)
        await background.run(self.conversation.save)

    def action_attach(self, path: str = "") -> None:
        dialog = Ask(
            "Attach a picture or a text file",
            self._read_attachment,
            path,
            hint="Tab completes a path.",
            is_path=True,
        )
        self.app.push_screen(dialog, self._add_attachment)

    async def attach_if_dropped(self, pasted: str) -> bool:
        """False if the paste is to be text, as is the path of a picture that cannot be sent."""
        if not (self.editor.is_between_words and is_dropped_picture(pasted)):
            return False
        try:
            self._add_attachment(await background.run(partial(self._read_attachment, pasted)))
        except BadRequest as error:
            self.notify(str(error), title="Pasted as text", severity="warning")
            return False
        return True

    def _read_attachment(self, path: str) -> Attached:
        attachment = read_attachment(path, partial(self.notify, severity="warning"))
        if service := self._models.service:
            check_sees(service, [attachment])
        return attachment

    def _add_attachment(self, attachment: Attached | None) -> None:
        self._attachments += [attachment] if attachment else []
        self._show_state()

    def action_detach(self) -> None:
        self._attachments = []
        self._show_state()

    def _copy(self, text: str, what: str) -> None:
        self.app.copy_to_clipboard(text)
        self.notify(f"Copied {what}.", timeout=2)

    def action_copy_message(self) -> None:
        self._copy(self._entry().message.text, "the message")

    def action_copy_code(self) -> None:
        def copy(at: int | None) -> None:
            if at is not None:
                self._copy(blocks[at], "the code")

        if not (blocks := self.transcript.code_blocks(self._entry())):
            raise BadRequest("That message has no code block.", "Ctrl+Up chooses an earlier one.")
        labels = [f"{counted(block.count(chr(10)) + 1, 'line')}: {block}" for block in blocks]
        self.app.push_screen(Choose("Copy which code block?", labels), copy) if blocks[1:] else copy(0)

    def on_transcript_code_chosen(self, event: Transcript.CodeChosen) -> None:
        self._copy(event.code, "the code")

    def action_reasoning(self) -> None:
        entries = [self.transcript.marked] if self.transcript.marked else self.transcript.entries
        if not (thinking := [entry for entry in entries if entry.message.reasoning]):
            raise BadRequest("There is no reasoning here.")
        thinking[-1].shows_reasoning = not thinking[-1].shows_reasoning
        self.transcript.redraw()

    def action_page(self, step: int) -> None:
        self._hide_plan()
        self.transcript.scroll_pages(step)

    def action_to_start(self) -> None:
        self.transcript.reveal(0)

    def action_to_end(self) -> None:
        self.transcript.follow()
        self._show_state()

    def action_mark(self, step: int) -> None:
        self.transcript.move_mark(step)
        self._show_state()
