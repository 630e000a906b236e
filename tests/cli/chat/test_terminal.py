"""A conversation on a pseudo-terminal, with the real model."""

import base64
import os
import re
import select
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest

from snugllm.tui.history.store import History
from support import LLM, REAL_MODEL

# Makes the terminal the child's own, so that Ctrl-C reaches it as a signal, even from a background job.
LOGIN = """
import os, signal, sys
os.login_tty(os.dup(0))
signal.signal(signal.SIGINT, signal.SIG_DFL)
os.execv(sys.argv[1], sys.argv[1:])
"""


class Terminal:
    def __init__(self, master):
        self.master = master

    def type(self, text):
        os.write(self.master, os.fsencode(text))

    def read_until(self, pattern):
        seen, deadline = "", time.monotonic() + 120
        while not re.search(pattern, seen, re.DOTALL):
            assert select.select([self.master], [], [], max(0, deadline - time.monotonic()))[0], seen
            seen += os.read(self.master, 4096).decode(errors="replace")
        return seen

    def say(self, text):
        """What is shown from sending the message until the next prompt."""
        self.type(text + "\r")
        return self.read_until(r"\x1b\[\?2004l.*\x1b\[\?2004h.*>>>").rpartition("\x1b[?2004l")[2]


@contextmanager
def on_a_terminal(*arguments):
    master, slave = os.openpty()
    command = [sys.executable, "-P", "-c", LOGIN, LLM, "chat", *arguments, "--temperature", "0"]
    no_clipboard = dict.fromkeys(("DISPLAY", "WAYLAND_DISPLAY", "TMUX"), "")
    with subprocess.Popen(command, stdin=slave, env=os.environ | no_clipboard | {"TERM": "xterm"}) as process:
        try:
            yield Terminal(master), process
        finally:
            process.kill()
            os.close(master)
            os.close(slave)


@pytest.fixture(scope="module")
def plain_chat(real_engine):
    with on_a_terminal(REAL_MODEL, "--plain", "--threads", "1") as (terminal, process):
        terminal.read_until(">>>")
        yield terminal
        terminal.type("/exit\r")
        terminal.read_until(r"\x1b\[\?2004l")
        assert process.wait(30) == 0


@pytest.fixture
def terminal(plain_chat):
    plain_chat.say("/clear")
    return plain_chat


def test_the_screen_loses_nothing_to_a_kill_and_gives_the_terminal_back(tiny):
    with on_a_terminal(tiny, "--max-tokens", "3") as (terminal, process):
        terminal.read_until("Ready")
        terminal.type("\x1b[200~\x1b[1mone\udce9\r\x1b[201~\ntwo\x1b[13;2uthree\r")
        terminal.read_until("You")
        process.send_signal(signal.SIGKILL)
    sent = "␛[1mone\ufffd\n\ntwo\nthree"
    assert History().latest().branch()[0].text == sent

    with on_a_terminal("--continue") as (terminal, process):
        terminal.read_until("three.*Ready")
        if sys.platform == "linux":  # as native code would
            with open(f"/proc/{process.pid}/fd/2", "a") as stderr:
                stderr.write("stray\x07")
        terminal.type("\x1b[1;5A\x1b[1;5A\x19")
        copied = f"\x1b]52;c;{base64.b64encode(sent.encode()).decode()}\x07"
        assert "stray" not in terminal.read_until(re.escape(copied))
        terminal.type("\x11")
        after = terminal.read_until("llm chat --continue").partition("\x1b[?1049l")[2]
        assert process.wait(30) == 0 and ("stray␇" in after or sys.platform != "linux")


@pytest.mark.parametrize("paste", ["\x1b[200~{}\x1b[201~", "{}"], ids=["bracketed", "bare"])
def test_a_paste_is_one_message(terminal, paste):
    terminal.type(paste.format("/exit\rWhat is the capital of France?"))
    terminal.read_until("France")
    assert "Paris" in terminal.say("")


def test_keys_that_arrive_together_keep_their_order_and_tab_completes_a_command(terminal):
    assert "Renamed to hello world." in terminal.say("/ren\thelo\x7flo world")
    terminal.type("/re\t")
    terminal.read_until("/retry  /resume  /rename")
    terminal.type("\x15")


def test_ctrl_c_stops_a_reply_and_keeps_the_conversation(terminal):
    terminal.type("My name is Zebulon. Write a very long story about the sea.\r")
    terminal.read_until(r"\x1b\[\?2004l.*(\w+ ){8}")
    terminal.type("\x03")
    terminal.read_until("Stopped.*>>>")
    assert "Zebulon" in terminal.say("What is my name?")
    terminal.say("/clear")
    assert "Zebulon" not in terminal.say("What is my name?")
