"""`bench.py llama.cpp`: our rates beside those that llama.cpp's own tools report, on the same weights."""

import argparse
import json
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from bench import DECODE_TOKENS, PREFILL_TOKENS, SHORT_PROMPT_TOKENS, random_prompt, spread, token_times

from snugllm import Engine, Settings, plan
from snugllm.engine.hardware.bandwidth import measure_host
from snugllm.engine.hardware.device import find_host
from snugllm.engine.home import cache_folder
from snugllm.engine.models.model import open_model

FORMATS = {"bf16": "BF16", "int8": "Q8_0", "int4": "Q4_0"}
STREAMS, DEPTH, FEW_TOKENS = 8, 4096, 32
DECODE, PREFILL, BATCH, DEEP = (
    "Decode, one stream",
    f"Prefill, {PREFILL_TOKENS} tokens",
    f"Decode, {STREAMS} streams in total",
    f"Decode at {DEPTH:,} tokens",
)

Rates = dict[str, list[float]]


def run(*command: object) -> str:
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if done.returncode:
        sys.exit(f"{done.stderr[-2000:]}\nThis failed: {' '.join(done.args)}")
    return done.stdout + "\n" + done.stderr


def records(*command: object) -> list[dict]:
    return [json.loads(line) for line in run(*command).splitlines() if line.startswith('{"')]


class Theirs:
    def __init__(self, options: argparse.Namespace, kind: str) -> None:
        self._tools, self.read_bytes = options.llama_cpp / "build" / "bin", 0
        if not (self._tools / "llama-bench").exists():
            sys.exit(f"There is no {self._tools / 'llama-bench'}. docs/performance.md says how to build it.")
        source = open_model(Settings(options.model)).checkpoint.source.path
        folder = cache_folder() / "bench" / options.model.replace("/", "--")
        folder.mkdir(parents=True, exist_ok=True)
        plain, file, partial = folder / "BF16.gguf", folder / f"{FORMATS[kind]}.gguf", folder / "partial"
        if not plain.exists():
            converter = options.llama_cpp / "convert_hf_to_gguf.py"
            run(sys.executable, converter, source, "--outtype", "bf16", "--outfile", partial)
            partial.rename(plain)
        if not file.exists():
            run(self._tools / "llama-quantize", plain, partial, FORMATS[kind])
            partial.rename(file)
        self._shared = ("-m", file, "-t", options.threads)

    def _bench(self, *flags: object) -> list[float]:
        [record] = records(self._tools / "llama-bench", *self._shared, "-o", "jsonl", *flags)
        self.read_bytes = record["model_size"]
        return record["samples_ts"]

    def short(self) -> Rates:
        flags = ("-npp", SHORT_PROMPT_TOKENS, "-ntg", FEW_TOKENS, "-npl", STREAMS, "-c", 2048)
        [batch] = records(
            self._tools / "llama-batched-bench", *self._shared, *flags, "--output-format", "jsonl"
        )
        return {
            DECODE: self._bench("-p", 0, "-n", DECODE_TOKENS, "-d", SHORT_PROMPT_TOKENS, "-r", 1),
            PREFILL: self._bench("-p", PREFILL_TOKENS, "-n", 0, "-r", 1),
            BATCH: [batch["speed_tg"]],
        }

    def deep(self, rounds: int) -> list[float]:
        """Its flash attention, which is the default, is faster in the other rows and slower in this."""
        return self._bench("-fa", "off", "-p", 0, "-n", FEW_TOKENS, "-d", DEPTH, "-r", rounds)


class Ours:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._long = engine, random_prompt(DEPTH)
        token_times(engine, random_prompt(SHORT_PROMPT_TOKENS), 4)

    def _decode(self, prompts: list[list[int]], tokens: int) -> float:
        """While all of the streams are running."""
        with ThreadPoolExecutor(len(prompts)) as pool:
            streams = list(pool.map(lambda prompt: token_times(self._engine, prompt, tokens + 1), prompts))
        start, end = max(times[0] for times in streams), min(times[-1] for times in streams)
        spans = [[at for at in times if start <= at <= end] for times in streams]
        return sum((len(times) - 1) / (times[-1] - times[0]) for times in spans)

    def short(self) -> Rates:
        prompts = [random_prompt(SHORT_PROMPT_TOKENS) for _ in range(1 + STREAMS)]
        batch, decode = self._decode(prompts[1:], FEW_TOKENS), self._decode(prompts[:1], DECODE_TOKENS)
        start = time.perf_counter()
        [end] = token_times(self._engine, random_prompt(PREFILL_TOKENS), 1)
        return {DECODE: [decode], PREFILL: [PREFILL_TOKENS / (end - start)], BATCH: [batch]}

    def deep(self, rounds: int) -> list[float]:
        return [self._decode([self._long], FEW_TOKENS) for _ in range(rounds)]


def measure(options: argparse.Namespace, kind: str) -> list[tuple[Rates, int]]:
    """For each side, its rates and the bytes of weights that it reads for a token."""
    settings = Settings(
        options.model,
        dtype="bfloat16",
        quantization=None if kind == "bf16" else kind,
        threads=options.threads,
        max_model_len=DEPTH + 2 * FEW_TOKENS,
        max_num_seqs=STREAMS,
        speculation=False,
    )
    with Engine(settings) as engine:
        ours, theirs = sides = (Ours(engine), Theirs(options, kind))
        found: dict[object, Rates] = {side: {DECODE: [], PREFILL: [], BATCH: []} for side in sides}
        for index in range(options.rounds):
            for side in sides[:: -1 if index % 2 else 1]:
                for row, rates in side.short().items():
                    found[side][row] += rates
        if not options.shallow:  # filling the context takes minutes, so its runs are not split, but bracketed
            before, found[theirs][DEEP] = ours.deep(options.rounds), theirs.deep(options.rounds)
            found[ours][DEEP] = before + ours.deep(options.rounds)
    return [(found[ours], plan(settings).read_bytes_per_token), (found[theirs], theirs.read_bytes)]


def compare(options: argparse.Namespace) -> None:
    print(f"{options.model}, {options.threads} threads: tokens/s, median (range) of {options.rounds}\n")
    print("| | Weights | snugllm | llama.cpp | Ratio |\n|---|---|---|---|---|")
    probes, read = [], {}
    for kind in options.formats:
        probes.append(measure_host(find_host()) or 0)
        sides = measure(options, kind)
        (ours, _), (theirs, _) = sides
        for row in ours:
            ratio = statistics.median(ours[row]) / statistics.median(theirs[row])
            cells = (row, f"{kind}, {FORMATS[kind]}", spread(ours[row]), spread(theirs[row]), f"{ratio:.2f}")
            print(f"| {' | '.join(cells)} |", flush=True)
        read[kind] = [[rate * size_bytes for rate in rates[DECODE]] for rates, size_bytes in sides]
    limit = max(*probes, *(rate for both in read.values() for rates in both for rate in rates))
    print(
        f"\nThe limit is {limit / 1e9:.1f} GB/s. The probe read {max(probes) / 1e9:.1f}. One stream's share:"
    )
    for kind, both in read.items():
        ours, theirs = (statistics.median(rates) / limit for rates in both)
        print(f"{kind}: snugllm {ours:.0%}, llama.cpp {theirs:.0%}")
