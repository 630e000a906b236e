"""`--plain` and `-p` with a scripted engine, and the history that they share with the screen."""

import io
import json

import pytest
from scripted import Script, Thought
from typer.testing import CliRunner

from snugllm import Error
from snugllm.cli import launch
from snugllm.cli.main import app
from snugllm.cli.terminal import ReplyWriter
from snugllm.tui.history.store import History
from snugllm.tui.model_manager import ModelChoice
from snugllm.tui.preferences import Preferences


@pytest.fixture
def script(tmp_path, monkeypatch):
    script = Script()
    script.install(monkeypatch)
    monkeypatch.setattr(launch.gc, "freeze", lambda: None)
    monkeypatch.setattr("snugllm.cli.chat.reading.piped_text", str)
    monkeypatch.setenv("SNUGLLM_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    return script


def chat(*arguments, lines=()):
    return CliRunner().invoke(app, ["chat", *map(str, arguments)], "\n".join(lines), catch_exceptions=False)


def test_slash_commands_manage_the_history(script, tiny, tmp_path):
    (tmp_path / "My Notes").write_text("Zebra")
    chat(tiny, "--plain", lines=["/attach My Notes", "Cats", "/retry", "/rename [b]Pets\x1b", "/new", "Dogs"])
    assert "[b]Pets␛  3 messages" in chat("--plain", lines=["/list"]).stderr
    found = chat("--plain", lines=["/search zEBRA"]).stderr
    assert "Pets" in found and "Dogs" not in found
    done = chat(
        "--plain", lines=["/resume 9", "/RESUME 1", "More", "/export json", "/export 2 D.md", "/delete 2"]
    )
    assert done.stdout == "Fine.\n" and "no conversation 9" in done.stderr
    assert [message["content"] for message in script.chats[-1]] == [
        "My Notes:\n```\nZebra\n```\n\nCats",
        "Fine.",
        "More",
    ]
    assert len(json.loads((tmp_path / "b-pets.json").read_text())["messages"]) == 5
    assert "Dogs" in (tmp_path / "D.md").read_text() and len(History().search()) == 1


def test_what_is_not_sent_is_named_and_a_list_fits_the_width(script, tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "60")
    (tmp_path / "big").write_text("word " * 999)
    done = chat(tiny, "--plain", lines=["/attach big", "Sum up", "/system Be brief.", "long " * 20, "/list"])
    assert "no longer attached: big" in done.stderr and "no command /system" in done.stderr
    assert [chat[0]["content"] for chat in script.chats] == ["long " * 20]
    assert (listed := done.stderr.splitlines()[-1]).endswith("…  2 messages, just now") and len(listed) <= 60


def test_continue_takes_the_model_and_settings_and_only_conversations_are_saved(script, tiny, copy):
    chat(copy, "-p", "Unsaved")
    with pytest.raises(Error, match="no saved conversation"):
        chat("--continue", "-p", "Hi")
    chat(tiny, "--plain", "--system", "Be brief.", "--temperature", "0.5", lines=["One"])
    chat(copy, "--continue", "--no-save", "--plain", lines=["Secret"])
    chat("--continue", "-p", "Two", "--max-tokens", "7")
    assert [message["content"] for message in script.chats[-1]] == ["Be brief.", "One", "Fine.", "Two"]
    assert (script.requests[-1].sampling.temperature, script.requests[-1].max_tokens) == (0.5, 7)
    assert script.log[-1] == f"close {tiny.name}" and len(History().latest().messages) == 4


def test_reasoning_goes_to_stderr_and_is_dim_on_a_terminal(script, tiny, monkeypatch):
    script.replies = [[Thought("Hm\x1b"), Thought(", yes."), "Yes."]]
    done = chat(tiny, "-p", "Well?")
    assert done.stdout == "Yes.\n" and done.stderr.endswith("Hm␛, yes.\n")
    monkeypatch.setenv("TERM", "xterm")
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    ReplyWriter(terminal, dim=True).write("Hm ")
    assert terminal.getvalue() == "\x1b[2mHm\x1b[22m"


def test_thinking_is_set_by_a_flag_and_a_command_and_is_continued(script, tiny):
    template = "{{ messages[-1].content }}{% if enable_thinking is false %}<think></think>{% endif %}"
    words = (tiny, "--chat-template", template)
    done = chat(*words, "--plain", "--no-think", lines=["Hi", "/think", "Hi", "/think maybe", "/think off"])
    assert "Thinking is on." in done.stderr and "cannot be maybe" in done.stderr
    chat(*words, "--continue", "-p", "Hi")
    chat(*words, "--continue", "--think", "-p", "Hi")
    off, on, continued, flagged = (request.prompt for request in script.requests)
    assert off == continued != on == flagged


def test_an_unknown_command_is_caught_and_a_doubled_slash_sends_it(script, tiny):
    done = chat(tiny, "--plain", lines=["/", "/set temperature 0", "/exit now", "//set temperature 0"])
    assert all(text in done.stderr for text in ("/retry", "no command /set.", "/exit takes no text"))
    assert [chat[0]["content"] for chat in script.chats] == ["/set temperature 0"]


def test_a_conversation_takes_the_pickers_choice_unless_a_flag_overrides_it(script, tiny):
    Preferences(saves=True).keep_choice(ModelChoice(str(tiny), {"max_model_len": 96}), {})
    for named in ([tiny], []):
        told = chat(*named, "--plain").stderr
        assert "picker: --max-model-len 96" in told and "context of 96 tokens" in told
    assert "context of 80 tokens" in chat(tiny, "--plain", "--max-model-len", 80).stderr
    assert "context of 96 tokens" not in chat(tiny, "-p", "Hi").stderr
