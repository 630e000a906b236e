"""What a long prompt, many choices and costly schemas do to the other requests of one `llm serve`."""

import json
import random
import re
import string
import sys
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from itertools import pairwise
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from .sides import heading, row
from .workload import MIB, flags, random_prompt, serving

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SEQUENCES, ENUMS, ENUM_STRINGS, REFERENCES = 16, 32, 8000, 600


def stream(url: str, prompt_tokens: int = 8, **body: Any) -> Iterator[float]:
    """When the response began, and then when each token came. Closing it cancels the request."""
    body |= {"prompt": random_prompt(prompt_tokens), "stream": True, "return_token_ids": True}
    with closing(HTTPConnection(urlsplit(url).netloc, timeout=600)) as connection:
        connection.request("POST", "/v1/completions", json.dumps({"ignore_eos": True} | body))
        response = connection.getresponse()
        if response.status == 429:
            return
        yield time.perf_counter()
        for line in response:
            if b'"error":{' in line:
                sys.exit(line.decode())
            if line.startswith(b"data: {"):
                yield time.perf_counter()


def first_token_seconds(url: str) -> float:
    start = time.perf_counter()
    return [*stream(url, max_tokens=1)][1] - start


def word(length: int) -> str:
    return "".join(random.choices(string.ascii_lowercase, k=length))


def beside_a_long_prompt(url: str, tokens: int) -> None:
    with closing(stream(url, tokens, max_tokens=1)) as long, ThreadPoolExecutor(1) as reader:
        start = next(long)
        first, waits = reader.submit(next, long), []
        while not first.done():
            waits.append(first_token_seconds(url))
    label = f"{len(waits)} short requests, one after another, beside a prompt of {tokens:,} tokens"
    short = f"the first one's token in {waits[0]:.2f} s, and the slowest's in {max(waits):.2f} s"
    row(label, f"{short}; the prompt's in {first.result() - start:.1f} s")


def beside_many_choices(url: str) -> None:
    with closing(stream(url, n=SEQUENCES, max_tokens=256)) as many:
        for _ in range(3 * SEQUENCES):
            next(many)
        row(f"A short request beside `n: {SEQUENCES}`", f"first token in {first_token_seconds(url):.2f} s")


def many_enums(url: str, pid: int) -> None:
    def ask(schema: dict[str, Any]) -> bool:
        return bool([*stream(url, guided_json=schema, max_tokens=32)])

    schemas = [{"enum": [word(24) for _ in range(ENUM_STRINGS)]} for _ in range(ENUMS)]
    with ThreadPoolExecutor(ENUMS) as clients:
        answered = Counter(clients.map(ask, schemas))
    with closing(HTTPConnection(urlsplit(url).netloc, timeout=600)) as connection:
        connection.request("GET", "/plan")
        plan = json.load(connection.getresponse())["plan"]
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024
    row(
        f"{ENUMS} requests at once, each with its own enum of {ENUM_STRINGS:,} strings",
        f"{answered[True]} answered, {answered[False]} got 429;"
        f" a peak of {peak / MIB:.0f} MiB against a plan of {plan['total_bytes'] / MIB:.0f}",
    )


def beside_a_costly_schema(url: str) -> None:
    objects = {
        f"d{n}": {"type": "object", "properties": {word(5): {"type": "null"}}} for n in range(REFERENCES)
    }
    items = {"anyOf": [{"$ref": f"#/$defs/{name}"} for name in objects]}
    schema = {"$defs": objects, "type": "array", "minItems": 30, "items": items}
    with closing(stream(url, max_tokens=4000)) as plain, ThreadPoolExecutor(1) as client:
        times = [next(plain), next(plain)][1:]
        costly = client.submit(list, stream(url, guided_json=schema, n=8, max_tokens=12))
        while not costly.done():
            times.append(next(plain))
        costly.result()
    longest = max(later - earlier for earlier, later in pairwise(times))
    row(
        f"A stream beside 8 choices of a schema with {REFERENCES} `$ref`s",
        f"its longest pause is {longest:.2f} s",
    )


def load(model: str = MODEL, threads: int | None = None, prompt_tokens: int = 8000) -> None:
    shared = [model, *flags(threads=threads, max_num_seqs=SEQUENCES)]
    heading("Load", "Result")
    # A small KV cache, since memory that is planned and never touched would hide what the grammars take.
    with serving(*shared, "--max-model-len=320") as (pid, url):
        first_token_seconds(url)  # warms up
        row("A short request alone", f"first token in {first_token_seconds(url):.2f} s")
        beside_many_choices(url)
        many_enums(url, pid)
    with serving(*shared, f"--max-model-len={max(4096, prompt_tokens + 64)}") as (_, url):
        first_token_seconds(url)
        beside_a_costly_schema(url)
        beside_a_long_prompt(url, prompt_tokens)
