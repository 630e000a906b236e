"""The stored format, and what happens to it in bad times."""

import json
import os
import resource
import signal
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from snugllm import Error, Sampling
from snugllm.tui.conversation import ChatSession, unseen_count
from snugllm.tui.history import database
from snugllm.tui.history.attachments import read_attachment
from snugllm.tui.history.files import export, export_name
from snugllm.tui.history.records import Attachment, Record
from snugllm.tui.history.store import History

# As the first release wrote it. Never change this: users' files do not.
VERSION_1 = """
PRAGMA journal_mode = WAL; PRAGMA application_id = 1936618855; PRAGMA user_version = 1;
CREATE TABLE conversations (number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE,
    title TEXT NOT NULL, created REAL NOT NULL, updated REAL NOT NULL, model TEXT NOT NULL, system TEXT,
    sampling TEXT NOT NULL, head TEXT);
CREATE TABLE messages (number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE,
    conversation TEXT NOT NULL REFERENCES conversations (id) ON DELETE CASCADE, parent TEXT,
    role TEXT NOT NULL, created REAL NOT NULL, text TEXT NOT NULL, reasoning TEXT NOT NULL, ending TEXT,
    model TEXT, first_seen TEXT, details TEXT NOT NULL);
CREATE INDEX messages_by_conversation ON messages (conversation);
CREATE TABLE attachments (message TEXT NOT NULL REFERENCES messages (id) ON DELETE CASCADE,
    position INTEGER NOT NULL, name TEXT NOT NULL, media_type TEXT NOT NULL, content BLOB NOT NULL,
    PRIMARY KEY (message, position));
INSERT INTO conversations VALUES (7, 'c', 'Tea', 0, 9, 'acme/m',
    'Be brief.', '{"top_k": 5, "later": 1}', 'e');
INSERT INTO messages VALUES
    (1, 'a', 'c', NULL, 'user', 1, 'Tea?', '', NULL, NULL, NULL, '{}'),
    (2, 'x', 'c', 'a', 'assistant', 2, 'No', '', 'done', 'acme/m', 'a', '{}'),
    (3, 'b', 'c', 'a', 'assistant', 3, 'Yes', 'Hm.', 'stopped', 'acme/m', 'a', '{"reply_tokens": 2}'),
    (4, 'd', 'c', 'b', 'user', 4, 'Milk?', '', NULL, NULL, NULL, '{}'),
    (5, 'e', 'c', 'd', 'assistant', 5, 'Ple', '', NULL, 'acme/m', 'd', '{}');
INSERT INTO attachments VALUES ('a', 0, 'menu.txt', 'text/plain', X'636166C3A9');
"""
# Says how many tokens it has, and never ends.
ENDLESS = """
import itertools, sys, time
from snugllm.engine.events import Delta
from snugllm.tui.conversation import ChatSession, ReplyRecorder
from snugllm.tui.history.store import History
from snugllm.tui.history.records import Message, Record
question = Message(role="user", text="Sent")
reply = Message(role="assistant", parent=question.id, details={"reply_tokens": 0})
record = Record(title="Killed", head=reply.id, messages={m.id: m for m in (question, reply)})
conversation = ChatSession(record, History(), sys.exit)
conversation.save()
turn = ReplyRecorder(conversation, None, reply)
for count in itertools.count(1):
    turn.add(Delta(text="x", token_ids=(2,)))
    print(count, flush=True)
    time.sleep(0.02)
"""


@pytest.fixture
def path(home):
    (home / "data").mkdir(parents=True)
    return home / "data" / "history.db"


@pytest.fixture
def history(home):
    with closing(History()) as history:
        yield history


def run_sql(path, script):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)


def talk(history, *texts, record=None, troubles=None):
    on_save_error = pytest.fail if troubles is None else troubles.append
    conversation = ChatSession(record or Record(title=texts[0]), history, on_save_error)
    for text in texts:
        add(conversation, text)
    return conversation


def add(conversation, text):
    message = conversation.question(text)
    conversation.record.messages[message.id], conversation.record.head = message, message.id
    conversation.save(message)


def texts(record):
    return [message.text for message in record.messages.values()]


def files(folder):
    return {each.name: each.read_bytes() for each in folder.iterdir() if not each.name.endswith("-shm")}


def test_a_version_1_database_opens_and_is_what_we_still_write(path, history, tmp_path):
    run_sql(path, VERSION_1)
    record = history.latest()
    assert (record.title, record.system, record.sampling) == ("Tea", "Be brief.", Sampling(top_k=5))
    assert [(m.text, m.reasoning, m.remark) for m in record.branch()[1::2]] == [
        *(("Yes", "Hm.", "Stopped."), ("Ple", "", "The reply was interrupted."))
    ]
    assert record.branch()[0].attachments == (Attachment("menu.txt", "café"),)
    assert unseen_count(record.branch()) == 2
    talk(history, "Sugar?", record=record)
    assert [(found.number, found.messages) for found in history.search("CAFÉ sugar")] == [(7, 6)]

    def shape(path):
        with closing(sqlite3.connect(path)) as connection:
            tables = [
                "".join(sql.split()) for (sql,) in connection.execute("SELECT sql FROM sqlite_master") if sql
            ]
            return tables, connection.execute(
                "SELECT * FROM pragma_application_id, pragma_user_version"
            ).fetchall()

    with closing(History(tmp_path / "new ?#%.db")) as new:
        talk(new, "Hello")
    assert shape(new.path) == shape(path)


def test_exports_hold_what_was_said_are_private_and_replace_nothing(path, history):
    run_sql(path, VERSION_1)
    record = history.latest()
    markdown, as_json = (export(record, export_name(record, kind)) for kind in ("", "JSON"))
    assert markdown.read_text() == (
        "# Tea\n\n## System\n\nBe brief.\n\n## You\n\nmenu.txt:\n```\ncafé\n```\n\nTea?\n\n## acme/m\n\n"
        "<details><summary>Reasoning</summary>\n\nHm.\n\n</details>\n\nYes\n\n*Stopped.*\n\n"
        "## You\n\nMilk?\n\n## acme/m\n\nPle\n\n*The reply was interrupted.*\n"
    )
    messages = (written := json.loads(as_json.read_text())).pop("messages")
    assert [message["text"] for message in messages] == texts(record)
    assert written == {
        "schema": 1,
        "id": "c",
        "title": "Tea",
        "model": "acme/m",
        "system": "Be brief.",
        "head": "e",
        "created": "1970-01-01T00:00:00+00:00",
        "sampling": {"top_k": 5},
    }
    assert messages[0] == {
        "id": "a",
        "role": "user",
        "created": "1970-01-01T00:00:01+00:00",
        "text": "Tea?",
        "details": {},
        "attachments": [{"name": "menu.txt", "text": "café"}],
        "reasoning": "",
        **dict.fromkeys(("parent", "ending", "model", "first_seen")),
    }
    assert {each.stat().st_mode & 0o777 for each in (markdown, as_json)} == {0o600}
    assert export_name(record, "") == "tea-2.md"
    with pytest.raises(Error, match="File exists"):
        export(record, "tea.md")


@pytest.mark.parametrize("text", ["```py\nx =", "~~~~\n```\n", "- a\n  ```\n  b", "```\nx\n```"])
def test_a_code_block_left_open_ends_with_its_message_in_an_export(history, text):
    written = export(talk(history, "One", text, "Three").record, "out.md").read_text()
    assert MarkdownIt().render(written).endswith("<h2>You</h2>\n<p>Three</p>\n")
    assert MarkdownIt().render(written).count("<pre>") == 1


def test_files_are_private_and_what_is_deleted_is_gone_from_them(history):
    talk(history, "Kept")
    history.delete(talk(history, "Zebulon" * 999).record.id)
    folder = history.path.parent
    modes = {each.name: each.stat().st_mode & 0o777 for each in (folder, *folder.iterdir())}
    assert modes == {
        "data": 0o700,
        **dict.fromkeys(("history.db", "history.db-wal", "history.db-shm"), 0o600),
    }
    history.close()
    assert not any(b"Zebulon" in content for content in files(folder).values())


def test_a_search_is_only_text(history):
    said = ["100% sure", "100 x", 'it\'s "so"', "a_b", "axb", "STRASSE", "'; DROP TABLE messages; --", "a\\b"]
    for text in said:
        talk(history, "Hello", text)
    for query, at in (
        ("0%", 0),
        ("%", 0),
        ("'s \"", 2),
        ("_", 3),
        ("straße hello", 5),
        ("'; drop", 6),
        ("\\", 7),
    ):
        assert [found.excerpt for found in history.search(query)] == [said[at]]
    assert history.search("* OR NEAR(") == [] and len(history.search(" ")) == len(said)


def test_a_kill_loses_no_question_and_at_most_a_second_of_the_reply(history):
    with subprocess.Popen([sys.executable, "-P", "-c", ENDLESS], stdout=subprocess.PIPE) as chat:
        assert b"70\n" in chat.stdout
        chat.send_signal(signal.SIGKILL)
        tokens = 70 + len(chat.stdout.readlines())
    question, reply = history.latest().branch()
    assert question.text == "Sent" and reply.ending is None
    assert tokens - 50 <= len(reply.text) <= tokens + 1  # it makes at most 50 a second
    talk(history, "Next")


def test_chats_may_make_the_file_together_and_share_a_conversation(history):
    together, troubles = threading.Barrier(4), []

    def chat(name):
        with closing(History()) as own:
            together.wait()
            talk(own, *(f"{name}{n}" for n in range(10)), troubles=troubles)

    threads = [threading.Thread(target=chat, args=(name,)) for name in "abcd"]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert not troubles and [found.messages for found in history.search()] == [10] * 4

    with closing(History()) as other:
        mine, theirs = (ChatSession(each.latest(), each, pytest.fail) for each in (history, other))
        add(mine, "mine")
        mine.rename("Renamed")
        add(theirs, "theirs")
        both = ChatSession(history.latest(), history, pytest.fail)
        assert (both.record.title, texts(both.record)[-2:]) == ("Renamed", ["mine", "theirs"])
        assert both.show_next_version(both.last_with_versions()).text == "mine"
        history.delete(mine.record.id)
        add(theirs, "still here")
        assert len(history.latest().branch()) == 12


def test_a_conversation_that_was_deleted_and_saved_again_lacks_no_parent(history):
    first = talk(history, "Shared")
    second = talk(history, "Second's", record=history.latest())
    history.delete(first.record.id)
    add(first, "First's")
    add(second, "More")
    assert [message.text for message in history.latest().branch()] == ["Shared", "Second's", "More"]


def test_a_write_during_a_read_without_locks_is_not_taken_for_damage(path, history, monkeypatch):
    run_sql(path, VERSION_1)
    os.utime(path, (0, 0))
    has_tables = database.has_tables

    def interrupted(connection, path):
        monkeypatch.setattr(database, "has_tables", has_tables)
        found = has_tables(connection, path)
        with closing(History()) as other:
            talk(other, "x" * 99_999)
        return found

    monkeypatch.setattr(database, "has_tables", interrupted)
    with pytest.raises(Error, match="Try again"):
        history.search()
    assert len(history.search()) == 2


def test_a_byte_that_is_not_utf_8_costs_one_character(path, history):
    run_sql(path, VERSION_1 + "UPDATE messages SET text = CAST(X'4DFF6C6B' AS TEXT) WHERE id = 'd';")
    assert history.search("tea") and history.latest().messages["d"].text == "M\ufffdlk"


def overwrite(path, at):
    with path.open("r+b") as stream:
        stream.seek(at)
        stream.write(b"\xff" * 64)


def leave_newer_in_the_log(path):
    script = f"import os, sqlite3; c = sqlite3.connect({str(path)!r})\n"
    script += "c.execute('PRAGMA user_version = 3'); os._exit(0)"
    subprocess.run([sys.executable, "-Sc", script], check=True)


@pytest.mark.parametrize(
    ("harm", "words"),
    [
        (lambda path: overwrite(path, 0), "damaged"),
        (lambda path: overwrite(path, 4096 * 5), "damaged"),
        (lambda path: os.truncate(path, 9000), "damaged"),
        (lambda path: run_sql(path, "PRAGMA user_version = 3"), "newer"),
        (leave_newer_in_the_log, "newer"),
        (lambda path: run_sql(path, "PRAGMA application_id = 0"), "another program"),
    ],
)
def test_a_damaged_or_newer_database_is_reported_once_and_left_untouched(path, harm, words):
    run_sql(path, VERSION_1)
    harm(path)
    before, troubles = files(path.parent), []
    with closing(History()) as history:
        conversation = talk(history, "One", "Two", troubles=troubles)
        for attempt in (history.search, lambda: history.delete("c"), lambda: history.rename("c", "x")):
            with pytest.raises(Error, match=words):
                attempt()
    assert len(troubles) == 1 and not conversation.is_saved and len(conversation.record.branch()) == 2
    assert files(path.parent) == before


@pytest.mark.parametrize("then", [lambda each: add(each, "Four"), ChatSession.save_what_failed])
def test_what_a_full_disk_refused_is_saved_once_there_is_room(history, then):
    troubles = []
    conversation = talk(history, "One", troubles=troubles)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 17, limits[1]))
    try:
        add(conversation, "x" * (1 << 18))
        add(conversation, "Three")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert len(troubles) == 1 and "free space" in troubles[0].fix and texts(history.latest()) == ["One"]
    then(conversation)
    assert conversation.is_saved and texts(history.latest()) == texts(conversation.record)


def test_a_read_only_folder_can_be_read_and_is_reported(path, monkeypatch):
    run_sql(path, VERSION_1)
    path.chmod(0o600)
    path.parent.chmod(0o500)
    # Permissions do not bind root, so root's child gives up the right to pass them.
    dropped = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-all"] * (os.geteuid() == 0)
    script = (
        "from snugllm.tui.conversation import ChatSession, History\n"
        "history = History(); ChatSession(history.latest(), history, print).save()"
    )
    before = files(path.parent)
    assert "permissions" in subprocess.check_output([*dropped, sys.executable, "-Pc", script], text=True)
    assert files(path.parent) == before


def test_no_save_reads_and_leaves_no_trace(path):
    run_sql(path, VERSION_1)
    before = files(path.parent)
    with closing(History(saves=False)) as history:
        talk(history, "Secret", record=history.latest()).rename("Secret")
        with pytest.raises(Error, match="--no-save"):
            history.delete("c")
    assert files(path.parent) == before and len([*path.parent.iterdir()]) == 1


@pytest.mark.parametrize("typed", ["a b.txt", " 'a b.txt' ", r"a\ b.txt", "file://{}/a%20b.txt"])
def test_an_attachment_is_found_however_its_path_was_dropped(home, typed):
    Path("a b.txt").write_bytes("café\r\n".encode("utf-8-sig"))
    assert read_attachment(typed.format(Path.cwd()), pytest.fail) == Attachment("a b.txt", "café\n")


def test_what_is_no_text_file_is_refused(home):
    os.mkfifo("pipe")
    Path("image").write_bytes(b"\x89PNG\0")
    Path("huge").touch()
    os.truncate("huge", 1 << 30)
    for name, words in (("pipe", "not a file"), (".", "not a file"), ("image", "binary"), ("huge", "16 MiB")):
        with pytest.raises(Error, match=words):
            read_attachment(name, pytest.fail)
