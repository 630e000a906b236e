"""Decoding with speculation and without: one stream, sides alternated, medians and ranges.

    .venv/bin/python scripts/bench_speculation.py [--model ID] [--quantization TYPE] [--rounds N] [--tokens N]

It fails if the two sides give different tokens. On a GPU that takes --dtype float32.
"""

import argparse
import statistics
import sys
import time

from snugllm import Engine, Sampling, Settings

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
    """The reply, and its tokens a second after the first."""
    sampling, tokens, times = Sampling(temperature=0, max_tokens=most_tokens), [], []
    for delta in engine.chat([{"role": "user", "content": prompt}], sampling):
        tokens += delta.token_ids
        times.append(time.perf_counter())
    if len(tokens) < 2:
        sys.exit("The reply is too short to time. Give more --tokens, or another --model.")
    return tokens, (len(tokens) - 1) / (times[-1] - times[0])


def spread(values: list[float], digits: int) -> str:
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def compare(plain: Engine, speculating: Engine, options: argparse.Namespace) -> None:
    print("| Task | Tokens | Plain, tokens/s | Speculating | Ratio | Goal | Accepted of proposed |")
    print("|---" * 7 + "|")
    loop = speculating._service.check_ready()
    for task, (prompt, goal) in TASKS.items():
        decode(plain, prompt, options.tokens)
        before = loop.load
        expected, _ = decode(speculating, prompt, options.tokens)
        accepted = loop.load.accepted_tokens - before.accepted_tokens
        drafts = loop.load.draft_tokens - before.draft_tokens
        rates: dict[Engine, list[float]] = {plain: [], speculating: []}
        for turn in range(options.rounds):
            for engine in (plain, speculating)[:: -1 if turn % 2 else 1]:
                tokens, rate = decode(engine, prompt, options.tokens)
                if tokens != expected:
                    sys.exit(f"{task}: the two sides gave different tokens.")
                rates[engine].append(rate)
        ratios = [on / off for off, on in zip(*rates.values(), strict=True)]
        figures = " | ".join((spread(rates[plain], 1), spread(rates[speculating], 1), spread(ratios, 2)))
        print(f"| {task} | {len(expected)} | {figures} | {goal} | {accepted} of {drafts} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--quantization")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=256)
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    shared = {name: getattr(options, name) for name in ("model", "quantization", "dtype", "threads")}
    shared |= {"max_model_len": 512 + options.tokens, "max_num_seqs": 1}
    with (
        Engine(Settings(speculation=False, **shared)) as plain,
        Engine(Settings(speculation=True, **shared)) as speculating,
    ):
        compare(plain, speculating, options)


if __name__ == "__main__":
    main()
