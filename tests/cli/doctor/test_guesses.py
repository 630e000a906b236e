"""What the doctor says of a model that it can only guess at, or that `llm serve` would refuse."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from snugllm import Engine, Settings
from snugllm.cli.main import app
from support import LLAMA_8B, edit_json, refused

OWN_CODE = {"model_type": "abacus", "auto_map": {"AutoModelForCausalLM": "abacus.Model"}}


def doctor(*arguments):
    return CliRunner().invoke(app, ["doctor", *map(str, arguments)], catch_exceptions=False)


def report(*arguments):
    return json.loads(doctor(*arguments, "--json").stdout)


def codes(found):
    return {finding["code"] for finding in found["findings"]}


@pytest.mark.parametrize("memory", ["4GiB", "16GiB", "80GiB"])
def test_a_guess_gets_no_verdict(tmp_path, memory):
    edit_json(tmp_path / "config.json", **LLAMA_8B | {"model_type": "abacus"})
    found, shown = report(tmp_path, "--gpu-memory", memory), doctor(tmp_path, "--gpu-memory", memory)
    assert found["fits"] is None and codes(found) & {"fit_unknown", "does_not_fit"} == {"fit_unknown"}
    assert "we do not know" in shown.stdout and "does not fit" not in shown.stdout
    assert shown.stdout.count("By a guess") == 1 and shown.exit_code == 0


@pytest.mark.parametrize(("memory", "fits"), [("4GiB", False), ("12GiB", None), ("80GiB", True)])
def test_weights_counted_from_a_config_decide_only_a_clear_case(tmp_path, memory, fits):
    edit_json(tmp_path / "config.json", **LLAMA_8B | {"model_type": "olmo2"})
    assert report(tmp_path, "--gpu-memory", memory)["fits"] is fits


def test_weights_in_headers_and_a_stated_limit_are_no_guess(copy):
    edit_json(copy / "config.json", **OWN_CODE)
    path = copy / "model.safetensors"
    save_file(load_file(path) | {"model.beads.weight": torch.zeros(1 << 20)}, path)
    assert report(copy, "--gpu", 4090, "--max-model-len", 1 << 20)["fits"] is False
    assert report(copy, "--gpu", 4090, "--memory-limit", "1MiB")["fits"] is False
    assert report(copy, "--gpu", 4090, "--memory-limit", "16MiB")["fits"] is None
    with refused("fit_unknown", "It is not known whether"):
        Engine(Settings(copy, memory_limit="16MiB", trust_remote_code=True))


@pytest.mark.parametrize("changes", [{"model_type": "abacus"}, OWN_CODE])
@pytest.mark.parametrize("context", [4096, 1 << 20])
def test_no_command_is_given_for_a_model_that_serve_refuses(tmp_path, changes, context):
    edit_json(tmp_path / "config.json", **LLAMA_8B | changes)
    arguments = (tmp_path, "--gpu", "h200", "--max-model-len", context)
    found = report(*arguments)
    assert found["recommended"] is None and bool(found["ways_out"]) == (context > 4096)
    assert "llm serve " not in json.dumps(found) + doctor(*arguments).stdout


def test_the_doctor_checks_the_options_for_replies_as_serve_does(tiny):
    found = report(tiny, "--gpu", 4090, "--tool-call-parser", "not_yet_written")
    assert "unused_option" in codes(found) and found["recommended"]
    with refused("bad_setting", "absent.jinja"):
        doctor(tiny, "--gpu", 4090, "--chat-template", "absent.jinja")
