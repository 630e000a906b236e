"""Decoding with the chat screen up beside `llm chat -p`, and how soon a key is answered meanwhile.

Both sides are the real command on a pseudo-terminal, and the model really decodes. But no small model can be
told to write a 3,000-token paragraph, so on both sides it may not stop, and each token's text is replaced by
the next few characters of the case's. `--depth` is where in a long output the `--tokens` are timed.
"""

import fcntl
import itertools
import json
import os
import select
import struct
import subprocess
import sys
import tempfile
import termios
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from .sides import Runs, alternate, heading, row
from .workload import child

CHARACTERS_A_TOKEN = 4
KEYS = "αβγδεζηθικλμνξπρστυφ"  # in no output, so that seeing one means that it was answered
PROSE = "The keeper climbed the **long stair** each evening, trimmed the `wick`, and wrote *one line*. "
CODE = 'def trim(wick, most=3):\n    """Cut it."""\n    if wick.burnt > most:  # long\n        return 1\n\n'
MIXED = f"## Evening\n\n{PROSE * 3}\n\n- {PROSE}\n- {PROSE}\n\n```python\n{CODE}```\n\n"


@dataclass(frozen=True)
class Case:
    repeated: str
    opening: str = ""
    is_deep: bool = False
    turns: int = 0


CASES = {
    "start": Case(MIXED),
    "long-paragraph": Case(PROSE, is_deep=True),
    "long-code": Case(CODE, "```python\n", is_deep=True),
    "200-turns": Case(MIXED, turns=200),
}


def chat(name: str, first: int, last: int, result_file: str, arguments: list[str]) -> None:
    """`llm chat`, which leaves in `result` what it measured between two tokens."""
    from snugllm.__main__ import main
    from snugllm.engine.service.loop import Job
    from snugllm.tui import conversation

    case, result = CASES[name], Path(result_file)
    text, marks, count = itertools.chain(case.opening, itertools.cycle(case.repeated)), [], itertools.count(1)
    advance, sampling_for = Job.advance, conversation.sampling_for
    main_clock = time.pthread_getcpuclockid(threading.get_ident())

    def scripted(*given: object) -> object:
        if (delta := advance(*given)) is None:  # still in the prompt
            return None
        if (token := next(count)) in (first, last):
            marks.append((time.perf_counter(), time.clock_gettime(main_clock)))
        if token == last:
            seconds, busy = (after - before for before, after in zip(*marks, strict=True))
            result.with_suffix(".new").write_text(json.dumps([(last - first) / seconds, busy / seconds]))
            result.with_suffix(".new").rename(result)
        return replace(delta, text="".join(itertools.islice(text, CHARACTERS_A_TOKEN)))

    Job.advance = scripted
    conversation.sampling_for = lambda *given: replace(sampling_for(*given), ignore_eos=True)
    sys.argv = ["llm", "chat", "--device", "cpu", "--no-speculation", *arguments]
    main()


def save_turns(path: Path, turns: int) -> None:
    from snugllm.tui.history.records import Message, Record
    from snugllm.tui.history.store import History

    record, history = Record(title="Long"), History(path)
    for role, text in [("user", "Tell me more."), ("assistant", MIXED)] * turns:
        message = Message(role=role, text=text, parent=record.head, ending="done", model="model")
        record.messages[message.id], record.head = message, message.id
    history.save(record, ())
    history.close()


class Terminal:
    def __init__(self, command: list[str], home: str, size: str) -> None:
        environment = os.environ | {"SNUGLLM_HOME": home, "TERM": "xterm-256color", "COLORTERM": "truecolor"}
        self._master, slave = os.openpty()
        columns, rows = map(int, size.split("x"))
        fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))
        self._process = subprocess.Popen(command, stdin=slave, stdout=slave, stderr=slave, env=environment)
        os.close(slave)

    def type(self, text: str) -> None:
        os.write(self._master, text.encode())

    def read_until(self, holds: Callable[[bytes], bool]) -> None:
        seen = b""
        while not holds(seen):
            if select.select([self._master], [], [], 0.05)[0]:
                try:
                    seen = seen[-2000:] + os.read(self._master, 1 << 16)
                except OSError:
                    sys.exit(f"The chat ended early: {seen.decode(errors='replace')}")

    def key_seconds(self, key: str) -> float:
        pause_end = time.perf_counter() + 0.137  # out of step with the frames
        self.read_until(lambda _: time.perf_counter() > pause_end)
        start = time.perf_counter()
        self.type(key)
        self.read_until(lambda seen: key.encode() in seen)
        return time.perf_counter() - start

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        os.close(self._master)


def screen(
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    rounds: int = 5,
    cases: tuple[str, ...] = (*CASES,),
    depth: int = 3000,
    tokens: int = 300,
    size: str = "120x40",
) -> None:
    def measure(name: str, key_ms: list[float], with_screen: bool) -> list[float]:
        """Tokens a second, and the main thread's share of the time."""
        case, result = CASES[name], Path(home, "result.json")
        for path in (result, *Path(home).glob("data/history.db*")):
            path.unlink(missing_ok=True)
        if case.turns:
            save_turns(Path(home, "data", "history.db"), case.turns)
        first = depth if case.is_deep else 16
        arguments = [model, *["--continue"] * bool(case.turns), *["-p", "Go"] * (not with_screen)]
        terminal = Terminal(child(chat, name, first, first + tokens, str(result), arguments), home, size)
        try:
            if with_screen:
                terminal.read_until(lambda seen: b"Ready" in seen)
                terminal.type("Go\r")
            terminal.read_until(lambda _: result.exists())
            key_ms += [1000 * terminal.key_seconds(key) for key in KEYS * with_screen]
            return json.loads(result.read_text())
        finally:
            terminal.close()

    heading("Case", "`-p`, tokens/s", "Screen, tokens/s", "Ratio", "Screen's CPU, ms/s", "Key, ms")
    with tempfile.TemporaryDirectory() as home:
        for name in cases:
            key_ms: list[float] = []
            found = alternate((False, True), rounds, partial(measure, name, key_ms))
            (plain, _), (drawn, busy) = found.values()
            row(name, plain, drawn, drawn.over(plain), round(1000 * busy.median), f"{Runs(key_ms):.0f}")
