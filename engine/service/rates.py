"""How fast a started model decodes and reads a prompt."""

import random
import time

from ..sampling import Sampling
from .service import Service

_TIMED_TOKENS = 32


def decoding_rate(service: Service) -> float | None:
    """Of a short reply. The penalty leaves no repeats to speculate on."""
    penalty = 100 if service.plan.capacity.draft_tokens else None
    sampling = Sampling(temperature=0, max_tokens=_TIMED_TOKENS, ignore_eos=True, repetition_penalty=penalty)
    times = [time.perf_counter() for _ in service.stream(service.completion_request([0], sampling))]
    return (len(times) - 1) / (times[-1] - times[0]) if times[-1] > times[0] else None


def prefill_rate(service: Service) -> float:
    """Of one full step."""
    count = min(service.plan.max_num_batched_tokens, service.plan.max_model_len - 1)
    prompt = random.choices(range(service.model.spec.vocab_size), k=count)
    request, began = service.completion_request(prompt, Sampling(max_tokens=1)), time.perf_counter()
    list(service.stream(request))
    return count / (time.perf_counter() - began)
