"""Python's share of a decoding step, at short and long contexts and with short and long queues.

It times the engine's own step: scheduling, n-gram lookup, samplers with a penalty, writing the inputs and
reading the sampled tokens. No model runs. The plan is for a one-layer model with Llama 3's vocabulary.
"""

import json
import queue
import random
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
from snugllm.engine.text.output import OutputPiece
from snugllm.kernels.interface import HostMirror

from .sides import alternate, heading, row

CASES = ((256, 100), (256, 1000), (30_000, 100), (30_000, 1000))  # tokens of context, and requests queued
VOCAB_SIZE, WORDS = 128_256, 5000  # 30,000 tokens of prose have about that many different ones
SETTLING_STEPS = 32  # in which the n-gram index catches up with the prompt
CONFIG = {"model_type": "llama", "vocab_size": VOCAB_SIZE, "max_position_embeddings": 1 << 20}
CONFIG |= {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}


class NoModel:
    """A runner that does all but replay. It reports when each step that only decodes began."""

    def __init__(self, planned: Plan) -> None:
        arenas = (memoryview(bytearray(planned.decoder.arena_bytes[name])) for name in ("inputs", "outputs"))
        self._io, self.times = StepIO(planned, *map(HostMirror, arenas)), queue.SimpleQueue[float]()

    def run(self, chunks: list[Chunk], samplers: list[Sampler]) -> list[SampledToken]:
        if all(chunk.decodes for chunk in chunks):
            self.times.put(time.thread_time())
        self._io.send(chunks, samplers, sum(chunk.size for chunk in chunks), len(samplers))
        return [replace(each, token=random.randrange(WORDS)) for each in self._io.receive(samplers)]

    def close(self) -> None:
        pass


class NoText:
    def allowed(self) -> None:
        return None

    def allowed_after(self, tokens: list[int]) -> list[None]:
        return [None] * len(tokens)

    def read(self, token: int, *, last: bool) -> OutputPiece:
        return OutputPiece()


def microseconds_a_step(folder: str, context: int, queued: int, timed_steps: int, streams: int) -> float:
    """The KV cache holds the streams and no more, so the queue waits for pages."""
    steps = SETTLING_STEPS + timed_steps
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
                sampler = partial(Sampler, Sampling(repetition_penalty=1.1), prompt, VOCAB_SIZE)
                loop.submit(Job(Sequence(prompt), sampler, NoText, growth, False, ignore))
        times = [runner.times.get(timeout=600) for _ in range(steps + 1)]
        if loop.stats.waiting < queued:
            raise RuntimeError("The queue has moved, so this is not the case that was to be timed.")
    return (times[-1] - times[SETTLING_STEPS]) / timed_steps * 1e6


def scheduler(rounds: int = 5, steps: int = 500, streams: int = 4) -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        found = alternate(CASES, rounds, lambda case: [microseconds_a_step(folder, *case, steps, streams)])
    heading("Context", "Queue", f"Microseconds a step of {streams} streams")
    for (context, queued), [times] in found.items():
        row(f"{context:,}", f"{queued:,}", f"{times:.0f}")
