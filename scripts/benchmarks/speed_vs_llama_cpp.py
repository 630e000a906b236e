"""Our rates beside those that llama.cpp's own tools report, on the same weights.

`--llama-cpp` is a checkout that was built in build/. `--shallow` leaves out the long context.
Of `--formats`, ours are in lower case and face llama.cpp's nearest. With a GGUF type, both run the same file.
A `--model` of random-qwen3.5-35b-a3b or random-gpt-oss-20b is a file of that shape, with so many `--layers`.
"""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from snugllm import Engine, Settings
from snugllm.engine.hardware.device import find_host

from . import workload
from .llama_cpp_files import TYPES, gguf_file, tool
from .random_moes import SHAPES, random_file
from .sides import Runs, alternate, heading, row
from .workload import DECODE_TOKENS, PREFILL_TOKENS, SHORT_PROMPT_TOKENS, output_of, random_prompt

FORMATS = {"bf16": "BF16", "int8": "Q8_0", "int4": "Q4_0"}
STREAMS, DEPTH, FEW_TOKENS = 8, 4096, 32
ROWS = (*workload.RATES, f"Decode, {STREAMS} streams in total", f"Decode at {DEPTH:,} tokens")


class Theirs:
    def __init__(self, checkout: Path, file: Path, threads: int) -> None:
        self._checkout, self._shared = checkout, ("-m", file, "-t", threads)

    def _record(self, name: str, *flags: object) -> dict[str, Any]:
        lines = output_of(tool(self._checkout, name), *self._shared, *flags).splitlines()
        [record] = [json.loads(line) for line in lines if line.startswith('{"')]
        return record

    def _bench(self, *flags: object) -> list[float]:
        return self._record("llama-bench", "-o", "jsonl", *flags)["samples_ts"]

    def short(self) -> list[float]:
        flags = ("-npp", SHORT_PROMPT_TOKENS, "-ntg", FEW_TOKENS, "-npl", STREAMS, "-c", 2048)
        return [
            *self._bench("-p", 0, "-n", DECODE_TOKENS, "-d", SHORT_PROMPT_TOKENS, "-r", 1),
            *self._bench("-p", PREFILL_TOKENS, "-n", 0, "-r", 1),
            self._record("llama-batched-bench", *flags, "--output-format", "jsonl")["speed_tg"],
        ]

    def deep(self, rounds: int) -> list[float]:
        """Its flash attention, which is the default, is faster in the other rows and slower in this."""
        return self._bench("-fa", "off", "-p", 0, "-n", FEW_TOKENS, "-d", DEPTH, "-r", rounds)


class Ours:
    def __init__(self, engine: Engine) -> None:
        self._generate, self._long = workload.generator(engine), random_prompt(DEPTH)

    def _decode(self, prompts: list[list[int]]) -> float:
        """While all of the streams are running."""
        with ThreadPoolExecutor(len(prompts)) as pool:
            streams = list(pool.map(lambda prompt: self._generate(prompt, FEW_TOKENS + 1), prompts))
        start, end = max(times[0] for times in streams), min(times[-1] for times in streams)
        return sum(workload.decode_rate([at for at in times if start <= at <= end]) for times in streams)

    def short(self) -> list[float]:
        prompts = [random_prompt(SHORT_PROMPT_TOKENS) for _ in range(STREAMS)]
        return [*workload.rates(self._generate), self._decode(prompts)]

    def deep(self, rounds: int) -> list[float]:
        return [self._decode([self._long]) for _ in range(rounds)]


def llama_cpp(
    llama_cpp: str = "llama.cpp",
    model: str = workload.MODEL,
    formats: tuple[str, ...] = (*FORMATS, *TYPES),
    threads: int | None = None,
    rounds: int = 5,
    shallow: bool = False,
    layers: int = 12,
) -> None:
    threads = threads or find_host().cores
    shared = {"dtype": "bfloat16", "threads": threads, "speculation": False}
    shared |= {"max_model_len": DEPTH + 2 * FEW_TOKENS, "max_num_seqs": STREAMS}
    print(f"{model}, {threads} threads: tokens/s, median (range) of {rounds}\n")
    heading("", "Weights", "snugllm", "llama.cpp", "Ratio")
    for kind in [SHAPES[model].quantisation] if model in SHAPES else formats:
        if model in SHAPES:
            file = random_file(Path(llama_cpp), model, layers)
        else:
            file = gguf_file(Path(llama_cpp), model, FORMATS.get(kind, kind))
        converted = kind if kind.startswith("int") else None
        with Engine(Settings(model if kind in FORMATS else file, quantization=converted, **shared)) as engine:
            ours, theirs = sides = Ours(engine), Theirs(Path(llama_cpp), file, threads)
            found = alternate(sides, rounds, lambda side: side.short())
            if not shallow:  # filling the context takes minutes, so our runs bracket theirs
                before, between = ours.deep(rounds), theirs.deep(rounds)
                found[ours].append(Runs(before + ours.deep(rounds)))
                found[theirs].append(Runs(between))
        for label, we, they in zip(ROWS, *found.values(), strict=False):
            row(
                label,
                f"{kind}, {FORMATS[kind]}" if kind in FORMATS else kind,
                we,
                they,
                f"{we.median / they.median:.2f}",
            )
