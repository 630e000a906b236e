"""Makes the pictures in docs/images from the real program.

.venv/bin/python scripts/screenshots.py [NAME ...]
"""

import argparse
import asyncio
import io
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

IMAGES = Path(__file__).parents[1] / "docs" / "images"
MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DOCTORS_OPTIONS = ("--gpu", "RTX 3060")
QUESTION = "Write a short Python function that formats a number of bytes, such as 1.5 GiB."


async def _chat() -> str:
    from snugllm import Sampling
    from snugllm.tui.app import ChatApp
    from snugllm.tui.history.records import Record
    from snugllm.tui.history.store import History

    record = Record(sampling=Sampling(temperature=0))
    app = ChatApp(MODEL, {}, record, History())

    async def until(holds: Callable[[], object]) -> None:
        while not holds():
            if len(app.screen_stack) > 1:
                sys.exit(f"{MODEL} did not load. `llm chat {MODEL}` says why.")
            await asyncio.sleep(0.2)
        await asyncio.sleep(1)

    async with app.run_test(size=(96, 30)) as pilot:
        await until(lambda: app.models.service)
        app.chat.editor.put(QUESTION)
        await pilot.press("enter")
        await until(lambda: record.head and record.branch()[-1].ending)
        return app.export_screenshot(title="llm chat", simplify=True)


def chat() -> str:
    return asyncio.run(_chat())


def doctor() -> str:
    from rich.console import Console
    from rich.terminal_theme import MONOKAI
    from rich.text import Text

    command = [sys.executable, "-P", "-m", "snugllm", "doctor", MODEL, *DOCTORS_OPTIONS]
    environment = os.environ | {"FORCE_COLOR": "1", "TERM": "xterm-256color", "COLUMNS": "96"}
    shown = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    terminal = Console(record=True, width=96, file=io.StringIO())
    terminal.print(Text.from_ansi(shown.rstrip()), overflow="fold")
    return terminal.export_svg(title=shlex.join(["llm", *command[4:]]), theme=MONOKAI)


PICTURES = {"chat": chat, "doctor": doctor}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(PICTURES))
    names = parser.parse_args().names or PICTURES
    for name in ("NO_COLOR", "COLORFGBG"):
        os.environ.pop(name, None)
    IMAGES.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as home:
        os.environ["SNUGLLM_HOME"] = home
        for name in names:
            # Rich names a web font, which looking at the picture would fetch.
            picture = re.sub(r"\s*@font-face \{.*?\}", "", PICTURES[name](), flags=re.DOTALL)
            if found := [
                path for path in (home, str(Path.home()), str(IMAGES.parents[1])) if path in picture
            ]:
                sys.exit(f"The picture of {name} shows {found[0]}.")
            (IMAGES / f"{name}.svg").write_text(picture, encoding="utf-8")
            print(f"docs/images/{name}.svg")


if __name__ == "__main__":
    main()
