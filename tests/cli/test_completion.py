import os
import subprocess
import sys

import pytest

from snugllm import Settings
from snugllm.cli import completion, main
from support import LLM, llm


@pytest.fixture
def shelf(tmp_path, monkeypatch):
    """A cache with a model and a mere config, and a folder with a checkpoint and other things."""
    for name, file in (("org--model", "model.safetensors"), ("org--planned", "config.json")):
        (snapshot := tmp_path / f"hub/models--{name}/snapshots/abc").mkdir(parents=True)
        (snapshot / file).touch()
        (snapshot.parents[1] / "refs").mkdir()
        (snapshot.parents[1] / "refs/main").write_text("abc")
    for folder, file in (("ours", "params.json"), ("other", "notes.txt"), ("o $(x)", "config.json")):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / file).touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))


def test_bash_completes_once_it_is_installed(shelf, tmp_path):
    environment = {"HOME": str(tmp_path), "PYTHONPROFILEIMPORTTIME": "1"}
    assert llm("--install-completion", "bash", environment=environment).returncode == 0
    script = """
        source ~/.bashrc
        tab() { COMP_WORDS=(llm "$@"); COMP_CWORD=$#; _llm_completion "$LLM"; echo "${COMPREPLY[*]}"; }
        tab serve o; tab doctor m --dtype f; tab chat --max-mo
    """
    done = subprocess.run(
        ["bash", "-c", script], env=os.environ | environment | {"LLM": LLM}, capture_output=True, text=True
    )
    assert done.stdout.splitlines() == ["org/model ours", "float16 float32", "--max-model-len"]
    assert not {"torch", "numpy", "fastapi", "yaml"} & {line.split()[-1] for line in done.stderr.splitlines()}


@pytest.mark.parametrize("shell", ["zsh", "fish"])
def test_other_shells_are_offered_the_same(shelf, shell, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["llm"])
    monkeypatch.setattr(sys.modules["__main__"], "__package__", None)
    monkeypatch.setenv("_LLM_COMPLETE", f"complete_{shell}")
    monkeypatch.setenv("_TYPER_COMPLETE_ARGS", "llm chat or")
    monkeypatch.setenv("_TYPER_COMPLETE_FISH_ACTION", "get-args")
    with pytest.raises(SystemExit):
        main._dispatch([])
    assert "org/model" in capsys.readouterr().out


def test_paths_are_left_to_the_shell(shelf):
    assert completion.models("./o") == completion.models("~/") == completion.models("oth") == []


def test_zshs_script_completes_when_it_is_first_run(tmp_path):
    llm("--install-completion", "zsh", environment={"HOME": str(tmp_path)})
    assert (tmp_path / ".zfunc/_llm").read_text().endswith('\n_llm_completion "$@"\n')


def test_every_value_that_is_offered_is_accepted():
    for name in ("dtype", "kv_cache_dtype", "quantization", "device", "backend", "load_format"):
        offered = completion.values_of(name)
        assert offered and [getattr(Settings("m", **{name: value}), name) for value in offered] == offered
    assert "hermes" in completion.values_of("tool_call_parser")
