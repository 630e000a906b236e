"""Tries a built file as a user would, and times it beside the installed command.

    .venv/bin/python scripts/binary/measure.py dist/llm

The file is copied elsewhere, and has only HOME in its environment: a new one, with a link to the hub's cache.
"""

import argparse
import json
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

from huggingface_hub.constants import HF_HUB_CACHE

sys.path.append(str(Path(__file__).resolve().parents[1]))

from benchmarks.sides import alternate

PROMPT = "What is the capital of France?"


def timed(command: list[str | Path], home: Path) -> tuple[float, str]:
    start = time.perf_counter()
    done = subprocess.run(command, env={"HOME": home}, cwd=home, input="", capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} gave {done.returncode}:\n{done.stdout}{done.stderr}")
    return time.perf_counter() - start, done.stdout.strip()


def served(binary: Path, home: Path, model: str) -> str:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    body = {
        "model": model,
        "messages": [{"role": "user", "content": PROMPT}],
        "max_tokens": 8,
        "temperature": 0,
    }
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/v1/chat/completions",
        json.dumps(body).encode(),
        {"Content-Type": "application/json"},
    )
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    command = [binary, "serve", model, "--port", str(port)]
    with subprocess.Popen(command, env={"HOME": home}, cwd=home, stderr=subprocess.DEVNULL) as server:
        try:
            for _ in range(240):
                try:
                    return json.load(opener.open(request, timeout=60))["choices"][0]["message"]["content"]
                except OSError:
                    if server.poll() is not None:
                        break
                    time.sleep(0.5)
            sys.exit("The server did not answer.")
        finally:
            server.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("binary", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a cached one")
    parser.add_argument("--runs", type=int, default=7)
    options = parser.parse_args()
    chat = ["chat", options.model, "-p", PROMPT, "--temperature", "0", "--max-tokens", "8"]
    with tempfile.TemporaryDirectory(prefix="a home ") as folder:
        home = Path(folder)
        (home / ".cache/huggingface").mkdir(parents=True)
        (home / ".cache/huggingface/hub").symlink_to(HF_HUB_CACHE)
        binary, installed = (
            Path(shutil.copy(options.binary, home / "llm")),
            Path(sys.executable).with_name("llm"),
        )
        subprocess.run(["sync", binary], check=True)  # or the first launch would wait for the copy too
        print(f"Size: {binary.stat().st_size >> 20} MiB")
        print(f"First launch: {timed([binary, '--version'], home)[0]:.1f} s")
        print(timed([binary, "doctor"], home)[1])
        print(f"chat: {timed([binary, *chat], home)[1]}")
        print(f"serve: {served(binary, home, options.model)}")
        for arguments in (["--version"], ["doctor", options.model], chat):
            commands = ((binary, *arguments), (installed, *arguments))
            [ours], [theirs] = alternate(
                commands, options.runs, lambda each: timed([*each], home)[:1]
            ).values()
            print(f"{arguments[0]}: {ours.median:.2f} s, against {theirs.median:.2f} s installed")


if __name__ == "__main__":
    main()
