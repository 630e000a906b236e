"""The history's SQLite schema, and how the file is opened safely. See docs/reference/files.md."""

import contextlib
import os
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path

from ...engine.errors import Error

APPLICATION_ID = int.from_bytes(b"snug")
VERSION = 2

_BUSY_SECONDS = 5
_SCHEMA = (
    """CREATE TABLE conversations (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL UNIQUE,
    title TEXT NOT NULL,
    created REAL NOT NULL,
    updated REAL NOT NULL,
    model TEXT NOT NULL,
    system TEXT,
    sampling TEXT NOT NULL,
    head TEXT
)""",
    """CREATE TABLE messages (
    number INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    conversation TEXT NOT NULL REFERENCES conversations (id) ON DELETE CASCADE,
    parent TEXT,
    role TEXT NOT NULL,
    created REAL NOT NULL,
    text TEXT NOT NULL,
    reasoning TEXT NOT NULL,
    ending TEXT,
    model TEXT,
    first_seen TEXT,
    details TEXT NOT NULL
)""",
    "CREATE INDEX messages_by_conversation ON messages (conversation)",
    """CREATE TABLE attachments (
    message TEXT NOT NULL REFERENCES messages (id) ON DELETE CASCADE,
    position INTEGER NOT NULL,
    name TEXT NOT NULL,
    media_type TEXT NOT NULL,
    content BLOB NOT NULL,
    PRIMARY KEY (message, position)
)""",
    f"PRAGMA application_id = {APPLICATION_ID}",
    "PRAGMA user_version = 1",
)
# Version 2. An attachment that is a picture holds only a digest, and the picture goes with the last of them.
_PICTURES_SCHEMA = (
    "CREATE TABLE pictures (digest BLOB NOT NULL PRIMARY KEY, content BLOB NOT NULL)",
    "CREATE INDEX attachments_by_picture ON attachments (content) WHERE media_type != 'text/plain'",
    """CREATE TRIGGER unused_pictures AFTER DELETE ON attachments WHEN old.media_type != 'text/plain' BEGIN
    DELETE FROM pictures WHERE digest = old.content AND NOT EXISTS
        (SELECT 1 FROM attachments WHERE media_type != 'text/plain' AND content = old.content);
END""",
    "PRAGMA user_version = 2",
)


class HistoryError(Error):
    code = "history"


class Unusable(HistoryError):
    """The file must not be written to again."""


def damaged(path: Path, cause: object) -> Unusable:
    return Unusable(
        f"The history in {path} is damaged ({cause}), and is left as it is.",
        "To start a new one, move it away with any -wal file beside it. sqlite3's .recover may rescue it.",
    )


@contextlib.contextmanager
def explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, OSError) as error:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR):
            raise damaged(path, error) from None
        fix = "Check the disk's free space and the folder's permissions, or set SNUGLLM_HOME."
        if code == sqlite3.SQLITE_BUSY:
            fix = "Close the program that holds it."
        cause = getattr(error, "strerror", None) or error
        raise HistoryError(f"The history in {path} cannot be used ({cause}).", fix) from None


def _connect(path: Path, mode: str) -> sqlite3.Connection:
    uri = f"{path.absolute().as_uri()}?{mode}"
    connection = sqlite3.connect(uri, _BUSY_SECONDS, isolation_level=None, check_same_thread=False, uri=True)
    connection.row_factory = sqlite3.Row
    connection.text_factory = lambda text: text.decode(errors="replace")  # a bad byte costs one character
    return connection


def has_tables(connection: sqlite3.Connection, path: Path) -> bool:
    """False for an empty database. Raises if it is another program's, or from a newer snugllm."""
    application, version, tables = connection.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if not (application or version or tables):
        return False
    if application != APPLICATION_ID:
        raise Unusable(f"{path} is another program's database, and is left as it is.", "Move it away.")
    if version > VERSION:
        raise Unusable(
            f"The history in {path} is from a newer snugllm (format {version}), and is left as it is.",
            "Upgrade snugllm, or set SNUGLLM_HOME to another folder.",
        )
    return True


@contextlib.contextmanager
def reading(path: Path) -> Iterator[sqlite3.Connection | None]:
    """A read-only snapshot, or None if nothing has been saved. It changes and creates no file."""
    if not path.exists():
        yield None
        return
    # With no WAL or journal, nobody has the file open, and even mode=ro would create a WAL.
    in_use = any(Path(f"{path.resolve()}-{log}").exists() for log in ("wal", "journal"))
    written = path.stat().st_mtime_ns
    try:
        with contextlib.closing(_connect(path, "mode=ro" if in_use else "immutable=1")) as connection:
            connection.execute("BEGIN")
            yield connection if has_tables(connection, path) else None
    except (sqlite3.Error, Unusable):
        if in_use or path.stat().st_mtime_ns == written:
            raise
        # An immutable connection takes no lock, so a concurrent write can look like corruption.
        message = "Another chat changed the history while it was being read."
        raise HistoryError(message, "Try again.") from None


def check(path: Path) -> None:
    with reading(path) as connection:
        if connection and (verdict := connection.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
            raise damaged(path, verdict.splitlines()[-1])


def open_for_writing(path: Path) -> sqlite3.Connection:
    if not path.exists():
        _create(path)
    elif path.stat().st_mode & 0o077:  # SQLite gives its -wal and -shm files the same mode
        path.chmod(path.stat().st_mode & 0o700)
    connection = _connect(path, "mode=rw")
    try:
        _enable_wal(connection)
        # With WAL and NORMAL, a commit survives a killed process without waiting for fsync.
        for pragma in ("synchronous = NORMAL", "foreign_keys = ON", "secure_delete = ON"):
            connection.execute(f"PRAGMA {pragma}")
        with connection:
            connection.execute("BEGIN IMMEDIATE")
            for statement in () if has_tables(connection, path) else _SCHEMA:
                connection.execute(statement)
    except BaseException:
        connection.close()
        raise
    return connection


def allow_pictures(connection: sqlite3.Connection) -> None:
    """Inside the transaction that saves one. Until then a file stays in version 1, for older programs."""
    if connection.execute("PRAGMA user_version").fetchone()[0] < 2:
        for statement in _PICTURES_SCHEMA:
            connection.execute(statement)


def _create(path: Path) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))


def _enable_wal(connection: sqlite3.Connection) -> None:
    """Turns on WAL, with retries: if two chats create the file at once, SQLite refuses one at once."""
    deadline = time.monotonic() + _BUSY_SECONDS
    if not connection.execute("PRAGMA page_count").fetchone()[0]:
        # A kill must not leave a rollback journal, which a read-only connection could not get past.
        connection.execute("PRAGMA journal_mode = OFF")
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.02)
