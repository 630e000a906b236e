"""`llm chat --plain`: a conversation line by line, with its slash commands."""

import sys
from collections.abc import Callable, Sequence
from contextlib import closing

from ...engine.errors import BadRequest, Error
from ...engine.events import Delta
from ...engine.service.remote import ChatService
from ...tui import slashes, thinking
from ...tui.conversation import ChatSession, check_sees
from ...tui.history.attachments import read_attachment
from ...tui.history.database import HistoryError
from ...tui.history.files import export, export_name
from ...tui.history.records import Attached, Message, Record
from ...tui.history.store import History, Summary
from ...tui.text import ago, counted, one_line
from ..terminal import LABELS, ReplyWriter, complain, console, note, warn
from . import reading

_MOST_LISTED = 20
_MOST_RECALLED = 4
_LEAVING = ("exit", "quit", "bye")
_HELP = """\
/clear              start a new conversation
/retry              answer the last message again
/version            show the other version of an edited or retried message
/attach FILE        send a picture or a text file with the next message
/detach             remove the attachments
/list [all]         list saved conversations
/search WORDS       list those that hold all the words
/resume N           go on with one of them
/rename TITLE       rename this conversation
/delete N           delete one of them
/export [N] [FILE]  write one as Markdown, or as JSON if FILE ends in .json
/think [on|off]     turn a reasoning model's thinking off or on
//TEXT              send /TEXT as a message
/help               show this
/exit               leave (or Ctrl-D)
Tab                 complete a command
Ctrl-C              stop a reply and keep the conversation
Alt-Enter           break the line; a paste is one message"""


def report_unsaved(error: HistoryError) -> None:
    note(LABELS["warning"], f"This conversation is not being saved. {error}")


def answer(service: ChatService, conversation: ChatSession, question: Message) -> None:
    """Prints the reply as it comes. What was printed is kept, even if this is interrupted."""
    prompt = conversation.prompt(service, question)
    if dropped := prompt.dropped_turns:
        warn(f"The context is full: the model no longer sees the oldest {counted(dropped, 'turn')}.")
    turn, ending = conversation.begin(service, prompt), "stopped"
    try:
        with closing(_Printer()) as printer, closing(service.stream(turn.request)) as deltas:
            for delta in deltas:
                turn.add(delta)
                printer.show(delta)
    except Error:
        ending = "failed"
        raise
    finally:
        turn.end(ending)
        turn.wait_until_saved()
    if turn.reply.remark:
        warn(turn.reply.remark)
    if conversation.ignored_thinking_off(turn.reply):
        warn(thinking.STILL_THINKS)


def _announce(attachment: Attached) -> None:
    note((f"{attachment.name} goes with your next message.", "dim"))


class _Printer:
    """The answer goes to stdout, and reasoning to stderr."""

    def __init__(self) -> None:
        self._answer = ReplyWriter(sys.stdout)
        self._reasoning: ReplyWriter | None = None

    def show(self, delta: Delta) -> None:
        if delta.reasoning and sys.stderr:
            self._reasoning = self._reasoning or ReplyWriter(sys.stderr, dim=True)
            self._reasoning.write(delta.reasoning)
        if delta.text:
            self._end_reasoning()
            self._answer.write(delta.text)

    def close(self) -> None:
        self._end_reasoning()
        self._answer.close()

    def _end_reasoning(self) -> None:
        if self._reasoning:
            self._reasoning.close()
            self._reasoning = None


class Dialogue:
    def __init__(
        self,
        service: ChatService,
        conversation: ChatSession,
        history: History,
        attachments: Sequence[Attached],
    ) -> None:
        self._service, self._conversation, self._history = service, conversation, history
        self._attachments = [*attachments]
        self._bare: dict[str, Callable[[], None]] = {
            **dict.fromkeys(("help", "?", ""), lambda: note(_HELP)),
            **dict.fromkeys(("clear", "new"), self._clear),
            "retry": lambda: self._ask(self._conversation.last_question()),
            "version": self._version,
            "detach": self._detach,
        }
        self._with_argument: dict[str, Callable[[str], None]] = {
            "attach": self._attach,
            "list": lambda argument: self._list("", argument.lower() == "all"),
            "search": lambda words: self._list(words, True),
            "resume": self._resume,
            "rename": self._rename,
            "delete": self._delete,
            "export": self._export,
            "think": self._think,
        }
        self._commands = [f"/{name}" for name in (*self._bare, *self._with_argument, *_LEAVING) if name]

    def run(self) -> None:
        self._conversation.check_history()
        if self._conversation.record.messages:
            self._recall()
        for attachment in self._attachments:
            _announce(attachment)
        if reading.is_interactive():
            note(("Type a message, or /help.", "dim"))
        lines = reading.typed_messages(self._commands) if reading.is_interactive() else reading.piped_lines()
        for line in lines:
            if line.strip().lower() in (f"/{name}" for name in _LEAVING):
                break
            try:
                self._take(line)
            except (BadRequest, HistoryError) as error:
                complain(error)
        self._conversation.save_what_failed()

    def _take(self, line: str) -> None:
        known = ["/", *self._commands]
        if command := slashes.as_command(line, known):
            name, argument = command[0][1:], command[1]
            as_text = f"To send this as text, begin it with /{command[0]}."
            if name in self._with_argument:
                self._with_argument[name](argument)
            elif command[0] not in known:
                raise slashes.unknown(command[0], known, f"/help lists the commands. {as_text}")
            elif argument:
                raise BadRequest(f"/{name} takes no text.", f"Type it alone. {as_text}")
            else:
                self._bare[name]()
        elif line.strip():
            attachments, self._attachments = self._attachments, []
            try:
                self._ask(self._conversation.question(slashes.unescaped(line), attachments))
            except BadRequest:
                if attachments:  # if they stayed attached, every later message would be refused too
                    warn(f"Not sent, and no longer attached: {', '.join(each.name for each in attachments)}.")
                raise

    def _ask(self, question: Message) -> None:
        try:
            answer(self._service, self._conversation, question)
        except KeyboardInterrupt:
            note(("Stopped.", "dim"))
        if reading.is_interactive():
            note()

    def _clear(self) -> None:
        self._conversation, self._attachments = self._conversation.fresh(), []
        note(("Started a new conversation.", "dim"))

    def _think(self, typed: str) -> None:
        record = self._conversation.record
        record.thinking = thinking.switched(typed, record.thinking)
        self._conversation.save()
        note((thinking.described(record.thinking, self._service), "dim"))

    def _version(self) -> None:
        self._conversation.show_next_version(self._conversation.last_with_versions())
        self._conversation.save()
        self._recall()

    def _attach(self, path: str) -> None:
        if not path:
            raise BadRequest("/attach needs a file.", "Give its path, as in /attach notes.txt.")
        attachment = read_attachment(path, warn)
        check_sees(self._service, [attachment])
        self._attachments.append(attachment)
        _announce(attachment)

    def _detach(self) -> None:
        self._attachments = []
        note(("Nothing goes with your next message.", "dim"))

    def _list(self, words: str, whole: bool) -> None:
        found = self._history.search(words)
        for summary in reversed(shown := found if whole else found[:_MOST_LISTED]):
            mark = "*" if summary.id == self._conversation.record.id else " "
            facts = f"  {counted(summary.messages, 'message')}, {ago(summary.updated)}"
            number, width = f"{mark}{summary.number:>4}  ", console(stderr=True).width
            title = one_line(summary.title, max(20, width - len(number + facts)))
            note((number, "bold"), title, (facts, "dim"))
            if summary.excerpt:
                note((f"       {one_line(summary.excerpt, 70)}", "dim"))
        if len(shown) < len(found):
            note((f"/list all shows {len(found) - len(shown):,} more.", "dim"))
        if not found:
            note("No saved conversation holds that." if words else "No conversation has been saved.")

    def _numbered(self, typed: str) -> Summary:
        for summary in self._history.search():
            if str(summary.number) == typed.lstrip("#"):
                return summary
        cause = f"There is no conversation {typed}." if typed else "Which conversation?"
        raise BadRequest(cause, "Give a number from /list.")

    def _resume(self, number: str) -> None:
        record = self._history.load(self._numbered(number).id)
        self._conversation = ChatSession(record, self._history, report_unsaved)
        self._recall()

    def _recall(self) -> None:
        branch = (record := self._conversation.record).branch()
        facts = f"  {counted(len(branch), 'message')}, with {one_line(record.model)}"
        note((one_line(record.title), "bold"), (facts, "dim"))
        for message in branch[-_MOST_RECALLED:]:
            said = " ".join((*(f"[{each.name}]" for each in message.attachments), message.text.strip()))
            note((">>> " * (message.role == "user"), "bold"), (said, "dim"))

    def _rename(self, title: str) -> None:
        self._conversation.rename(title)
        note((f"Renamed to {self._conversation.record.title}.", "dim"))

    def _delete(self, number: str) -> None:
        summary = self._numbered(number)
        self._history.delete(summary.id)
        note((f"Deleted {one_line(summary.title)}.", "dim"))
        if summary.id == self._conversation.record.id:
            self._clear()

    def _export(self, argument: str) -> None:
        record: Record = self._conversation.record
        if (words := argument.partition(" "))[0].isdecimal():
            record, argument = self._history.load(self._numbered(words[0]).id), words[2].strip()
        note((f"Wrote {export(record, export_name(record, argument))}.", "dim"))
