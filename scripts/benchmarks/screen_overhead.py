"""Decoding with the chat screen up beside `llm chat -p`, and how soon a key is answered meanwhile.

    .venv/bin/python scripts/bench_screen.py [--model ID] [--rounds N] [--cases NAME ...]

Both sides are the real command on a pseudo-terminal, alternated; the figures are medians. The model really
decodes. But no small model can be told to write a 3,000-token paragraph, so on both sides it may not stop,
and each token's text is replaced by the next few characters of the case's.
"""

import argparse
import fcntl
import itertools
import json
import os
import select
import statistics
import struct
import subprocess
import sys
import tempfile
import termios
import threading
import time
from dataclasses import dataclass, replace
from pathlib import Path

CHARACTERS_A_TOKEN = 4
KEYS = "αβγδεζηθικλμνξπρστυφ"  # in no reply, so that seeing one means that it was answered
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


def chat(case: Case, first: int, last: int, result: Path, arguments: list[str]) -> None:
    """`llm chat`, which leaves in `result` what it measured between two tokens."""
    from snugllm.__main__ import main
    from snugllm.engine.service.loop import Job
    from snugllm.tui import conversation

    text, marks, count = itertools.chain(case.opening, itertools.cycle(case.repeated)), [], itertools.count(1)
    advance, sampling_for = Job.advance, conversation.sampling_for
    main_clock = time.pthread_getcpuclockid(threading.get_ident())

    def scripted(*given):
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
    sys.argv = ["llm", "chat", "--no-speculation", *arguments]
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
    def __init__(self, command: list[str], environment: dict[str, str], size: str) -> None:
        self._master, slave = os.openpty()
        columns, rows = map(int, size.split("x"))
        fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))
        self._process = subprocess.Popen(command, stdin=slave, stdout=slave, stderr=slave, env=environment)
        os.close(slave)

    def type(self, text: str) -> None:
        os.write(self._master, text.encode())

    def read_until(self, holds) -> None:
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


def measure(options: argparse.Namespace, name: str, home: Path, *, screen: bool) -> dict:
    case, result = CASES[name], home / "result.json"
    for path in (result, *home.glob("data/history.db*")):
        path.unlink(missing_ok=True)
    if case.turns:
        save_turns(home / "data" / "history.db", case.turns)
    first = options.depth if case.is_deep else 16
    child = json.dumps([name, first, first + options.tokens, str(result)])
    arguments = [
        options.model,
        "--device",
        "cpu",
        *["--continue"] * bool(case.turns),
        *["-p", "Go"] * (not screen),
    ]
    environment = os.environ | {"SNUGLLM_HOME": str(home), "TERM": "xterm-256color", "COLORTERM": "truecolor"}
    terminal = Terminal(
        [sys.executable, "-P", __file__, "--child", child, *arguments], environment, options.size
    )
    try:
        if screen:
            terminal.read_until(lambda seen: b"Ready" in seen)
            terminal.type("Go\r")
        terminal.read_until(lambda _: result.exists())
        rate, busy = json.loads(result.read_text())
        return {"rate": rate, "busy": busy, "keys": [terminal.key_seconds(key) for key in KEYS * screen]}
    finally:
        terminal.close()


def report(name: str, plain: list[dict], screen: list[dict]) -> None:
    def median(runs: list[dict], key: str) -> float:
        return statistics.median(run[key] for run in runs)

    ratios = sorted(ours["rate"] / theirs["rate"] for ours, theirs in zip(screen, plain, strict=True))
    keys = sorted(1000 * seconds for run in screen for seconds in run["keys"])
    cells = (
        *(name, f"{median(plain, 'rate'):.1f}", f"{median(screen, 'rate'):.1f}"),
        f"{statistics.median(ratios):.2f} ({ratios[0]:.2f}–{ratios[-1]:.2f})",
        f"{1000 * median(screen, 'busy'):.0f}",
        f"{statistics.median(keys):.0f} ({keys[-1]:.0f})",
    )
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    if sys.argv[1:2] == ["--child"]:
        name, first, last, result = json.loads(sys.argv[2])
        return chat(CASES[name], first, last, Path(result), sys.argv[3:])
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=[*CASES])
    parser.add_argument("--depth", type=int, default=3000, help="where a long reply is measured from")
    parser.add_argument("--tokens", type=int, default=300, help="how many are measured")
    parser.add_argument("--size", default="120x40", help="of the terminal")
    options = parser.parse_args()
    print(
        "| Case | `-p`, tokens/s | Screen, tokens/s | Ratio (range) | Screen's CPU, ms/s | Key, ms (worst) |"
    )
    print("|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as home:
        for name in options.cases:
            runs: dict[bool, list[dict]] = {False: [], True: []}
            for number in range(options.rounds):
                for screen in (number % 2 == 1, number % 2 == 0):
                    runs[screen].append(measure(options, name, Path(home), screen=screen))
            report(name, runs[False], runs[True])
    return None


if __name__ == "__main__":
    main()
