import shlex
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager

import openai
import pytest
import uvicorn
from mistral_support import write_both

from snugllm.cli import main
from snugllm.cli.serve import run as serve
from snugllm.cli.serve.connections import bounded_protocol
from snugllm.engine.server.slot import ModelSlot
from support import REAL_MODEL, edit_json, serving

FIRST_LINE = (
    "--host 0.0.0.0 --served-model-name a b --port 8000 --max-model-len 65536 "
    "--enable-auto-tool-choice --tool-call-parser llama3_json"
)
SECOND_LINE = (
    "--tokenizer_mode mistral --config_format mistral --load_format mistral "
    "--tool-call-parser mistral --enable-auto-tool-choice"
)
HELLO = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2, "extra_body": {"ignore_eos": True}}


def client_of(url, key="none"):
    return openai.OpenAI(base_url=url, api_key=key, max_retries=0, timeout=120)


@pytest.fixture
def here(monkeypatch, capsys):
    """Runs a command in this process, on loopback whatever it asks for. Once loaded, it calls `use`."""
    create_server, asked, listeners, slots = socket.create_server, [], [], []

    class Pretending(socket.socket):
        def getsockname(self):
            return asked[-1][0], super().getsockname()[1]

    def on_loopback(address, **_):
        asked.append(address)
        listeners.append(Pretending(fileno=create_server(("127.0.0.1", 0)).detach()))
        return listeners[-1]

    def run(*words, use=lambda service, url: signal.raise_signal(signal.SIGTERM)):
        def load_and_use(launch):
            service = launch._prepared.load()
            slots[-1].service = service
            use(service, f"http://127.0.0.1:{listeners[-1].getsockname()[1]}/v1")
            return service

        monkeypatch.setattr(serve.Launch, "load", load_and_use)
        monkeypatch.setattr(sys, "argv", ["llm", *map(str, words)])
        with pytest.raises(SystemExit) as ended:
            main.run()
        return ended.value.code, capsys.readouterr().err, asked

    monkeypatch.setattr(serve, "ModelSlot", lambda plan: slots.append(ModelSlot(plan)) or slots[-1])
    monkeypatch.setattr(socket, "create_server", on_loopback)
    monkeypatch.setattr(main, "_configure_libraries", lambda: None)
    monkeypatch.setattr("snugllm.cli.serve.signals._enforce", lambda heard, _: heard.makefile("rb").read())
    # This process is far larger than a server's.
    monkeypatch.setattr("snugllm.engine.service.replanning.Replanner._accept", lambda *_: True)
    return run


def test_the_first_line_asks_for_every_address_with_a_warning(here, copy):
    edit_json(copy / "config.json", max_position_embeddings=131_072)
    code, log, asked = here("serve", copy, *shlex.split(FIRST_LINE))
    assert (code, asked) == (0, [("0.0.0.0", 8000)])
    assert "--enable-auto-tool-choice has no effect" in log and "65,536" in log
    assert "Anyone who can reach 0.0.0.0" in log


def test_the_first_line_serves_both_names(copy):
    edit_json(copy / "config.json", max_position_embeddings=131_072)
    with serving(copy, *shlex.split(FIRST_LINE.replace("0.0.0.0", "127.0.0.1"))) as (_, url):
        client = client_of(url)
        assert [(model.id, model.max_model_len) for model in client.models.list()] == [
            ("a", 65536),
            ("b", 65536),
        ]
        assert client.chat.completions.create(model="b", **HELLO).usage.completion_tokens == 2


def test_the_second_line_serves_with_a_key_from_the_environment(here, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "sesame")
    monkeypatch.setenv("SNUGLLM_API_KEY", "")
    answered = []

    def use(_, url):
        with pytest.raises(openai.AuthenticationError):
            client_of(url).models.list()
        answered.append(client_of(url, "sesame").chat.completions.create(model=str(tmp_path), **HELLO))
        signal.raise_signal(signal.SIGTERM)

    code, log, asked = here("serve", write_both(tmp_path), *shlex.split(SECOND_LINE), use=use)
    assert (code, asked, answered[0].usage.completion_tokens) == (0, [("127.0.0.1", 8000)], 2)
    assert "VLLM_API_KEY" in log and "sesame" not in log and "Anyone" not in log


def test_a_server_whose_engine_dies_says_so_and_exits_1(here, tiny, monkeypatch):
    def use(service, url):
        monkeypatch.setattr(service.loop.runner, "run", lambda *_: sys.exit(7))
        with pytest.raises(openai.APIError, match="engine stopped"):
            client_of(url).chat.completions.create(model=str(tiny), **HELLO)

    code, log, _ = here("serve", tiny, use=use)
    assert code == 1 and "Error: The engine stopped: SystemExit(7)" in log


def test_sigterm_lets_a_short_reply_finish_and_a_second_ends_the_rest(real_engine):
    with serving(REAL_MODEL, "--shutdown-timeout", "600") as (server, url):
        options = {"model": REAL_MODEL, "prompt": "a", "stream": True, "extra_body": {"ignore_eos": True}}
        long, short = (client_of(url).completions.create(max_tokens=count, **options) for count in (8000, 24))
        next(short)
        server.terminate()
        assert list(short)[-1].choices[0].finish_reason == "length"
        server.terminate()
        with pytest.raises(openai.APIError, match="shut down"):
            list(long)
        assert server.wait(30) == 0


@pytest.mark.parametrize(
    ("loading", "last_words"),
    [
        ("time.sleep(600)", ""),
        # No handler runs inside this call.
        ("hashlib.pbkdf2_hmac('sha1', b'', b'', 2**31 - 1)", "Stopping now"),
    ],
    ids=["waiting", "in native code"],
)
def test_sigterm_while_loading_ends_the_process(tiny, loading, last_words):
    script = f"""
import hashlib, sys, time
from snugllm.cli import launch, main
sys.modules["snugllm.cli.commands.serve"]._SECONDS_TO_END_REPLIES = {0.2 if last_words else 60}
launch.Launch.load = lambda _: (print(flush=True), {loading})
main.run()
"""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-Pc", script, "serve", tiny, f"--port={port}", "--shutdown-timeout=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as server:
        try:
            server.stdout.readline()
            with pytest.raises(openai.APIStatusError, match="still loading"):
                client_of(f"http://127.0.0.1:{port}/v1").chat.completions.create(model=str(tiny), **HELLO)
            server.terminate()
            log = server.communicate(timeout=30)[1]
        finally:
            server.kill()
    assert server.returncode == 0 and "Traceback" not in log and ("Stopping now" in log) == bool(last_words)


@contextmanager
def guarded(most, patience_seconds):
    """A server that reads a body and then answers: at once for /, and without an end for /wait and /large."""
    ended = threading.Event()

    async def app(scope, receive, send):
        while (message := await receive()).get("more_body"):
            pass
        if message["type"] == "http.disconnect":
            return
        await send({"type": "http.response.start", "status": 200})
        if scope["path"] != "/":
            await send(
                {
                    "type": "http.response.body",
                    "body": bytes(32 << 20) * (scope["path"] == "/large"),
                    "more_body": True,
                }
            )
            await receive()
            ended.set()
        await send({"type": "http.response.body"})

    config = uvicorn.Config(
        app, http=bounded_protocol(most, patience_seconds), lifespan="off", log_config=None
    )
    server = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", 0)) as listener, ExitStack() as stack:
        address = listener.getsockname()
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()

        def connect(sent=b""):
            connection = stack.enter_context(socket.create_connection(address, timeout=30))
            connection.sendall(sent)
            return connection

        try:
            yield connect, ended
        finally:
            stack.close()
            server.should_exit = True
            thread.join()


def get(path):
    return f"GET {path} HTTP/1.1\r\nhost: localhost\r\n\r\n".encode()


def is_closed(connection):
    try:
        return connection.recv(1) == b""
    except ConnectionError:
        return True


def test_silent_slow_and_stalled_clients_are_dropped_but_not_one_that_waits():
    with guarded(16, 0.4) as (connect, ended):
        waiting, silent, half_a_head = connect(get("/wait")), connect(), connect(b"GET / HT")
        dripping = connect(b"POST / HTTP/1.1\r\nhost: localhost\r\ncontent-length: 9999\r\n\r\n")
        with pytest.raises(ConnectionError):
            for _ in range(600):
                dripping.send(b"x")
                time.sleep(0.05)
        assert is_closed(silent) and is_closed(half_a_head)
        assert b" 200 " in waiting.recv(999) and not ended.is_set()
        connect(get("/large"))
        assert ended.wait(30)
        waiting.setblocking(False)
        with pytest.raises(BlockingIOError):
            waiting.recv(1)


def test_idle_connections_give_way_and_busy_ones_do_not():
    with guarded(2, 600) as (connect, _):
        idle = connect()
        for _ in range(2):
            assert b" 200 " in connect(get("/wait")).recv(999)
        assert is_closed(idle) and b" 503 " in connect().recv(999)
