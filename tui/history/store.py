"""Saves, loads and searches conversations. It is thread-safe, and other chats may share the file."""

import hashlib
import json
import sqlite3
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ...engine.home import data_folder
from ...engine.sampling import Sampling
from ..text import one_line
from . import database
from .database import HistoryError, Unusable
from .records import SAMPLING_FIELDS, Attached, AttachedPicture, Attachment, Message, Record

_MESSAGE_FIELDS = ("id", "parent", "role", "created", "text", "reasoning", "ending", "model", "first_seen")
_SAVE_MESSAGE = f"""
    INSERT INTO messages (conversation, details, {", ".join(_MESSAGE_FIELDS)})
    VALUES (?, ?{", ?" * len(_MESSAGE_FIELDS)})
    ON CONFLICT (id) DO UPDATE SET
        text = excluded.text, reasoning = excluded.reasoning, ending = excluded.ending,
        details = excluded.details"""
# The title stays: another chat may have changed it.
_SAVE_CONVERSATION = """
    INSERT INTO conversations (id, title, created, updated, model, system, sampling, head)
    VALUES (?, ?, ?, ?, ?, ?, ?, ?)"""
_UPDATE_CONVERSATION = """
    UPDATE conversations SET updated = ?, model = ?, system = ?, sampling = ?, head = ? WHERE id = ?"""
_MESSAGE_IDS = "SELECT id FROM messages WHERE conversation = ?"
_LIST = """
    SELECT number, id, title, updated, model,
        (SELECT count(*) FROM messages WHERE conversation = conversations.id)
    FROM conversations ORDER BY updated DESC"""
_TEXTS = """
    SELECT text FROM messages WHERE conversation = :id UNION ALL
    SELECT name || CASE media_type WHEN 'text/plain' THEN ' ' || CAST(content AS TEXT) ELSE '' END
    FROM attachments JOIN messages ON message = id WHERE conversation = :id"""
_ATTACHMENTS = """
    SELECT message, name, media_type, CAST(content AS BLOB) FROM attachments JOIN messages ON message = id
    WHERE conversation = ? ORDER BY position"""


@dataclass(frozen=True)
class Summary:
    number: int  # never reused
    id: str
    title: str
    updated: float
    model: str
    messages: int
    excerpt: str = ""  # the text around a search match


class History:
    def __init__(self, path: Path | None = None, *, saves: bool = True) -> None:
        self.path, self.saves = path or data_folder() / "history.db", saves
        self._lock = threading.RLock()
        self._writer: sqlite3.Connection | None = None
        self._checked = False
        self._unusable: Unusable | None = None

    def check(self) -> None:
        """Raises if the file is damaged, newer or another program's."""
        with self._lock, self._guarded():
            if not self._checked:
                database.check(self.path)
                self._checked = True

    def close(self) -> None:
        with self._lock:
            if self._writer:
                self._writer.close()
                self._writer = None

    def search(self, query: str = "") -> list[Summary]:
        """The conversations that contain every word, ignoring case, newest first."""
        words, found = query.casefold().split(), []
        with self._reading() as connection:
            if connection is None:
                return []
            for row in connection.execute(_LIST).fetchall():
                texts = [text for (text,) in connection.execute(_TEXTS, {"id": row["id"]})] if words else []
                folded = "\n".join([row["title"], *texts]).casefold()
                if all(word in folded for word in words):
                    found.append(Summary(*row, excerpt=_excerpt(texts, words)))  # type: ignore[misc]
        return found

    def load(self, conversation: str) -> Record:
        with self._reading() as connection:
            query = "SELECT * FROM conversations WHERE id = ?"
            if not connection or not (row := connection.execute(query, [conversation]).fetchone()):
                raise HistoryError("That conversation has been deleted.")
            try:
                return _record(connection, row)
            except (ValueError, TypeError, AttributeError) as error:
                message = f"That conversation is damaged ({error})."
                raise HistoryError(message, "Others may be whole.") from None

    def latest(self) -> Record:
        if not (found := self.search()):
            raise HistoryError("There is no saved conversation to continue.", "Leave --continue out.")
        return self.load(found[0].id)

    def save(self, record: Record, changed: Collection[Message]) -> None:
        """Saves `changed` and any messages that the file lacks, as after another chat deleted them."""
        sampling = json.dumps(record.settings)
        state = (time.time(), record.model, record.system, sampling, record.head)
        with self._writing() as connection:
            if not connection.execute(_UPDATE_CONVERSATION, (*state, record.id)).rowcount:
                connection.execute(_SAVE_CONVERSATION, (record.id, record.title, record.created, *state))
            stored = {name for (name,) in connection.execute(_MESSAGE_IDS, [record.id])}
            for message in list(record.messages.values()):
                if message.id in stored and message not in changed:
                    continue
                values = (getattr(message, name) for name in _MESSAGE_FIELDS)
                connection.execute(_SAVE_MESSAGE, (record.id, json.dumps(message.details), *values))
                _save_attachments(connection, message)

    def rename(self, conversation: str, title: str) -> None:
        with self._writing() as connection:
            connection.execute("UPDATE conversations SET title = ? WHERE id = ?", (title, conversation))

    def delete(self, conversation: str) -> None:
        with self._lock, self._guarded():
            with self._writing() as connection:
                connection.execute("DELETE FROM conversations WHERE id = ?", [conversation])
            connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")  # or its text would remain in the WAL

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        if self._unusable:
            raise self._unusable
        try:
            with database.explained(self.path):
                yield
        except Unusable as error:
            self._unusable = error
            raise

    @contextmanager
    def _reading(self) -> Iterator[sqlite3.Connection | None]:
        self.check()
        with self._guarded(), database.reading(self.path) as connection:
            yield connection

    @contextmanager
    def _writing(self) -> Iterator[sqlite3.Connection]:
        if not self.saves:
            raise HistoryError("With --no-save the history is not changed.", "Start again without it.")
        self.check()
        with self._lock, self._guarded():
            connection = self._writer = self._writer or database.open_for_writing(self.path)
            with connection:
                connection.execute("BEGIN IMMEDIATE")
                database.has_tables(connection, self.path)  # a newer snugllm may have converted it by now
                yield connection


def _save_attachments(connection: sqlite3.Connection, message: Message) -> None:
    for position, attachment in enumerate(message.attachments):
        if isinstance(attachment, AttachedPicture):
            media_type, content = attachment.media_type, hashlib.sha256(attachment.content).digest()
            database.allow_pictures(connection)
            connection.execute("INSERT OR IGNORE INTO pictures VALUES (?, ?)", (content, attachment.content))
        else:
            media_type, content = "text/plain", attachment.text.encode()
        values = (message.id, position, attachment.name, media_type, content)
        connection.execute("INSERT OR IGNORE INTO attachments VALUES (?, ?, ?, ?, ?)", values)


def _attachments(connection: sqlite3.Connection, conversation: str) -> dict[str, list[Attached]]:
    """By message. Versions of a message share one copy of a picture."""

    @cache
    def picture(digest: bytes) -> bytes:
        if not (
            row := connection.execute("SELECT content FROM pictures WHERE digest = ?", [digest]).fetchone()
        ):
            raise ValueError("a picture is missing")
        return bytes(row[0])

    attached: dict[str, list[Attached]] = {}
    for message, name, media_type, content in connection.execute(_ATTACHMENTS, [conversation]):
        attached.setdefault(message, []).append(
            Attachment(name, content.decode(errors="replace"))
            if media_type == "text/plain"
            else AttachedPicture(name, media_type, picture(content))
        )
    return attached


def _record(connection: sqlite3.Connection, row: sqlite3.Row) -> Record:
    attached = _attachments(connection, row["id"])
    values = json.loads(row["sampling"])
    record = Record(
        **{name: row[name] for name in ("id", "title", "created", "model", "system", "head")},
        sampling=Sampling(**{name: values.get(name) for name in SAMPLING_FIELDS}),
        thinking=thinking if isinstance(thinking := values.get("thinking"), bool) else None,
    )
    query = "SELECT * FROM messages WHERE conversation = ? ORDER BY number"
    for stored in connection.execute(query, [record.id]):
        if stored["parent"] is not None and stored["parent"] not in record.messages:
            raise ValueError("a message follows one that is missing")
        record.messages[stored["id"]] = Message(
            **{name: stored[name] for name in _MESSAGE_FIELDS},
            details=dict(json.loads(stored["details"])),
            attachments=tuple(attached.get(stored["id"], ())),
        )
    if record.head not in record.messages:
        record.head = next(reversed(record.messages), None)
    return record


def _excerpt(texts: list[str], words: list[str]) -> str:
    for text in texts:
        if (at := text.casefold().find(words[0])) >= 0:
            return "…" * (at > 20) + one_line(text[max(0, at - 20) : at + 200], 160)
    return ""
