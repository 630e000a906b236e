"""What the picker remembers for each model."""

import json
import shutil

import pytest
from scripted import chatting, synchronous

from snugllm.tui.model_manager import ModelChoice
from snugllm.tui.preferences import Preferences


def restored(model, **flags):
    return Preferences(saves=True).restored(model, flags).options


def pick(model, options, **flags):
    Preferences(saves=True).keep_choice(ModelChoice(model, flags | options), flags)


def store(home, content):
    (home / "data").mkdir(parents=True)
    (home / "data/screen.json").write_text(json.dumps(content))


@synchronous
async def test_a_choice_returns_when_its_model_is_named_or_picked_after_another(script, tiny, tmp_path):
    other = shutil.copytree(tiny, tmp_path / "other")
    async with chatting(tiny) as user:
        await user.burst("\x0c\t\x1b[C\t\t\x1b[C\r")
        await user.sees("Ready", ", int8")
    async with chatting(other) as user:
        assert user.app.models.choice.options == {}
        await user.burst(f"\x0c\x1b[200~{tiny}\x1b[201~\r")
        await user.sees("Ready", ", int8")
    async with chatting(tiny) as user:
        assert user.app.models.choice.options == {"max_model_len": 512, "quantization": "int8"}


def test_a_flag_wins_for_one_run_and_changes_nothing(home):
    pick("a/one", {"quantization": "int4", "max_model_len": 1024})
    assert restored("a/one", max_model_len="2k") == {"quantization": "int4", "max_model_len": "2k"}
    pick("a/one", {"quantization": None, "kv_cache_dtype": "fp8", "max_model_len": 2000}, max_model_len="2k")
    assert restored("a/one") == {"kv_cache_dtype": "fp8", "max_model_len": 1024}


def test_the_first_releases_choice_is_kept_until_it_is_changed(home):
    store(home, {"model": "a/one", "options": {"max_model_len": 1024}, "theme": "nord"})
    pick("a/two-GGUF:Q8_0", {"max_model_len": "auto"})
    assert (restored("a/one"), restored("a/two-GGUF")) == ({"max_model_len": 1024}, {"max_model_len": "auto"})
    pick("a/one", {})
    assert restored("a/one") == {} and Preferences(saves=True).theme == "nord"


def test_every_spelling_of_a_hub_id_finds_its_choice_and_another_ollama_tag_does_not(home):
    pick("Org/Two-GGUF:Q8_0", {"max_model_len": 1024})
    pick("llama3:70b", {"max_model_len": 512})
    for name in ("org/two-gguf:q8_0", "hf.co/Org/Two-GGUF:Q8_0", "https://huggingface.co/Org/Two-GGUF/"):
        assert restored(name) == {"max_model_len": 1024}
    assert restored("llama3") == {}


@pytest.mark.parametrize("entry", [7, {"max_model_len": []}, {"trust_remote_code": True}])
def test_a_damaged_entry_is_ignored(home, entry):
    store(home, {"model": [], "models": {"a/one": entry}})
    assert restored("a/one") == {}
