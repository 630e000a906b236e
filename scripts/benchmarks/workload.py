"""What the benchmarks time, and the processes that they start. It uses only the public API."""

import json
import random
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import snugllm  # which loads nothing until it is used, so transformers' side is not charged for it

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
LLM = [sys.executable, "-P", "-m", "snugllm"]
PREFILL_TOKENS, DECODE_TOKENS, SHORT_PROMPT_TOKENS = 512, 64, 16
RATES = ("Decode, one stream", f"Prefill, {PREFILL_TOKENS} tokens")
MIB = 1 << 20

# From a prompt and a number of tokens to generate, to the time at which each of them was ready.
Generate = Callable[[list[int], int], list[float]]


def random_prompt(tokens: int) -> list[int]:
    """Never the same twice, so that nothing is served from the prefix cache."""
    return [random.randrange(100, 10_000) for _ in range(tokens)]


def generator(engine: "snugllm.Engine") -> Generate:
    def generate(prompt: list[int], tokens: int) -> list[float]:
        sampling = snugllm.Sampling(temperature=0, max_tokens=tokens, ignore_eos=True)
        return [time.perf_counter() for delta in engine.complete(prompt, sampling) for _ in delta.token_ids]

    return generate


def prefill_seconds(generate: Generate, tokens: int) -> float:
    prompt, start = random_prompt(tokens), time.perf_counter()
    return generate(prompt, 1)[0] - start


def decode_rate(times: list[float]) -> float:
    return (len(times) - 1) / (times[-1] - times[0])


def rates(generate: Generate) -> list[float]:
    """Those of RATES, in tokens a second, after a warm-up."""
    generate(random_prompt(4 * SHORT_PROMPT_TOKENS), 4)
    prefill = PREFILL_TOKENS / prefill_seconds(generate, PREFILL_TOKENS)
    return [decode_rate(generate(random_prompt(SHORT_PROMPT_TOKENS), DECODE_TOKENS + 1)), prefill]


def child(function: Callable[..., object], *arguments: object) -> list[str]:
    """A command that calls the function and prints its result. Arguments and result are JSON."""
    program = (
        f"import json, sys; sys.path.append({str(Path(__file__).parents[1])!r}); "
        f"from {function.__module__} import {function.__name__} as function; "
        "print(json.dumps(function(*json.loads(sys.argv[1]))), flush=True)"
    )
    return [sys.executable, "-Pc", program, json.dumps(arguments)]


def output_of(*command: object, **options: Any) -> str:
    words = [*map(str, command)]
    done = subprocess.run(words, capture_output=True, text=True, stdin=subprocess.DEVNULL, **options)
    if done.returncode:
        sys.exit(f"{done.stderr[-2000:] or done.stdout}\nThis failed: {' '.join(words)}")
    return done.stdout


def in_child(function: Callable[..., object], *arguments: object, **options: Any) -> Any:
    return json.loads(output_of(*child(function, *arguments), **options))


def flags(**options: object) -> list[str]:
    return [f"--{name.replace('_', '-')}={value}" for name, value in options.items() if value is not None]


@contextmanager
def serving(*arguments: str) -> Iterator[tuple[int, str]]:
    """`llm serve` on a free port of loopback: its process id and its URL."""
    command, log = [*LLM, "serve", *arguments, "--port", "0"], ""
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            while not (line := server.stderr.readline()).startswith("Ready"):
                if not line:
                    sys.exit(log)
                log += line
            yield server.pid, line.split()[-1]
        finally:
            server.terminate()
