"""`llm serve` and a real model, through OpenAI's own client."""

import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx2 as httpx
import openai
import pytest
import uvicorn
from fastapi import FastAPI
from fastapi.testclient import TestClient
from hypothesis import given, settings
from hypothesis import strategies as st

from snugllm import Engine, Error, Settings, create_app
from snugllm.engine.families.model import open_model
from snugllm.engine.server.app import build_app
from snugllm.engine.server.policy import Policy
from snugllm.engine.server.schemas import Chat, Completion
from snugllm.engine.service import Service
from support import REAL_MODEL, edit_json, serving

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
ASK = {"model": "a", "messages": QUESTION, "temperature": 0}


@pytest.fixture(scope="module")
def url(real_engine):
    with serving(
        REAL_MODEL, "--served-model-name", "a", "b", "--max-model-len", "512", "--api-key", "key"
    ) as (_, url):
        yield url


@pytest.fixture(scope="module")
def client(url):
    return openai.OpenAI(base_url=url, api_key="key", max_retries=0)


@pytest.fixture(scope="module")
def mounted(tiny):
    with Engine(Settings(tiny, max_model_len=64)) as engine:
        host = FastAPI()
        host.mount("/llm", create_app(engine))
        yield TestClient(host, base_url="http://localhost/llm")


def test_models_health_and_the_key(url, client):
    assert [(model.id, model.max_model_len) for model in client.models.list()] == [("a", 512), ("b", 512)]
    assert client.models.retrieve("b").id == "b"
    assert httpx.get(url.replace("/v1", "/health")).status_code == 200
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()
    with pytest.raises(openai.NotFoundError, match="Ask for a or b"):
        client.chat.completions.create(**ASK | {"model": "gpt-4"})


def test_chat_streamed_and_whole_agree(client):
    whole = client.chat.completions.create(**ASK, logprobs=True, top_logprobs=2)
    [choice] = type(whole).model_validate(whole.to_dict()).choices
    assert "Paris" in choice.message.content and choice.finish_reason == "stop"
    assert len(choice.logprobs.content) == whole.usage.completion_tokens
    assert (
        b"".join(bytes(entry.bytes) for entry in choice.logprobs.content[:-1]).decode()
        == choice.message.content
    )
    assert all(entry.top_logprobs[0].logprob == entry.logprob for entry in choice.logprobs.content)

    chunks = list(client.chat.completions.create(**ASK, stream=True, stream_options={"include_usage": True}))
    assert "".join(chunk.choices[0].delta.content for chunk in chunks[:-1]) == choice.message.content
    assert (
        chunks[0].choices[0].delta.role == "assistant"
        and len({(chunk.id, chunk.created) for chunk in chunks}) == 1
    )
    assert chunks[-1].choices == [] and chunks[-1].usage.total_tokens == whole.usage.total_tokens
    assert chunks[-1].usage.prompt_tokens_details.cached_tokens == 32
    with client.chat.completions.stream(**ASK) as stream:
        assert stream.get_final_completion().choices[0].message.content == choice.message.content


def test_the_clients_stream_helper_rebuilds_several_choices(client):
    options = ASK | {"n": 2, "logprobs": True, "top_logprobs": 3}
    with client.chat.completions.stream(**options) as stream:
        streamed = [choice.logprobs.content for choice in stream.get_final_completion().choices]
    assert streamed == [
        choice.logprobs.content for choice in client.chat.completions.create(**options).choices
    ]


def test_a_response_too_large_to_hold_must_be_streamed(copy):
    edit_json(copy / "config.json", max_position_embeddings=4096)
    with Engine(Settings(copy)) as engine:
        body = {"messages": QUESTION, "n": 128, "logprobs": True, "top_logprobs": 20}
        response = TestClient(create_app(engine)).post("/v1/chat/completions", json=body)
        assert response.status_code == 400 and "Stream it" in response.json()["error"]["message"]
        with pytest.raises(Error, match="key is empty"):
            create_app(engine, api_key="")


def test_limits_and_choices(client):
    cut = client.chat.completions.create(**ASK, max_completion_tokens=3, max_tokens=50)
    assert (cut.usage.completion_tokens, cut.choices[0].finish_reason) == (3, "length")
    assert client.chat.completions.create(**ASK, max_tokens=32_000).choices[0].finish_reason == "stop"
    options = {"model": "a", "prompt": ["Once", "Twice"], "n": 2, "seed": 1}
    first, second = (
        [choice.text for choice in client.completions.create(**options).choices] for _ in range(2)
    )
    assert first == second and len(set(first)) == 4


def test_completions_take_text_or_ids_and_return_ids_and_logprobs(client):
    options = {
        "model": "a",
        "temperature": 0,
        "logprobs": 2,
        "extra_body": {"return_token_ids": True, "ignore_eos": True},
    }
    [choice] = client.completions.create(prompt="1, 2, 3,", **options).choices
    assert (
        choice.text.startswith(" 4, 5") and len(choice.token_ids) == len(choice.logprobs.token_logprobs) == 16
    )
    for token, offset in zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True):
        assert choice.text[offset:].startswith(token)
    chunks = [
        chunk.choices[0]
        for chunk in client.completions.create(prompt=choice.prompt_token_ids, stream=True, **options)
    ]
    assert [token for chunk in chunks for token in chunk.token_ids] == choice.token_ids
    assert [top for chunk in chunks for top in chunk.logprobs.top_logprobs] == choice.logprobs.top_logprobs


def test_an_answer_does_not_depend_on_what_else_is_running(client):
    def ask(seed):
        answer = client.completions.create(
            model="a", prompt="Once upon a time" * (seed + 1), seed=seed, logprobs=1
        )
        return answer.choices[0].logprobs

    with ThreadPoolExecutor(20) as pool:
        assert list(pool.map(ask, range(20)))[::5] == [ask(seed) for seed in range(0, 20, 5)]


@pytest.mark.parametrize("stream", [False, True])
def test_an_over_long_prompt_is_refused_before_any_header(client, stream):
    with pytest.raises(openai.BadRequestError, match="maximum context length is 512") as caught:
        client.chat.completions.create(
            model="a", messages=[{"role": "user", "content": "word " * 600}], stream=stream
        )
    assert caught.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    ("changes", "parameter"),
    [
        ({"messages": []}, "messages"),
        ({"messages": None}, "messages"),
        ({"messages": "Hi"}, "messages"),
        ({"messages": [{"role": "wizard", "content": "Hi"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, "messages[0].content"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content"),
        ({"temperature": "hot"}, "temperature"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"max_tokens": True}, "max_tokens"),
        ({"top_p": 2}, "top_p"),
        ({"n": 0}, "n"),
        ({"stop": 5}, "stop"),
        ({"stop": "\ud800"}, "stop"),
        ({"logit_bias": {"99999": 1}}, "logit_bias"),
        ({"logit_bias": {"word": 1}}, "logit_bias"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"tools": [{"type": "function"}]}, "tools"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
    ],
)
def test_a_bad_field_gets_openais_error_object(mounted, changes, parameter):
    response = mounted.post("/v1/chat/completions", content=json.dumps({"messages": QUESTION} | changes))
    error = response.json()["error"]
    assert (response.status_code, error["type"], error["param"]) == (400, "invalid_request_error", parameter)


@pytest.mark.parametrize(
    ("body", "status"),
    [(b"", 400), (b"[1]", 400), (b'{"prompt": "\xff"}', 400), (b"[" * 100_000, 400), (b" " * (5 << 20), 413)],
    ids=["empty", "list", "not UTF-8", "deep", "huge"],
)
def test_a_bad_body_gets_openais_error_object(mounted, body, status):
    response = mounted.post("/v1/completions", content=body)
    assert response.status_code == status and response.json()["error"]["message"]


def test_unknown_routes_get_the_error_object_too(mounted):
    assert "/v1/chat/completions" in mounted.get("/chat").json()["error"]["message"]
    assert mounted.get("/v1/completions").status_code == 405


ANYTHING = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=4),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["role", "content", "1"]), inner, max_size=2)
    ),
    max_leaves=4,
)


@settings(max_examples=300)
@given(
    st.dictionaries(
        st.sampled_from(sorted({*Chat.model_fields, *Completion.model_fields})), ANYTHING, max_size=2
    )
)
def test_no_body_gets_a_5xx(mounted, changes):
    body = json.dumps({"messages": QUESTION, "prompt": "Hi", "max_tokens": 2} | changes)
    for route in ("/v1/chat/completions", "/v1/completions"):
        assert mounted.post(route, content=body).status_code in (200, 400, 404)


def test_health_is_200_only_while_ready(tiny):
    with closing(Service(open_model(Settings(tiny)), Settings(tiny), "serve")) as service:
        http = TestClient(build_app(service, Policy()))
        assert (
            http.get("/health").status_code
            == http.post("/v1/completions", json={"prompt": "a"}).status_code
            == 503
        )
        service.open_text()
        service.start()
        assert http.get("/health").status_code == 200
    assert http.get("/health").status_code == 503


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_cancels_the_reply(real_engine, stream):
    server = uvicorn.Server(uvicorn.Config(create_app(real_engine), log_config=None))
    scheduler, body = (
        real_engine._service.loop.scheduler,
        {"prompt": "a", "max_tokens": 1000, "ignore_eos": True},
    )
    content = json.dumps(body | {"stream": stream})
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            with socket.create_connection(listener.getsockname()) as connection:
                head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n"
                head += f"Content-Length: {len(content)}\r\n\r\n"
                connection.sendall((head + content).encode())
                wait_until(lambda: scheduler.running)
                [sequence] = scheduler.running
            wait_until(lambda: scheduler.pool.held == 0)
            assert sequence.generated < 1000
        finally:
            server.should_exit = True
            thread.join()


def test_sigterm_ends_a_stream_with_an_error_and_exits_cleanly(real_engine):
    with serving(REAL_MODEL) as (server, url):
        options = {"model": REAL_MODEL, "prompt": "a", "max_tokens": 8000, "extra_body": {"ignore_eos": True}}
        chunks = openai.OpenAI(base_url=url, api_key="none").completions.create(stream=True, **options)
        next(chunks)
        server.terminate()
        with pytest.raises(openai.APIError, match="shut down"):
            list(chunks)
        assert server.wait(30) == 0
