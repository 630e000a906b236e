"""The chat screen's flows, with a scripted engine."""

import asyncio
import os
import shutil
from pathlib import Path

import pytest
from scripted import Thought, chatting, synchronous
from textual import events

from snugllm.engine.errors import EngineFailure
from snugllm.tui.app import ChatApp
from snugllm.tui.clipboard import copy_with_tool
from snugllm.tui.commands import COMMANDS
from snugllm.tui.history.records import Message, Record
from snugllm.tui.history.store import History
from snugllm.tui.markdown import spans

HOSTILE = "[bold]a[/] \x1b[2J\u202e[@click=app.quit]b"
HARMLESS = "[bold]a[/] ␛[2J\ufffd[@click=app.quit]b"
RICH_REPLY = """\
# Plan

Use **two** steps, see [the docs](https://example.org/a) and <kbd>Esc</kbd>:

1. Read `rows`, which is a rather long instruction that will not fit on one row of the screen
   - nested
2. Write

> Quoted

| Name | Size |
|---|--:|
| cache | 12 |

```python
def f(x):
\treturn x  # same
```
"""


@pytest.fixture
def model(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "tiny")


def assert_snapshot(name, screen):
    """To make one again, delete it."""
    path = Path(__file__).with_name("snapshots") / f"{name}.txt"
    if not path.exists():
        path.write_text(screen + "\n")
        pytest.fail(f"Wrote {path.name}; read it.")
    assert screen + "\n" == path.read_text()


def contents(chat):
    return [message["content"] for message in chat]


@synchronous
async def test_markdown_reasoning_and_copying(script, model):
    script.replies = [[Thought("Let me see."), *RICH_REPLY], "```\none\n```\n```sh\ntwo\n```"]
    async with chatting(model, size=(80, 34)) as user:
        await user.say("Make a **plan**")
        above_status, status = user.screen.rsplit("\n", 1)
        assert_snapshot("reply", above_status)
        assert f"{len(script.requests[0].prompt) + len(RICH_REPLY) + 2}/512" in status
        assert all(label in status for label in ("tok/s", "First", "Mem"))
        await user.press("ctrl+t")
        await user.sees("Let me see.")
        await user.click("Reasoning")
        assert "Let me see." not in user.screen

        await user.press("ctrl+y")
        assert user.app.clipboard == RICH_REPLY
        await user.click("python")
        assert user.app.clipboard == "def f(x):\n\treturn x  # same"
        await user.pilot.mouse_down(offset=(5, 11))
        await user.pilot.hover(offset=(14, 12))
        await user.pilot.mouse_up(offset=(14, 12))
        await user.press("ctrl+c")
        assert user.app.clipboard.startswith("Read rows, which") and "on one row of the" in user.app.clipboard

        await user.say("More")
        assert script.chats[1][1] == {
            "role": "assistant",
            "content": RICH_REPLY,
            "reasoning_content": "Let me see.",
        }
        await user.press("ctrl+g", "down", "enter")
        assert user.app.clipboard == "two"
        await user.press(*["ctrl+up"] * 4, "ctrl+y")
        assert user.app.clipboard == "Make a **plan**"


@synchronous
async def test_only_enter_sends_and_a_paste_never_does(script, model):
    async with chatting(model) as user:
        await user.paste("a\r\nb\r")
        await user.press("shift+enter", "ctrl+j")
        keys = [
            events.Key(key, key if len(key) == 1 else None) for key in ("c", "enter", "tab", "d", "enter")
        ]
        for key in keys:  # as from a terminal that does not bracket a paste
            key.time = keys[0].time
            user.app.post_message(key)
        await user.pilot.pause(0.1)
        assert (user.draft, script.chats) == ("a\nb\n\n\nc\n\td\n", [])
        await user.say("e")
        assert (user.draft, contents(script.chats[0])) == ("", ["a\nb\n\n\nc\n\td\ne"])


@synchronous
async def test_stopping_regenerating_and_editing_lose_nothing(script, model):
    script.replies = [["Half", asyncio.Event()], "Whole", "Other", ["So", EngineFailure("It broke [/].")]]
    async with chatting(model) as user:
        await user.send("First")
        await user.sees("Half", "Esc stop")
        await user.press("escape")
        await user.sees("Half", "Stopped.")
        await user.press("ctrl+r")
        await user.sees("Whole", "2 of 2", "Enter send")
        assert "Half" not in user.screen
        await user.press("f3")
        await user.sees("Half", "1 of 2")

        await user.paste("a draft")
        await user.press("f4")
        assert user.draft == "First"
        await user.press("escape")
        assert user.draft == "a draft"
        await user.press("ctrl+c", "up")
        await user.say(", changed")
        await user.send("Go on")
        await user.sees("Other", "It broke [/].", "The reply failed.")
    assert [*map(contents, script.chats)] == [["First"]] * 2 + [
        ["First, changed"],
        ["First, changed", "Other", "Go on"],
    ]
    assert [(m.text, m.ending) for m in History().latest().messages.values() if m.model] == [
        *(("Half", "stopped"), ("Whole", "done"), ("Other", "done"), ("So", "failed"))
    ]


@synchronous
async def test_new_text_does_not_move_a_reader_and_a_message_waits_for_the_reply(script, model):
    go_on = asyncio.Event()
    script.replies = [["".join(f"{n}\n" for n in range(60)), go_on, "x\n" * 9 + "The end"]]
    async with chatting(model) as user:
        await user.send("Count")
        await user.sees("59")
        await user.press("pageup")
        reading = [line[:70] for line in user.screen.split("\n")[:20]]
        go_on.set()
        await user.sees("Enter send")
        assert [line[:70] for line in user.screen.split("\n")[:20]] == reading and "  59" not in user.screen
        await user.press("ctrl+end")
        await user.sees("The end")

        script.replies = [[go_on := asyncio.Event(), "Late"]]
        await user.send("One")
        await user.sees("Esc stop")
        await user.send("Two")
        await user.sees("Will be sent")
        go_on.set()
        await user.sees("Fine.")
        assert contents(script.chats[-1])[-3:] == ["One", "Late", "Two"]


@synchronous
async def test_a_full_context_is_marked_and_what_cannot_fit_stays_in_the_editor(script, model):
    async with chatting(model, size=(80, 50), max_model_len=128) as user:
        while "no longer sees" not in user.screen:
            await user.say(f"red {len(script.chats)}")
        full, cut = (request.prompt for request in script.requests[-2:])
        assert len(full) > 64 >= len(cut) and "out of view" in user.screen and "red 0" in user.screen
        first_seen = contents(script.chats[-1])[0]
        assert user.screen.partition("no longer sees")[2].split("You\n▎ ")[1].startswith(first_seen)
        await user.say("blue")
        assert script.requests[-1].prompt[: len(cut)] == cut

        await user.send("word " * 200)
        await user.sees("does not fit")
        assert user.draft == "word " * 200
    assert len(History().latest().branch()) == 2 * len(script.chats)


@synchronous
async def test_attachments_and_settings_reach_the_model(script, model):
    Path("my notes.txt").write_bytes("café\r\n```\r\n".encode("utf-16"))
    async with chatting(model) as user:
        await user.send("/attach nothing")
        await user.sees("Attach a picture or a text file")
        await user.press("enter")
        await user.sees("Cannot read nothing")
        await user.press("end", "ctrl+u")
        await user.send("'my notes.txt' ")
        await user.sees("+ my notes.txt")
        await user.press("ctrl+c")
        assert "+ my notes.txt" not in user.screen
        await user.send("/attach my notes.txt")
        await user.sees("Attach a picture or a text file")
        await user.press("enter")
        await user.sees("+ my notes.txt")

        await user.press("ctrl+s")
        await user.paste("Be brief.")
        await user.press("tab")
        await user.send("3")
        await user.sees("temperature is 3.", "from 0 to 2")
        await user.press("backspace")
        await user.send("0.25")
        await user.say("Sum up")
    assert contents(script.chats[0]) == ["Be brief.", "my notes.txt:\n````\ncafé\n```\n````\n\nSum up"]
    assert script.requests[0].sampling.temperature == History().latest().sampling.temperature == 0.25


@synchronous
async def test_every_command_is_on_the_help_screen_and_in_the_palette(script, model):
    manual = (Path(__file__).parents[2] / "docs/guides/chat.md").read_text()
    assert all(command.key_label in manual for command in COMMANDS)
    async with chatting(model, size=(80, 40)) as user:
        await user.press("f1")
        assert_snapshot("help", user.screen)
        await user.press("escape", "ctrl+p")
        await user.sees(*(command.title for command in COMMANDS))
        await user.paste("regenerate")
        await user.until(lambda: "Quit" not in user.screen and "Regenerate" in user.screen)
        for _ in range(3):  # as from a key that repeats
            user.app.post_message(events.Key("enter", None))
        await user.sees("Nothing has been said yet.", "Write a message")


@synchronous
async def test_a_mistyped_command_stays_in_the_editor_and_a_path_is_sent(script, model):
    async with chatting(model) as user:
        for typed, complaint in (("/hlep", "no command /hlep"), ("/system Be brief.", "takes no text")):
            await user.send(typed)
            await user.sees(complaint)
            assert user.draft == typed
            await user.press("ctrl+c")
        await user.say("/tmp is full")
    assert [*map(contents, script.chats)] == [["/tmp is full"]]


def test_a_fault_is_reported_without_colour_or_the_conversation(script, monkeypatch, capfd):
    def fail(self):
        said = "Zebu" + "lon"
        raise RuntimeError(len(said))

    monkeypatch.setattr(ChatApp, "action_pick_model", fail)
    (app := ChatApp(None, {}, Record(), History())).run(headless=True)
    report = capfd.readouterr().err
    assert app.return_code == 1 and "RuntimeError: 7" in report
    assert "Zebulon" not in report and "\x1b" not in report


@synchronous
async def test_conversations_are_searched_resumed_renamed_exported_and_deleted(script, model):
    async with chatting(model) as user:
        await user.say("About 100% of cats")
        await user.press("ctrl+n")
        await user.say("About dogs")
        assert contents(script.chats[1]) == ["About dogs"]
        await user.press("ctrl+o")
        await user.sees("of cats", "About dogs  open now")
        await user.send("% OF")
        await user.sees("▎ About 100% of cats")
        await user.say("More")
        assert contents(script.chats[2]) == ["About 100% of cats", "Fine.", "More"]

        await user.press("ctrl+o")
        await user.sees("cats  open now")
        await user.press("f2")
        await user.send("Cats")
        await user.sees("Cats  open now")
        await user.press("ctrl+e", "enter")
        await user.sees("Wrote")
        assert Path("cats.md").read_text().startswith("# Cats\n\n## You\n\nAbout 100% of cats")
        await user.press("ctrl+d", "enter")
        await user.until(lambda: "open now" not in user.screen)
        await user.press("escape")
        await user.sees("New conversation")
    assert [summary.title for summary in History().search()] == ["About dogs"]


@synchronous
async def test_foreign_text_is_only_text(script, tiny, tmp_path):
    name = "[b]m\x1b[2J"
    (tmp_path / f"{name}.txt").write_text("x")
    script.replies = [[Thought(HOSTILE), f"{HOSTILE} &#x202e; <script>c</script>\n```{name}\n{HOSTILE}\n```"]]
    async with chatting(shutil.copytree(tiny, tmp_path / name), size=(100, 30)) as user:
        assert "[b]m␛[2J" in user.screen
        user.app.chat.action_attach(f"{name}.txt")
        await user.sees("Attach a picture or a text file")
        await user.press("escape")
        await user.app.chat.run_action("attach('[/]')")
        await user.press("enter")
        await user.sees("Cannot read [/]")
        await user.press("escape")
        await user.say(HOSTILE)
        await user.press("ctrl+t", "ctrl+y")
        user.app.notify(HOSTILE)
        await user.until(lambda: user.screen.count(HARMLESS) == 6)  # with the title
        screens = [user.screen, user.app.clipboard]
        assert "\ufffd <script>c</script>" in user.screen
        for keys, shown in (
            (["ctrl+o"], HARMLESS),
            (["ctrl+d"], "Delete “[bold]a"),
            (["escape"] * 2 + ["ctrl+l"], "It fits"),
        ):
            await user.press(*keys)
            await user.sees(shown, "[b]m␛[2J")
            screens.append(user.screen)
        assert not {"\x1b", "\u202e"} & set("".join(screens))


@synchronous
async def test_a_frame_handles_no_more_text_late_in_a_long_conversation(script, model, monkeypatch):
    record, parsed = Record(), []
    for number in range(400):
        message = Message(
            role=("user", "assistant")[number % 2], text=f"`{number}`", parent=record.head, ending="done"
        )
        record.messages[message.id], record.head = message, message.id
    parse = spans._parser().parseInline
    monkeypatch.setattr(spans._parser(), "parseInline", lambda text: parsed.append(text) or parse(text))
    async with chatting(model, record) as user:
        await user.say("Hello")
        assert 0 < len(parsed) < 10
        await user.press("ctrl+home")
        await user.sees("`0`", "out of view")


@synchronous
async def test_a_damaged_history_is_reported_and_no_save_keeps_nothing(script, model, home):
    async with chatting(model, saves=False) as user:
        await user.say("Secret")
        await user.sees("not saved")
        user.app.theme = "snug-light"
    kept = {str(path.relative_to(home)): path.read_bytes() for path in home.rglob("*") if path.is_file()}
    assert kept.items() <= {("cache/reservations/lock", b"")} and not (home / "data").exists()

    (home / "data").mkdir(parents=True)
    (home / "data" / "history.db").write_bytes(b"junk" * 999)
    async with chatting(model) as user:
        await user.sees("damaged", "not saved")
        user.app.clear_notifications()
        await user.say("Hello")
        await user.sees("Fine.")
    assert (home / "data" / "history.db").read_bytes() == b"junk" * 999


def test_the_systems_clipboard_tool_gets_the_text(tmp_path, monkeypatch):
    for name, body in (("wl-copy", "exit 1"), ("xclip", f"{shutil.which('cat')} > '{tmp_path}/copied'")):
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setattr(os, "environ", {"PATH": str(tmp_path), "DISPLAY": "x", "WAYLAND_DISPLAY": "w"})
    assert copy_with_tool("café") and (tmp_path / "copied").read_text() == "café"
    del os.environ["DISPLAY"]
    assert not copy_with_tool("café")
