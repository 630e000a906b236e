"""Requests that test speculation, and a drafter that knows their replies."""

import queue
import random
from contextlib import closing, contextmanager
from dataclasses import replace

from snugllm import Sampling, Settings
from snugllm.engine.server.openai.stop_conditions import with_stop_conditions
from snugllm.engine.service.startup import prepare
from support import random_tokens

SIZES = {"max_model_len": 128, "max_num_seqs": 3, "max_num_batched_tokens": 16, "threads": 1}
SCHEMA = {"type": "array", "items": {"enum": ["red green", "blue and black", 7]}, "minItems": 4}
FEW = dict.fromkeys((40, 41, 42), 30.0)  # a reply of three tokens repeats itself, though not for long


@contextmanager
def started(folder, **options):
    settings = Settings(folder, **SIZES | options)
    with closing(prepare(settings, "serve").load()) as service:
        yield service


def replies(service, requests):
    """All at once. What was found in the cache depends on what else ran, so it is left out."""
    queues, found = [queue.SimpleQueue() for _ in requests], [[] for _ in requests]
    with service.loop._mail:
        for request, events in zip(requests, queues, strict=True):
            service.loop.submit(service._job(request, events.put))
    for deltas, events in zip(found, queues, strict=True):
        while not (deltas and deltas[-1].finish_reason):
            deltas.append(replace(events.get(timeout=120), cached_tokens=0))
    assert all(events.empty() for events in queues)
    return found


def tokens(deltas):
    return [token for delta in deltas for token in delta.token_ids]


def tell_the_future(service, requests, expected):
    """Its guesses are right up to a random point, and go on past the reply's end."""
    chance = random.Random(0)
    futures = {tuple(request.prompt): reply for request, reply in zip(requests, expected, strict=True)}

    def propose(limits):
        proposals, share = {}, (service.plan.capacity.rows - len(limits)) // max(1, len(limits))
        for sequence in limits:
            future = futures[tuple(sequence.tokens[: sequence.prompt_length])][sequence.generated :]
            right = 2 if sequence.generated == 1 else chance.randrange(9)  # even a short reply has both
            proposals[sequence] = (future[:right] + random_tokens(7, chance.random()))[:share]
        return proposals

    service.loop._proposer.propose = propose


def varied_requests(service):
    def request(seed, schema=None, **options):
        sampling = Sampling(**{"seed": seed, "max_tokens": 50, "logprobs": 2} | options)
        return service.completion_request(random_tokens(20 + seed, seed), sampling, schema=schema)

    return [
        request(0, temperature=0, ignore_eos=True, max_tokens=None),  # to the context's end
        request(1, top_k=40, top_p=0.9, min_p=0.01),
        request(2, repetition_penalty=1.4, temperature=0),
        request(3, presence_penalty=-1, frequency_penalty=0.7, logit_bias=dict.fromkeys(range(9, 15), 6)),
        request(4, logit_bias=FEW, stop=["GGGG", "HHHH", "IIII", "GHI"]),
        request(5, logit_bias={1: 3.5}),
        request(6, SCHEMA),
        request(7, SCHEMA, repetition_penalty=1.2, temperature=0),
        with_stop_conditions(service, request(8, logit_bias={1: 100}), 13, ()),
        with_stop_conditions(service, request(9, logit_bias={77: 5}), 6, (77,)),
        replace(request(10, max_tokens=9), prompt_logprobs=1),
    ]
