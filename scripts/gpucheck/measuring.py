"""Speed and memory on a GPU. Each function has a process to itself, and returns plain figures."""

import asyncio
import math
import os
import random
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

from snugllm import Engine, Sampling, Settings, plan
from snugllm.engine.hardware.device import free_now

from .device import open_gpu, the_gpu

STREAMS = 16
# Given prompts, has each continued by so many tokens, together.
Generate = Callable[[list[list[int]], int], object]


class Load(NamedTuple):
    context: int
    prefill: int
    prompt: int  # before decoding
    decode: int
    repeats: int
    step: int | None = None  # tokens; by default as planned

    def settings(self, folder: str, dtype: str = "auto") -> Settings:
        sizes = {"max_model_len": self.context, "max_num_batched_tokens": self.step}
        return Settings(Path(folder), device="cuda", backend="cuda", dtype=dtype, **sizes)


def random_prompts(count: int, tokens: int) -> list[list[int]]:
    """Never the same twice, so that nothing is served from a prefix cache."""
    return [[random.randrange(2, 1000) for _ in range(tokens)] for _ in range(count)]


@contextmanager
def watching() -> Iterator[list[int]]:
    """Readings of how much NVML has seen go since the start of the block."""
    before, done, readings = the_gpu(), threading.Event(), list[int]()

    def read() -> None:
        readings.append(before.free_bytes - free_now(before).free_bytes)

    def watch() -> None:
        while not done.wait(0.05):
            read()

    (watcher := threading.Thread(target=watch, daemon=True)).start()
    try:
        yield readings
    finally:
        done.set()
        watcher.join()
    read()


def _between_steps(generate: Generate, streams: int, load: Load) -> tuple[float, float]:
    """Median seconds of a step of decoding, and of the host's work in one: all but its wait for tokens."""
    from snugllm.kernels.gpu import Gpu

    mark, waits = Gpu.mark, list[tuple[float, float]]()

    def timed_mark(gpu: Gpu) -> Callable[[], None]:
        wait = mark(gpu)

        def timed_wait() -> None:
            began = time.perf_counter()
            wait()
            waits.append((began, time.perf_counter()))

        return timed_wait

    with patch.object(Gpu, "mark", timed_mark):
        generate(random_prompts(streams, load.prompt), 2 + load.decode)
    steps = [(end - last_end, began - last_end) for (_, last_end), (began, end) in pairwise(waits)]
    step, host = map(statistics.median, zip(*steps, strict=True)) if steps else (math.nan, math.nan)
    return step, host


def _together(engine: Engine, prompts: list[list[int]], sampling: Sampling) -> None:
    async def one(prompt: list[int]) -> None:
        async for _ in engine.acomplete(prompt, sampling):
            pass

    async def every() -> None:
        await asyncio.gather(*map(one, prompts))

    asyncio.run(every())


def _snugllm(stack: ExitStack, settings: Settings) -> Generate:
    engine = stack.enter_context(Engine(settings))
    return lambda prompts, tokens: _together(
        engine, prompts, Sampling(temperature=0, max_tokens=tokens, ignore_eos=True)
    )


def _transformers(stack: ExitStack, folder: str, dtype: str, load: Load) -> Generate:
    import torch
    from transformers import AutoModelForCausalLM

    from snugllm.kernels.gpu import Gpu

    gpu = Gpu((device := the_gpu()).label, device.uuid)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    stack.enter_context(gpu.active())
    model.to(gpu.device)

    def generate(prompts: list[list[int]], tokens: int) -> object:
        ids = torch.tensor(prompts, device=gpu.device)
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens, "pad_token_id": 1}
        return model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths).tolist()

    return generate


def _vllm(stack: ExitStack, folder: str, dtype: str, load: Load) -> Generate:
    device = the_gpu()
    os.environ |= (
        {"CUDA_VISIBLE_DEVICES": str(device.index)} if "CUDA_VISIBLE_DEVICES" not in os.environ else {}
    )
    from vllm import LLM, SamplingParams

    share = min(0.9, device.spare_bytes / device.total_bytes)
    sizes = {"max_model_len": load.context, "max_num_seqs": 2 * STREAMS, "gpu_memory_utilization": share}
    engine = LLM(folder, dtype=dtype, skip_tokenizer_init=True, **sizes)
    return lambda prompts, tokens: engine.generate(
        [{"prompt_token_ids": prompt} for prompt in prompts],
        SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False),
        use_tqdm=False,
    )


def speed(side: str, folder: str, dtype: str, sizes: list[int], launched_at: float) -> dict[str, float]:
    load = Load(*sizes)
    with ExitStack() as stack:
        # Random weights repeat themselves, which speculation would turn into speed.
        settings = replace(
            load.settings(folder, dtype), speculation=False, quantization="int4" if side == "int4" else None
        )
        peer, planned = {"transformers": _transformers, "vllm": _vllm}.get(side), plan(settings)
        # Watching takes time, so it is only for the load that quantises, whose launch has no peer.
        with watching() if side == "int4" else nullcontext([0]) as readings:
            generate = peer(stack, folder, dtype, load) if peer else _snugllm(stack, settings)
            generate(random_prompts(1, load.prompt), 1)
        ready = time.time() - launched_at

        def seconds(streams: int, prompt: int, tokens: int) -> float:
            generate(random_prompts(streams, prompt), 1 + (tokens > 1))
            times = []
            for _ in range(load.repeats):
                prompts, began = random_prompts(streams, prompt), time.perf_counter()
                generate(prompts, tokens)
                times.append(time.perf_counter() - began)
            return statistics.median(times)

        def decode(streams: int) -> float:
            whole, first = (seconds(streams, load.prompt, tokens) for tokens in (1 + load.decode, 1))
            return streams * load.decode / (whole - first)

        prefill = load.prefill / seconds(1, load.prefill, 1)
        found = {"one": decode(1), "many": decode(STREAMS), "prefill": prefill, "ready": ready}
        for key, streams in () if peer else (("one", 1), ("many", STREAMS)):
            found[f"{key} step"], found[f"{key} host"] = _between_steps(generate, streams, load)
        sizes_bytes = {"read_bytes": planned.read_bytes_per_token, "planned": planned.total_bytes}
        return found | sizes_bytes | {"loading": max(readings)}


def bandwidth(size_bytes: int) -> float:
    """Bytes a second in a copy within the GPU, counting both the reads and the writes."""
    from snugllm.kernels.cuda.timing import copy_bytes_a_second

    with open_gpu() as backend:
        return copy_bytes_a_second(backend, size_bytes)


def memory(folder: str, sizes: list[int]) -> dict[str, int]:
    """The plan of `llm serve`, and the most that NVML saw go, from the start through the worst load."""
    from snugllm.engine.service.startup import Process, prepare

    load = Load(*sizes)
    prepared = prepare(load.settings(folder), "serve", process=Process(owned=True))
    announced = prepared.frontend.plan
    with ExitStack() as stack, watching() as readings:
        service = stack.enter_context(closing(prepared.load()))
        rules = {"top_k": 100, "top_p": 0.9, "repetition_penalty": 1.1, "logprobs": 20, "ignore_eos": True}

        async def reply(prompt: list[int], tokens: int) -> None:
            request = service.completion_request(prompt, Sampling(max_tokens=tokens, **rules))
            async for _ in service.astream(request):
                pass

        async def worst() -> None:
            await reply(random_prompts(1, load.context - 2)[0], 2)
            for _ in range(10 * load.repeats):  # cuBLAS loads code for each new size of step
                await reply(random_prompts(1, random.randrange(1, load.prefill))[0], 1)
            prompts = random_prompts(announced.max_num_seqs, load.prompt)
            await asyncio.gather(*(reply(p, 1 + at % load.decode) for at, p in enumerate(prompts)))

        asyncio.run(worst())
    runtime = service.memory[service.plan.device].runtime_bytes or 0
    return {
        "planned": announced.total_bytes,
        "peak": max(readings),
        "buffers": announced.buffer_bytes,
        "start": runtime,
    }
