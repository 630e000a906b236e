"""The open conversation: fits its messages into the context, and saves them as they change."""

import threading
import time
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

from ..engine.errors import BadRequest, ContextExceeded, TooManyPictures
from ..engine.events import Delta
from ..engine.sampling import Sampling, with_defaults
from ..engine.server_notes import lasting_name
from ..engine.text.chat.request import Chat
from .history.attachments import with_attachments
from .history.database import HistoryError
from .history.records import Attached, AttachedPicture, Message, Record, sampling_values
from .history.store import History
from .text import one_line, printable
from .thinking import with_thinking

if TYPE_CHECKING:
    from ..engine.service.frontend import Frontend, Request
    from ..engine.service.remote import ChatService

_RESERVED_REPLY_TOKENS = 512
_SECONDS_BETWEEN_SAVES = 0.5
_UNSEEN_PICTURE = "[The picture {}, which this model cannot see.]"
# For a model with no default temperature. At the API's default of 1, small models ramble.
_FALLBACK_SAMPLING = Sampling(temperature=0.6, top_p=0.9)


def sampling_for(frontend: "Frontend", asked: Sampling) -> Sampling:
    sampling = with_defaults(asked, frontend.generation.defaults)
    return with_defaults(sampling, _FALLBACK_SAMPLING) if sampling.temperature is None else sampling


def check_sees(frontend: "Frontend", attachments: Sequence[Attached]) -> None:
    has_picture = any(isinstance(each, AttachedPicture) for each in attachments)
    if has_picture and isinstance(refusal := frontend.sight, BadRequest):
        raise refusal


@dataclass(frozen=True)
class FittedPrompt:
    """A question with as much of the conversation as fits in the context."""

    question: Message
    request: "Request"
    first_seen: Message
    dropped_turns: int  # turns that this question pushed out of the context


class ChatSession:
    """With no `history`, nothing is saved. `on_save_error` is called once, on any thread, if saving fails."""

    def __init__(
        self, record: Record, history: History | None, on_save_error: Callable[[HistoryError], object]
    ) -> None:
        self.record, self._on_save_error = record, on_save_error
        self._history = history if history and history.saves else None
        self._unsaved: dict[Message, None] = {}
        self._saving = threading.Lock()
        self._failing = self._has_told_of_thinking = False

    @property
    def is_saved(self) -> bool:
        return self._history is not None and not self._failing

    def fresh(self) -> "ChatSession":
        """An empty session with the same system prompt, sampling and thinking."""
        record = Record(
            system=self.record.system, sampling=self.record.sampling, thinking=self.record.thinking
        )
        return ChatSession(record, self._history, self._on_save_error)

    def last_question(self) -> Message:
        if not (asked := [message for message in self.record.branch() if message.role == "user"]):
            raise BadRequest("Nothing has been said yet.")
        return asked[-1]

    def question(
        self, text: str, attachments: Sequence[Attached] = (), instead_of: Message | None = None
    ) -> Message:
        parent = instead_of.parent if instead_of else self.record.head
        return Message(role="user", text=text, attachments=tuple(attachments), parent=parent)

    def prompt(self, frontend: "Frontend", question: Message) -> FittedPrompt:
        """Has no side effects. A full context is halved, so that later turns hit the prefix cache."""
        check_sees(frontend, question.attachments)
        record, context = self.record, frontend.plan.max_model_len
        sampling = sampling_for(frontend, record.sampling)
        messages = [*Record(messages=record.messages, head=question.parent).branch(), question]
        # Messages that were dropped stay dropped, unless the context has grown since.
        if len(messages) > 1 and messages[-2].details.get("context_tokens", 0) >= context:
            messages = messages[unseen_count(messages) :]
        starts = [at for at, message in enumerate(messages) if message.role == "user"]
        model = printable(lasting_name(frontend.plan.model))
        has_thought = any(each.model == model and each.reasoning.strip() for each in record.messages.values())

        @cache
        def request(dropped: int) -> "Request":
            chat = _chat(
                record.system, messages[starts[dropped] :], sees=not isinstance(frontend.sight, BadRequest)
            )
            chat = with_thinking(frontend, chat, record.thinking, has_thought=has_thought)
            return frontend.chat_request(chat, sampling)

        def within(dropped: int, tokens: int) -> bool:
            try:
                return len(request(dropped).prompt) <= tokens
            except (ContextExceeded, TooManyPictures):
                return False

        dropped = 0
        if not within(0, context - min(sampling.max_tokens or _RESERVED_REPLY_TOKENS, context // 4)):
            request(earlier := len(starts) - 1)  # a question that cannot fit alone is refused
            dropped = bisect_left(range(earlier), True, key=lambda count: within(count, context // 2))
        return FittedPrompt(question, request(dropped), messages[starts[dropped]], dropped)

    def begin(self, service: "ChatService", prompt: FittedPrompt) -> "ReplyRecorder":
        """Adds the question and an empty reply, and saves both before generation starts."""
        record, question, request = self.record, prompt.question, prompt.request
        model = printable(lasting_name(service.plan.model))
        reply = Message(role="assistant", parent=question.id, model=model, first_seen=prompt.first_seen.id)
        reply.details = {
            "system": record.system,
            "sampling": sampling_values(request.sampling),
            "context_tokens": service.plan.max_model_len,
            "prompt_tokens": len(request.prompt),
            "reply_tokens": 0,
        }
        added = [message for message in (question, reply) if message.id not in record.messages]
        record.messages |= {message.id: message for message in added}
        record.head, record.model = reply.id, model
        record.title = (
            record.title or one_line(question.text, 60) or one_line(with_attachments(question, "{}"), 60)
        )
        self.save(*added)
        return ReplyRecorder(self, request, reply)

    def ignored_thinking_off(self, reply: Message) -> bool:
        """True for the first reply that has reasoning although thinking is off."""
        if self._has_told_of_thinking or self.record.thinking is not False or not reply.reasoning.strip():
            return False
        self._has_told_of_thinking = True
        return True

    def show_next_version(self, message: Message) -> Message:
        """Switches to the message's next version, and to the newest end of that version's branch."""
        children = self.record.children()
        versions = children[message.parent]
        version = end = versions[(versions.index(message) + 1) % len(versions)]
        while end.id in children:
            end = children[end.id][-1]
        self.record.head = end.id
        return version

    def last_with_versions(self) -> Message:
        children = self.record.children()
        if not (found := [message for message in self.record.branch() if len(children[message.parent]) > 1]):
            raise BadRequest("No message here has another version.", "Editing and regenerating make them.")
        return found[-1]

    def rename(self, title: str) -> None:
        if not (title := one_line(title)):
            raise BadRequest("The title is empty.", "Give a few words.")
        if self._history and self.record.messages:
            self._history.rename(self.record.id, title)
        self.record.title = title

    def save(self, *changed: Message) -> None:
        """What cannot be saved now is tried again with the next change."""
        if not (self._history and self.record.messages):
            return
        with self._saving:
            self._unsaved |= dict.fromkeys(changed)
            try:
                self._history.save(self.record, self._unsaved)
            except HistoryError as error:
                self._fail(error)
            else:
                self._unsaved, self._failing = {}, False

    def save_what_failed(self) -> None:
        """Retries a failed save when the chat ends."""
        if self._failing:
            self.save()

    def check_history(self) -> None:
        """Reports a damaged history file before the first message is sent."""
        try:
            if self._history:
                self._history.check()
        except HistoryError as error:
            self._fail(error)

    def _fail(self, error: HistoryError) -> None:
        was_failing, self._failing = self._failing, True
        if not was_failing:
            self._on_save_error(error)


class ReplyRecorder:
    """A reply being written. A thread saves it, so that neither a slow disk nor a slow model delays that."""

    def __init__(self, conversation: ChatSession, request: "Request", reply: Message) -> None:
        self.request, self.reply, self._conversation = request, reply, conversation
        self._began = self._first_token_at = time.perf_counter()
        self._ended = threading.Event()
        self._saver = threading.Thread(target=self._keep_saved, name="snugllm-history", daemon=True)
        self._saver.start()

    def add(self, delta: Delta) -> None:
        reply, now = self.reply, time.perf_counter()
        reply.text += delta.text
        reply.reasoning += delta.reasoning
        tokens = reply.details["reply_tokens"] + len(delta.token_ids)
        figures: dict[str, float] = {"reply_tokens": tokens}
        if "first_token_seconds" not in reply.details:
            self._first_token_at = now
            figures |= {"first_token_seconds": now - self._began, "cached_tokens": delta.cached_tokens}
        elif now > self._first_token_at:
            figures["tokens_per_second"] = (tokens - 1) / (now - self._first_token_at)
        reply.details = reply.details | figures  # a new dict, as the saving thread may be reading the old
        if delta.finish_reason == "length":
            limited = self.request.max_tokens == self.request.sampling.max_tokens
            reply.ending = "max_tokens" if limited else "context"
        elif delta.finish_reason:
            reply.ending = "done"

    def end(self, otherwise: str) -> None:
        """`otherwise` is recorded as the ending if the reply has not finished."""
        self.reply.ending = self.reply.ending or otherwise
        self._ended.set()

    def wait_until_saved(self) -> None:
        self._saver.join()

    def _keep_saved(self) -> None:
        saved_tokens = 0
        while not self._ended.wait(_SECONDS_BETWEEN_SAVES):
            if saved_tokens != (saved_tokens := self.reply.details["reply_tokens"]):
                self._conversation.save(self.reply)
        self._conversation.save(self.reply)


def unseen_count(branch: Sequence[Message]) -> int:
    """How many of the branch's first messages were outside the context for its last reply."""
    first = next((message.first_seen for message in reversed(branch) if message.first_seen), None)
    return next((at for at, message in enumerate(branch) if message.id == first), 0)


def _chat(system: str | None, messages: Sequence[Message], *, sees: bool) -> Chat:
    """Leaves out empty replies and merges neighbours, because chat templates need roles to alternate."""
    turns: list[dict[str, Any]] = [] if system is None else [{"role": "system", "content": system}]
    for message in messages:
        text = with_attachments(message, "" if sees else _UNSEEN_PICTURE)
        pictures = [{"type": "image", "image": each.content} for each in message.pictures if sees]
        content = [*pictures, text] if pictures else text
        if turns and turns[-1]["role"] == message.role:
            turns[-1]["content"] = _joined(turns[-1]["content"], content)
        elif content or message.role == "user":
            thought = {"reasoning_content": message.reasoning} if message.reasoning else {}
            turns.append({"role": message.role, "content": content, **thought})
    return Chat(turns)


def _joined(first: str | list[Any], second: str | list[Any]) -> str | list[Any]:
    """Each is a text, or a list of parts that ends with one."""
    *parts, text = [first] if isinstance(first, str) else first
    parts += [f"{text}\n\n{second}"] if isinstance(second, str) else [f"{text}\n\n", *second]
    return parts if parts[1:] else str(parts[0])
