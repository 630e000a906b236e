"""One stream through each HTTP route of `llm serve` beside the library. The client shares the cores."""

import json
import sys
import time
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

from snugllm import Engine, Sampling, Settings

from .sides import alternate, heading, row
from .workload import MODEL, decode_rate, flags, serving

TARGET = 0.9
MESSAGES = [{"role": "user", "content": "Tell a long story about a river."}]
# A route's fields, and what marks an event that carries text.
ROUTES = {
    "/v1/chat/completions": ("messages", "max_tokens", b'"content":"'),
    "/v1/responses": ("input", "max_output_tokens", b'"delta":"'),
    "/v1/messages": ("messages", "max_tokens", b'"text_delta"'),
}


def library_rate(engine: Engine, tokens: int) -> float:
    sampling = Sampling(temperature=0, max_tokens=tokens, ignore_eos=True)
    return decode_rate([time.perf_counter() for _ in engine.chat(MESSAGES, sampling)])


def http_rate(url: str, route: str, tokens: int) -> float:
    """From the first text to the end of the stream."""
    conversation, limit, mark = ROUTES[route]
    body = {conversation: MESSAGES, limit: tokens, "temperature": 0, "ignore_eos": True, "stream": True}
    with closing(HTTPConnection(urlsplit(url).netloc, timeout=600)) as connection:
        connection.request("POST", route, json.dumps(body))
        began = None
        for line in connection.getresponse():
            if b'"error":{' in line:
                sys.exit(line.decode())
            if began is None and mark in line and mark + b'"' not in line:
                began = time.perf_counter()
        return (tokens - 1) / (time.perf_counter() - began)


def http(model: str = MODEL, threads: int | None = None, rounds: int = 7, tokens: int = 128) -> None:
    def measure(side: str) -> list[float]:
        return [http_rate(url, side, tokens) if side in ROUTES else library_rate(engine, tokens)]

    shared, sides = {"max_model_len": 2048, "threads": threads}, ("library", *ROUTES)
    with (
        Engine(Settings(model, speculation=False, **shared)) as engine,
        serving(model, "--no-speculation", *flags(**shared)) as (_, url),
    ):
        alternate(sides, 1, measure)  # warms up
        found = alternate(sides, rounds, measure)
    print(f"{model}, {tokens} tokens: median (range) of {rounds}. The target is {TARGET:.0%}.\n")
    heading("", "Tokens/s", "Against the library")
    for side, [rates] in found.items():
        row(side, f"{rates:.1f}", f"{rates.median / found['library'][0].median:.1%}")
