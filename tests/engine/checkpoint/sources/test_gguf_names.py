"""GGUF models by path and on the hub, with the real hub client."""

import json
import shutil

import pytest
from huggingface_hub import constants
from mock_hub import COMMITS, serving_hub, use_in_process
from typer.testing import CliRunner

from snugllm import Engine, Sampling, Settings, plan
from snugllm.cli.main import app
from snugllm.engine.checkpoint.locate import open_checkpoint
from snugllm.engine.checkpoint.sources.gguf_models import gguf_models
from snugllm.engine.diagnosis.cached_models import cached_models
from snugllm.engine.events import ignore
from snugllm.engine.service.startup import prepare
from snugllm.tui.history.last_model import last_model, lasting_name
from support import llm, refused

REPO, SMALL = "acme/tiny-GGUF", {"max_model_len": 64, "max_num_seqs": 1}
FIRST_PART = "Q8_0/tiny-Q8_0-00001-of-00003.gguf"


@pytest.fixture
def hub(quantised_files, tmp_path, monkeypatch, new_home):
    monkeypatch.setenv("SNUGLLM_HOME", new_home(tmp_path / "home"))
    folder = shutil.copytree(quantised_files, tmp_path / "repository")
    with serving_hub(folder, tmp_path / "cache", monkeypatch) as server:
        use_in_process(server, monkeypatch)
        yield server


def found(name, **options):
    checkpoint = open_checkpoint(Settings(name, **options))
    return checkpoint.name, checkpoint.selection.shards[0]


def download(name, **options):
    checkpoint = open_checkpoint(Settings(name, **options))
    checkpoint.source.fetch([*checkpoint.shard_bytes], ignore)


def doctor(*arguments):
    return CliRunner().invoke(app, ["doctor", *map(str, arguments)], catch_exceptions=False).stdout


def downloaded(hub):
    return {path.name for path in hub.cache.glob("*/snapshots/*/**/*") if path.is_file()}


@pytest.mark.parametrize(
    ("file", "tag"),
    [
        ("Qwen3-30B-A3B-UD-Q4_K_XL.gguf", "UD-Q4_K_XL"),
        ("Qwen3.5-MTP.i1-IQ2_XXS.gguf", "IQ2_XXS"),
        ("m-bf16-q4_k_m-imatrix.gguf", "Q4_K_M"),
        ("gpt-oss-20b-mxfp4.gguf", "MXFP4"),
        ("BF16/model.gguf", "BF16"),
        ("model.gguf", "model.gguf"),
        *((file, None) for file in ("m.mmproj-Q8_0.gguf", "m.imatrix.gguf", "MTP/m-Q8_0.gguf", "._m.gguf")),
    ],
)
def test_a_files_name_gives_its_tag(file, tag):
    assert [model.tag for model in gguf_models("a/b", None, {file: 1})] == [tag] * bool(tag)


def test_a_file_is_known_by_its_magic_and_a_folder_by_its_models(quantised_files, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(quantised_files / "tiny.q4_0.gguf", "weights.bin")
    assert found("weights.bin", load_format="gguf") == ("weights.bin", "weights.bin")
    assert lasting_name("weights.bin") == str(tmp_path / "weights.bin")
    assert plan(Settings(quantised_files / "Q8_0")).model == str(quantised_files / FIRST_PART)
    assert plan(Settings(quantised_files)).model == str(quantised_files / "tiny-UD-Q5_1.gguf")
    shutil.copy(quantised_files / "mmproj-F16.gguf", ".")
    with refused("unsupported", "only a model's companions"):
        found(".")
    for name in ("one-Q4_0.gguf", "other-Q4_0.gguf"):
        shutil.copy("weights.bin", name)
    with refused("bad_setting", "several GGUF models.*one-Q4_0.gguf.*other-Q4_0.gguf"):
        found(".")


def test_a_folder_takes_a_quantisation_and_a_mistyped_file_is_corrected(quantised_files):
    assert found(f"{quantised_files}:q8_0") == (str(quantised_files / FIRST_PART), FIRST_PART)
    with refused("model_not_found", "no Q6_K. It has F16, Q8_0"):
        found(f"{quantised_files}:Q6_K")
    with refused("model_not_found", "Did you mean .*/tiny-F16.gguf"):
        found(quantised_files / "tiny-FP16.gguf")


def test_latest_leaves_the_quantisation_open_as_in_ollama(hub):
    assert plan(Settings(f"hf.co/{REPO}:latest")).model == f"{REPO}:Q8_0"


def test_an_option_that_cannot_be_honoured_is_refused(quantised_files, tiny):
    for option in ("revision", "load_format", "config_format", "tokenizer_mode"):
        with refused("bad_setting", f"--{option.replace('_', '-')} is hf"):
            found(quantised_files / "tiny-F16.gguf", **{option: "hf"})
    with refused("bad_setting", "no GGUF model"):
        found(tiny, load_format="gguf")


def test_every_spelling_finds_its_file_and_so_does_the_name_that_it_gets(hub):
    hub.v2, url = hub.folder, f"https://huggingface.co/{REPO}"
    for typed, name, file in (
        (f"{REPO}:Q4_0", f"{REPO}:Q4_0", "tiny.q4_0.gguf"),
        (f"hf.co/{REPO}:f16", f"{REPO}:F16", "tiny-F16.gguf"),
        (f"{REPO}:q5_1", f"{REPO}:UD-Q5_1", "tiny-UD-Q5_1.gguf"),
        (f"{REPO}:tiny-F16.gguf", f"{REPO}:F16", "tiny-F16.gguf"),
        (f"{url}/resolve/main/Q8_0/tiny-Q8_0-00002-of-00003.gguf?download=true", f"{REPO}:Q8_0", FIRST_PART),
        (f"{url}/resolve/v2/tiny-F16.gguf", f"{url}/blob/v2/tiny-F16.gguf", "tiny-F16.gguf"),
    ):
        assert found(typed) == found(name) == (name, file)
    with refused("model_not_found", "no Q6_K. It has F16, Q8_0, UD-Q5_1, Q4_0. .*GGUF:Q4_0"):
        found(f"{REPO}:Q6_K")
    shutil.copy(hub.folder / "tiny.q4_0.gguf", hub.folder / "other.q4_0.gguf")
    with refused("bad_setting", "other.q4_0.gguf, tiny.q4_0.gguf"):
        found(f"{REPO}:Q4_0")
    assert not hub.cache.exists()


def test_chat_downloads_only_its_choice_and_then_asks_the_hub_nothing(hub):
    ask = ("-p", "Hello", "--temperature", "0", "--max-tokens", "5")
    first = llm("chat", REPO, *ask)
    assert first.returncode == 0 and "Q8_0" in first.stderr.partition("is chosen")[0], first.stderr
    assert downloaded(hub) == {path.name for path in (hub.folder / "Q8_0").iterdir()}
    assert last_model() == f"{REPO}:Q8_0" and [*cached_models()] == [f"{REPO}:Q8_0"]
    hub.requests.clear()
    assert {plan(Settings(name)).model for name in (REPO, f"{REPO.lower()}:q8_0")} == {f"{REPO}:Q8_0"}
    assert hub.requests == []
    next(hub.cache.glob("*/snapshots/*/Q8_0/*00002-of*")).unlink()  # as if it had been interrupted
    assert not cached_models() and found(f"{REPO}:Q8_0")[1] == FIRST_PART


def test_a_downloaded_quantisation_comes_first_and_works_offline(hub, monkeypatch):
    download(f"{REPO}:Q5_1")
    hub.requests.clear()
    assert plan(Settings(REPO)).model == found(f"{REPO}:Q5_1")[0] == f"{REPO}:UD-Q5_1"
    assert hub.requests == []
    rows = json.loads(doctor(REPO, "--json"))["quantisations"]
    assert [(row["downloaded"], row["recommended"]) for row in rows].count((True, True)) == 1 < len(rows)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "UD-Q5_1" in (shown := doctor(REPO)) and "~ is estimated" not in shown
    with refused("hub_failure", "This machine has UD-Q5_1"):
        found(f"{REPO}:Q4_0")


def test_the_commit_that_was_planned_is_downloaded_and_earlier_downloads_stay(hub, tmp_path):
    def logprobs(engine):
        with engine:
            return next(engine.complete([5, 6], Sampling(max_tokens=1, logprobs=3))).top_logprobs

    hub.v2 = shutil.copytree(hub.folder, tmp_path / "v2")
    shutil.copy(hub.v2 / "tiny-F16.gguf", hub.v2 / "tiny.q4_0.gguf")
    download(f"{REPO}:F16")
    prepared = prepare(Settings(f"{REPO}:Q4_0", **SMALL), "serve")
    assert sum("q4_0" in path for _, path, _ in hub.requests) == 1  # for both the plan and the tokenizer
    hub.refs["main"] = COMMITS["v2"]
    prepared.load().close()
    planned = logprobs(Engine(Settings(hub.folder / "tiny.q4_0.gguf", **SMALL)))
    assert logprobs(Engine(Settings(f"{REPO}:Q4_0", **SMALL))) == planned
    download(f"{REPO}:Q8_0")
    assert {f"{REPO}:F16", f"{REPO}:Q8_0"} <= cached_models().keys()


def test_a_repository_with_safetensors_too_means_those(hub, tiny):
    shutil.copytree(tiny, hub.folder, dirs_exist_ok=True)
    for repository in ("acme/tiny-chat", REPO):
        download(f"{repository}:Q4_0")
        assert found(repository) == (repository, "model.safetensors")
        assert found(repository, load_format="gguf")[0] == f"{repository}:Q4_0"


def test_the_doctor_compares_them_from_two_headers(hub):
    report = json.loads(doctor(REPO, "--json"))
    rows = {row["tag"]: row for row in report["quantisations"]}
    assert [*rows] == ["F16", "Q8_0", "UD-Q5_1", "Q4_0"] and not hub.cache.exists()
    assert rows["F16"]["size_bytes"] == (hub.folder / "tiny-F16.gguf").stat().st_size
    assert [tag for tag in rows if rows[tag]["recommended"]] == ["Q8_0"]
    assert [tag for tag in rows if rows[tag]["estimated"]] == ["F16", "UD-Q5_1"]
    assert not [path for _, path, _ in hub.requests if "tiny-F16" in path or "Q5_1" in path]
    assert f"{REPO}:Q8_0" in report["recommended"]["command"]
    assert report["plan"] == json.loads(doctor(hub.folder / FIRST_PART, "--json"))["plan"]
    assert "~512" in (shown := doctor(REPO)) and "recommended" in shown


def test_a_smaller_budget_gets_a_smaller_quantisation(hub):
    least = {"max_model_len": 512, "max_num_seqs": 1, "max_num_batched_tokens": 32}
    for tag in ("Q8_0", "UD-Q5_1", "Q4_0"):
        needed_bytes = plan(Settings(f"{REPO}:{tag}", **least)).total_bytes
        assert plan(Settings(REPO, memory_limit=needed_bytes + 8192, **least)).model == f"{REPO}:{tag}"
    with refused("does_not_fit", f"{REPO}:Q4_0 needs"):
        plan(Settings(REPO, memory_limit="10MiB"))
    download(f"{REPO}:F16")  # which does not fit
    assert plan(Settings(REPO, memory_limit=needed_bytes + 8192, **least)).model == f"{REPO}:Q4_0"


def test_a_damaged_quantisation_is_passed_over(hub):
    (hub.folder / FIRST_PART).write_bytes((hub.folder / FIRST_PART).read_bytes()[:-50])
    assert plan(Settings(REPO)).model == f"{REPO}:UD-Q5_1"
    assert "incomplete" in json.loads(doctor(REPO, "--json"))["quantisations"][1]["obstacle"]


def test_the_doctor_says_what_keeps_a_file_from_running_or_chatting(quantised_files, tmp_path):
    content, file = (quantised_files / "tiny-F16.gguf").read_bytes(), tmp_path / "m.gguf"
    file.write_bytes(content)
    assert "chat template" not in doctor(file) and "llm serve" in doctor(file)
    dynamic = json.dumps({"rope_scaling": {"rope_type": "dynamic", "factor": 2}})
    assert "not from GGUF" in " ".join(doctor(file, "--hf-overrides", dynamic).split())
    file.write_bytes(content.replace(b"gpt-2", b"novel"))
    assert "pre-tokenizer" in (shown := doctor(file)) and "llm serve" not in shown
    file.write_bytes(content.replace(b"chat_template", b"chat_xxxxxxxx"))
    assert "no_chat_template" in doctor(file, "--json")
    assert "no_chat_template" not in doctor(file, "--json", "--chat-template", "{{ messages }}")
