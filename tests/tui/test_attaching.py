"""Pictures in `llm chat`: on the screen, line by line and in one answer, with a scripted engine."""

from pathlib import Path

import pytest
from pictured import PICTURE_TOKENS, bomb, noise, write_seeing_model
from scripted import chatting, synchronous
from typer.testing import CliRunner

from snugllm import Error
from snugllm.cli import launch
from snugllm.cli.main import app
from snugllm.tui.history.store import History
from support import llm

CAT, DOG = noise(1), noise(2, kind="WEBP")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_seeing_model(tmp_path_factory.mktemp("sight"), "thinking")


@pytest.fixture(autouse=True)
def files(script, monkeypatch):
    monkeypatch.setattr(launch.gc, "freeze", lambda: None)
    monkeypatch.setattr("snugllm.cli.chat.reading.piped_text", str)
    for name, content in {"my cat.png": CAT, "dog": DOG, "cut.png": CAT[:99], "bomb.png": bomb()}.items():
        Path(name).write_bytes(content)


def chat(*arguments, lines=()):
    return CliRunner().invoke(app, ["chat", *map(str, arguments)], "\n".join(lines), catch_exceptions=False)


def pictures(messages):
    parts = (part for each in messages if isinstance(each["content"], list) for part in each["content"])
    return [part["image"] for part in parts if isinstance(part, dict)]


def test_one_answer_takes_several_pictures_with_or_without_text(script, model):
    chat(model, "-p", "Which?", "--no-think")
    assert (
        chat(model, "-p", "Which?", "--no-think", "--image", "my cat.png", "--image", "dog").stdout
        == "Fine.\n"
    )
    chat(model, "--image", "dog")
    assert [*map(pictures, script.chats)] == [[], [CAT, DOG], [DOG]]
    assert len(script.requests[1].prompt) == len(script.requests[0].prompt) + 2 * PICTURE_TOKENS


def test_what_cannot_be_seen_is_refused_before_the_load(script, model, tiny):
    Path("notes").write_text("Hello")
    for name, cause in {
        "cut.png": "cut.png is damaged",
        "bomb.png": "megapixels",
        "notes": "notes is not a PNG",
        "gone.png": "Cannot read gone.png",
        "http://localhost/a.png": "never fetches",
    }.items():
        with pytest.raises(Error, match=cause):
            chat(model, "-p", "Hi", "--image", name)
    assert not script.log
    done = llm("chat", "--image", "dog", tiny, "-p", "Hi")
    assert done.returncode == 2 and "cannot see pictures" in done.stderr and "Traceback" not in done.stderr


def test_a_conversation_goes_on_without_its_files_and_with_a_text_model(script, model, tiny):
    chat(model, "--plain", "--image", "my cat.png", lines=["Who?", "/attach dog", "/detach", "Sure?"])
    Path("my cat.png").unlink()
    assert "[my cat.png] Who?" in chat("--continue", "--plain", lines=["/retry"]).stderr
    assert pictures(script.chats[-1]) == [CAT]
    done = chat(tiny, "--continue", "--plain", lines=["/attach dog", "And now?"])
    assert "cannot see pictures" in done.stderr and done.stdout == "Fine.\n"
    assert script.chats[-1][0]["content"] == "[The picture my cat.png, which this model cannot see.]\n\nWho?"


def test_a_picture_is_kept_when_an_empty_reply_joins_two_questions(script, model):
    script.replies += ["", ""]
    chat(model, "--plain", lines=["One", "/attach dog", "Two", "Three"])
    assert script.chats[-1][0]["content"] == ["One\n\n", {"type": "image", "image": DOG}, "Two\n\nThree"]


def test_old_turns_are_dropped_for_the_limit_on_pictures_and_for_their_tokens(script, model):
    lines = ["/attach my cat.png", "1", "/attach dog", "2", "/attach dog", "3", *["/attach dog"] * 3, "4"]
    done = chat(model, "--plain", "--limit-mm-per-prompt", '{"image": 2}', lines=lines)
    assert [*map(pictures, script.chats)] == [[CAT], [CAT, DOG], [DOG, DOG]]
    assert "no longer sees the oldest 1 turn" in done.stderr and "the limit is 2" in done.stderr
    chat(model, "--plain", "--max-model-len", 128, lines=["1", "2", "/new", *["/attach dog"] * 6, "1", "2"])
    assert [len(each) for each in script.chats[-4:]] == [1, 3, 1, 1]


@synchronous
async def test_the_screen_attaches_shows_counts_retries_and_edits_pictures(script, model):
    async with chatting(model) as user:
        await user.send("/attach dog")
        await user.sees("Attach a picture")
        await user.press("enter")
        await user.sees("+ dog", "/detach remove")
        await user.send("/detach")
        await user.paste(f"'{Path('my cat.png').absolute()}' ")
        await user.sees("+ my cat.png")
        assert user.draft == ""
        await user.say("Who?")
        await user.sees("+ my cat.png  picture, 2 KiB", f"{len(script.requests[0].prompt) + 2}/")
        await user.press("ctrl+r")
        await user.sees("2 of 2", "Enter send")
        await user.press("f4")
        await user.say(" Really?")
    assert [*map(pictures, script.chats)] == [[CAT]] * 3 and script.chats[-1][0]["content"][
        1
    ] == "Who? Really?"
    assert History().latest().branch()[0].pictures[0].content == CAT


@synchronous
async def test_a_pasted_path_stays_text_in_code_for_a_bad_file_and_for_a_text_model(script, model, tiny):
    cat, cut = (str(Path(name).absolute()) for name in ("my cat.png", "cut.png"))
    async with chatting(model) as user:
        await user.paste(cut)
        await user.sees("cut.png is damaged")
        await user.paste(" open(")
        await user.paste(cat)
        assert user.draft == f"{cut} open({cat}"
    async with chatting(tiny) as user:
        await user.paste(cat)
        await user.sees("Pasted as text")
        assert user.draft == cat
