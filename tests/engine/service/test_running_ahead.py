"""On a GPU the next step is queued before this one's tokens are read. Steps taken in turn are the oracle."""

import queue
import random
from contextlib import closing, nullcontext
from functools import partial
from types import SimpleNamespace

import pytest
from placed import placed

from snugllm import Error, Sampling, Settings
from snugllm.engine.planning.plan import Stage
from snugllm.engine.runtime import profile
from snugllm.engine.runtime.model_runner import NativeRunner
from snugllm.engine.server.openai.stop_conditions import with_stop_conditions
from snugllm.engine.service.startup import prepare
from snugllm.kernels import self_test
from snugllm.kernels.gpu import Gpu
from support import QWEN_3_5, random_tokens, write_model

SIZES = {"max_model_len": 48, "max_num_seqs": 3, "max_num_batched_tokens": 16}
MODELS = {
    "llama": {},
    "gemma3_text": {
        "head_dim": 12,
        "sliding_window": 5,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "qwen3_5_text": QWEN_3_5,
    "phi3": {  # it is computed again when it outgrows 24 tokens
        "pad_token_id": 0,
        "original_max_position_embeddings": 24,
        "rope_scaling": {"type": "longrope", "short_factor": [1.0] * 6, "long_factor": [3.0] * 6},
    },
}


def started(folder, **options):
    return closing(prepare(Settings(folder, **SIZES | options), "serve").load())


def replies(service, requests, cancel_after=None):
    """All at once. The first is cancelled after so many tokens, and is then left out."""
    jobs, queues = [], [queue.SimpleQueue() for _ in requests]

    def emit(index, event):
        queues[index].put(event)
        if index == 0 and queues[0].qsize() == cancel_after:
            service.loop.cancel(jobs[0])

    with service.loop._mail:
        for index, request in enumerate(requests):
            jobs.append(service._job(request, partial(emit, index)))
            service.loop.submit(jobs[-1])
    found = []
    for events in queues[bool(cancel_after) :]:
        deltas = [events.get(timeout=120)]
        while not (isinstance(deltas[-1], Error) or deltas[-1].finish_reason):
            deltas.append(events.get(timeout=120))
        found.append([(delta.token_ids, delta.logprobs, delta.finish_reason) for delta in deltas])
    return found


@pytest.mark.parametrize("family", MODELS)
def test_running_ahead_changes_no_reply_under_stops_grammars_preemption_and_cancellation(
    tmp_path, monkeypatch, family
):
    """On the CPU kernels, which give the same bits however they are batched."""
    folder, followed = write_model(tmp_path, family, **MODELS[family]), []

    def start(runner, chunks, samplers, *, follows=False):
        for chunk, sampled in zip(chunks, followed[-1] if follows else (), strict=follows):
            chunk.sequence.tokens[-1] = sampled.token
        followed.append(sampled := runner.run(chunks, samplers))
        return lambda: sampled

    def scenarios(service):
        rng = random.Random(0)
        for _ in range(12):
            requests = []
            for _ in range(rng.randint(1, 4)):
                rules = rng.choice(
                    [{}, {}, {}, {"logit_bias": {1: 4}}, {"presence_penalty": 1}, {"stop": ["e"]}]
                )
                sampling = Sampling(
                    seed=rng.randrange(99), max_tokens=rng.randint(1, 28), logprobs=0, **rules
                )
                prompt = random_tokens(20, rng.randrange(3))[: rng.randint(1, 20)]
                schema = {"enum": ["red green", "blue"]} if rng.random() < 0.1 else None
                request = service.completion_request(prompt, sampling, schema=schema)
                least = 0 if sampling.stop else rng.choice([0, 0, 4])
                requests.append(with_stop_conditions(service, request, least, ()))
            yield replies(service, requests, rng.choice([None, None, 3]) if requests[1:] else None)

    with placed(pages=4), started(folder) as service:
        expected = [*scenarios(service)]
    monkeypatch.setattr(NativeRunner, "runs_ahead", lambda *_: True)
    monkeypatch.setattr(NativeRunner, "start", start)
    with placed(pages=4), started(folder) as service:
        assert [*scenarios(service)] == expected
        assert len(followed) > 40 and service.loop.stats.preemptions


@pytest.mark.parametrize("offloaded", [False, True])
def test_a_gpu_has_the_next_step_before_the_host_waits_for_this_one(
    machine, tmp_path, monkeypatch, offloaded
):
    experts = {"num_experts": 4, "num_experts_per_tok": 1, "moe_intermediate_size": 32}
    folder = write_model(tmp_path / "model", "qwen3_moe", num_hidden_layers=1, **experts)
    sizes = {"max_num_seqs": 2, "max_num_batched_tokens": 2, "speculation": False}

    def tokens(service):
        requests = [
            service.completion_request([5 + n], Sampling(seed=n, max_tokens=5, ignore_eos=True))
            for n in (0, 1)
        ]
        return [[ids for ids, *_ in reply] for reply in replies(service, requests)]

    with started(folder, device="cpu", **sizes) as service:
        expected = tokens(service)
    log, mark = machine().cuda.log, Gpu.mark
    monkeypatch.setattr(self_test, "run_self_test", lambda *_: None)
    monkeypatch.setattr(
        Gpu, "mark", lambda gpu: partial(lambda wait: (log.append("wait"), wait()), mark(gpu))
    )
    with (
        placed(Stage("cuda:0", 0, 1, True, 1, 4)) if offloaded else nullcontext(),
        started(folder, **sizes) as service,
    ):
        log.clear()
        assert tokens(service) == expected
        assert service.loop.stats.expert_lookups >= 5 * offloaded
    assert (
        " ".join(name for name in log if name in ("graph", "wait"))
        == "graph graph graph wait graph wait graph wait wait"
    )


@pytest.mark.parametrize(("seconds_a_draft", "speculates"), [(0.02, True), (0.95, False)])
def test_a_gpu_speculates_only_if_a_draft_token_is_measured_to_be_cheap(
    machine, tmp_path, monkeypatch, seconds_a_draft, speculates
):
    folder, clock, run = write_model(tmp_path / "model", num_hidden_layers=1), [0.0], NativeRunner.run

    def timed(runner, chunks, *rest, **named):
        clock[0] += 1 + seconds_a_draft * len(chunks[0].drafts)
        return run(runner, chunks, *rest, **named)

    def queued(runner, *arguments, **named):
        read = start(runner, *arguments, **named)
        return lambda: (clock.append(clock.pop() + 0.9), read())[1]

    machine()
    start = NativeRunner.start
    monkeypatch.setattr(profile, "_TIMED_ROUNDS", 1)
    monkeypatch.setattr(NativeRunner, "start", queued)
    monkeypatch.setattr(self_test, "run_self_test", lambda *_: None)
    monkeypatch.setattr(NativeRunner, "run", timed)
    monkeypatch.setattr(
        profile, "time", SimpleNamespace(perf_counter=lambda: clock[0], monotonic=lambda: clock[0] / 1000)
    )
    with started(folder, max_num_seqs=1, max_num_batched_tokens=4) as service:
        sampling = Sampling(temperature=0, max_tokens=7, logit_bias={7: 100})
        assert len(replies(service, [service.completion_request([7] * 8, sampling)])[0]) == 7
        assert bool(service.loop.stats.accepted_tokens) == speculates
        assert service.loop._proposer.costs._estimate.drafting == pytest.approx(1 / 0.9 - 1)
