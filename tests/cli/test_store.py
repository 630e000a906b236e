import json
import os
import pty
import shutil
import subprocess
from types import SimpleNamespace

import pytest
from gguf_files import tiny_llama, write_gguf
from mock_hub import serving_hub, use_in_process
from typer.testing import CliRunner

from snugllm import Settings
from snugllm.cli import completion
from snugllm.cli.main import app
from snugllm.engine.service.startup import prepare
from support import LLM, llm

CHAT, GGUF = "acme/tiny-chat", "acme/tiny-GGUF"


@pytest.fixture(scope="module")
def gguf_repository(tmp_path_factory):
    source, folder = tiny_llama(tmp_path_factory.mktemp("source")), tmp_path_factory.mktemp("gguf")
    write_gguf(folder / "tiny-Q8_0.gguf", source, "Q8_0")
    write_gguf(folder / "Q4_0" / "tiny-Q4_0.gguf", source, "Q4_0", most_tensors=12)
    return folder


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch, new_home):
    monkeypatch.setenv("SNUGLLM_HOME", new_home(tmp_path / "home"))
    with serving_hub(tiny, tmp_path / "hub", monkeypatch) as server:
        use_in_process(server, monkeypatch)
        yield server


@pytest.fixture
def both(hub, gguf_repository):
    """Two quantisations, one of them in parts."""
    hub.folder = gguf_repository
    run("pull", f"{GGUF}:q8_0")
    run("pull", f"hf.co/{GGUF}:Q4_0")
    return hub


def run(*words):
    done = CliRunner().invoke(app, words, catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done


def refusal(*words):
    return str(CliRunner().invoke(app, words).exception)


def listed():
    return {each["name"]: each for each in json.loads(run("models", "--json").stdout)["models"]}


def contents(cache):
    return {path.relative_to(cache) for path in cache.glob("models--*/**/*")}


def test_pull_fetches_what_a_start_does_and_then_needs_no_hub(hub, tiny):
    assert "llm pull" in run("models").stderr
    prepare(Settings(CHAT), "chat").start.download()
    started = contents(hub.cache)
    shutil.rmtree(hub.cache)
    done = run("pull", CHAT, "--max-model-len", "256")
    assert contents(hub.cache) == started and f"llm chat {CHAT} --max-model-len 256" in done.stderr
    hub.requests.clear()
    assert "already here" in run("pull", CHAT).stdout
    assert listed()[CHAT] == {
        "name": CHAT,
        "size_bytes": (tiny / "model.safetensors").stat().st_size,
        "format": "safetensors",
        "store": "Hugging Face",
        "precision": "float32",
        "task": "generate",
        "longest_model_len": 512,
        "obstacle": "",
        "loaded": False,
    }
    assert not hub.requests


def test_pull_warns_of_too_little_memory_and_refuses_too_little_disk(hub, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
        assert "free" in refusal("pull", CHAT) and not listed()
    done = run("pull", CHAT, "--memory-limit", "1MiB")
    assert "will not fit" in done.stderr and "To run it" not in done.stderr and CHAT in listed()


def test_pull_chooses_one_quantisation(hub, gguf_repository):
    hub.folder = gguf_repository
    assert "Q8_0" in run("pull", GGUF).stderr and [*listed()] == [f"{GGUF}:Q8_0"]


def test_rm_deletes_one_quantisation_with_its_parts_and_frees_their_blobs(both, gguf_repository):
    assert completion.removable_models("acme") == [GGUF, f"{GGUF}:Q4_0", f"{GGUF}:Q8_0"]
    assert "it has Q8_0, Q4_0" in refusal("rm", f"{GGUF}:tiny", "--yes")
    run("rm", f"{GGUF.lower()}:q4_0", "--yes")
    [blob] = both.cache.glob("*/blobs/*")
    assert blob.read_bytes() == (gguf_repository / "tiny-Q8_0.gguf").read_bytes()
    assert listed()[f"{GGUF}:Q8_0"]["longest_model_len"] == 512 and len(listed()) == 1
    run("rm", f"https://huggingface.co/{GGUF}/blob/main/tiny-Q8_0.gguf", "-y")
    assert not [*both.cache.glob("models--*")]


def test_rm_asks_first(both):
    before = contents(both.cache)
    piped = llm("rm", GGUF, stdin=b"y\n")
    assert piped.returncode == 2 and "Add --yes" in piped.stderr
    for answer, code in ((b"\n", 1), (b"y\n", 0)):
        assert contents(both.cache) == before
        keyboard, terminal = pty.openpty()
        os.write(keyboard, answer)
        done = subprocess.run([LLM, "rm", GGUF], stdin=terminal, capture_output=True, text=True, timeout=60)
        os.close(keyboard)
        os.close(terminal)
        assert done.returncode == code and "with Q8_0, Q4_0" in done.stderr
    assert not contents(both.cache)


def test_rm_deletes_nothing_outside_the_cache(both, gguf_repository, tmp_path, monkeypatch):
    file, studio, ollama = (
        gguf_repository / "tiny-Q8_0.gguf",
        tmp_path / "studio/pub/lms",
        tmp_path / "ollama",
    )
    for folder in (
        studio,
        ollama / "manifests/registry.ollama.ai/library/tiny",
        ollama / "manifests/hf.co" / GGUF,
    ):
        folder.mkdir(parents=True)
    shutil.copy(file, studio)
    (ollama / "manifests/registry.ollama.ai/library/tiny/latest").write_text("{}")
    (ollama / "manifests/hf.co" / GGUF / "Q8_0").write_text("{}")
    monkeypatch.setenv("OLLAMA_MODELS", str(ollama))
    monkeypatch.setenv("SNUGLLM_LM_STUDIO_MODELS", str(tmp_path / "studio"))
    assert listed()["pub/lms:Q8_0"]["store"] == "LM Studio"
    assert "`ollama rm tiny:latest`" in refusal("rm", "tiny", "-y")
    assert f"`ollama rm hf.co/{GGUF}:Q8_0`" in refusal("rm", f"hf.co/{GGUF}:Q8_0", "-y")
    assert f"`rm {studio / file.name}`" in refusal("rm", "pub/lms:Q8_0", "-y")
    assert "is a path" in refusal("rm", str(studio), "-y")
    assert all(
        "has no" in refusal("rm", name, "-y") for name in ("acme/*", "acme", "acme/../acme/tiny-GGUF", " ")
    )
    [link] = both.cache.glob(f"*/snapshots/*/{file.name}")
    link.unlink()
    link.symlink_to(studio / file.name)
    run("rm", f"{GGUF}:Q8_0", "-y")
    assert (studio / file.name).exists() and not link.is_symlink() and f"{GGUF}:Q4_0" in listed()


def test_other_tools_commands_point_to_ours():
    done = llm("run", "llama3")
    assert done.returncode == 2 and "llm chat MODEL" in done.stderr
