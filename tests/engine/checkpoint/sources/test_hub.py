"""The real hub client against a small hub on loopback."""

import json
import shutil
import socket

import pytest
from mistral_support import write_both
from mock_hub import COMMITS, serving_hub, use_in_process
from safetensors.torch import load_file, save_file

from snugllm import Engine, Sampling, Settings
from snugllm.engine.checkpoint.sources.hub import Repository
from snugllm.engine.models.model import open_model
from support import llm, refused, write_model


@pytest.fixture
def hub(tmp_path, monkeypatch):
    folder = write_model(tmp_path / "repository", shard_size="200KB")
    for decoy in ("consolidated.safetensors", "pytorch_model.bin", "README.md"):
        (folder / decoy).write_text("not needed")
    with serving_hub(folder, tmp_path / "cache", monkeypatch) as server:
        yield server


@pytest.fixture
def in_process(hub, monkeypatch):
    use_in_process(hub, monkeypatch)


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_the_doctor_plans_from_remote_headers_and_stores_nothing(hub, honours_ranges):
    hub.honours_ranges = honours_ranges
    remote, local = (
        json.loads(llm("doctor", name, "--json").stdout) for name in ("acme/tiny-chat", hub.folder)
    )
    assert remote["fits"] and remote["plan"] == local["plan"]
    reads = {path.rpartition("/")[2]: span for _, path, span in hub.requests if "/resolve/" in path}
    assert all(reads.values()) and {path.name for path in hub.folder.glob("model-*")} < reads.keys()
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


def test_a_revision_is_read_with_one_request_a_file(hub, in_process, tmp_path):
    hub.v2 = write_model(tmp_path / "v2", num_hidden_layers=1)
    for name, revision, layers in (
        ("acme/tiny-chat", None, 2),
        ("acme/tiny-chat", "v2", 1),
        ("acme/tiny-chat", COMMITS["v2"], 1),
        ("https://huggingface.co/acme/tiny-chat/tree/v2", "v2", 1),
    ):
        hub.requests.clear()
        model = open_model(Settings(name, revision=revision))
        assert (model.checkpoint.name, len(model.spec.layers)) == ("acme/tiny-chat", layers)
        paths = [path for _, path, _ in hub.requests if "tiny-chat" in path]
        assert len(set(paths)) == len(paths) > 0


def test_each_revision_runs_its_own_weights_when_downloaded_and_when_cached(hub, in_process, tmp_path):
    def logprobs(model, revision=None):
        with Engine(Settings(model, revision=revision, max_model_len=16, max_num_seqs=1)) as engine:
            return next(engine.complete([5, 6], Sampling(max_tokens=1, logprobs=3))).top_logprobs

    hub.v2 = shutil.copytree(hub.folder, tmp_path / "v2")  # the same in all but the weights' values
    for shard in hub.v2.glob("model-*"):
        save_file({name: -tensor for name, tensor in load_file(shard).items()}, shard, {"format": "pt"})
    main, v2 = logprobs(hub.folder), logprobs(hub.v2)
    assert [logprobs("acme/tiny-chat"), logprobs("acme/tiny-chat", "v2")] == [main, v2] and main != v2
    hub.requests.clear()
    assert [logprobs("acme/tiny-chat"), logprobs("https://hf.co/acme/tiny-chat/tree/v2")] == [main, v2]
    assert hub.requests == []


def test_a_revision_that_cannot_be_had_is_refused(hub, in_process):
    for name, revision, code, fact in (
        ("acme/tiny-chat", "lost", "model_not_found", "revision lost"),
        ("https://huggingface.co/acme/tiny-chat/tree/main", "v2", "bad_setting", "revision main"),
        (hub.folder, "v2", "bad_setting", "only the hub"),
    ):
        with refused(code, fact):
            open_model(Settings(name, revision=revision))


def test_a_full_disk_is_found_before_the_download(hub, in_process):
    repository, free = Repository("acme/tiny-chat", "main"), shutil.disk_usage(hub.folder).free
    assert repository.check_room({"model.safetensors": 1000}) == 1000
    with refused("disk_full", "HF_HOME"):
        repository.check_room({"model.safetensors": 2 * free})


def refusal_of(model, environment):
    """The code and the fix that the command gives."""
    done = llm("doctor", model, "--json", environment=environment)
    assert done.returncode == 2
    [error] = json.loads(done.stdout)["findings"]
    return error["code"], error["fix"]


@pytest.mark.parametrize(
    ("model", "code", "fact"),
    [
        ("acme/gated", "hub_failure", "hf auth login"),
        ("HuggingFaceTB/SmolLM2-135M-Instrct", "model_not_found", "HuggingFaceTB/SmolLM2-135M-Instruct"),
        ("qwen3-8b", "model_not_found", "Qwen/Qwen3-8B"),
    ],
)
def test_the_hubs_refusals_are_explained(hub, in_process, model, code, fact):
    with refused(code, fact) as refusal:
        open_model(Settings(model))
    done = llm("chat", model, "-p", "Hi")
    assert (done.returncode, done.stdout) == (2, "")
    assert f"{refusal.value.message}\n{refusal.value.fix}" in done.stderr


def test_an_unreachable_or_forbidden_hub_is_explained(hub):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        code, fix = refusal_of(
            "acme/tiny-chat", {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}"}
        )
    assert code == "hub_failure" and "HF_ENDPOINT" in fix
    code, fix = refusal_of("acme/tiny-chat", {"HF_HUB_OFFLINE": "1"})
    assert code == "hub_failure" and "HF_HUB_OFFLINE" in fix and hub.requests == []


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
