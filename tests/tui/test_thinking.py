"""Thinking is turned off by a command or a setting, in the way that the model's template allows."""

import shutil

import pytest
from scripted import Thought, chatting, synchronous
from transformers import AutoTokenizer

from snugllm import Sampling
from snugllm.engine.service.startup import Listener, Process, prepare
from snugllm.engine.settings import Settings
from snugllm.tui.conversation import ChatSession
from snugllm.tui.history.records import Message, Record
from snugllm.tui.history.store import History

TURNS = "{% for m in messages %}{{ m.role }}: {{ m.content.split('</think>')[-1] }}\n{% endfor %}assistant: "
SWITCH = TURNS + "{% if enable_thinking is false %}<think></think>{% endif %}"


@pytest.mark.parametrize(
    ("ending", "on", "off", "added"),
    [
        ("{{ '</think>' if enable_thinking is false }}", {}, {"enable_thinking": False}, ""),
        ("{{ '<think>' if thinking else '</think>' }}", {"thinking": True}, {}, ""),
        ("<think>", {}, {}, "\n\n</think>\n\n"),
        ("", {}, {}, ""),
    ],
    ids=["enable_thinking", "thinking", "always", "never"],
)
def test_the_prompt_is_the_one_that_transformers_renders(home, tiny, ending, on, off, added):
    template, tokenizer = TURNS + ending, AutoTokenizer.from_pretrained(tiny)
    frontend = prepare(Settings(tiny, chat_template=template), "chat", Listener(), Process()).frontend
    for thinking, values, after in ((None, {}, ""), (True, on, ""), (False, off, added)):
        session = ChatSession(Record(sampling=Sampling(), thinking=thinking), None, print)
        prompt = session.prompt(frontend, session.question("Hi")).request.prompt
        messages = [{"role": "user", "content": "Hi"}]
        text = tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False, **values)
        assert prompt == tokenizer.encode(text + after, add_special_tokens=False)


@pytest.mark.parametrize(
    ("ending", "thinker", "added"),
    [
        ("", None, "<think>\n\n</think>\n\n"),
        ("", "a/other", ""),
        ("{{ 'Go on' if enable_thinking }}", None, ""),
    ],
    ids=["no switch", "another model thought", "a switch"],
)
def test_a_model_that_opens_its_own_thoughts_gets_an_empty_one(home, tiny, ending, thinker, added):
    template, tokenizer = TURNS + ending, AutoTokenizer.from_pretrained(tiny)
    frontend = prepare(Settings(tiny, chat_template=template), "chat", Listener(), Process()).frontend
    earlier = Message(role="assistant", reasoning="Hm.", model=thinker or str(tiny))
    session = ChatSession(Record(thinking=False, messages={earlier.id: earlier}), None, print)
    prompt = session.prompt(frontend, session.question("Hi")).request.prompt
    assert prompt == tokenizer.encode(f"user: Hi\nassistant: {added}", add_special_tokens=False)


@synchronous
async def test_the_command_and_the_setting_reach_the_prompt_and_are_saved(script, tiny, tmp_path):
    script.replies = [[Thought("Hm."), "Fine."]]
    async with chatting(shutil.copytree(tiny, tmp_path / "m"), chat_template=SWITCH) as user:
        await user.send("/think")
        await user.sees("m, thinking off")
        await user.send("Hi")
        await user.sees("This model thinks even")
        assert History().latest().thinking is False
        await user.burst(
            "\x0e\x13\x1b[Z\x1b[D\rHi\r"
        )  # a new conversation, and one step back in the settings
        await user.until(lambda: len(script.requests) == 2)
        assert "m, thinking on" in user.screen
    off, on = (request.prompt for request in script.requests)
    assert off[: len(on) - 1] == on[:-1] and len(off) > len(on) and History().latest().thinking is True
