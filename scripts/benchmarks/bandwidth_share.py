"""How near decoding comes to the memory's bandwidth, and what draft tokens add to a step.

The bandwidth is measured again in every round, since other programs and tenants change it.
Of `--formats`, those in capitals are GGUF files, which need `--llama-cpp`, a checkout built in build/.
"""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from snugllm import Sampling, Settings
from snugllm.engine.hardware.device import find_host
from snugllm.engine.home import cache_folder
from snugllm.engine.planning.plan import pages_for
from snugllm.engine.runtime.sampler import Sampler
from snugllm.engine.scheduling.sequence import Chunk, Sequence
from snugllm.engine.service.service import Service
from snugllm.engine.service.startup import prepare
from snugllm.kernels.cpu.jit import isa
from snugllm.kernels.cpu.jit.compiler import Compiler
from snugllm.kernels.cpu.jit.program import Program
from snugllm.kernels.cpu.jit.thread_pool import ThreadPool
from snugllm.kernels.cpu.jit.tracer import Tracer
from snugllm.kernels.cpu.jit.values import Pointer, Value
from snugllm.kernels.host_memory import map_arena

from .llama_cpp_files import gguf_file
from .sides import Runs, alternate, heading, row
from .workload import decode_rate, random_prompt

SHORT, LONG, DRAFTS = 16, 4096, 3
_PROBE_BYTES = 1 << 30


def decoding(service: Service) -> float:
    sampling = Sampling(temperature=0, max_tokens=7, ignore_eos=True)
    request = service.completion_request(random_prompt(SHORT), sampling)
    return decode_rate([time.perf_counter() for _ in service.stream(request)])


def step_seconds(service: Service, context: int, drafts: int) -> float:
    """The engine is idle, so its runner is free. What the KV cache holds makes no difference."""
    sampler, found = Sampler(Sampling(temperature=0), (), service.model.spec.vocab_size), []
    (sequence := Sequence(random_prompt(context))).pages.extend(range(pages_for(context + drafts)))
    for _ in range(3):
        chunk, began = Chunk(sequence, context - 1, context, (*random_prompt(drafts),)), time.perf_counter()
        service.loop.runner.run([chunk], [sampler] * (1 + drafts))
        found.append(time.perf_counter() - began)
    return statistics.median(found)


def _read(k: Tracer, item: Value, words: Pointer, out: Pointer, each: Value, *, streams: int) -> None:
    found = k.variable(k.narrow(0), 16)
    with k.loop(0, each, 16) as at:
        for stream in range(streams):
            found.set(found.get() | (words + (item * streams + stream) * each + at).load(16))
    (out + item * 16).store(found.get())


@contextmanager
def probing() -> Iterator[Callable[[], float]]:
    """Gives the bytes a second at which every core reads memory, in the quickest of several ways."""
    cores, compiler = find_host().cores, Compiler(isa.chosen(), cache_folder() / "kernels", lambda _: None)
    words, programs = np.frombuffer(map_arena(_PROBE_BYTES, sparse=False), np.int32), {}
    words.fill(1)
    for streams in (1, 4, 8):
        items, program = 8 * cores, Program(compiler)
        each = len(words) // (items * streams * 16) * 16 - 48  # so that streams meet different cache sets
        program.launch(_read, items, words, np.zeros(16 * items, np.int32), each, streams=streams)
        program.words.append(0)
        programs[program] = 4 * items * streams * each

    def rate(program: Program) -> float:
        began = time.perf_counter()
        pool.run([program.words])
        return programs[program] / (time.perf_counter() - began)

    with closing(ThreadPool(compiler, cores)) as pool:
        yield lambda: max(map(rate, programs))


def measured(service: Service, probe: Callable[[], float], rounds: int) -> list[str]:
    for name, buffer in service.loop.runner.buffers.items():
        if name.endswith(("keys", "values")):  # or every page would be the system's one of zeros
            buffer.fill(0)
    steps = ((SHORT, 0), (SHORT, DRAFTS), (LONG, 0))
    sides = [partial(step_seconds, service, *each) for each in steps]
    sides += [probe, partial(decoding, service)]
    [plain], [drafts], [long], [limit], [rate] = alternate(sides, rounds, lambda side: [side()]).values()
    short_bytes = service.plan.read_bytes_per_token
    long_bytes = short_bytes + LONG * service.plan.kv_bytes_per_token
    shares = Runs(short_bytes * each for each in rate), Runs(long_bytes / each for each in long)
    cells = f"{Runs(each / 1e9 for each in limit)}", f"{rate}", *(f"{x.over(limit):.0%}" for x in shares)
    return [*cells, f"{drafts.over(plain):.2f}"]


def bandwidth(
    model: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    formats: tuple[str, ...] = ("bf16", "int8", "int4", "Q4_K_M", "Q8_0", "Q4_0"),
    llama_cpp: str = "llama.cpp",
    rounds: int = 9,
) -> None:
    heading("Weights", "Bandwidth, GB/s", "Tokens/s", "Share", f"At {LONG:,} tokens", "4 tokens against 1")
    with probing() as probe:
        for kind in formats:
            weights = gguf_file(Path(llama_cpp), model, kind) if kind.isupper() else model
            options = {"dtype": "bfloat16", "quantization": kind if kind.startswith("int") else None}
            settings = Settings(weights, max_model_len=LONG + SHORT, max_num_seqs=1, **options)
            with closing(prepare(settings, "serve").load()) as service:
                row(kind, *measured(service, probe, rounds))
