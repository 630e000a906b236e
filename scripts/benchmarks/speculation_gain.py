"""Decoding with speculation and without. It fails if their tokens differ: on a GPU, use float32.

Drafts are n-grams, and with `--draft-model` that model's too.
"""

import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from fastapi.testclient import TestClient

from snugllm import Engine, Sampling, Settings, create_app

from .sides import alternate, heading, row
from .workload import MODEL

PASSAGE = (
    "The lighthouse at Kerrin Point was built in 1871, after three ships were lost on the reef in a single "
    "wintr. Its first keeper, Thomas Hale, lived there with his wife and four children for nineteen years. "
    "Every evning he climbed the ninety steps to light the lamp, and every morning he cleaned the soot from "
    "the lens. Supplies came by boat once a month, when the wether allowed it. In 1904 a storm carried away "
    "the landing stage, and the family lived on fish and potatoes until the spring. The lamp was converted "
    "to electricity in 1952, and the last keeper left in 1988. Today the cottage is a small musuem, which is "
    "open from April to October."
)
QUESTIONS = (
    "Why is the sky blue?",
    "How do I reverse a list in Python?",
    "What is the difference between a virus and a bacterium?",
    "Give me some tips for a job interview.",
    "Explain how compound interest works.",
    "What caused the First World War?",
    "How do I make pancakes?",
    "What does a database index do?",
)


class Task(NamedTuple):
    prompts: tuple[str, ...]
    streams: int = 1
    temperature: float = 0


TASKS = {
    "questions": Task(QUESTIONS[:4]),
    "questions-at-0.7": Task(QUESTIONS[:4], temperature=0.7),
    "editing": Task((f"Correct the spelling mistakes in this text, and give the whole text:\n\n{PASSAGE}",)),
    "prose": Task(("Write a short story about a girl who finds a map.",)),
    "prose-at-1": Task(("Write a short story about a girl who finds a map.",), temperature=1),
    **{f"{streams}-streams": Task(QUESTIONS[:streams], streams) for streams in (2, 4, 8)},
}


def decode(engine: Engine, task: Task, most_tokens: int) -> tuple[list[list[int]], float]:
    """The outputs, and their tokens a second. The prompts are in the prefix cache after the first time."""
    sampling = Sampling(temperature=task.temperature, seed=0, max_tokens=most_tokens)

    def reply(prompt: str) -> list[int]:
        deltas = engine.chat([{"role": "user", "content": prompt}], sampling)
        return [token for delta in deltas for token in delta.token_ids]

    with ThreadPoolExecutor(task.streams) as clients:
        began, outputs = time.perf_counter(), list(clients.map(reply, task.prompts))
        return outputs, sum(map(len, outputs)) / (time.perf_counter() - began)


def draft_counts(engine: Engine) -> list[float]:
    """Accepted and drafted so far, from the metrics. The client calls the app in this process."""
    text = TestClient(create_app(engine), "http://localhost").get("/metrics").text
    patterns = (rf"^vllm:spec_decode_num_{kind}_tokens_total.* (\S+)$" for kind in ("accepted", "draft"))
    return [float(re.search(pattern, text, re.MULTILINE)[1]) for pattern in patterns]


def compare(name: str, plain: Engine, speculating: Engine, rounds: int, most_tokens: int) -> None:
    def measure(engine: Engine) -> list[float]:
        tokens, rate = decode(engine, TASKS[name], most_tokens)
        outputs.append(tokens)
        if tokens != outputs[0]:
            sys.exit(f"{name}: the two sides gave different tokens.")
        return [rate]

    for engine in (plain, speculating):
        decode(engine, TASKS[name], 1)
    before, outputs = draft_counts(speculating), []
    [off], [on] = alternate((plain, speculating), rounds, measure).values()
    counts = [
        f"{(now - then) / rounds:.0f}" for now, then in zip(draft_counts(speculating), before, strict=True)
    ]
    row(name, f"{off:.1f}", f"{on:.1f}", f"{on.over(off):.2f}", " of ".join(counts))


def speculation(
    model: str = MODEL,
    draft_model: str | None = None,
    draft_quantization: str | None = None,
    tasks: tuple[str, ...] = (*TASKS,),
    rounds: int = 5,
    tokens: int = 128,
    **options: Any,
) -> None:
    options |= {"max_model_len": 512 + tokens, "max_num_seqs": 8}
    drafting = {"draft_model": draft_model, "draft_quantization": draft_quantization}
    with (
        Engine(Settings(model, speculation=False, **options)) as plain,
        Engine(Settings(model, speculation=True, **drafting, **options)) as speculating,
    ):
        heading("Task", "Plain, tokens/s", "Speculating", "Ratio", "Draft tokens accepted")
        for name in tasks:
            compare(name, plain, speculating, rounds, tokens)
