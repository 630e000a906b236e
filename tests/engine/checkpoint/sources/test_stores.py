"""Models in Ollama's, LM Studio's and llama.cpp's folders, laid out as those programs do."""

import hashlib
import json
import shutil

import openai
import pytest
from gguf_files import OLLAMA_LIBRARY, pull, put
from mock_hub import serving_hub, use_in_process

from snugllm import Settings, plan
from snugllm.engine.checkpoint.locate import open_checkpoint
from snugllm.engine.checkpoint.sources import ollama
from snugllm.engine.diagnosis.cached_models import cached_models, fit_summary, model_stores
from snugllm.engine.service.startup import Listener, prepare
from support import refused, serving


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch, new_home):
    monkeypatch.setenv("SNUGLLM_HOME", new_home(tmp_path / "ours"))
    with serving_hub(tiny, tmp_path / "cache", monkeypatch) as server:
        use_in_process(server, monkeypatch)
        yield server


@pytest.fixture
def home(hub, tmp_path, monkeypatch):
    for name in ("OLLAMA_MODELS", "LLAMA_CACHE", "SNUGLLM_LM_STUDIO_MODELS", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(ollama, "_SERVICE_FOLDERS", ())
    monkeypatch.setenv("HOME", str(tmp_path / "user"))
    return tmp_path / "user"


@pytest.fixture
def weights(quantised_files):
    return (quantised_files / "tiny.q4_0.gguf").read_bytes()


def name_of(typed, **options):
    return plan(Settings(typed, **options)).model


def test_each_stores_models_are_listed_and_run_in_place_without_the_hub(home, hub, weights, monkeypatch):
    monkeypatch.setenv("LLAMA_CACHE", str(home / "llama"))
    pull(
        home, f"{OLLAMA_LIBRARY}/tiny/latest", model=weights, projector=b"skipped", template=b"{{ .Prompt }}"
    )
    pull(home, "registry.ollama.ai/ann/tuned/8b", model=weights)
    pull(home, "hf.co/acme/pulled-GGUF/Q4_0", model=weights)
    put(home / ".lmstudio/models/studio/Small-1B-GGUF/Small-1B-Q4_0.gguf", weights)
    put(home / ".lmstudio/models/studio/Small-1B-GGUF/mmproj-F16.gguf", b"skipped")
    put(home / ".lmstudio-home-pointer", bytes(home / "moved"))
    put(home / "moved/settings.json", json.dumps({"downloadsFolder": str(home / "disk")}).encode())
    put(home / "disk/studio/far/far-Q4_0.gguf", weights)
    put(home / "llama/acme_old_one-GGUF_old_one-Q4_0.gguf", weights)
    put(home / "llama/models--acme--new-GGUF/snapshots/abc/new-Q4_0.gguf", weights)
    put(home / "llama/models--acme--new-GGUF/refs/main", b"abc")
    before = {path: path.stat().st_mtime_ns for path in home.rglob("*")}
    assert model_stores() == {
        **dict.fromkeys(("tiny:latest", "ann/tuned:8b", "hf.co/acme/pulled-GGUF:Q4_0"), "Ollama"),
        **dict.fromkeys(("studio/Small-1B-GGUF:Q4_0", "studio/far:Q4_0"), "LM Studio"),
        **dict.fromkeys(("acme/old_one-GGUF:Q4_0", "acme/new-GGUF:Q4_0"), "llama.cpp"),
    }
    for name, place in cached_models().items():
        assert name_of(name) == name and fit_summary(name, {}, "chat", place).fits
    assert name_of("tiny") == name_of("Tiny:Latest") == "tiny:latest"
    assert name_of(f"{OLLAMA_LIBRARY}/tiny") == name_of("library/tiny:latest") == "tiny:latest"
    assert name_of("registry.ollama.ai/ann/tuned:8b") == "ann/tuned:8b"
    assert name_of("acme/pulled-GGUF:q4_0") == "hf.co/acme/pulled-GGUF:Q4_0"
    assert {*map(name_of, ("studio/Small-1B-GGUF", "small-1b", "small-1b@q4_0"))} == {
        "studio/Small-1B-GGUF:Q4_0"
    }
    assert hub.requests == []
    assert name_of("studio/far") == "studio/far:Q4_0"  # once the hub has said that it has no such model
    assert before == {path: path.stat().st_mtime_ns for path in home.rglob("*")}


def test_a_name_that_the_hub_knows_still_means_the_hubs_model(home, hub, weights, tiny):
    put(home / ".lmstudio/models/acme/tiny-chat/tiny-Q4_0.gguf", weights)
    pull(home, "registry.ollama.ai/acme/tiny-chat/latest", model=weights)
    pull(home, f"{OLLAMA_LIBRARY}/ownerless/latest", model=weights)
    shutil.copytree(tiny, hub.cache / "models--ownerless/snapshots/abc")
    put(hub.cache / "models--ownerless/refs/main", b"abc")
    for name in ("acme/tiny-chat", "ownerless"):
        assert not open_checkpoint(Settings(name)).is_gguf
        assert open_checkpoint(Settings(f"{name}:latest")).is_gguf


def test_lm_studios_catalogue_names_and_paths_find_its_files(home, hub, weights):
    name, catalogue = "studio/Small-GGUF:Q4_0", home / ".lmstudio/hub/models"
    put(home / ".lmstudio/models/studio/Small-GGUF/Small-Q4_0.gguf", weights)
    for place, keys in {
        "acme/tiny-chat": ["studio/small-gguf"],
        "me/own": ["studio/Small-GGUF/Small-Q4_0.gguf"],
        "me/damaged": [7],
    }.items():
        put(catalogue / place / "manifest.json", json.dumps({"dependencies": [{"modelKeys": keys}]}).encode())
    for typed in ("acme/tiny-chat@q4_0", "me/own:Q4_0", "studio/Small-GGUF/Small-Q4_0.gguf"):
        assert name_of(typed) == name
    assert name_of("acme/tiny-chat", load_format="gguf") == name and hub.requests == []
    on_hub = open_checkpoint(Settings("acme/tiny-chat"))
    assert not on_hub.is_gguf and [name in notice.fix for notice in on_hub.notices] == [True]


def test_a_name_that_is_not_here_gets_the_nearest_and_the_command_that_pulls_it(home, weights):
    pull(home, f"{OLLAMA_LIBRARY}/tinyllama/1b", model=weights)
    for typed, fact in (
        ("tinylama:1b", "Did you mean tinyllama:1b"),
        ("tinyllama:3b", "as in tinyllama:1b. Or run `ollama pull tinyllama:3b`"),
        ("gemma3", "`ollama pull gemma3`"),
    ):
        with refused("model_not_found", fact):
            name_of(typed)


def test_a_damaged_store_is_listed_and_each_fault_is_named(home, weights):
    pull(home, f"{OLLAMA_LIBRARY}/tiny/1b", model=weights)
    pull(home, f"{OLLAMA_LIBRARY}/tuned/latest", model=weights, adapter=b"x")
    pull(home, f"{OLLAMA_LIBRARY}/remote/latest")
    pull(home, f"{OLLAMA_LIBRARY}/cut/latest", model=weights[:-100])
    lost = pull(home, f"{OLLAMA_LIBRARY}/lost/latest", model=b"lost")
    (home / ".ollama/models/blobs" / f"sha256-{hashlib.sha256(b'lost').hexdigest()}").unlink()
    put(lost.parent.with_name("odd") / "latest", lost.read_bytes().replace(b"sha256:", b"sha256:../"))
    put(lost.parent.with_name("torn") / "latest", b'{"layers": [')
    put(home / ".lmstudio/settings.json", b"\xff")
    put(home / ".lmstudio/models/a/b/gone-Q4_0.gguf", b"").with_name("x.gguf").symlink_to("nowhere")
    obstacles = {name: fit_summary(name, {}, "chat", at).obstacle for name, at in cached_models().items()}
    assert [name for name in obstacles if not obstacles[name]] == ["tiny:1b"] and len(obstacles) == 8
    for name, code, fact in (
        ("tiny", "model_not_found", "no latest. It has 1b"),
        ("absent:1b", "model_not_found", "neither Ollama nor LM Studio.*`ollama pull absent:1b`"),
        ("tuned", "unsupported", "LoRA"),
        ("remote", "unsupported", "no weights"),
        ("cut", "bad_checkpoint", "Ollama's cut:latest is incomplete.*`ollama rm cut:latest`"),
        ("lost", "bad_checkpoint", "ollama pull lost:latest"),
        ("odd", "bad_checkpoint", "damaged"),
        ("torn", "bad_checkpoint", "torn"),
    ):
        with refused(code, fact):
            name_of(name)
    with refused("bad_setting", "only the hub"):
        name_of("tiny:1b", revision="v2")


def test_ollamas_sampling_is_applied_and_the_rest_is_announced(home, weights):
    parameters = {"temperature": 0.25, "repeat_penalty": 1.5, "num_ctx": 99, "stop": ["END"]}
    pull(
        home,
        f"{OLLAMA_LIBRARY}/tiny/latest",
        model=weights,
        params=json.dumps(parameters).encode(),
        system=b"Hi",
    )
    notices = []
    frontend = prepare(Settings("tiny"), "chat", Listener(on_notice=notices.append)).frontend
    defaults, told = frontend.generation.defaults, " ".join(notice.message for notice in notices)
    assert (defaults.temperature, defaults.repetition_penalty) == (0.25, 1.5)
    assert "num_ctx, stop" in told and "a system prompt" in told
    pull(home, f"{OLLAMA_LIBRARY}/tiny/latest", model=weights, params=b'{"temperature": "hot"}')
    with refused("bad_checkpoint", "temperature"):
        prepare(Settings("tiny"), "chat")


def test_a_server_answers_to_the_name_that_was_typed(home, weights, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(home / ".ollama" / "models"))
    pull(home, f"{OLLAMA_LIBRARY}/tiny/latest", model=weights)
    with serving("tiny", "--max-model-len", 64, "--max-num-seqs", 1) as (_, url):
        for name in ("tiny", "tiny:latest"):
            with openai.OpenAI(base_url=url, api_key="none") as client:
                assert client.completions.create(model=name, prompt="Hello", max_tokens=1).model == name
