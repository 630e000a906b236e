"""Speed and memory on a GPU. Each function has a process to itself, and returns plain figures."""

import asyncio
import os
import random
import statistics
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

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
        peer, read_bytes = (
            {"transformers": _transformers, "vllm": _vllm}.get(side),
            plan(settings).read_bytes_per_token,
        )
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
        return {
            "one": decode(1),
            "many": decode(STREAMS),
            "prefill": prefill,
            "ready": ready,
            "read_bytes": read_bytes,
        }


def bandwidth(size_bytes: int) -> float:
    """Bytes a second in a copy within the GPU, counting both the reads and the writes."""
    from snugllm.kernels.cuda.timing import copy_bytes_a_second

    with open_gpu() as backend:
        return copy_bytes_a_second(backend, size_bytes)


def memory(folder: str, sizes: list[int]) -> dict[str, int]:
    """The plan of `llm serve`, and the most that NVML saw go, from the start through the worst load."""
    from snugllm.engine.service.startup import Process, prepare

    load, before, done = Load(*sizes), the_gpu(), threading.Event()
    readings = [before.free_bytes]

    def watch() -> None:
        while not done.wait(0.05):
            readings.append(free_now(before).free_bytes)

    prepared = prepare(load.settings(folder), "serve", process=Process(owned=True))
    announced, watcher = prepared.frontend.plan, threading.Thread(target=watch, daemon=True)
    watcher.start()
    with closing(prepared.load()) as service:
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
        done.set()
        watcher.join()
        peak = before.free_bytes - min(*readings, free_now(before).free_bytes)
    runtime = service.memory[service.plan.device].runtime_bytes or 0
    return {
        "planned": announced.total_bytes,
        "peak": peak,
        "buffers": announced.buffer_bytes,
        "start": runtime,
    }
