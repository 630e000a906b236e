"""One stream with n-gram speculation and without. It fails if their tokens differ: on a GPU, use float32."""

import re
import sys
import time
from typing import Any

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
# name: (prompt, the ratio that is the goal)
TASKS = {
    "Editing": (f"Correct the spelling mistakes in this text, and give the whole text:\n\n{PASSAGE}", 2.0),
    "Free prose": ("Write a short story about a girl who finds a map.", 0.97),
}


def decode(engine: Engine, prompt: str, most_tokens: int) -> tuple[list[int], float]:
    """The output, and its tokens a second after the first."""
    sampling, tokens, times = Sampling(temperature=0, max_tokens=most_tokens), [], []
    for delta in engine.chat([{"role": "user", "content": prompt}], sampling):
        tokens += delta.token_ids
        times.append(time.perf_counter())
    if len(tokens) < 2:
        sys.exit("The output is too short to time. Give more --tokens, or another --model.")
    return tokens, (len(tokens) - 1) / (times[-1] - times[0])


def draft_counts(engine: Engine) -> list[float]:
    """Accepted and drafted so far, from the metrics. The client calls the app in this process."""
    text = TestClient(create_app(engine), "http://localhost").get("/metrics").text
    patterns = (rf"^vllm:spec_decode_num_{kind}_tokens_total.* (\S+)$" for kind in ("accepted", "draft"))
    return [float(re.search(pattern, text, re.MULTILINE)[1]) for pattern in patterns]


def compare(task: str, plain: Engine, speculating: Engine, rounds: int, most_tokens: int) -> None:
    def measure(engine: Engine) -> list[float]:
        tokens, rate = decode(engine, prompt, most_tokens)
        if tokens != expected:
            sys.exit(f"{task}: the two sides gave different tokens.")
        return [rate]

    (prompt, goal), before = TASKS[task], draft_counts(speculating)
    expected, _ = decode(plain, prompt, most_tokens)
    measure(speculating)  # both are now warm
    counts = [f"{now - then:.0f}" for now, then in zip(draft_counts(speculating), before, strict=True)]
    [off], [on] = alternate((plain, speculating), rounds, measure).values()
    row(task, len(expected), f"{off:.1f}", f"{on:.1f}", f"{on.over(off):.2f}", goal, " of ".join(counts))


def speculation(model: str = MODEL, rounds: int = 5, tokens: int = 256, **options: Any) -> None:
    options |= {"max_model_len": 512 + tokens, "max_num_seqs": 1}
    with (
        Engine(Settings(model, speculation=False, **options)) as plain,
        Engine(Settings(model, speculation=True, **options)) as speculating,
    ):
        heading("Task", "Tokens", "Plain, tokens/s", "Speculating", "Ratio", "Goal", "Draft tokens accepted")
        for task in TASKS:
            compare(task, plain, speculating, rounds, tokens)
