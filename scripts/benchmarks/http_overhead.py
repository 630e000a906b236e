"""One stream through HTTP beside the library: the same model and settings, sides alternated, medians.

    .venv/bin/python scripts/bench_http.py [--model ID] [--rounds N] [--tokens N] [--threads N]

The server is `llm serve` on loopback, in a process of its own. The client shares the machine's cores with it.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from http.client import HTTPConnection
from urllib.parse import urlsplit

from snugllm import Engine, Sampling, Settings

TARGET = 0.9
CONTEXT_TOKENS = 2048
MESSAGES = [{"role": "user", "content": "Tell a long story about a river."}]
# A route's fields, and what marks an event that carries text.
ROUTES = {
    "/v1/chat/completions": ("messages", "max_tokens", b'"content":"'),
    "/v1/responses": ("input", "max_output_tokens", b'"delta":"'),
    "/v1/messages": ("messages", "max_tokens", b'"text_delta"'),
}


@contextmanager
def serving(options: argparse.Namespace) -> Iterator[str]:
    command = [
        sys.executable,
        "-P",
        "-m",
        "snugllm",
        "serve",
        options.model,
        "--port",
        "0",
        "--no-speculation",
    ]
    command += ["--max-model-len", str(CONTEXT_TOKENS)]
    command += ["--threads", str(options.threads)] if options.threads else []
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            log = []
            for line in server.stderr:
                log.append(line)
                if line.startswith("Ready"):
                    yield urlsplit(line.split()[-1]).netloc
                    return
            sys.exit("".join(log))
        finally:
            server.terminate()


def library_rate(engine: Engine, tokens: int) -> float:
    sampling = Sampling(temperature=0, max_tokens=tokens, ignore_eos=True)
    times = [time.perf_counter() for _ in engine.chat(MESSAGES, sampling)]
    return (tokens - 1) / (times[-1] - times[0])


def http_rate(address: str, route: str, tokens: int) -> float:
    """From the first text to the end of the stream."""
    conversation, limit, mark = ROUTES[route]
    body = {conversation: MESSAGES, limit: tokens, "temperature": 0, "ignore_eos": True, "stream": True}
    with closing(HTTPConnection(address, timeout=600)) as connection:
        connection.request("POST", route, json.dumps(body))
        began = None
        for line in connection.getresponse():
            if b'"error":{' in line:
                sys.exit(line.decode())
            if began is None and mark in line and mark + b'"' not in line:
                began = time.perf_counter()
        return (tokens - 1) / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    settings = Settings(
        options.model, max_model_len=CONTEXT_TOKENS, threads=options.threads, speculation=False
    )
    with Engine(settings) as engine, serving(options) as address:
        sides = {"library": partial(library_rate, engine)}
        sides |= {route: partial(http_rate, address, route) for route in ROUTES}
        rates = {name: [] for name in sides}
        for turn in range(1 + options.rounds):
            for name in list(sides)[:: -1 if turn % 2 else 1]:
                rates[name].append(sides[name](options.tokens))
    medians = {name: statistics.median(each[1:]) for name, each in rates.items()}  # the first round warms up
    print(f"{options.model}, {options.tokens} tokens, {options.rounds} rounds. The target is {TARGET:.0%}.")
    for name, median in medians.items():
        spread = f"{min(rates[name][1:]):.1f} to {max(rates[name][1:]):.1f}"
        print(f"{name:22} {median:7.1f} tokens/s ({spread})  {median / medians['library']:.1%}")


if __name__ == "__main__":
    main()
