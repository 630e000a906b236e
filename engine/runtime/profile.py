"""Measures the process around its buffers, before any weight is read.

One layer of the largest step and the sampler run on the plan's real, still empty, buffers. That also
compiles the kernels while almost nothing is resident.
"""

import re
from dataclasses import dataclass
from pathlib import Path

import psutil

from ..events import OnProgress
from ..families.spec import ModelSpec
from ..planning.plan import Plan, pages_for
from ..sampling import Sampling
from ..scheduling.sequence import Chunk, Sequence
from .runner import Runner
from .sampler import Sampler


@dataclass(frozen=True)
class Profile:
    resting_bytes: int  # the whole process, without the plan's buffers
    transient_bytes: int  # what the step added to that for a moment


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def peak_resident_bytes() -> int:
    """`getrusage` would not do: its peak is inherited from the parent process."""
    try:
        match = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    except OSError:
        match = None
    return int(match[1]) * 1024 if match else resident_bytes()


def profile(spec: ModelSpec, plan: Plan, on_progress: OnProgress) -> Profile:
    runner = Runner(spec, plan, on_progress)
    try:
        earlier_peak = peak_resident_bytes()
        chunks = largest_step(plan)
        sampling = Sampling(top_k=2, top_p=0.5, repetition_penalty=1.1, logprobs=1)
        runner.run(chunks, [Sampler(sampling, [0], spec.vocabulary) for _ in chunks], depth=1)
        peak = peak_resident_bytes()
        transient = max(0, peak - resident_bytes()) if peak > earlier_peak else 0
    finally:
        runner.close()
    return Profile(resident_bytes(), transient)


def largest_step(plan: Plan) -> list[Chunk]:
    """As many sequences and tokens as a step can hold. They all write to page 0: only sizes matter."""
    each, extra = divmod(plan.max_num_batched_tokens, plan.max_num_seqs)
    chunks = []
    for index in range(plan.max_num_seqs):
        sequence = Sequence([0] * min(each + (index < extra), plan.max_model_len))
        sequence.pages.extend([0] * pages_for(len(sequence.tokens)))
        chunks.append(Chunk(sequence, 0, len(sequence.tokens)))
    return chunks
