"""Pictures in the history, and the step from version 1 that the first of them takes."""

import base64
import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from snugllm import Error
from snugllm.tui.history import database
from snugllm.tui.history.files import export
from snugllm.tui.history.records import AttachedPicture, Attachment, Message, Record
from snugllm.tui.history.store import History

RELEASED = Path(__file__).parents[2] / "release" / "written" / "history.db"
CAT = AttachedPicture("cat.png", "image/png", b"\x89PNG\r\n\0Whiskers\xff" * 9)


@pytest.fixture
def history(home):
    (home / "data").mkdir(parents=True)
    shutil.copy(RELEASED, home / "data")
    with closing(History()) as history:
        yield history


def said(history, *attachments):
    message = Message(role="user", text="Look", attachments=attachments)
    record = Record(title="New", head=message.id, messages={message.id: message})
    history.save(record, [message])
    return record


def query(history, sql):
    with closing(sqlite3.connect(history.path)) as connection, connection:
        return connection.execute(sql).fetchall()


def contents(history, summaries):
    return [[vars(each) for each in history.load(found.id).messages.values()] for found in summaries]


def test_the_first_picture_converts_the_releases_file_and_loses_nothing(history):
    before = contents(history, old := history.search())
    said(history, Attachment("a.txt", "Text"))
    assert len(old) == 3 and query(history, "PRAGMA user_version") == [(1,)]
    attachments = (CAT, Attachment("a.txt", "Text"))
    record = said(history, *attachments)
    assert query(history, "PRAGMA user_version") == [(2,)] and query(history, "PRAGMA integrity_check") == [
        ("ok",)
    ]
    assert contents(history, old) == before and history.load(record.id).branch()[0].attachments == attachments
    assert [found.id for found in history.search("cat.png")] == [record.id] and not history.search("Whiskers")


def test_a_conversion_that_fails_leaves_version_1(history):
    query(history, "CREATE TRIGGER full BEFORE INSERT ON attachments BEGIN SELECT RAISE(ABORT, 'full'); END")
    with pytest.raises(Error, match="full"):
        said(history, CAT)
    assert query(history, "PRAGMA user_version") == [(1,)] and len(history.search()) == 3
    query(history, "DROP TRIGGER full")
    assert history.load(said(history, CAT).id).branch()[0].pictures == [CAT]


def test_a_program_that_knows_only_version_1_stops_writing_and_says_so(history, monkeypatch):
    with closing(History()) as older:
        record = said(older)
        said(history, CAT)
        monkeypatch.setattr(database, "VERSION", 1)
        with pytest.raises(Error, match=r"newer snugllm \(format 2\)"):
            older.delete(record.id)
    assert query(history, "SELECT count(*) FROM conversations") == [(5,)]


def test_a_picture_is_stored_once_and_goes_with_its_last_conversation(history):
    renamed = AttachedPicture("copy.png", CAT.media_type, CAT.content)
    first, second = said(history, CAT, CAT), said(history, renamed)
    assert query(history, "SELECT content FROM pictures") == [(CAT.content,)]
    history.delete(first.id)
    assert history.load(second.id).branch()[0].pictures == [renamed]
    history.delete(second.id)
    assert not any(b"Whiskers" in file.read_bytes() for file in history.path.parent.iterdir())


def test_a_missing_picture_is_named_as_damage(history):
    record = said(history, CAT)
    query(history, "DELETE FROM pictures")
    with pytest.raises(Error, match="a picture is missing"):
        history.load(record.id)


def test_json_holds_a_picture_and_markdown_names_it(history):
    record = said(history, CAT, Attachment("a.txt", "Text"))
    [message] = json.loads(export(record, "out.json").read_text())["messages"]
    assert message["attachments"] == [{"name": "a.txt", "text": "Text"}]
    encoded = base64.b64encode(CAT.content).decode()
    assert message["pictures"] == [{"name": "cat.png", "media_type": "image/png", "base64": encoded}]
    assert "## You\n\n[Picture: cat.png]\n\na.txt:" in export(record, "out.md").read_text()
