"""Who is let in, and how much they may send. Foreign names here are header values, never destinations."""

import gzip
import logging
import socket
import tracemalloc
from contextlib import closing

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient
from served import CHAT, COMPLETIONS, MESSAGES, RESPONSES, user, wait_until

from snugllm import Error
from snugllm.engine.server import admission, bodies
from snugllm.engine.server.app import build_app
from snugllm.engine.server.policy import Policy
from snugllm.engine.server.slot import ModelSlot
from support import MIB

PREFLIGHT = {
    "access-control-request-method": "POST",
    "access-control-request-headers": "authorization,content-type,x-stainless-timeout",
}


def test_every_route_but_health_needs_a_key(scripted):
    server = scripted(api_keys=["other", "key"])
    routes = [(method, route.path) for route in server.app.routes for method in route.methods]
    assert len(routes) > 15
    for method, path in (*routes, ("GET", "/nowhere")):
        for headers in (
            {},
            {"authorization": "Bearer ke"},
            {"authorization": "Basic key"},
            {"x-api-key": b"\xff"},
        ):
            status = server.http.request(method, path, headers=headers).status_code
            assert status == (200 if path in ("/health", "/ping") else 401)
    assert [model.id for model in server.openai.models.list()] == ["m"]
    assert [model.max_input_tokens for model in server.anthropic.models.list()] == [8192]
    assert server.http.get("/plan", headers={"authorization": "bearer other"}).status_code == 200
    assert server.post(MESSAGES, 401)["error"]["type"] == "authentication_error"


def test_on_loopback_only_this_machines_names_are_hosts(scripted):
    server = scripted(allowed_hosts=["LLM.invalid"])
    for host in (
        "localhost:1",
        "LOCALHOST",
        "[::1]:80",
        "0.0.0.0",
        "host.docker.internal:8000",
        "llm.invalid.:9",
    ):
        assert server.http.get("/v1/models", headers={"host": host}).status_code == 200
    for host in ("other.invalid", "", "localhost.invalid", "127.0.0.1.invalid", "localhost@other.invalid"):
        response = server.http.get("/v1/models", headers={"host": host})
        assert response.status_code == 403 and "--allowed-hosts" in response.text
    assert (
        scripted(allowed_hosts="*").http.get("/health", headers={"host": "other.invalid"}).status_code == 200
    )


def test_only_allowed_pages_get_their_headers_reflected(scripted):
    server = scripted(api_keys="key", allowed_origins=["https://Chat.invalid:443/", "moz-extension://*"])
    for origin in (
        "http://localhost:4100",
        "https://chat.invalid",
        "moz-extension://a1",
        "vscode-webview://a1",
    ):
        granted = server.http.options(CHAT, headers=PREFLIGHT | {"origin": origin})
        assert granted.headers["access-control-allow-headers"] == PREFLIGHT["access-control-request-headers"]
        refused = server.http.post(CHAT, headers={"origin": origin})
        assert (granted.status_code, refused.status_code) == (200, 401)
        assert (
            granted.headers["access-control-allow-origin"]
            == refused.headers["access-control-allow-origin"]
            == origin
        )
    for allowed in ("https://chat.invalid", ()):
        server = scripted(allowed_origins=allowed)
        for origin in ("http://chat.invalid", "null", "http://localhost.invalid"):
            for method, headers in (("OPTIONS", PREFLIGHT), ("POST", {})):
                response = server.http.request(method, CHAT, headers=headers | {"origin": origin})
                assert response.status_code == 403 and "--allowed-origins" in response.text
                assert "access-control-allow-origin" not in response.headers


@pytest.mark.parametrize(
    ("reached", "policy", "status"),
    [("127.0.0.1", {}, 403), ("192.0.2.1", {}, 200), ("192.0.2.1", {"allowed_hosts": "llm.invalid"}, 403)],
)
def test_a_mounted_app_goes_by_the_address_that_was_reached(scripted, reached, policy, status):
    host, service = FastAPI(), scripted().service
    host.mount("/llm", build_app(ModelSlot(service.plan, service), Policy(api_keys="key", **policy)))
    http = TestClient(host, base_url=f"http://{reached}/llm")  # in this process: it opens no socket
    assert http.get("/health", headers={"host": "other.invalid"}).status_code == status
    assert http.post(MESSAGES).json()["error"]["type"] == "authentication_error"
    assert http.post(COMPLETIONS, json={"prompt": "a"}, headers={"x-api-key": "key"}).status_code == 200


@pytest.mark.parametrize(
    "values",
    [
        {"api_keys": " "},
        {"api_keys": [None]},
        {"model_names": ""},
        {"allowed_hosts": "http://a"},
        {"allowed_origins": "chat.invalid"},
        {"max_queue": -1},
        {"keep_alive_seconds": float("nan")},
    ],
)
def test_a_bad_policy_is_refused(values):
    with pytest.raises(Error):
        Policy(**values)


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (b"", 400, "not valid JSON"),
        (b"[1]", 400, "JSON object"),
        (b'{"prompt": "\xff"}', 400, "UTF-8"),
        (b'{"prompt": "\\ud800"}', 400, "half of a character"),
        (b'{"prompt": "\\udc00 a"}', 400, "half of a character"),
        (gzip.compress(b'{"prompt": "a"}', mtime=0), 400, "without compression"),
        (b'{"prompt": "a", "temperature": NaN}', 400, "not valid JSON"),
        (b'"' + b'\\"' * (MIB // 2), 400, "not valid JSON"),
        (b'{"prompt": "a", "x":' + b"[" * 64 + b"]" * 64 + b"}", 400, "over 64 deep"),
        (b'{"prompt": "a", "x":' + b"[" * 63 + b"]" * 63 + b"}", 200, "Fine."),
        (b'\xef\xbb\xbf{"prompt": "a", "x": "\\"' + b"[," * 200_000 + b'"}', 200, "Fine."),
        (b"[" + b"[[]]," * 200_000, 413, "JSON values"),
        (b"[" + b'"",' * 300_000, 413, "JSON values"),
        (b" " * (5 * MIB), 400, "context_length_exceeded"),
        (b" " * (6 * MIB), 413, "request_too_large"),
        ((b" " * MIB,) * 6, 413, "request_too_large"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_body_past_a_limit_is_refused_before_it_costs_memory(scripted, body, status, words):
    server = scripted()
    tracemalloc.start()
    try:
        response = server.http.post(COMPLETIONS, content=iter(body) if isinstance(body, tuple) else body)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert response.status_code == status and words in response.text and peak_bytes < 24 * MIB


def test_json_inside_a_past_call_is_refused_before_it_is_parsed(scripted, monkeypatch):
    server, call = scripted(), {"function": {"name": "a", "arguments": "[" + "[[]]," * 200_000 + "1]"}}
    monkeypatch.setattr(server.service, "chat_request", None)
    error = server.post(CHAT, 400, messages=[{"role": "assistant", "tool_calls": [call]}])["error"]
    assert error["code"] == "context_length_exceeded"


def test_a_full_queue_is_refused_with_retry_after(scripted):
    server = scripted(settings={"max_num_seqs": 1}, max_queue=1)
    server.script.going.clear()
    with (
        closing(server.send_only(COMPLETIONS, prompt="a")),
        closing(server.send_only(COMPLETIONS, prompt="b")),
    ):
        wait_until(lambda: server.service.loop.stats.running + server.service.loop.stats.waiting == 2)
        refused = server.http.post(MESSAGES, json={"messages": user("Hi")})
        assert (refused.status_code, refused.headers["retry-after"]) == (
            429,
            "1",
        ) and "--max-queue" in refused.text
        assert server.http.get("/health").status_code == 200
    wait_until(lambda: not server.metrics()["snugllm:request_bytes"])
    server.script.going.set()
    server.post(COMPLETIONS, prompt="c")


def test_queued_prompts_and_bodies_share_a_bounded_memory(scripted, monkeypatch):
    monkeypatch.setattr(admission, "ADMITTED_BYTES", MIB)
    server, large = scripted(), {"prompt": "a" * 8000, "n": 8}
    assert "fewer choices" in server.post(COMPLETIONS, 400, **large | {"n": 20})["error"]["message"]
    server.script.going.clear()
    with closing(server.send_only(COMPLETIONS, **large)):
        wait_until(lambda: server.script.steps)
        server.post(COMPLETIONS, 429, **large)
        server.post(COMPLETIONS, 429, prompt="a", padding="a" * (MIB // 4))
        server.post("/tokenize", prompt="a")
    wait_until(lambda: not server.metrics()["snugllm:request_bytes"])


def test_a_body_that_never_arrives_gives_up_its_place(scripted, monkeypatch):
    monkeypatch.setattr(bodies, "UPLOAD_SECONDS", 0.01)
    with socket.create_connection(scripted().address, timeout=60) as connection:
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{")
        assert connection.recv(4096).startswith(b"HTTP/1.1 408")


def test_prompts_are_not_logged_even_when_the_server_is_at_fault(scripted, caplog, capfd, monkeypatch):
    server = scripted()
    caplog.set_level(logging.DEBUG, "snugllm")
    server.post(CHAT, messages=user("PLUM"))
    server.post(CHAT, 400, messages="PLUM")
    monkeypatch.setattr(server.service, "chat_request", lambda chat, _: int(chat.messages[0]["content"]))
    assert "ValueError" in server.post(CHAT, 500, messages=user("PLUM"))["error"]["message"]
    assert "ValueError" in caplog.text and "PLUM" not in caplog.text + "".join(capfd.readouterr())


def test_no_url_in_a_request_is_fetched(scripted):
    server = scripted()
    with socket.create_server(("127.0.0.1", 0)) as bait:
        url = f"http://127.0.0.1:{bait.getsockname()[1]}/a"
        server.post(CHAT, 400, messages=user([{"type": "image_url", "image_url": {"url": url}}]))
        server.post(CHAT, 400, messages=user("Hi"), guided_json={"$ref": url})
        server.post(RESPONSES, 400, input=user([{"type": "input_file", "file_url": url}]))
        server.post(RESPONSES, input="Hi", tools=[{"type": "mcp", "server_url": url}])
        server.post(MESSAGES, 400, messages=user([{"type": "image", "source": {"type": "url", "url": url}}]))
        bait.setblocking(False)
        with pytest.raises(BlockingIOError):
            bait.accept()
