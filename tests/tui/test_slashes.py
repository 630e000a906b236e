"""The menu of slash commands, and what is a command and what a message."""

import pytest
from scripted import chatting, synchronous

from snugllm import Error
from snugllm.tui import slashes
from snugllm.tui.commands import COMMANDS, completions, typed_action


@pytest.mark.parametrize("line", ["/usr/bin/env fails", "// a comment", "//", "/ 2", "/new\nline", "/* c */"])
def test_a_message_may_begin_with_a_slash(line):
    assert typed_action(line) is None and slashes.unescaped(line) == line == slashes.escaped(line)


@pytest.mark.parametrize("line", ["/set temperature 0", "/no_think", "/Load x", "/top-p\t1", "/copy that"])
def test_anything_like_a_command_is_caught_unless_its_slash_is_doubled(line):
    with pytest.raises(Error, match="sends this as text"):
        typed_action(line)
    assert typed_action(f"/{line}") is None and slashes.unescaped(slashes.escaped(line)) == line


def test_the_menu_has_every_command_once_and_every_name_runs_its_own():
    assert {*completions("/").values()} == {command for command in COMMANDS if command.slashes}
    assert next(iter(completions("/"))) == "/help"
    for command in COMMANDS:
        assert all(next(iter(completions(f"/{name}").values())) == command for name in command.slashes)


@synchronous
async def test_the_menu_completes_and_runs_and_an_unknown_command_can_be_sent(script, tiny):
    async with chatting(tiny) as user:
        await user.burst("/")
        await user.sees("/help", "/retry", "Tab complete")
        await user.burst("re\x1b[B\t")
        assert user.draft == "/resume " and "Tab complete" not in user.screen
        await user.burst("\x03/se")
        await user.sees("/settings")
        await user.press("escape")
        assert "/settings" not in user.screen and user.draft == "/se"
        await user.burst("t\r")
        await user.sees("Settings of this conversation")
        await user.press("escape")

        await user.send("/set temperature 0")
        await user.sees("no command /set.", "/settings?")
        assert not script.chats
        await user.press("enter")
        await user.sees("Fine.", "Enter send")
        await user.say("//help")
        await user.press("up")
        assert user.draft == "//help"
    assert [each["content"] for each in script.chats[-1]] == ["/set temperature 0", "Fine.", "/help"]
