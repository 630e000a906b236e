"""A conversation on a pseudo-terminal, with the real model."""

import os
import re
import select
import subprocess
import sys
import time

import pytest

from support import LLM, REAL_MODEL

# Makes the terminal the child's own, so that Ctrl-C reaches it as a signal.
LOGIN = "import os, sys; os.login_tty(os.dup(0)); os.execv(sys.argv[1], sys.argv[1:])"


class Terminal:
    def __init__(self, master):
        self.master = master

    def type(self, text):
        os.write(self.master, text.encode())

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


@pytest.fixture
def terminal(real_engine):
    master, slave = os.openpty()
    command = [sys.executable, "-P", "-c", LOGIN, LLM, "chat", REAL_MODEL, "--plain", "--temperature", "0"]
    with subprocess.Popen(command, stdin=slave, env=os.environ | {"TERM": "xterm"}) as process:
        try:
            terminal = Terminal(master)
            terminal.read_until(">>>")
            yield terminal
            terminal.type("/exit\r")
            terminal.read_until(r"\x1b\[\?2004l")
            assert process.wait(30) == 0
        finally:
            process.kill()
            os.close(master)
            os.close(slave)


@pytest.mark.parametrize("paste", ["\x1b[200~{}\x1b[201~", "{}"], ids=["bracketed", "bare"])
def test_a_paste_is_one_message(terminal, paste):
    terminal.type(paste.format("/exit\rWhat is the capital of France?"))
    terminal.read_until("France")
    assert "Paris" in terminal.say("")


def test_ctrl_c_stops_a_reply_and_keeps_the_conversation(terminal):
    terminal.type("My name is Zebulon. Write a very long story about the sea.\r")
    terminal.read_until(r"\x1b\[\?2004l.*(\w+ ){8}")
    terminal.type("\x03")
    terminal.read_until("Stopped.*>>>")
    assert "Zebulon" in terminal.say("What is my name?")
    terminal.say("/clear")
    assert "Zebulon" not in terminal.say("What is my name?")
