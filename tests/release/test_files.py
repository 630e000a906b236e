"""Files that the release wrote, and files that it read.

`written/` comes from a session of the release's chat screen with SmolLM2-135M: three conversations and a
deleted one, with a regenerated reply, an edit, a stopped reply, an attachment, a rename and settings.
"""

import codecs
import fcntl
import gzip
import json
import os
import pty
import select
import shutil
import sqlite3
import struct
import subprocess
import termios
import time
from contextlib import closing
from pathlib import Path

import pytest
from release.parrot import ANSWER, TEMPLATE, THOUGHT
from release.surface import HERE, HUB_ID, LLM, assert_shape, chat, doctor, within

WRITTEN = HERE / "written"
NOTE = "Café menu: crème brûlée, “naïve” – €4"
SCREEN_COMMANDS = """
    /retry /edit /version /attach /detach /copy /new /list /rename /export /model /settings /theme /help
"""
MARKED = {
    "utf-8": lambda text: text.encode(),
    "utf-8 with a BOM": lambda text: text.encode("utf-8-sig"),
    "utf-16-le with a BOM": lambda text: codecs.BOM_UTF16_LE + text.encode("utf-16-le"),
    "utf-16-be with a BOM": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
}
NOTES = MARKED | {"windows-1252": lambda text: text.encode("cp1252")}
LOGS = NOTES | {
    "utf-16-le": lambda text: text.encode("utf-16-le"),
    "utf-16-be": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "gzip of utf-16": lambda text: gzip.compress(text.encode("utf-16")),
    "gzip in two members": lambda text: gzip.compress(text[:9].encode()) + gzip.compress(text[9:].encode()),
    "gzip cut short": lambda text: gzip.compress(text.encode())[:-8],
    "stray binary": lambda text: b"\x00\xff\x80\x07" + text.encode(),
}


@pytest.fixture
def released(data):
    return shutil.copytree(WRITTEN, data, ignore=shutil.ignore_patterns("export-*"))


def converse(*lines, words=()):
    return chat("--plain", *words, stdin="\n".join(lines).encode())


def read_json(path):
    return json.loads(Path(path).read_text("utf-8"))


def test_the_history_opens_whole_with_the_last_model(released):
    exports = [f"/export {number} {number}.json" for number in (1, 2, 4)]
    done = converse("/list all", *exports, "/export 1 1.md")
    assert HUB_ID in done.err and "Städte — 都市" in done.err
    for number in (1, 2, 4):
        expected = read_json(WRITTEN / f"export-{number}.json")
        assert within(expected, read_json(f"{number}.json")) == expected
    markdown = (WRITTEN / "export-1.md").read_text("utf-8").splitlines()[:-1]  # the last line is a remark
    assert set(markdown) <= set(Path("1.md").read_text("utf-8").splitlines())


def test_an_old_conversation_goes_on(released):
    lines = (
        "/resume 2",
        "/version",
        "And to drink?",
        "/retry",
        "/rename Menü",
        "/export 2.json",
        "/delete 1",
    )
    done = converse(
        "/help", *lines, "/clear", "Hello", "/export 5 5.json", "/search brûlée", "/exit", "Unsent"
    )
    before, after = read_json(WRITTEN / "export-2.json"), read_json("2.json")
    *old, question, first, second = after["messages"]
    assert within(before["messages"], old) == before["messages"] and question["parent"] == old[-1]["id"]
    assert first["parent"] == second["parent"] == question["id"] and after["head"] == second["id"]
    assert (second["reasoning"], second["ending"], after["title"]) == (THOUGHT, "done", "Menü")
    assert {key: second["details"][key] for key in ("system", "sampling")}.items() <= before.items()
    assert_shape("exported-reply", second)
    assert len(read_json("5.json")["messages"]) == 2 and done.out.count(ANSWER) == 3


def test_a_new_history_has_the_documented_tables(parrot, data):
    def columns(folder):
        with closing(
            sqlite3.connect(f"{(folder / 'history.db').as_uri()}?immutable=1", uri=True)
        ) as database:
            query = "SELECT t.name, c.name, c.type FROM sqlite_master t, pragma_table_info(t.name) c"
            return {*database.execute(query), *database.execute("PRAGMA application_id")}

    converse("Hello", words=[parrot])
    assert columns(data) >= columns(WRITTEN)
    assert read_json(data / "last-model.json")["model"] == str(parrot)


@pytest.mark.skipif(os.uname().sysname != "Linux", reason="these are Linux's folders")
def test_without_a_home_the_files_are_where_the_release_left_them(released, tmp_path, monkeypatch):
    shutil.move(released, (tmp_path / "share").joinpath("snugllm"))
    monkeypatch.delenv("SNUGLLM_HOME")
    for name, folder in (("XDG_DATA_HOME", "share"), ("XDG_CACHE_HOME", "cache")):
        monkeypatch.setenv(name, str(tmp_path / folder))
    assert "a wise fox named Fennec" in converse(words=["--continue"]).err


def read_until(terminal, expected):
    shown, deadline = b"", time.monotonic() + 60
    while missing := [text for text in expected if text.encode() not in shown]:
        assert time.monotonic() < deadline, f"The screen never showed {missing}"
        if select.select([terminal], [], [], 1)[0]:
            shown += os.read(terminal, 1 << 16)


def test_the_screen_opens_as_it_was_left_and_lists_its_commands(released):
    """With the last conversation, the chosen context, and the background of the theme, which is Nord."""
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 60, 120, 0, 0))
    environment = os.environ | {"TERM": "xterm-256color", "COLORTERM": "truecolor"}
    environment |= {"LINES": "60", "COLUMNS": "120"}  # inherited ones would outrank the terminal's size
    environment.pop("NO_COLOR", None)
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen([LLM, "chat", "--continue"], env=environment, **streams) as screen:
        try:
            read_until(ours, ("Fennec", "/1,024", "48;2;46;52;64m", "Ready"))
            os.write(ours, b"\x1bOP")  # F1
            read_until(ours, SCREEN_COMMANDS.split())
        finally:
            screen.kill()
            os.close(ours)
            os.close(theirs)
    before = read_json(WRITTEN / "screen.json")
    assert within(before, read_json(released / "screen.json")) == before


@pytest.mark.parametrize("saved", LOGS)
def test_a_log_reads_however_it_was_saved(saved):
    error = "OSError: [Errno 98] Address already in use"
    content = LOGS[saved](f"INFO starting café\r\nINFO loading\r\n{error} (café)\r\n")
    Path("server.log").write_bytes(content)
    for report in (doctor("--log", "server.log", code=1), doctor("--log", "-", stdin=content, code=1)):
        [finding] = report["findings"]
        assert (finding["code"], finding["line_number"]) == ("address_in_use", 3)
        assert finding["line"].startswith(error) and ("café" in finding["line"] or saved == "windows-1252")


@pytest.mark.parametrize("saved", NOTES)
def test_a_note_reads_when_it_is_piped_or_attached(released, saved):
    encoded = NOTES[saved]
    Path("note.txt").write_bytes(encoded(f"{NOTE}\r\nTea\r\n"))
    chat("--continue", "-p", "Why?", stdin=Path("note.txt").read_bytes())
    chat("--continue", "--plain", stdin=encoded(f"/attach note.txt\r\n{NOTE}\r\n/export out.json\r\n"))
    piped, _, typed, _ = read_json("out.json")["messages"][-4:]
    assert (piped["text"], typed["text"]) == (f"{NOTE}\nTea\n\nWhy?", NOTE)
    assert typed["attachments"][0]["text"] == f"{NOTE}\nTea\n"


def test_a_stray_byte_does_not_turn_a_utf_8_note_into_windows_1252(released):
    chat("--continue", stdin=NOTE.encode() + b"\xff")
    converse("/export out.json", words=["--continue"])
    assert read_json("out.json")["messages"][-2]["text"] == f"{NOTE}\ufffd"


@pytest.mark.parametrize("saved", MARKED)
def test_mistrals_params_read_however_they_were_saved(saved):
    params = {"dim": 64, "n_layers": 1, "head_dim": 16, "hidden_dim": 64, "n_heads": 4, "n_kv_heads": 4}
    params |= {"norm_eps": 1e-5, "vocab_size": 256, "max_seq_len": 999}
    Path("mistral").mkdir()
    Path("mistral/params.json").write_bytes(MARKED[saved](json.dumps(params)))
    assert doctor("./mistral", "--gpu", "4090", code=0)["model"]["max_model_len"] == 999


@pytest.mark.parametrize("saved", MARKED)
def test_a_config_file_reads_however_it_was_saved(llama, saved):
    shutil.copytree(llama, "modèle")
    Path("serve.yaml").write_bytes(MARKED[saved]("model: ./modèle\r\nmax-model-len: 999\r\n"))
    assert doctor("--config", "serve.yaml", "--gpu", "4090", code=0)["plan"]["max_model_len"] == 999


@pytest.mark.parametrize("saved", MARKED)
@pytest.mark.parametrize(
    "words", [(), ("--chat-template", "parrot/chat_template.jinja")], ids=["own", "named"]
)
def test_a_checkpoint_and_its_template_read_however_they_were_saved(parrot_copy, saved, words):
    """The template stops the parrot's thinking, unless its own accent was misread."""
    names = ["config.json", "generation_config.json", "tokenizer_config.json"]
    if saved.startswith("utf-8"):  # the release refused a tokenizer.json in UTF-16
        names.append("tokenizer.json")
    for name in names:
        (parrot_copy / name).write_bytes(MARKED[saved]((parrot_copy / name).read_text("utf-8")))
    template = TEMPLATE + "{% if 'é' == messages[-1].content %}<think></think>{% endif %}\r\n"
    (parrot_copy / "chat_template.jinja").write_bytes(MARKED[saved](template))
    done = chat(parrot_copy, "-p", "é", *words)
    assert done.out.startswith(ANSWER) and THOUGHT not in done.err
