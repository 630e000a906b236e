import asyncio
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from snugllm import Engine, Error, Sampling, Settings
from snugllm.kernels.cpu.jit import isa
from support import REAL_MODEL, edit_json, our_logits, random_tokens, their_logits

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
PASSAGE = (
    "A lighthouse keeper climbed the stairs each evening to trim the wick and wind the clockwork. "
    "Ships rounding the cape depended on that light, and in thirty winters it had never gone out. "
) * 4


@pytest.fixture(scope="module")
def passage(real_engine):
    tokens = transformers.AutoTokenizer.from_pretrained(REAL_MODEL).encode(PASSAGE)
    return tokens, their_logits(REAL_MODEL, tokens).log_softmax(-1)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_real_float32_logprobs_match_transformers(passage, backend):
    tokens, exact = passage
    ours = our_logits(
        REAL_MODEL, tokens, 120, dtype="float32", backend=backend, max_model_len=512
    ).log_softmax(-1)
    assert (ours - exact[119:]).abs().max() < 1e-3


@pytest.fixture(scope="module")
def their_bfloat16_error(passage):
    tokens, exact = passage
    return (their_logits(REAL_MODEL, tokens, torch.bfloat16).log_softmax(-1) - exact).abs()


@pytest.mark.parametrize(
    "name", [option.name for option in isa.available() if option.name != "sse2" and "vnni" not in option.name]
)
def test_real_bfloat16_is_no_further_from_float32_than_transformers(
    passage, their_bfloat16_error, name, monkeypatch
):
    monkeypatch.setenv(isa.VARIABLE, name)
    tokens, exact = passage
    ours = (our_logits(REAL_MODEL, tokens, 1, max_model_len=512).log_softmax(-1) - exact).abs()
    assert ours.mean() <= their_bfloat16_error.mean() and ours.max() <= their_bfloat16_error.max()


def reply(engine, prompt, seed):
    sampling = Sampling(seed=seed, max_tokens=50, ignore_eos=True, logprobs=2, frequency_penalty=0.3)
    return [
        (delta.token_ids, delta.logprobs, delta.top_logprobs) for delta in engine.complete(prompt, sampling)
    ]


@pytest.mark.parametrize(
    ("backend", "dtype"),
    [("cpu", "float32"), ("cpu", "bfloat16"), ("cpu", "float16"), ("reference", "float32")],
)
def test_batched_chunked_reused_and_recomputed_replies_equal_lone_ones(tiny, backend, dtype):
    prompts = [random_tokens(40)[: 8 * (seed % 6)] + random_tokens(1 + 3 * seed, seed) for seed in range(20)]
    alone = []
    for seed, prompt in enumerate(prompts):
        with Engine(Settings(tiny, backend=backend, dtype=dtype, threads=1, max_num_seqs=1)) as engine:
            alone.append(reply(engine, prompt, seed))

    for context, step in ((160, 21), (512, 64)):
        sizes = {"max_model_len": context, "max_num_seqs": 20, "max_num_batched_tokens": step}
        with (
            Engine(Settings(tiny, backend=backend, dtype=dtype, **sizes)) as engine,
            ThreadPoolExecutor(20) as pool,
        ):
            together = list(pool.map(reply, [engine] * 20, prompts, range(20)))
            scheduler = engine._service.loop.scheduler
            assert scheduler.pool.held == 0 and (scheduler.preemptions > 0 or context == 512)
            assert next(engine.complete(prompts[5])).cached_tokens > 0
        if backend == "cpu":
            assert together == alone  # to the last bit
        for ours, lone in zip(together, alone, strict=True):
            assert [step[0] for step in ours] == [step[0] for step in lone]
            assert [step[1][0] for step in ours] == pytest.approx([step[1][0] for step in lone], abs=1e-4)


def test_a_real_conversation_answers_and_its_next_turn_reuses_the_cache(real_engine):
    deltas = list(real_engine.chat(QUESTION, Sampling(temperature=0)))
    text = "".join(delta.text for delta in deltas)
    assert "Paris" in text and [delta.finish_reason for delta in deltas] == [None] * (len(deltas) - 1) + [
        "stop"
    ]
    later = next(real_engine.chat([*QUESTION, {"role": "assistant", "content": text}, *QUESTION]))
    assert later.cached_tokens > deltas[0].prompt_tokens + len(deltas) - 17

    stopped = list(real_engine.chat(QUESTION, Sampling(temperature=0, stop="s Par")))
    assert "".join(delta.text for delta in stopped) == text[: text.index("s Par")]


def test_the_async_twins_agree(tiny):
    sampling = Sampling(seed=1, max_tokens=9)

    async def main():
        async with await Engine.aopen(Settings(tiny)) as engine:
            assert [d.text async for d in engine.achat(QUESTION, sampling)] == [
                d.text for d in engine.chat(QUESTION, sampling)
            ]
            assert [d async for d in engine.acomplete("Hi", sampling)] == list(
                engine.complete("Hi", sampling)
            )

    asyncio.run(main())


def test_dropping_a_reply_cancels_it(real_engine):
    endless = real_engine.complete("One", Sampling(ignore_eos=True))
    next(endless)
    del endless
    list(real_engine.complete("Two", Sampling(max_tokens=1)))
    assert real_engine._service.loop.scheduler.pool.held == 0


def test_a_reply_stops_at_the_end_of_the_context_and_a_longer_prompt_is_refused(tiny):
    with Engine(Settings(tiny, max_model_len=32)) as engine:
        deltas = list(engine.complete(random_tokens(30), Sampling(max_tokens=9999, ignore_eos=True)))
        assert [delta.finish_reason for delta in deltas] == [None, "length"]
        with pytest.raises(Error, match="maximum context length is 32") as caught:
            engine.complete(random_tokens(32))
        assert caught.value.code == "context_length_exceeded"


def test_closing_ends_replies_with_an_error(real_engine):
    engine = Engine(Settings(REAL_MODEL))
    running = engine.complete("One", Sampling(ignore_eos=True))
    next(running)
    engine.close()
    for deltas in (running, engine.complete("Two")):
        with pytest.raises(Error, match="shut down"):
            list(deltas)


def test_a_crash_on_the_engines_thread_fails_requests_at_once(tiny, monkeypatch):
    with Engine(Settings(tiny)) as engine:
        monkeypatch.setattr(engine._service.loop.runner, "run", lambda *_: sys.exit(7))
        for _ in range(2):
            with pytest.raises(Error, match="engine stopped: SystemExit"):
                list(engine.complete("Hi"))


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_weights_that_give_nan_fail_only_the_reply_that_meets_them(copy, backend):
    tensors = load_file(copy / "model.safetensors")
    tensors["model.embed_tokens.weight"][5] = torch.nan
    save_file(tensors, copy / "model.safetensors")
    with Engine(Settings(copy, backend=backend)) as engine:
        with pytest.raises(Error, match="not numbers"):
            list(engine.complete([4, 5, 6], Sampling(top_p=0.9, top_k=5, logprobs=3)))
        assert len(list(engine.complete([4], Sampling(max_tokens=1)))) == 1


def test_a_forked_child_gets_an_error_rather_than_a_hang(real_engine, monkeypatch):
    monkeypatch.setattr(os, "getpid", lambda: 0)
    with pytest.raises(Error, match="fork"):
        next(real_engine.complete("Hi"))


def test_a_stored_output_matrix_must_equal_the_one_that_it_is_tied_to(copy):
    edit_json(copy / "config.json", tie_word_embeddings=True)
    with pytest.raises(Error, match="different lm_head.weight"):
        Engine(Settings(copy))
    tensors = load_file(copy / "model.safetensors")
    save_file(
        tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}, copy / "model.safetensors"
    )
    with Engine(Settings(copy)) as engine:
        assert next(engine.complete([4], Sampling(temperature=0))).token_ids == (
            their_logits(copy, [4]).argmax(),
        )


def test_a_step_gives_up_the_gil_once(tiny):
    """With a switch interval this long, the rival runs only when the engine lets go."""
    turns, done = [], threading.Event()

    def rival():
        while not done.is_set():
            turns.append(None)
            time.sleep(0)

    with Engine(Settings(tiny)) as engine:
        runner, calls = engine._service.loop.runner, []
        team, usual = runner.backend._pool, sys.getswitchinterval()
        run, lead = runner.run, team._lead

        def counted_lead(*arguments):
            calls[-1]["native"] += 1
            calls[-1]["outside"] += len(turns)
            lead(*arguments)
            turns.clear()

        def counted_run(*arguments):
            calls.append({"native": 0, "outside": 0})
            turns.clear()
            picks = run(*arguments)
            calls[-1]["outside"] += len(turns)
            return picks

        runner.run, team._lead = counted_run, counted_lead
        thread = threading.Thread(target=rival)
        sys.setswitchinterval(10)
        try:
            thread.start()
            list(engine.complete(random_tokens(300), Sampling(max_tokens=50, ignore_eos=True)))
        finally:
            sys.setswitchinterval(usual)
            done.set()
            thread.join()
            team._lead = lead
    assert calls == [{"native": 1, "outside": 0}] * 51
