"""The routes, fields, events, errors and metrics of one real `llm serve`."""

import copy
import json
import os
import socket
import subprocess
import time
from contextlib import ExitStack

import httpx2 as httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families
from release.bodies import CHAT, COMPLETIONS, HELLO, IGNORED, MESSAGES, READ, RESPONSES, TOOLS
from release.parrot import ANSWER, POISON
from release.surface import LLM, assert_shape

ANTHROPIC = {"anthropic-version": "2023-06-01"}
SIMPLEST = {CHAT: HELLO, COMPLETIONS: {"prompt": "Hello"}, RESPONSES: {"input": "Hello"}, MESSAGES: HELLO}
DETAILS = {"return_token_ids": True, "stream_options": {"include_usage": True}}
CUSTOM_TOOL = {"type": "custom", "name": "stock"}
# shape: (route, body)
REPLIES = {
    "chat": (CHAT, TOOLS[CHAT] | DETAILS | {"logprobs": True, "top_logprobs": 1}),
    "chat-stopped": (CHAT, {"stop": ANSWER}),
    "completions": (COMPLETIONS, DETAILS | {"echo": True, "logprobs": 1, "max_tokens": 2}),
    "responses": (RESPONSES, TOOLS[RESPONSES]),
    "responses-custom": (RESPONSES, {"tools": [CUSTOM_TOOL]}),
    "messages": (MESSAGES, TOOLS[MESSAGES] | {"thinking": {"type": "enabled"}}),
}


@pytest.fixture(scope="module")
def http(parrot, shared_cache, tmp_path_factory):
    home = tmp_path_factory.mktemp("server")
    (home / "cache").symlink_to(shared_cache)
    (home / "serve.yaml").write_text("served-model-name: [m, acme/other]\nmax-queue: 0\n")
    command = [LLM, "serve", parrot, "--config", home / "serve.yaml", "--host", "127.0.0.1", "--port", "0"]
    command += ["--allowed-hosts", "llm.example", "--allowed-origins", '["https://page.example"]']
    command += ["--keep-alive", "10", "--shutdown-timeout", "1", "--max-num-seqs", "4"]
    environment = os.environ | {
        "SNUGLLM_HOME": str(home),
        "SNUGLLM_API_KEY": "sesame",
        "VLLM_API_KEY": "other",
    }
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as server:
        try:
            url = next(line for line in server.stderr if line.startswith("Ready")).split()[-1]
            options = {"headers": {"x-api-key": "sesame"}, "timeout": 60, "trust_env": False}
            with httpx.Client(base_url=url.removesuffix("/v1"), **options) as client:
                yield client
        finally:
            server.terminate()
    assert server.returncode == 0


def post(http, route, body, status=200):
    response = http.post(route, json=SIMPLEST.get(route, {}) | body)
    assert response.status_code == status, (body, response.text)
    return response.json()


def events(http, route, body):
    """Only OpenAI's older routes end with [DONE], and only the others name their events."""
    response = http.post(route, json=SIMPLEST[route] | body | {"stream": True})
    assert response.headers["content-type"].startswith("text/event-stream"), response.text
    lines = [line.partition(": ") for line in response.text.splitlines()]
    data, names = ([value for key, _, value in lines if key == kind] for kind in ("data", "event"))
    if route in (CHAT, COMPLETIONS):
        assert data.pop() == "[DONE]"
        return [*map(json.loads, data)]
    assert names == [json.loads(each)["type"] for each in data]
    return [*map(json.loads, data)]


def spoiled(value, path=()):
    """For each field at any depth: its path, and the body with a value of the wrong type there."""
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
        options = [((*path, key), 1.5 if isinstance(inner, list | dict | str) else [[]])]
        if isinstance(inner, list | dict) and key not in ("schema", "parameters", "input_schema", "metadata"):
            options += spoiled(inner, (*path, key))
        for place, wrong in options:
            whole = copy.copy(value)
            whole[key] = wrong
            yield place, whole


@pytest.mark.parametrize("name", REPLIES)
def test_a_reply(http, name):
    assert_shape(name, post(http, *REPLIES[name]))
    assert_shape(f"{name}-stream", events(http, *REPLIES[name]))


def test_the_other_endings(http):
    def ending(**body):
        reply = post(http, MESSAGES, body)
        return reply["stop_reason"], reply["stop_sequence"]

    assert [ending(), ending(max_tokens=1)] == [("end_turn", None), ("max_tokens", None)]
    assert ending(stop_sequences=[ANSWER]) == ("stop_sequence", ANSWER)
    last = events(http, RESPONSES, {"max_output_tokens": 1})[-1]
    assert (last["type"], last["response"]["status"]) == ("response.incomplete", "incomplete")
    assert last["response"]["incomplete_details"]["reason"] == "max_output_tokens"


def test_a_call_comes_back_with_its_namespace(http):
    tools = [{"type": "namespace", "name": "shop", "tools": [CUSTOM_TOOL]}]
    choice = {"type": "custom", "namespace": "shop", "name": "stock"}
    body = {"tools": tools, "tool_choice": choice, "max_output_tokens": 200, "temperature": 0}
    call = post(http, RESPONSES, body)["output"][-1]
    assert (call["namespace"], call["name"]) == ("shop", "stock")


@pytest.mark.parametrize("route", READ)
def test_every_field_is_still_read(http, route):
    """An unknown field is ignored, so a field shows that it is known by refusing the wrong type."""
    unread = []
    for body in READ[route]:
        post(http, route, body)
        for path, wrong in spoiled(body):
            if http.post(route, json=SIMPLEST.get(route, {}) | wrong).status_code != 400:
                unread.append(path)
    assert unread == []


@pytest.mark.parametrize("route", IGNORED)
def test_what_changed_nothing_is_still_accepted(http, route):
    for body in IGNORED[route]:
        post(http, route, body)


def test_tokens(http):
    tokens = post(http, "/tokenize", {"prompt": "né", "return_token_strs": True})
    assert_shape("tokenize", tokens)
    assert post(http, "/detokenize", {"tokens": tokens["tokens"]})["prompt"] == "né"
    assert post(http, "/v1/messages/count_tokens", HELLO)["input_tokens"] > 5


def test_a_body_may_have_a_bom_and_any_content_type(http):
    content = '{"prompt": "né"}'.encode("utf-8-sig")
    form = {"content-type": "application/x-www-form-urlencoded"}
    assert http.post("/tokenize", content=content, headers=form).json()["count"] == 3


def test_models(http):
    for name, headers in (("models", {}), ("models-anthropic", ANTHROPIC)):
        listed = http.get("/v1/models", headers=headers).json()
        assert_shape(name, listed)
        assert [model["id"] for model in listed["data"]] == ["m", "acme/other"]
        assert http.get("/v1/models/", headers=headers).json() == listed
        assert http.get("/v1/models/acme/other", headers=headers).json() == listed["data"][1]


def test_status(http):
    for route in ("/health", "/ping"):
        answers = [
            http.request(method, route, headers={"x-api-key": ""}) for method in ("GET", "POST", "HEAD")
        ]
        assert [answer.status_code for answer in answers] == [200] * 3 and answers[0].json()["status"] == "ok"
    assert isinstance(http.get("/version").json()["version"], str)
    assert_shape("plan", http.get("/plan").json())


def test_who_is_let_in(http):
    headers = {"x-api-key": "", "authorization": "Bearer sesame", "host": "llm.example"}
    assert http.get("/version", headers=headers).status_code == 200
    for host in ("localhost", "a.localhost", "host.docker.internal", "host.containers.internal"):
        assert http.get("/version", headers={"host": host}).status_code == 200
    programs = [f"{scheme}://a" for scheme in ("app", "tauri", "vscode-file", "vscode-webview")]
    for origin in ("https://page.example", "http://localhost:3000", *programs):
        answer = http.options(CHAT, headers={"origin": origin, "access-control-request-method": "POST"})
        assert (answer.status_code, answer.headers["access-control-allow-origin"]) == (200, origin)


@pytest.mark.parametrize(
    ("sent", "status", "code", "anthropic_type"),
    [
        ({"content": "{"}, 400, "invalid_value", "invalid_request_error"),
        ({"json": {"prompt": [5] * 2048}}, 400, "context_length_exceeded", "invalid_request_error"),
        ({"headers": {"x-api-key": "other"}}, 401, "invalid_api_key", "authentication_error"),
        ({"headers": {"host": "other.example"}}, 403, "forbidden", "permission_error"),
        ({"headers": {"origin": "https://other.example"}}, 403, "forbidden", "permission_error"),
        ({"json": {"prompt": "a", "model": "absent"}}, 404, "model_not_found", "not_found_error"),
        ({"url": "/nowhere"}, 404, "unknown_url", "not_found_error"),
        ({"method": "PUT"}, 405, "method_not_allowed", "invalid_request_error"),
        ({"json": {"prompt": [0] * 200_000}}, 413, "request_too_large", "request_too_large"),
        ({"json": {"prompt": POISON}}, 500, "engine_failure", "api_error"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_error_in_both_forms(http, sent, status, code, anthropic_type):
    sent = {"method": "POST", "url": COMPLETIONS, "headers": {}} | sent
    ours, theirs = http.request(**sent), http.request(**sent | {"headers": sent["headers"] | ANTHROPIC})
    error, other = ours.json()["error"], theirs.json()
    assert ours.status_code == theirs.status_code == status and {"message", "param"} <= error.keys()
    assert (error["code"], error["type"]) == (
        code,
        "server_error" if status == 500 else "invalid_request_error",
    )
    assert (other["type"], other["error"]["type"]) == ("error", anthropic_type) and other["error"]["message"]


def test_the_words_at_which_agents_shorten_their_history(http):
    long = {"messages": [{"role": "user", "content": "a" * 2048}]}
    assert "maximum context length" in post(http, CHAT, long, 400)["error"]["message"]
    assert post(http, MESSAGES, long, 400)["error"]["message"].startswith("prompt is too long")
    assert post(http, CHAT, {"temperature": 9}, 400)["error"]["param"] == "temperature"


@pytest.mark.parametrize("route", [CHAT, RESPONSES, MESSAGES])
def test_a_failure_in_a_stream(http, route):
    body = {"chat_template_kwargs": {"opening": POISON, "enable_thinking": True}}
    failures = [
        event for event in events(http, route, body) if "error" in event or "failed" in event.get("type", "")
    ]
    assert_shape(f"{route.split('/')[2]}-failure", failures)


def test_a_full_queue(http):
    """An unfinished upload holds a place. One that races with a probe may be refused, so more are added."""
    head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nx-api-key: sesame\r\nContent-Length: 9\r\n\r\n"
    deadline = time.monotonic() + 30
    with ExitStack() as uploads:
        while (refusal := http.post(CHAT, json=HELLO)).status_code != 429:
            assert time.monotonic() < deadline
            upload = socket.create_connection((http.base_url.host, http.base_url.port))
            uploads.enter_context(upload).sendall(head.encode() + b"{")
    while http.post(CHAT, json=HELLO).status_code != 200:
        assert time.monotonic() < deadline
    error = refusal.json()["error"]
    assert (error["code"], error["type"]) == ("rate_limit_exceeded", "rate_limit_error")
    assert refusal.headers["retry-after"].isdecimal()


def test_metrics(http):
    for body, status in (({}, 200), ({"max_tokens": 1}, 200), ({"n": 0}, 400)):
        post(http, CHAT, body, status)
    families = list(text_string_to_metric_families(http.get("/metrics").text))
    samples = [(family.type, sample) for family in families for sample in family.samples]
    assert_shape(
        "metrics",
        {f"{kind} {sample.name}": sample.labels for kind, sample in samples}
        | {
            f"{sample.name} {key}={value}": None
            for _, sample in samples
            for key, value in sample.labels.items()
            if key in ("finished_reason", "status")
        },
    )
