"""Decode and prefill beside another checkout's. It fails unless greedy logprobs are the same bits."""

import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import snugllm

from .sides import alternate, heading, row
from .workload import MODEL, RATES, generator, in_child, rates

PROMPTS = ("The history of the lighthouse", "The keeper climbed the long stair each evening. " * 60)


def measure(model: str, options: dict[str, Any]) -> tuple[str, str, list[float]]:
    """The package that ran, its logprobs as text, which keeps every bit, and its rates."""
    sampling = snugllm.Sampling(temperature=0, max_tokens=32, ignore_eos=True, logprobs=20)
    with snugllm.Engine(snugllm.Settings(model, **options, max_model_len=1024, speculation=False)) as engine:
        deltas = [delta for prompt in PROMPTS for delta in engine.complete(prompt, sampling)]
        logprobs = json.dumps([(delta.token_ids, delta.logprobs, delta.top_logprobs) for delta in deltas])
        return snugllm.__path__[0], logprobs, rates(generator(engine))


def against(checkout: str, model: str = MODEL, rounds: int = 5, **options: Any) -> None:
    roots = {"This": Path(__file__).resolve().parents[2], "Other": Path(checkout).resolve()}
    logprobs: set[str] = set()

    def run_side(side: str) -> list[float]:
        folder = Path(scratch, side)  # with a home of its own, so that no compiled kernel is shared
        environment = os.environ | {"PYTHONPATH": str(folder), "SNUGLLM_HOME": str(folder / "home")}
        package, found, figures = in_child(measure, model, options, env=environment)
        if Path(package).resolve() != roots[side]:
            sys.exit(f"{roots[side]} is not a checkout of snugllm: {package} was imported instead.")
        logprobs.add(found)
        return figures

    with tempfile.TemporaryDirectory() as scratch:
        for side, root in roots.items():  # the root is the package, whatever its folder is called
            Path(scratch, side).mkdir()
            Path(scratch, side, "snugllm").symlink_to(root)
        alternate(roots, 1, run_side)  # compiles the kernels
        found = alternate(roots, rounds, run_side)
    print(f"{model}, against {roots['Other']}: median (range) of {rounds}\n")
    heading("Tokens/s", *roots, "Ratio")
    for label, ours, theirs in zip(RATES, *found.values(), strict=True):
        row(label, ours, theirs, ours.over(theirs))
    if len(logprobs) > 1:
        sys.exit("\nGreedy logprobs differ.")
    print("\nGreedy logprobs are bit-identical.")
