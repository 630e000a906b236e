"""Beside transformers, in separate processes: decode and prefill rates, and launch to the first token."""

import os
import subprocess
import sys
import time
from types import SimpleNamespace

import snugllm

from .sides import alternate, heading, row
from .workload import LLM, MODEL, RATES, Generate, child, flags, generator, in_child, rates

QUESTION = "Name a river."


def their_generator(model: str, dtype: str, threads: int) -> Generate:
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(threads)
    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)

    def generate(prompt: list[int], tokens: int) -> list[float]:
        times, ids = [], torch.tensor([prompt])
        clock = SimpleNamespace(put=lambda _: times.append(time.perf_counter()), end=lambda: None)
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        loaded.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, streamer=clock, **lengths)
        return times[1:]  # the first call is for the prompt

    return generate


def rates_of(side: str, model: str, dtype: str, threads: int) -> list[float]:
    if side == "transformers":
        return rates(their_generator(model, dtype, threads))
    with snugllm.Engine(snugllm.Settings(model, dtype=dtype, threads=threads, speculation=False)) as engine:
        return rates(generator(engine))


def speed(model: str = MODEL, dtype: str = "bfloat16", threads: int | None = None, rounds: int = 5) -> None:
    threads, sides = threads or snugllm.plan(snugllm.Settings(model)).threads, ("snugllm", "transformers")
    print(f"{model}, {dtype}, {threads} threads: median (range) of {rounds}\n")
    found = alternate(sides, rounds, lambda side: in_child(rates_of, side, model, dtype, threads))
    heading("Tokens/s", *sides, "Ratio")
    for label, ours, theirs in zip(RATES, *found.values(), strict=True):
        row(label, ours, theirs, f"{ours.median / theirs.median:.2f}")


def their_first_token(model: str, dtype: str, threads: int) -> None:
    from transformers import AutoTokenizer

    messages = [{"role": "user", "content": QUESTION}]
    prompt = AutoTokenizer.from_pretrained(model).apply_chat_template(messages, add_generation_prompt=True)
    their_generator(model, dtype, threads)(prompt["input_ids"], 1)


def launch(
    model: str = MODEL, dtype: str = "bfloat16", threads: int | None = None, rounds: int = 5, gguf: str = ""
) -> None:
    """`gguf` is a file of the same model, to start beside it."""
    threads = threads or snugllm.plan(snugllm.Settings(model)).threads
    ours = [*LLM, "chat", model, "-p", QUESTION]
    ours += flags(dtype=dtype, threads=threads, temperature=0, max_tokens=1)
    commands = {"transformers": child(their_first_token, model, dtype, threads), "snugllm": ours}
    commands |= {f"snugllm, {kind}": [*ours, "--quantization", kind] for kind in ("int8", "int4")}
    commands |= {"snugllm, GGUF": [gguf if word == model else word for word in ours]} if gguf else {}

    def measure(side: str) -> list[float]:
        start, quiet = time.perf_counter(), {"stdin": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(commands[side], stdout=subprocess.PIPE, **quiet) as process:
            process.stdout.read(1)
            seconds = time.perf_counter() - start
            process.stdout.read()
        if process.returncode:
            sys.exit(f"This failed: {' '.join(commands[side])}")
        return [seconds]

    alternate(commands, 1, measure)  # downloads, compiles and warms the file cache
    os.environ["HF_HUB_OFFLINE"] = "1"  # transformers is not charged for asking the hub
    found = alternate(commands, rounds, measure)
    print(f"{model}: median (range) of {rounds}\n")
    heading("", "Seconds to the first token", "Against transformers")
    for side, [seconds] in found.items():
        row(side, seconds, f"{seconds.median / found['transformers'][0].median:.2f}")
