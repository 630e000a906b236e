"""The real hub client against a small hub on loopback."""

import hashlib
import json
import re
import shutil
import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants
from mistral_support import write_both

from snugllm import Error, Settings
from snugllm.engine.checkpoint.sources.hub import Repository
from snugllm.engine.models.model import open_model
from support import llm, write_model

COMMIT = "a" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, byte_range = self.server, self.headers.get("Range")
        hub.requests.append((self.command, self.path, byte_range))
        if not re.match(r"(/api/models)?/acme/(tiny-chat|gated)/", self.path):
            return self.answer(401, b"", {"X-Error-Code": "RepoNotFound"})
        if "/lost" in self.path:
            return self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
        if self.path.startswith("/api/"):
            siblings = [{"rfilename": path.name} for path in hub.folder.iterdir()]
            return self.answer(
                200, json.dumps({"id": "acme/tiny-chat", "sha": COMMIT, "siblings": siblings}).encode()
            )
        if "/gated/" in self.path:
            return self.answer(401, b"", {"X-Error-Code": "GatedRepo"})
        if not (path := hub.folder / self.path.rpartition("/")[2]).exists():
            return self.answer(404, b"", {"X-Error-Code": "EntryNotFound"})
        content = path.read_bytes()
        headers = {"ETag": f'"{hashlib.sha256(content).hexdigest()}"', "X-Repo-Commit": COMMIT}
        if byte_range and hub.honours_ranges:
            part = content[: int(byte_range.rpartition("-")[2]) + 1]
            return self.answer(
                206, part, headers | {"Content-Range": f"bytes 0-{len(part) - 1}/{len(content)}"}
            )
        return self.answer(200, content, headers)

    do_HEAD = do_GET

    def answer(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):
                self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder = write_model(tmp_path / "repository", shard_size="200KB")
        for decoy in ("consolidated.safetensors", "pytorch_model.bin", "README.md"):
            (server.folder / decoy).write_text("not needed")
        server.requests, server.honours_ranges, server.cache = [], True, tmp_path / "cache"
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HUB_CACHE", str(server.cache))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_the_doctor_plans_from_remote_headers_and_stores_nothing(hub, honours_ranges):
    hub.honours_ranges = honours_ranges
    remote, local = (
        json.loads(llm("doctor", name, "--json").stdout) for name in ("acme/tiny-chat", hub.folder)
    )
    assert remote["fits"] and remote["plan"] == local["plan"]
    assert all(byte_range for _, path, byte_range in hub.requests if "/resolve/" in path)
    assert not hub.cache.exists()


def test_only_needed_files_are_downloaded_and_a_cached_model_asks_the_hub_nothing(hub):
    ask = ("-p", "Hello", "--temperature", "0", "--max-tokens", "5")
    first = llm("chat", "https://huggingface.co/acme/tiny-chat/tree/main", *ask)
    assert first.returncode == 0
    assert first.stderr.index("Plan:") < first.stderr.index("Downloading model-00001")
    downloaded = {path.name for path in hub.cache.glob("*/snapshots/*/*")}
    unneeded = {path.name for path in hub.folder.iterdir()} - downloaded
    assert unneeded == {"consolidated.safetensors", "pytorch_model.bin", "README.md"}

    hub.requests.clear()
    assert llm("chat", "Acme/Tiny-Chat", *ask).stdout == first.stdout
    assert hub.requests == []

    next(hub.cache.glob("*/snapshots/*/model-00002*")).unlink()  # as if the download had been interrupted
    assert llm("chat", "acme/tiny-chat", *ask).stdout == first.stdout
    assert "Did you mean acme/tiny-chat?" in llm("chat", "acme/tiny-caht", *ask).stderr


@pytest.mark.parametrize(
    "lost", ["model.safetensors.index.json", "chat_template.jinja", "generation_config.json"]
)
def test_a_partly_cached_model_is_completed(hub, lost):
    ask = ("chat", "acme/tiny-chat", "-p", "Hello", "--max-tokens", "1")
    llm(*ask)
    (path := next(hub.cache.glob(f"*/snapshots/*/{lost}"))).unlink()
    assert llm(*ask).returncode == 0 and path.exists()


def test_a_file_that_the_model_never_had_is_not_asked_for_again_nor_needed_offline(hub):
    (hub.folder / "generation_config.json").unlink()
    ask = ("chat", "acme/tiny-chat", "-p", "Hello", "--max-tokens", "1")
    llm(*ask)
    hub.requests.clear()
    assert llm(*ask).returncode == 0 and hub.requests == []
    shutil.rmtree(next(hub.cache.glob("*/.no_exist")))
    assert llm(*ask, environment={"HF_HUB_OFFLINE": "1"}).returncode == 0


def test_nothing_is_downloaded_unless_it_fits(hub):
    assert llm("chat", "acme/tiny-chat", "-p", "Hi", "--memory-limit", "10MiB").returncode == 1
    assert not hub.cache.exists()


@pytest.fixture
def in_process(hub, monkeypatch):
    endpoint = f"http://127.0.0.1:{hub.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(hub.cache))


def test_a_revision_is_read_with_one_request_a_file(hub, in_process):
    for name in ("acme/tiny-chat", "https://huggingface.co/acme/tiny-chat/tree/v2"):
        hub.requests.clear()
        assert open_model(Settings(name, revision="v2")).checkpoint.name == "acme/tiny-chat"
        paths = [path for _, path, _ in hub.requests if "tiny-chat" in path]
        assert len(set(paths)) == len(paths) and all("/v2" in path for path in paths)
    for name, revision, words in (
        ("acme/tiny-chat", "lost", "has no revision lost"),
        ("https://huggingface.co/acme/tiny-chat/tree/main", "v2", "the URL names the revision main"),
        (hub.folder, "v2", "only the hub has revisions"),
    ):
        with pytest.raises(Error, match=words):
            open_model(Settings(name, revision=revision))


def test_a_full_disk_is_found_before_the_download(hub, in_process):
    repository, free = Repository("acme/tiny-chat", "main"), shutil.disk_usage(hub.folder).free
    assert repository.check_room({"model.safetensors": 1000}) == 1000
    with pytest.raises(Error, match="disk that holds .* needs .* HF_HOME"):
        repository.check_room({"model.safetensors": 2 * free})


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ("acme/gated", "is gated.*\n.*hf auth login"),
        (
            "HuggingFaceTB/SmolLM2-135M-Instrct",
            "no such model.*\nDid you mean HuggingFaceTB/SmolLM2-135M-Instruct",
        ),
        ("qwen3-8b", "Did you mean Qwen/Qwen3-8B"),
    ],
)
def test_the_hubs_refusals_are_explained(hub, model, words):
    done = llm("chat", model, "-p", "Hi")
    assert (done.returncode, done.stdout) == (2, "")
    assert re.search(words, done.stderr)


def test_an_unreachable_or_forbidden_hub_is_explained(hub):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        done = llm(
            "doctor",
            "acme/tiny-chat",
            environment={"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}"},
        )
    assert done.returncode == 2 and "Cannot reach" in done.stderr
    assert (
        "HF_HUB_OFFLINE is set" in llm("doctor", "acme/tiny-chat", environment={"HF_HUB_OFFLINE": "1"}).stderr
    )


@pytest.mark.parametrize(
    ("flags", "wanted", "unwanted"),
    [((), "model", "consolidated"), (("--load-format", "mistral"), "consolidated", "model")],
)
def test_of_two_formats_one_is_downloaded_and_later_starts_keep_to_it(hub, tmp_path, flags, wanted, unwanted):
    hub.folder = write_both(tmp_path / "both")
    ask = ("chat", "acme/tiny-chat", "-p", "Hello", "--temperature", "0", "--max-tokens", "5")
    first = llm(*ask, *flags)
    assert first.returncode == 0 and first.stdout.strip(), first.stderr
    [snapshot] = hub.cache.glob("*/snapshots/*")
    assert any(snapshot.glob(f"{wanted}*.safetensors"))

    hub.requests.clear()
    assert llm(*ask).stdout == first.stdout and hub.requests == []
    (snapshot / "tokenizer.model.v3").unlink()  # so that the hub, which has both sets, is asked again
    assert llm(*ask).stdout == first.stdout
    assert not any(snapshot.glob(f"{unwanted}*.safetensors"))
