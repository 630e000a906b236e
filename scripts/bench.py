"""Runs one benchmark: `.venv/bin/python scripts/bench.py TASK`. `TASK --help` gives its options."""

import argparse
import inspect
import os
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent))

# A task is the function of its name in one of these files. Its parameters are its options.
TASKS = {
    "speed": "speed_vs_transformers",
    "llama.cpp": "speed_vs_llama_cpp",
    "against": "speed_vs_checkout",
    "embeddings": "embedding_speed",
    "launch": "speed_vs_transformers",
    "bandwidth": "bandwidth_share",
    "pictures": "picture_speed",
    "picture_memory": "picture_speed",
    "prefill": "prefill_scaling",
    "speculation": "speculation_gain",
    "http": "http_overhead",
    "load": "under_load",
    "scheduler": "scheduler_overhead",
    "screen": "screen_overhead",
    "offload": "experts_on_disk",
    "memory": "peak_memory",
    "transcription": "transcription",
    "swaps": "model_swaps",
    "accuracy": "logprob_accuracy",
    "quality": "quantisation_quality",
    "gguf_quality": "gguf_quality",
}
ALSO_ON_A_GPU = ("against", "speculation", "http")  # for the rest, gpu_check.py measures a GPU


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return int(text)


def add_option(parser: argparse.ArgumentParser, parameter: inspect.Parameter) -> None:
    if parameter.kind is parameter.VAR_KEYWORD:  # these go to Settings
        parser.add_argument("--dtype", default="auto")
        parser.add_argument("--quantization")
        parser.add_argument("--threads", type=positive)
        return
    name, default = parameter.name, parameter.default
    how: dict[str, Any] = {"type": positive if parameter.annotation in (int, int | None) else str}
    if isinstance(default, bool):
        how = {"action": "store_true"}
    elif isinstance(default, tuple):
        how = {"nargs": "+", "choices": default}
    if default is not parameter.empty:
        name, how = f"--{name.replace('_', '-')}", how | {"default": default, "help": "default: %(default)s"}
    parser.add_argument(name, **how)


def main() -> None:
    words = sys.argv[1:]
    if Path(sys.argv[0]).stem.startswith("bench_"):  # a link: bench_http.py is `bench.py http`
        words.insert(0, Path(sys.argv[0]).stem.removeprefix("bench_"))
    elif not words or (words[0].startswith("--") and words[0] != "--help"):
        words.insert(0, "speed")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    task = parser.parse_args(words[:1]).task
    if task not in ALSO_ON_A_GPU:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    module = import_module(f"benchmarks.{TASKS[task]}")  # only this one, since some import torch
    parser = argparse.ArgumentParser(f"bench.py {task}", description=module.__doc__)
    run = getattr(module, task.replace(".", "_"))
    for parameter in inspect.signature(run).parameters.values():
        add_option(parser, parameter)
    run(**vars(parser.parse_args(words[1:])))


if __name__ == "__main__":
    main()
