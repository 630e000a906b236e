"""How fast a started model decodes and reads a prompt."""

import random
import time

from ..sampling import Sampling
from .service import Service

_TIMED_TOKENS = 32


def decoding_rate(service: Service) -> float:
    """Of a short reply to one token. At this temperature there are no repeats to speculate on."""
    return _rate(service, [0], min(_TIMED_TOKENS, service.plan.max_model_len - 1))


def prefill_rate(service: Service) -> float:
    """Of one full step. Its tokens are random, so that none is in the prefix cache."""
    count = min(service.plan.max_num_batched_tokens, service.plan.max_model_len - 1)
    return _rate(service, random.choices(range(service.model.spec.vocab_size), k=count), 1)


def _rate(service: Service, prompt: list[int], reply_tokens: int) -> float:
    """The whole request is timed, because its tokens may reach this thread in bursts."""
    request = service.completion_request(
        prompt, Sampling(temperature=2, top_k=0, top_p=1, seed=0, max_tokens=reply_tokens, ignore_eos=True)
    )
    began = time.perf_counter()
    list(service.stream(request))
    return max(len(prompt), reply_tokens) / (time.perf_counter() - began)
