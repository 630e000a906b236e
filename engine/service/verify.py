"""Puts a started model through the worst that its plan allows, and measures what it then holds."""

import io
import math
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

from ..errors import ContextExceeded
from ..events import OnProgress, Progress
from ..planning.overhead import most_prompt_bytes
from ..planning.plan import Placement, Plan, pages_for
from ..runtime.model_runner import NativeRunner
from ..runtime.profile import full_step, rehearse_tower
from ..runtime.residency import fill_caches, held_bytes
from ..runtime.sampler import Sampler
from ..sampling import Sampling
from ..scheduling.sequence import Chunk, Sequence
from ..text.chat.request import Chat
from ..text.pictures.decoding import MOST_PIXELS
from ..text.pooling_inputs import Limit
from .pooling import PoolingService
from .rates import decoding_rate
from .service import Service
from .transcriber import Transcriber

_COSTLIEST = Sampling(temperature=1, top_k=50, top_p=0.9, repetition_penalty=1.1, logprobs=20)
_LINES = {"weights": "Weights", "experts": "Weights", "cache": "Cache"}


@dataclass(frozen=True)
class MeasuredPart:
    part: str
    planned_bytes: int
    measured_bytes: int | None  # None if this device does not tell


@dataclass(frozen=True)
class MeasuredPlace:
    parts: tuple[MeasuredPart, ...]
    total: MeasuredPart


@dataclass(frozen=True)
class Verification:
    places: dict[str, MeasuredPlace]  # by device, the plan's first; not the disk
    tokens_per_second: float | None


def verify(service: Service, on_progress: OnProgress) -> Verification:
    """The service can serve nothing afterwards: its KV cache has been overwritten."""
    plan, runner = service.plan, service.check_ready().runner
    on_progress(Progress("Decoding"))
    rate = decoding_rate(service)
    on_progress(Progress("Running the worst case"))
    held = {device: Counter[str]() for device in service.memory}
    if isinstance(runner, NativeRunner):
        if runner.tower:
            _largest_picture(service)
            rehearse_tower(runner, largest=True)
        _largest_steps(runner, plan, service.model.spec.vocab_size)
        for part in (part for part in plan.parts if part.device in held):
            fill_caches(part, buffers := runner.buffers_of(part))
            for arena, size_bytes in held_bytes(part, buffers).items():
                held[part.device][_LINES.get(arena, "Activations")] += size_bytes
    else:  # transformers allocates as it goes, so only a real prompt fills its KV cache
        list(service.stream(service.completion_request([0] * (plan.max_model_len - 1), _COSTLIEST)))
    with suppress(ContextExceeded):  # a run of one character is the most text that gets tokenised whole
        service.completion_request(" " * most_prompt_bytes(plan.max_model_len), _COSTLIEST)

    peaks = {device: use.peak_bytes() for device, use in service.memory.items()}
    return Verification(
        {device: _place(plan.placement(device), held[device], peaks[device]) for device in held}, rate
    )


def verify_transcriber(transcriber: Transcriber, on_progress: OnProgress) -> Verification:
    """The audio decoders are other processes, which their own limit holds to the plan."""
    on_progress(Progress("Running the worst case"))
    transcriber.run_worst_case()
    plan = transcriber.plan
    peak_bytes = transcriber.memory[plan.device].peak_bytes()
    return Verification({plan.device: _place(plan.placements[0], Counter(), peak_bytes)}, None)


def verify_pooler(service: PoolingService, on_progress: OnProgress) -> Verification:
    """A step of the longest text, and then the most text that gets tokenised."""
    on_progress(Progress("Running the worst case"))
    plan, runner = service.plan, service.check_ready().runner
    runner.rehearse(plan.max_num_batched_tokens, depth=1)
    texts = ["a " * most_prompt_bytes(plan.max_model_len), *["a"] * plan.max_num_seqs]
    service.run(service.scoring_request(["a"], texts, Limit(plan.max_model_len, True, ""), ("", "")))
    peak_bytes = service.memory[plan.device].peak_bytes()
    return Verification({plan.device: _place(plan.placements[0], Counter(), peak_bytes)}, None)


def _place(placement: Placement, held: Counter[str], total: int | None) -> MeasuredPlace:
    if placement.device != "cpu" and total is not None and total < placement.buffer_bytes:
        total = None  # another program let go of memory meanwhile
    if held and total is not None:
        held["Runtime"] = total - held.total()
    planned = {
        "Weights": placement.weights_bytes,
        "Cache": placement.kv_cache_bytes,
        "Activations": placement.activation_bytes,
        "Runtime": placement.runtime_bytes,
    }
    parts = tuple(MeasuredPart(part, size, held.get(part)) for part, size in planned.items())
    return MeasuredPlace(parts, MeasuredPart("Total", placement.total_bytes, total))


def _largest_picture(service: Service) -> None:
    """Transparency makes decoding take the most memory."""
    from PIL import Image

    side = math.isqrt(MOST_PIXELS)
    Image.new("RGBA", (side, side)).save(file := io.BytesIO(), "PNG", compress_level=1)
    chat = Chat([{"role": "user", "content": [{"type": "image", "image": file.getvalue()}]}])
    with suppress(ContextExceeded):
        service.chat_request(chat, _COSTLIEST)


def _largest_steps(runner: NativeRunner, plan: Plan, vocab_size: int) -> None:
    """Every sequence samples with a penalty on a whole context; then a full step ends the longest one.

    The engine is idle, so its runner is free. What precedes that step could take hours, and is skipped.
    """
    context = plan.max_model_len
    chunks = full_step(plan, plan.max_num_batched_tokens)
    runner.run(chunks, [Sampler(_COSTLIEST, range(min(context, vocab_size)), vocab_size) for _ in chunks])
    longest = Sequence([0] * context)
    longest.pages.extend(range(pages_for(context)))
    if pages := plan.capacity.window_pages:
        longest.window_pages.extend(index % pages for index in range(pages_for(context)))
    last = Chunk(longest, max(0, context - plan.max_num_batched_tokens), context)
    runner.run([last], [Sampler(_COSTLIEST, (), vocab_size)])
