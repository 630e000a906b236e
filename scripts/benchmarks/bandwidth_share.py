"""How near decoding comes to the memory's bandwidth, and what draft tokens add to a step.

Of `--formats`, those in capitals are GGUF files, which need `--llama-cpp`, a checkout built in build/.
"""

import statistics
import time
from contextlib import closing
from functools import partial
from pathlib import Path

from snugllm import Sampling, Settings
from snugllm.engine.hardware.bandwidth import measure_host
from snugllm.engine.hardware.device import find_host
from snugllm.engine.planning.plan import pages_for
from snugllm.engine.runtime.sampler import Sampler
from snugllm.engine.scheduling.sequence import Chunk, Sequence
from snugllm.engine.service.service import Service
from snugllm.engine.service.startup import prepare

from .llama_cpp_files import gguf_file
from .sides import Runs, alternate, heading, row
from .workload import decode_rate, random_prompt

SHORT, LONG, DRAFTS = 16, 4096, 3


def decoding(service: Service) -> float:
    sampling = Sampling(temperature=0, max_tokens=17, ignore_eos=True)
    request = service.completion_request(random_prompt(SHORT), sampling)
    return decode_rate([time.perf_counter() for _ in service.stream(request)])


def step_seconds(service: Service, context: int, drafts: int) -> float:
    """The engine is idle, so its runner is free. What the KV cache holds makes no difference."""
    sampler, found = Sampler(Sampling(temperature=0), (), service.model.spec.vocab_size), []
    (sequence := Sequence(random_prompt(context))).pages.extend(range(pages_for(context + drafts)))
    for _ in range(5):
        chunk, began = Chunk(sequence, context - 1, context, (*random_prompt(drafts),)), time.perf_counter()
        service.loop.runner.run([chunk], [sampler] * (1 + drafts))
        found.append(time.perf_counter() - began)
    return statistics.median(found)


def bandwidth(
    model: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    formats: tuple[str, ...] = ("bf16", "int8", "int4", "Q4_K_M", "Q8_0", "Q4_0"),
    llama_cpp: str = "llama.cpp",
    rounds: int = 5,
) -> None:
    found, limit = {}, measure_host(find_host()) or 0
    for kind in formats:
        weights = gguf_file(Path(llama_cpp), model, kind) if kind.isupper() else model
        options = {"dtype": "bfloat16", "quantization": kind if kind.startswith("int") else None}
        settings = Settings(weights, max_model_len=LONG + SHORT, max_num_seqs=1, **options)
        with closing(prepare(settings, "serve").load()) as service:
            plan = service.plan
            for name, buffer in service.loop.runner.buffers.items():
                if name.endswith(("keys", "values")):  # or every page would be the system's one of zeros
                    buffer.fill(0)
            steps = ((SHORT, 0), (SHORT, DRAFTS), (LONG, 0))
            sides = [partial(decoding, service), *(partial(step_seconds, service, *each) for each in steps)]
            runs = alternate(sides, rounds, lambda side: [side()])
        [rate], [plain], [drafts], [long] = runs.values()
        long_bytes = plan.read_bytes_per_token + LONG * plan.kv_bytes_per_token
        read = Runs(each * plan.read_bytes_per_token for each in rate)
        found[kind] = rate, read, drafts.over(plain), Runs(long_bytes / each for each in long)
        limit = max(limit, measure_host(find_host()) or 0, *read)
    print(f"{model}: medians (ranges) of {rounds}. The best bandwidth seen is {limit / 1e9:.1f} GB/s.\n")
    heading("Weights", "Tokens/s", "Share", f"A step of {1 + DRAFTS} against 1", f"Share at {LONG:,} tokens")
    for kind, (rate, read, ratio, long) in found.items():
        row(kind, rate, f"{read.median / limit:.0%}", f"{ratio:.2f}", f"{long.median / limit:.0%}")
