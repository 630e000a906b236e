"""Prefill time against length, and the rate of the CPU's attention kernel alone, which should stay level."""

import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np

from snugllm import Engine, Settings
from snugllm.engine.home import cache_folder
from snugllm.engine.models.model import open_model
from snugllm.engine.models.spec import Attention
from snugllm.engine.planning.plan import pages_for
from snugllm.kernels.cpu.backend import CpuBackend
from snugllm.kernels.cpu.jit.program import TYPES
from snugllm.kernels.interface import AttentionLayer, Batch, Resources
from snugllm.kernels.layouts import PAGE_TOKENS

from .sides import alternate, heading, row
from .workload import MODEL, generator, prefill_seconds

LENGTHS, STEP = (2000, 4000, 8000), 250


def attention_rate(backend: CpuBackend, mixer: Attention, tokens: int) -> Callable[[], float]:
    """G products a second, over one layer's steps of a whole prompt. Short ones repeat, to last as long."""
    heads, kv_heads, size, pages = mixer.query_heads, mixer.kv_heads, mixer.head_dim, pages_for(tokens)
    rng, scratch = np.random.default_rng(0), np.zeros(1 << 20, np.uint8)
    numbers = rng.standard_normal((2, kv_heads, pages, PAGE_TOKENS, size), np.float32)
    keys, values = (numbers.view(np.uint32) >> 16).astype(TYPES["bfloat16"])
    layer = AttentionLayer(heads, kv_heads, size, size**-0.5, None, None, keys, values)
    qkv = rng.standard_normal((STEP, (heads + 2 * kv_heads) * size), np.float32)
    out, table = np.zeros((STEP, heads * size), np.float32), np.arange(pages, dtype=np.int32)[None]

    def steps() -> None:
        for start in range(0, tokens, STEP):
            positions = np.arange(start, start + STEP, dtype=np.int32)
            batch = Batch(positions, 0 * positions, np.int32([0, STEP]), table, positions)
            backend.attend(qkv, layer, batch, scratch=scratch, out=out)

    recordings = [backend.record(steps)] * (max(LENGTHS) // tokens) ** 2

    def rate() -> float:
        began = time.perf_counter()
        backend.replay(*recordings)
        return len(recordings) * heads * size * tokens**2 / (time.perf_counter() - began) / 1e9

    return rate


def prefill(model: str = MODEL, rounds: int = 5, **options: Any) -> None:
    settings = Settings(model, speculation=False, **options)
    with Engine(settings) as engine:
        found = alternate(LENGTHS, rounds, lambda tokens: [prefill_seconds(generator(engine), tokens)])
    resources = Resources(engine.plan.threads, cache_folder() / "kernels", lambda _: None)
    with closing(CpuBackend(resources)) as backend:
        rates = map(partial(attention_rate, backend, open_model(settings).spec.layers[-1].mixer), LENGTHS)
        attention = [runs for [runs] in alternate(rates, 15, lambda rate: [rate()]).values()]
    heading("Tokens", "Seconds", "Attention, G products/s", f"Against {LENGTHS[0]:,} tokens")
    for (tokens, [seconds]), rate in zip(found.items(), attention, strict=True):
        row(f"{tokens:,}", seconds, rate, f"{rate.over(attention[0]):.2f}")
