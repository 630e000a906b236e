"""snugllm beside its peers: the same weights, threads and token counts, sides alternated, medians.

    .venv/bin/python scripts/bench.py speed [--model ID] [--rounds N]
    .venv/bin/python scripts/bench.py llama.cpp --llama-cpp FOLDER [--model ID] [--rounds N]
    .venv/bin/python scripts/bench.py launch [--model ID] [--rounds N]
    .venv/bin/python scripts/bench.py prefill [--model ID] [--quantization KIND]
    .venv/bin/python scripts/bench.py accuracy [--model ID]
    .venv/bin/python scripts/bench.py quality [--model ID]
    .venv/bin/python scripts/bench.py memory [--model ID] [--max-model-len N]

`speed` and `launch` are beside transformers. The sides never share a process.
"""

import argparse
import contextlib
import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # transformers' side is not charged for importing us
    from snugllm import Engine

LLM = [sys.executable, "-P", "-m", "snugllm"]
QUESTION = "Name a river."
PREFILL_TOKENS, DECODE_TOKENS, SHORT_PROMPT_TOKENS = 512, 64, 16
MIB = 1 << 20
KINDS = ("bf16", "int8", "int4")
QUIET = {"stdin": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}

# From a prompt and a number of tokens to generate, to the time at which each of them was ready.
Generate = Callable[[list[int], int], list[float]]


def random_prompt(tokens: int) -> list[int]:
    """Never the same twice, so that nothing is served from the prefix cache."""
    return [random.randrange(100, 10_000) for _ in range(tokens)]


def spread(runs: list[float]) -> str:
    return f"{statistics.median(runs):.3g} ({min(runs):.3g}–{max(runs):.3g})"


def token_times(engine: "Engine", prompt: list[int], tokens: int) -> list[float]:
    from snugllm import Sampling

    sampling = Sampling(temperature=0, max_tokens=tokens, ignore_eos=True)
    return [time.perf_counter() for delta in engine.complete(prompt, sampling) for _ in delta.token_ids]


def our_generator(options: argparse.Namespace) -> Generate:
    from snugllm import Engine, Settings

    shared = {name: getattr(options, name) for name in ("dtype", "threads", "quantization")}
    return partial(token_times, Engine(Settings(options.model, speculation=False, **shared)))


def their_generator(options: argparse.Namespace) -> Generate:
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(options.threads)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype)

    class Clock(list[float]):
        def put(self, _: object) -> None:
            self.append(time.perf_counter())

        def end(self) -> None:
            pass

    def generate(prompt: list[int], tokens: int) -> list[float]:
        clock, ids = Clock(), torch.tensor([prompt])
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, streamer=clock, **lengths)
        return clock[1:]  # the first call is for the prompt

    return generate


def rates(options: argparse.Namespace) -> None:
    generate = (our_generator if options.side == "snugllm" else their_generator)(options)
    generate(random_prompt(4 * SHORT_PROMPT_TOKENS), 4)
    start = time.perf_counter()
    prefill = PREFILL_TOKENS / (generate(random_prompt(PREFILL_TOKENS), 1)[0] - start)
    times = generate(random_prompt(SHORT_PROMPT_TOKENS), DECODE_TOKENS + 1)
    print(json.dumps([DECODE_TOKENS / (times[-1] - times[0]), prefill]))


def their_first_token(options: argparse.Namespace) -> None:
    from transformers import AutoTokenizer

    messages = [{"role": "user", "content": QUESTION}]
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    their_generator(options)(
        tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"], 1
    )
    print("token", flush=True)


def child(options: argparse.Namespace, *words: str) -> list[str]:
    shared = ["--dtype", options.dtype, "--threads", str(options.threads)]
    return [sys.executable, __file__, "--model", options.model, *shared, *words]


def alternated(sides: list[str], rounds: int, measure: Callable[[str], list[float]]) -> dict[str, list]:
    """For each side, the runs of each figure."""
    results: dict[str, list[list[float]]] = {side: [] for side in sides}
    for index in range(rounds):
        for side in sides[:: -1 if index % 2 else 1]:
            results[side].append(measure(side))
    return {side: list(zip(*runs, strict=True)) for side, runs in results.items()}


def speed(options: argparse.Namespace) -> None:
    def measure(side: str) -> list[float]:
        return json.loads(subprocess.check_output(child(options, "rates", "--side", side), **QUIET))

    print(f"{options.model}, {options.dtype}, {options.threads} threads: median (range) of {options.rounds}")
    results = alternated(["snugllm", "transformers"], options.rounds, measure)
    print("\n| Tokens/s | snugllm | transformers | Ratio |\n|---|---|---|---|")
    for label, ours, theirs in zip(
        ("Decode", f"Prefill of {PREFILL_TOKENS}"), *results.values(), strict=True
    ):
        ratio = statistics.median(ours) / statistics.median(theirs)
        print(f"| {label} | {spread(ours)} | {spread(theirs)} | {ratio:.2f} |")


def launch(options: argparse.Namespace) -> None:
    ours = [*LLM, "chat", options.model, "--dtype", options.dtype, "--threads", str(options.threads)]
    ours += ["-p", QUESTION, "--temperature", "0", "--max-tokens", "1"]
    commands = {"transformers": child(options, "their-first-token"), "snugllm": ours}
    commands |= {f"snugllm, {kind}": [*ours, "--quantization", kind] for kind in ("int8", "int4")}

    def measure(side: str) -> list[float]:
        start = time.perf_counter()
        with subprocess.Popen(commands[side], stdout=subprocess.PIPE, **QUIET) as process:
            process.stdout.read(1)
            seconds = time.perf_counter() - start
            process.stdout.read()
        if process.returncode:
            sys.exit(f"This failed: {' '.join(commands[side])}")
        return [seconds]

    alternated([*commands], 1, measure)  # downloads, compiles and warms the file cache
    os.environ["HF_HUB_OFFLINE"] = "1"  # transformers is not charged for asking the hub
    results = alternated([*commands], options.rounds, measure)
    print(f"{options.model}: median (range) of {options.rounds}\n")
    print("| | Seconds to the first token | Against transformers |\n|---|---|---|")
    for side, (runs,) in results.items():
        ratio = statistics.median(runs) / statistics.median(results["transformers"][0])
        print(f"| {side} | {spread(runs)} | {ratio:.2f} |")


def prefill(options: argparse.Namespace) -> None:
    """Time against length. If nothing grows faster than attention, the last column stays level."""
    from snugllm import Settings
    from snugllm.engine.models.model import open_model

    generate, spec = our_generator(options), open_model(Settings(options.model)).spec
    mixers = [layer.mixer for layer in spec.layers]
    each_pair = sum(2 * mixer.query_heads * mixer.head_dim for mixer in mixers)

    def measure(side: str) -> list[float]:
        start = time.perf_counter()
        return [generate(random_prompt(int(side)), 1)[0] - start]

    results = alternated(["512", "2000", "4000", "8000"], options.rounds, measure)
    each_token = statistics.median(results["512"][0]) / 512
    print("| Tokens | Seconds | Attention, beyond 512 tokens' share: G multiplications/s |\n|---|---|---|")
    for side, (runs,) in results.items():
        tokens = int(side)
        work, seconds = each_pair * tokens * (tokens - 512) / 2, statistics.median(runs) - each_token * tokens
        print(f"| {tokens:,} | {spread(runs)} | {f'{work / seconds / 1e9:.0f}' if work else ''} |")


def accuracy(options: argparse.Namespace) -> None:
    """Each side's distance from transformers' float32, in the top 20 logprobs along one text."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from snugllm import Engine, Sampling, Settings

    exact, rounded = (
        AutoModelForCausalLM.from_pretrained(options.model, dtype=t) for t in ("float32", "bfloat16")
    )
    prompt = AutoTokenizer.from_pretrained(options.model)(
        "The history of the lighthouse", return_tensors="pt"
    )
    tokens = exact.generate(**prompt, min_new_tokens=256, max_new_tokens=256, repetition_penalty=1.2)
    with torch.no_grad():
        truth, theirs = (model(tokens).logits[0].float().log_softmax(-1) for model in (exact, rounded))

    print(f"{options.model}, {len(truth)} positions\n\n| | Mean error | Largest |\n|---|---|---|")
    for dtype in ("float32", "bfloat16"):
        with Engine(Settings(options.model, dtype=dtype)) as engine:
            prefixes = (tokens[0, : end + 1].tolist() for end in range(len(truth)))
            tops = [
                next(engine.complete(p, Sampling(max_tokens=1, logprobs=20))).top_logprobs[0]
                for p in prefixes
            ]
        ids = torch.tensor([list(top) for top in tops])
        sides = {"snugllm": torch.tensor([list(top.values()) for top in tops])}
        for side, found in (
            sides | ({"transformers": theirs.gather(1, ids)} if dtype == "bfloat16" else {})
        ).items():
            errors = (found - truth.gather(1, ids)).abs()
            print(f"| {side}, {dtype} | {errors.mean():.2g} | {errors.max():.2g} |")


def worst_case(url: str, plan: dict[str, int]) -> None:
    """Full steps, a full cache and all sequences sampling; then the requests that cost the server most."""
    rules = {"temperature": 1, "top_k": 100, "top_p": 0.9, "repetition_penalty": 1.1, "presence_penalty": 0.1}
    context, sequences = plan["max_model_len"], plan["max_num_seqs"]

    def complete(prompt: str | list[int], **changes: int) -> None:
        body = rules | {"prompt": prompt, "max_tokens": 24, "ignore_eos": True, "logprobs": 20} | changes
        urllib.request.urlopen(f"{url}/completions", json.dumps(body).encode(), timeout=7200).read()

    # Finished prompts stay cached, so more tokens than the cache holds will touch every page.
    each, longest = min(512, context - 24), random_prompt(context - 24)
    others = [random_prompt(each) for _ in range((plan["kv_cache_tokens"] - context) // each + 1)]
    complete(longest, n=128, max_tokens=1)
    with ThreadPoolExecutor(sequences) as clients:
        list(clients.map(complete, others))
    complete(random_prompt(8), n=sequences, max_tokens=each // 2)
    for text in ("word " * 700_000, "#" * 32 * context, "#" * 16 * context):
        with contextlib.suppress(urllib.error.HTTPError):  # the first two are too long
            complete(text, max_tokens=1)


def memory(options: argparse.Namespace) -> None:
    flags = [options.model, "--dtype", options.dtype, "--backend", options.backend]
    flags += ["--quantization", options.quantization] if options.quantization else []
    flags += ["--max-model-len", options.max_model_len] if options.max_model_len else []
    print(f"{' '.join(flags)}\n\n| Start | Planned, MiB | Peak resident, MiB | Unused |\n|---|---|---|---|")
    within = True
    with tempfile.TemporaryDirectory() as home:
        os.environ["SNUGLLM_HOME"] = home
        for label in ("First: compiles, runtime estimated", "Second: cached, runtime remembered"):
            plan = json.loads(subprocess.check_output([*LLM, "doctor", *flags, "--json"]))["plan"]
            with subprocess.Popen(
                [*LLM, "serve", *flags, "--port", "0"], stderr=subprocess.PIPE, text=True
            ) as server:
                try:
                    worst_case(
                        next(line.split()[-1] for line in server.stderr if line.startswith("Ready")), plan
                    )
                    status = Path(f"/proc/{server.pid}/status").read_text()
                finally:
                    server.terminate()
            peak, total = int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024, plan["total_bytes"]
            within &= peak <= total
            unused = f"{(total - peak) / MIB:.0f} MiB, {1 - peak / total:.1%}"
            print(f"| {label} | {total / MIB:.0f} | {peak / MIB:.0f} | {unused} |", flush=True)
    sys.exit(None if within else "The peak passed the plan.")


def main() -> None:
    tasks = {
        "speed": speed,
        "llama.cpp": lambda options: import_module("benchmarks.speed_vs_llama_cpp").compare(options),
        "launch": launch,
        "prefill": prefill,
        "accuracy": accuracy,
        "quality": lambda options: import_module("benchmarks.quantisation_quality").quality(options.model),
        "memory": memory,
        "rates": rates,
        "their-first-token": their_first_token,
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("task", nargs="?", default="speed", choices=tasks, metavar="TASK")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--threads", type=int, help="by default, one a usable core")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--backend", default="auto", help="memory")
    parser.add_argument("--quantization", help="memory, prefill")
    parser.add_argument(
        "--llama-cpp", type=Path, default=Path("llama.cpp"), help="a checkout, built in build/"
    )
    parser.add_argument("--formats", nargs="+", default=KINDS, choices=KINDS, help="llama.cpp")
    parser.add_argument("--shallow", action="store_true", help="llama.cpp: leave out the long context")
    parser.add_argument("--max-model-len", help="memory")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    options = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # gpu_check.py measures a GPU
    if not options.threads:
        from snugllm.engine.hardware.device import find_host

        options.threads = find_host().cores
    tasks[options.task](options)


if __name__ == "__main__":
    main()
