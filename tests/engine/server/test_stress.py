"""Many clients, rude clients and failures."""

import math
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from http.client import HTTPResponse

import anthropic
import httpx2 as httpx
import openai
import psutil
import pytest
from fastapi import FastAPI
from served import CHAT, COMPLETIONS, MESSAGES, RESPONSES, TOOL, Server, events_of, user, wait_until

from snugllm.engine.server import admission, running, wire
from support import serving

ASKS = {
    CHAT: {"messages": user("Hi")},
    COMPLETIONS: {"prompt": "Hi", "max_tokens": 8000},
    RESPONSES: {"input": "Hi"},
    MESSAGES: {"messages": user("Hi")},
}
WORDY = {"prompt": "a", "max_tokens": 8000, "logprobs": 20, "stream": True}


def is_idle(server):
    metrics = server.metrics()
    names = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
    return not any(metrics[f"vllm:{name}"] for name in names) and not metrics["snugllm:request_bytes"]


def test_64_clients_on_a_cache_too_small_for_them_all_get_what_they_would_alone(babbling, monkeypatch):
    def ask(seed):
        body = {
            "prompt": f"{seed} " * 20,
            "max_tokens": 100,
            "seed": seed,
            "ignore_eos": True,
            "return_token_ids": True,
        }
        choices = (
            [c["choices"][0] for c in babbling.events(COMPLETIONS, **body)[:-1]]
            if seed % 2
            else babbling.post(COMPLETIONS, **body)["choices"]
        )
        return [token for choice in choices for token in choice["token_ids"]]

    loop = babbling.service.loop
    preemptions = loop.stats.preemptions
    assert babbling.service.plan.kv_cache_tokens < 64 * 100
    run, gathered = loop.runner.run, threading.Event()

    def run_once_all_have_come(*step):
        wait_until(lambda: gathered.is_set() or loop.stats.running + loop.stats.waiting == 64)
        gathered.set()
        return run(*step)

    monkeypatch.setattr(loop.runner, "run", run_once_all_have_come)
    with ThreadPoolExecutor(64) as pool:
        replies = list(pool.map(ask, range(64)))
    assert {len(reply) for reply in replies} == {100} and loop.stats.preemptions > preemptions
    assert replies[::9] == [ask(seed) for seed in range(0, 64, 9)]
    wait_until(lambda: is_idle(babbling))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ASKS)
def test_a_disconnect_queued_or_running_frees_its_pages_by_the_next_step(scripted, route, stream):
    server = scripted(settings={"max_num_seqs": 1})
    script, loop = server.script, server.service.loop
    script.say("1, ", end="")
    script.before_step = lambda _: script.steps == 20 and script.going.clear()
    with closing(server.send_only(route, **ASKS[route], stream=stream)):
        wait_until(lambda: not script.going.is_set())
        with closing(server.send_only(route, **ASKS[route], stream=stream)):
            wait_until(lambda: loop.stats.waiting == 1)
            assert loop.stats.held_pages
    wait_until(lambda: not server.metrics()["snugllm:request_bytes"])
    script.going.set()
    wait_until(lambda: is_idle(server))
    assert script.steps == 20


def test_a_client_that_leaves_is_no_failure_to_a_hosts_middleware(scripted):
    server, host, statuses = scripted(), FastAPI(), []
    host.mount("/llm", server.app)

    @host.middleware("http")
    async def record(request, call_next):
        statuses.append((response := await call_next(request)).status_code)
        return response

    server.app = host
    server.script.going.clear()
    with closing(server.send_only(f"/llm{CHAT}", **ASKS[CHAT])):
        wait_until(lambda: server.script.steps)
    wait_until(lambda: statuses)
    assert statuses == [499]


@pytest.mark.parametrize(
    ("route", "filler"), [(CHAT, ": keep-alive"), (RESPONSES, ": keep-alive"), (MESSAGES, "event: ping")]
)
@pytest.mark.parametrize("tools", [False, True])
def test_a_silent_stream_is_kept_alive(scripted, route, filler, tools):
    server = scripted(keep_alive_seconds=0.01)
    body = ASKS[route] | {"stream": True}
    if tools:  # tokens come, but none of them can be shown
        server.script.say('<tool_call>\n{"name": "' + "a" * 200, end="")
        server.script.before_step = lambda _: time.sleep(0.002)
        body["tools"] = [
            TOOL
            if route == CHAT
            else {"name": "stock", "type": "function" if route == RESPONSES else "custom"}
        ]
    else:
        server.script.going.clear()
    with server.http.stream("POST", route, json=body) as response:
        fillers = (line for line in response.iter_lines() if line.startswith(filler))
        assert [next(fillers), next(fillers)] == [filler] * 2


def test_the_sdks_read_past_keep_alives_which_can_be_turned_off(scripted):
    for seconds in (0.001, 0):
        server = scripted(keep_alive_seconds=seconds)
        server.script.before_step = lambda _: time.sleep(0.005)
        with server.openai.responses.stream(model="m", input="Hi") as stream:
            assert stream.get_final_response().output_text == "Fine."
        with server.anthropic.messages.stream(model="m", max_tokens=9, messages=user("Hi")) as stream:
            assert stream.get_final_text() == "Fine."
    assert "keep-alive" not in server.http.post(CHAT, json=ASKS[CHAT] | {"stream": True}).text


def test_a_slow_reader_holds_up_nobody_and_loses_nothing(scripted):
    server = scripted(settings={"max_num_seqs": 1}, max_queue=0)
    server.script.say("ab", end="")
    with closing(server.send_only(COMPLETIONS, **WORDY | {"max_tokens": 1000})) as slow:
        wait_until(lambda: server.metrics().get("vllm:request_success_total length"))
        assert server.post(COMPLETIONS, prompt="a", max_tokens=2)["choices"][0]["text"] == "ab"
        assert server.metrics()["snugllm:request_bytes"]
        *chunks, done = events_of(read_all(slow))
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == "ab" * 500 and done == "[DONE]"


def read_all(connection):
    response = HTTPResponse(connection)
    response.begin()
    return response.read().decode()


def test_a_stalled_reader_is_cut_off_once_its_backlog_is_full(scripted, monkeypatch):
    monkeypatch.setattr(running, "MAX_BACKLOG_BYTES", 1 << 15)
    server = scripted()
    server.script.say("ab", end="")
    server.script.before_step = lambda _: time.sleep(0.0002)
    with closing(server.send_only(COMPLETIONS, **WORDY)) as stalled:
        wait_until(lambda: server.script.steps and not server.service.loop.stats.running)
        assert server.script.steps < 8000
        assert events_of(read_all(stalled))[-2]["error"]["code"] == "client_too_slow"
    monkeypatch.setattr(wire, "STALLED_SECONDS", 0.01)
    with closing(server.send_only(COMPLETIONS, **WORDY)):
        wait_until(lambda: len(server.script.prompts) == 2 and is_idle(server))


def test_a_reply_that_outgrows_the_memory_fails_alone(scripted, monkeypatch):
    monkeypatch.setattr(admission, "HELD_BYTES", 1 << 17)
    server = scripted()
    server.script.say("ab", end="")
    server.post(COMPLETIONS, 429, **WORDY | {"stream": False})
    server.post(COMPLETIONS, prompt="a", max_tokens=500)


def test_tokenising_does_not_stall_health_or_a_stream(scripted, monkeypatch):
    server, began, may_end = scripted(), threading.Event(), threading.Event()
    tokenizer = server.service.prompts.tokenizer
    encode = tokenizer.encode

    def encode_slowly(*arguments, **options):
        began.set()
        assert may_end.wait(60)
        return encode(*arguments, **options)

    server.script.going.clear()
    with server.http.stream("POST", CHAT, json=ASKS[CHAT] | {"stream": True}) as stream:
        monkeypatch.setattr(tokenizer, "encode", encode_slowly)
        with closing(server.send_only(COMPLETIONS, prompt="a" * 150_000)) as huge:
            assert began.wait(60)
            server.script.going.set()
            assert server.http.get("/health").status_code == 200 and stream.read().endswith(b"[DONE]\n\n")
            may_end.set()
            assert "context_length_exceeded" in read_all(huge)


def test_one_failure_takes_no_other_request_with_it_and_every_sdk_sees_it(scripted, monkeypatch):
    server = scripted()
    script, pick = server.script, server.script._pick

    def pick_badly(sequence, sampler):
        failing = sequence.prompt_length > 100 and sequence.generated == 2
        return replace(pick(sequence, sampler), logprob=math.nan if failing else 0.0)

    monkeypatch.setattr(script, "_pick", pick_badly)
    script.going.clear()
    with (
        closing(server.send_only(COMPLETIONS, prompt="a")) as good,
        closing(server.send_only(COMPLETIONS, prompt="a" * 101)) as bad,
    ):
        wait_until(lambda: server.service.loop.stats.running + server.service.loop.stats.waiting == 2)
        script.going.set()
        assert "Fine." in read_all(good) and "engine_failure" in read_all(bad)
    messages = user("a" * 101)
    with pytest.raises(openai.APIError, match="not numbers"):
        list(server.openai.chat.completions.create(model="m", messages=messages, stream=True))
    with pytest.raises(openai.APIError, match="not numbers"):
        list(server.openai.responses.create(model="m", input=messages, stream=True))
    with pytest.raises(anthropic.APIError, match="not numbers"):
        list(server.anthropic.messages.create(model="m", max_tokens=9, messages=messages, stream=True))
    assert server.events(RESPONSES, input=messages)[-1]["type"] == "response.failed"


def test_when_the_engine_dies_requests_fail_at_once_and_health_says_so(scripted):
    server = scripted(settings={"max_num_seqs": 1})
    server.script.going.clear()
    with (
        closing(server.send_only(CHAT, **ASKS[CHAT], stream=True)) as first,
        closing(server.send_only(CHAT, **ASKS[CHAT])) as second,
    ):
        wait_until(lambda: server.service.loop.stats.running + server.service.loop.stats.waiting == 2)
        server.script.before_step = lambda _: 1 / 0
        server.script.going.set()
        assert "engine_failure" in read_all(first) and "engine_failure" in read_all(second)
    health = server.http.get("/health")
    assert health.status_code == 503 and "The engine stopped" in health.text
    server.post(CHAT, 503, **ASKS[CHAT])


def mixed_request(server, seed):
    draw = random.Random(seed)
    route, text = draw.choice(list(ASKS)), "ab cd " * draw.randrange(1, 12) + str(draw.randrange(50))
    tokens = draw.randrange(1, 12)
    body = {
        CHAT: {"messages": user(text), "n": draw.randrange(1, 3), "max_tokens": tokens},
        COMPLETIONS: {"prompt": text, "max_tokens": tokens, "echo": draw.random() < 0.3, "logprobs": 2},
        RESPONSES: {"input": text, "max_output_tokens": tokens},
        MESSAGES: {"messages": user(text), "max_tokens": tokens},
    }[route] | {"stream": draw.random() < 0.5, "repetition_penalty": 1.1}
    kind = draw.randrange(10)
    if kind == 0:
        with closing(server.send_only(route, **body | {"max_tokens": 300, "stream": True})) as connection:
            connection.recv(1)
        return
    if kind == 1 and route == CHAT:
        body |= draw.choice(
            ({"response_format": {"type": "json_object"}}, {"tools": [TOOL], "tool_choice": "required"})
        )
    response = server.http.post(route, json=body | ({"top_p": 2} if kind == 2 else {}))
    assert response.status_code == (400 if kind == 2 else 200), response.text
    assert kind == 2 or '"error":{' not in response.text


@pytest.mark.parametrize("count", [300, pytest.param(2000, marks=pytest.mark.slow)])
def test_after_many_mixed_requests_nothing_is_lost_and_nothing_runs(scripted_folder, count):
    with serving(scripted_folder("json"), "--max-model-len", 512, "--threads", 1) as (process, url):
        server = Server((httpx.URL(url).host, httpx.URL(url).port))
        with server.http, ThreadPoolExecutor(16) as pool:
            list(pool.map(lambda seed: mixed_request(server, seed), range(count)))
            wait_until(lambda: is_idle(server))
            report = server.http.get("/plan").json()
            assert report["measured"]["peak_resident_bytes"] <= report["plan"]["total_bytes"]
        time.sleep(0.2)
        spent = sum(psutil.Process(process.pid).cpu_times()[:2])
        time.sleep(1)
        assert sum(psutil.Process(process.pid).cpu_times()[:2]) - spent < 0.05
