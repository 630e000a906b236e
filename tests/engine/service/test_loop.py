"""The engine's thread: masks, scored prompts, the load, and what one job's end does to the others."""

import gc
import queue
import threading
import weakref
from contextlib import closing, contextmanager
from dataclasses import replace

import pytest
import torch

from snugllm import Error, Sampling, Settings
from snugllm.engine.errors import BadRequest, EngineFailure, NotReady
from snugllm.engine.models.model import open_model
from snugllm.engine.runtime.profile import warm_up
from snugllm.engine.runtime.sampler import Sampler
from snugllm.engine.scheduling.sequence import Sequence
from snugllm.engine.service.loop import EngineLoop, EngineStats, Job
from snugllm.engine.service.startup import prepare
from snugllm.engine.text.output import OutputPiece
from support import VOCABULARY, loaded_runner, random_tokens, their_logits, write_model

SIZES = {"max_model_len": 96, "max_num_seqs": 3, "max_num_batched_tokens": 16}


class Client:
    """A job, and its own reply. `masks` has the tokens allowed at each step, or None for any."""

    def __init__(self, prompt, max_tokens, *, masks=(), scored=None, **options):
        self.prompt, self.masks, self.events = prompt, list(masks), queue.SimpleQueue()
        self.sampling = Sampling(**{"temperature": 0, "logprobs": 2} | options)
        self.job = Job(
            Sequence(prompt), self.sampler, lambda: self, max_tokens, True, lambda e: self.emit(e), scored
        )

    def sampler(self):
        return Sampler(self.sampling, self.prompt, VOCABULARY)

    def allowed(self):
        return self.mask(next(iter(self.masks), None))

    def allowed_after(self, drafts):
        return map(self.mask, [*self.masks[1:], *[None] * len(drafts)][: len(drafts)])

    def mask(self, tokens):
        if tokens is None:
            return None
        bits = sum(1 << token for token in (*tokens, *range(VOCABULARY, 352)))
        return memoryview(bits.to_bytes(44, "little")).cast("i")

    def read(self, token, *, last):
        del self.masks[:1]
        return OutputPiece(finish_reason="length" if last else None)

    def emit(self, event):
        self.events.put(event)

    def wait(self):
        events = [self.events.get(timeout=120)]
        while not (isinstance(events[-1], Error) or events[-1].finish_reason):
            events.append(self.events.get(timeout=120))
        return events


def together(loop, *clients):
    with loop._mail:
        for client in clients:
            loop.submit(client.job)
    return [client.wait() for client in clients]


def tokens(deltas):
    return [token for delta in deltas for token in delta.token_ids]


@contextmanager
def started(folder, pages=None, **options):
    settings = Settings(folder, **SIZES | options)
    with closing(prepare(settings, "serve").load()) as service:
        if pages:
            service.loop.scheduler.pool.capacity = pages
        yield service.loop


@pytest.fixture
def loop(tiny):
    with started(tiny) as loop:
        yield loop


FOREIGN = {
    "gpt_neox": {},
    "gemma2": {"head_dim": 12, "sliding_window": 7},  # its state cannot be wound back
    "mamba": {},  # nor can this one take a chunk
}


@pytest.fixture(scope="module", params=["cpu", "reference", *FOREIGN])
def anywhere(request, tiny, tmp_path_factory):
    """A loop and its checkpoint."""
    if request.param in FOREIGN:
        folder = write_model(tmp_path_factory.mktemp("foreign"), request.param, **FOREIGN[request.param])
        options = {"max_num_seqs": 1}
    else:
        folder, options = tiny, {"backend": request.param}
    with started(folder, **options) as loop:
        yield loop, folder


def check_pick(token, logprob, likeliest, logits, count):
    logprobs = logits.log_softmax(0)
    assert logprob == pytest.approx(logprobs[token].item(), abs=1e-4)
    values, ids = logprobs.topk(count)
    assert likeliest == pytest.approx(dict(zip(ids.tolist(), values.tolist(), strict=True)), abs=1e-4)


def check_scores(folder, client, deltas):
    picks, logits = deltas[0].prompt_logprobs, their_logits(folder, client.prompt + tokens(deltas))
    assert [pick.token for pick in picks] == client.prompt[1:]
    for pick, row in zip(picks, logits, strict=False):
        check_pick(pick.token, pick.logprob, pick.likeliest, row, client.job.prompt_logprobs)
    assert not any(delta.prompt_logprobs or delta.cached_tokens for delta in deltas[1:])
    assert tokens(deltas) == logits[len(picks) : -1].argmax(1).tolist()


def check_masks(loop, folder, steps):
    masks = [[5, 31, 32, 330], None, [330], range(100, 200), None, [0, 63]][:steps]
    clients = [
        Client(random_tokens(3, 1), steps, masks=masks, logit_bias={7: 100}),
        Client(random_tokens(2, 2), steps),
        Client(random_tokens(3, 3), steps, masks=masks[::-1], temperature=2, top_k=1),
    ]
    replies = together(loop, *clients)
    for client, deltas, allowed in zip(clients, replies, (masks, [None] * steps, masks[::-1]), strict=True):
        rows = their_logits(folder, client.prompt + tokens(deltas))[len(client.prompt) - 1 : -1]
        for delta, row, mask in zip(deltas, rows, allowed, strict=True):
            check_pick(*delta.token_ids, *delta.logprobs, *delta.top_logprobs, row, 2)
            row[7] += 100 * bool(client.sampling.logit_bias)
            assert delta.token_ids == (max(mask or range(VOCABULARY), key=row.__getitem__),)


def test_a_mask_comes_before_the_cuts_wins_over_a_bias_and_leaves_logprobs_alone(anywhere):
    check_masks(*anywhere, steps=6)


def test_masked_draws_follow_the_models_distribution_among_the_allowed(loop, tiny):
    prompt, allowed = random_tokens(4), [3, 64, 329]
    clients = [Client(prompt, 1, masks=[allowed], temperature=1, seed=seed) for seed in range(400)]
    drawn = [tokens(deltas)[0] for deltas in together(loop, *clients)]
    assert set(drawn) == set(allowed)
    for token, share in zip(allowed, their_logits(tiny, prompt)[-1, allowed].softmax(0), strict=True):
        assert abs(drawn.count(token) - 400 * share) <= 4 * (400 * share * (1 - share)) ** 0.5


def test_a_prompts_scores_are_transformers_even_if_it_is_cached(anywhere):
    loop, folder = anywhere
    prompt = random_tokens(53)
    together(loop, Client(prompt, 1))
    clients = [
        Client(random_tokens(2, 1), 9),
        Client(prompt, 3, scored=20),
        Client(prompt[:35], 0, scored=0),
        Client(prompt[:1], 1, scored=1),
    ]
    stream, *replies = together(loop, *clients)
    assert not stream[0].prompt_logprobs
    for client, deltas in zip(clients[1:], replies, strict=True):
        check_scores(folder, client, deltas)
    [echo] = replies[1]
    assert (echo.token_ids, echo.text, echo.finish_reason, echo.prompt_tokens) == ((), "", "length", 35)


def test_a_prompt_that_fills_the_context_is_scored(loop, tiny):
    client = Client(random_tokens(96), 0, scored=1)
    check_scores(tiny, client, *together(loop, client))


def test_a_prompt_that_is_set_aside_half_way_is_scored_once(tiny):
    with started(tiny, pages=6) as loop:
        stream, client = Client(random_tokens(12, 1), 40), Client(random_tokens(80), 2, scored=3)
        check_scores(tiny, client, together(loop, stream, client)[1])
        assert loop.stats.preemptions == 1 and loop.stats.prompt_tokens == 92


def test_masks_and_scores_in_captured_steps(machine, tiny):
    cuda = machine().cuda
    with loaded_runner(tiny, max_model_len=32, max_num_seqs=4, max_num_batched_tokens=4) as (runner, plan):
        warm_up(runner, open_model(Settings(tiny)).spec, plan)
        runner.close, close = lambda: None, runner.close
        cuda.log.clear()
        with closing(EngineLoop(runner, plan)) as loop:
            check_masks(loop, tiny, steps=3)
            assert set(cuda.log) == {"copy in", "graph", "copy out"}
            client = Client(random_tokens(7), 1, scored=2)
            check_scores(tiny, client, *together(loop, client))
            assert "attend" not in cuda.log
        runner.close = close


class Panic(BaseException):
    pass


@pytest.mark.parametrize("part", ["sampler", "observe", "allowed", "read", "emit"])
@pytest.mark.parametrize("kind", [BadRequest, KeyError, Panic])
def test_a_jobs_failure_ends_that_job_alone(loop, caplog, part, kind):
    [expected] = together(loop, Client(random_tokens(9), 6))
    error, first, victim, last = kind("a secret"), *(Client(random_tokens(9), 6) for _ in range(3))

    def fail(event=None, **_):
        if not isinstance(event, Error):
            raise error
        victim.events.put(event)

    if part == "sampler":
        victim.job = replace(victim.job, make_sampler=fail)
    else:
        setattr(victim.job.sampler if part == "observe" else victim, part, fail)
    before, [found], after = together(loop, first, victim, last)
    assert before == after == expected and not loop.ended and loop.stats.held_pages == 0
    assert found is error if kind is BadRequest else type(found) is EngineFailure
    assert (kind.__name__ in caplog.text) == (kind is not BadRequest)
    assert "secret" not in caplog.text


def test_a_mask_that_is_empty_or_of_the_wrong_size_ends_its_job(loop):
    empty, short = Client([5], 9, masks=[None, []]), Client([5], 9)
    short.allowed = lambda: memoryview(b"\xff" * 4)
    [_, refusal], [failure], deltas = together(loop, empty, short, Client([5], 9))
    assert "No token" in refusal.message and type(failure) is EngineFailure and len(deltas) == 9


def test_a_reply_that_would_go_on_is_ended_at_its_limit(loop):
    client = Client(random_tokens(90), 6)
    client.read = lambda token, last: OutputPiece()
    [deltas] = together(loop, client)
    assert [delta.finish_reason for delta in deltas] == [None] * 5 + ["length"]


def held_at_each_step(loop):
    """A barrier that the engine meets twice as it begins a step: to say so, and to be let go."""
    gate, run = threading.Barrier(2, timeout=60), loop.runner.run
    loop.runner.run = lambda *arguments: (gate.wait(), gate.wait(), run(*arguments))[-1]
    return gate


def test_the_load_is_current_and_a_cancellation_frees_its_pages_by_the_next_step(loop):
    together(loop, Client(random_tokens(20), 5))
    idle = EngineStats(pages=loop.stats.pages, prompt_tokens=20, generated_tokens=5)
    assert loop.stats == idle
    gate, jobs = held_at_each_step(loop), [Client(random_tokens(20), 50).job for _ in range(5)]
    loop.submit(jobs[0])
    gate.wait()
    for job in jobs[1:]:
        loop.submit(job)
    assert loop.stats == replace(idle, running=1, waiting=4, held_pages=2, prompt_tokens=40, cached_tokens=16)
    for job in (jobs[3], jobs[0], jobs[1], jobs[4], jobs[0]):
        loop.cancel(job)
    gate.wait()
    gate.wait()
    assert (loop.stats.running, loop.stats.waiting, loop.stats.held_pages) == (1, 0, 2)
    loop.cancel(jobs[2])
    asleep, wait = threading.Event(), loop._mail.wait
    loop._mail.wait = lambda timeout: (timeout is None and asleep.set()) or wait(timeout)
    gate.wait()
    assert asleep.wait(60)
    assert loop.stats == replace(idle, prompt_tokens=60, cached_tokens=32, generated_tokens=7)
    held = [weakref.ref(job.sequence) for job in jobs]
    del jobs, job
    gc.collect()
    assert not any(sequence() for sequence in held)


def test_when_the_thread_dies_every_job_is_told_though_one_cannot_hear(loop):
    loop.runner.run = lambda *_: 1 / 0
    deaf, *others = [Client([5], 9) for _ in range(6)]
    deaf.emit = lambda _: 1 / 0
    with loop._mail:
        loop.submit(deaf.job)
        for client in others[1:]:
            loop.submit(client.job)
    replies = [client.wait() for client in others[1:]] + together(loop, others[0])
    assert replies == [[loop.ended]] * 5 and type(loop.ended) is EngineFailure
    assert (loop.stats.running, loop.stats.waiting, loop.stats.held_pages) == (0, 0, 0)


def test_closing_ends_the_jobs_and_lets_go_of_the_weights(tiny, tmp_path):
    for folder in (tiny, write_model(tmp_path, "gpt_neox")):
        with started(folder, max_num_seqs=1) as loop:
            runner, client = loop.runner, Client([5], 90)
            weights = weakref.ref(runner.buffers["norm"].base if folder is tiny else runner._model)
            client.emit = lambda event, client=client: client.events.put(event) or loop.close()
            assert type(together(loop, client)[0][-1]) is NotReady
        assert weights() is None


def test_scores_that_are_not_numbers_end_their_job(loop):
    loop.runner.buffers["norm"][3] = torch.nan
    [[failure]] = together(loop, Client(random_tokens(40), 0, scored=0))
    assert "not numbers" in failure.message and loop.stats.held_pages == 0
