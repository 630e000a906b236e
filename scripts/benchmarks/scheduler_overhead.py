"""Python's share of a decoding step, at short and long contexts and with short and long queues.

    .venv/bin/python scripts/bench_scheduler.py [--rounds N] [--steps N] [--streams N]

It times the engine's own step: scheduling, lookup, samplers with a penalty, writing the inputs and reading
the picks. No model runs. The plan is for a one-layer model with the vocabulary of Llama 3.
"""

import argparse
import json
import queue
import random
import statistics
import tempfile
import time
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from snugllm import Sampling, Settings, plan
from snugllm.engine.events import SampledToken, ignore
from snugllm.engine.planning.plan import Plan, pages_for
from snugllm.engine.runtime.sampler import Sampler
from snugllm.engine.runtime.step_io import StepIO
from snugllm.engine.scheduling.sequence import Chunk, Sequence
from snugllm.engine.service.loop import EngineLoop, Job
from snugllm.engine.text.output import Piece
from snugllm.kernels.interface import HostMirror

CASES = ((256, 100), (256, 1000), (30_000, 100), (30_000, 1000))  # tokens of context, and requests queued
VOCABULARY, WORDS = 128_256, 5000  # 30,000 tokens of prose have about that many different ones
SETTLING_STEPS = 32  # in which the lookup catches up with the prompt
CONFIG = {
    "model_type": "llama",
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "max_position_embeddings": 1 << 20,
}


class NoModel:
    """A runner that does all but replay. It reports when each step that only decodes began."""

    def __init__(self, planned: Plan) -> None:
        arenas = (memoryview(bytearray(planned.arena_bytes[name])) for name in ("inputs", "outputs"))
        self._exchange, self.times = StepIO(planned, *map(HostMirror, arenas)), queue.SimpleQueue[float]()

    def run(self, chunks: list[Chunk], samplers: list[Sampler]) -> list[SampledToken]:
        if all(chunk.decodes for chunk in chunks):
            self.times.put(time.thread_time())
        self._exchange.send(chunks, samplers, sum(chunk.size for chunk in chunks), len(samplers))
        return [replace(pick, token=random.randrange(WORDS)) for pick in self._exchange.receive(samplers)]

    def close(self) -> None:
        pass


class NoText:
    def allowed(self) -> None:
        return None

    def allowed_after(self, tokens: list[int]) -> list[None]:
        return [None] * len(tokens)

    def read(self, token: int, *, last: bool) -> Piece:
        return Piece()


def microseconds_a_step(folder: str, context: int, queued: int, options: argparse.Namespace) -> float:
    """The cache holds the streams and no more, so the queue waits for pages."""
    steps, streams = SETTLING_STEPS + options.steps, options.streams
    growth = 4 * steps + streams * context // 256  # the first decodes while the others start
    prompts = [random.choices(range(WORDS), k=context) for _ in range(streams)]
    # Those in the queue share half of a running prompt, so that there are pages to look up.
    prompts += [prompts[0][: context // 2] + [0] * streams * (growth + 32)] * queued
    sizes = {"max_model_len": context + len(prompts[-1]) + growth, "max_num_seqs": streams + 1}
    planned = plan(Settings(folder, device="cpu", **sizes))
    planned = replace(
        planned, capacity=replace(planned.capacity, pages=streams * pages_for(context + growth))
    )
    runner = NoModel(planned)
    with closing(EngineLoop(runner, planned)) as loop:
        with loop._mail:
            for prompt in prompts:
                sampler = partial(Sampler, Sampling(repetition_penalty=1.1), prompt, VOCABULARY)
                loop.submit(Job(Sequence(prompt), sampler, NoText, growth, False, ignore))
        times = [runner.times.get(timeout=600) for _ in range(steps + 1)]
        if loop.load.waiting < queued:
            raise RuntimeError("The queue has moved, so this is not the case that was to be timed.")
    return (times[-1] - times[SETTLING_STEPS]) / options.steps * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--streams", type=int, default=4)
    options = parser.parse_args()
    if min(options.rounds, options.steps, options.streams) < 1:
        parser.error("every number must be at least 1")
    found: dict[tuple[int, int], list[float]] = {case: [] for case in CASES}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        for _ in range(options.rounds):
            for case, times in found.items():
                times.append(microseconds_a_step(folder, *case, options))
    print(f"| Context | Queue | Microseconds a step of {options.streams} streams |\n|---|---|---|")
    for (context, queued), times in found.items():
        figures = f"{statistics.median(times):.0f} ({min(times):.0f} to {max(times):.0f})"
        print(f"| {context:,} | {queued:,} | {figures} |")


if __name__ == "__main__":
    main()
