"""Picking, planning, loading and switching models."""

import shutil
import threading

import pytest
from gguf_files import tiny_llama, write_gguf
from pooled import write_encoder
from scripted import chatting, synchronous

from snugllm import Sampling
from snugllm.engine.checkpoint.sources.hub_download import _progress_bar
from snugllm.engine.checkpoint.sources.suggestions import DEFAULT_MODELS
from snugllm.engine.diagnosis.suggestions import suggest
from snugllm.engine.events import ignore
from snugllm.engine.hardware.device import absent_host
from snugllm.engine.home import cache_folder
from snugllm.engine.planning import backend_selection
from snugllm.engine.units import format_size
from snugllm.tui import model_manager
from snugllm.tui.history.last_model import last_model
from snugllm.tui.history.records import Record
from support import REAL_MODEL


@pytest.fixture
def cached(script, tiny, tmp_path):
    for name in ("one", "two"):
        folder = tmp_path / "hub" / f"models--acme--{name}"
        shutil.copytree(tiny, folder / "snapshots" / "abc")
        (folder / "refs").mkdir()
        (folder / "refs" / "main").write_text("abc")


def legend(user):
    return " ".join(user.screen.replace("│", "").split())


@synchronous
async def test_it_offers_what_the_doctor_suggests(script, cached, monkeypatch):
    monkeypatch.setattr(backend_selection, "find_host", lambda *_, **__: absent_host(16 << 30))
    suggested = {each.name for each in suggest(uses=("chat", "coding"))}
    async with chatting(None, until="It fits") as user:
        await user.sees(*suggested)
        assert suggested and suggested == {name for name in user.app.screen._known if "GGUF" in name}


@synchronous
async def test_the_picker_does_not_offer_to_chat_with_an_embedding_model(script, cached, tmp_path):
    folder = tmp_path / "hub" / "models--acme--two" / "snapshots" / "abc"
    shutil.rmtree(folder)
    write_encoder(folder)
    async with chatting(None, until="not for chat") as user:
        await user.press("down")
        await user.sees("acme/two makes embeddings")


@synchronous
async def test_the_picker_needs_no_hub_and_its_plan_is_the_one_that_loads(script, cached, monkeypatch):
    hub_answers, open_model = threading.Event(), model_manager.open_model

    def slow_hub(settings):
        if settings.model in DEFAULT_MODELS:
            hub_answers.wait(120)
        return open_model(settings)

    monkeypatch.setattr(model_manager, "open_model", slow_hub)
    async with chatting(None, until="It fits") as user:
        await user.sees("acme/one", "acme/two", "512 tokens  ", DEFAULT_MODELS[0], "cached", "download")
        hub_answers.set()
        await user.sees("unavailable")
        await user.press("down", "tab", "tab")
        await user.until(lambda: "KV cache 192 KiB" in legend(user))  # 512 tokens of 2 * 2 * 2 * 12 floats
        await user.press("right")
        await user.until(lambda: "KV cache 48 KiB" in legend(user))
        await user.press("tab", "right")
        await user.sees("in int8")
        await user.press("enter")
        await user.sees("Ready", "two, int8")
        plan = user.app.models.service.plan
        assert (plan.model, plan.kv_cache_dtype, plan.quantization) == ("acme/two", "fp8", "int8")

    async with chatting(None) as user:  # the next time, with no key pressed
        assert user.app.models.service.plan.kv_cache_dtype == "fp8" and "KV cache 48 KiB" in legend(user)


@synchronous
async def test_any_folder_or_id_can_be_typed_and_switching_frees_the_old_model_first(script, cached, copy):
    async with chatting("acme/one", trust_remote_code=True) as user:
        await user.say("Hello")
        await user.press("ctrl+l")
        await user.send("acme/nothing")
        await user.sees("acme/nothing is not whole in the cache")
        await user.press("ctrl+u")
        await user.send(copy.name)
        await user.until(lambda: last_model() == str(copy))
        assert script.log == ["start one", "close one", "start my model"]
        assert not user.app.models.choice.settings.trust_remote_code
        await user.say("Again")
        assert len(script.chats[1]) == 3


@synchronous
async def test_loading_shows_progress_takes_a_message_and_can_be_cancelled(script, cached):
    script.loaded = threading.Event()
    async with chatting("acme/one", until="━━━━━━────────────────── Loading weights 1 MiB of 4 MiB") as user:
        assert "512 tokens of context" in user.screen and "weights" in user.screen
        await user.press("escape")
        await user.sees("Choose a model", "It fits")
        await user.until(lambda: script.log == ["start one", "cancel one"])
        await user.press("enter")
        await user.sees("Loading weights")
        await user.send("Early")
        await user.sees("Will be sent")
        script.loaded.set()
        await user.sees("▎ Early", "Fine.")


@synchronous
async def test_a_model_that_does_not_fit_shows_the_remedies(script, cached):
    async with chatting("acme/one", until="a remedy", memory_limit="100MiB") as user:
        assert "more than the budget of 100 MiB" in legend(user) and "--memory-limit" in user.screen
        assert not script.log
        await user.press("enter")
        await user.sees("It fits")
        await user.press("enter")
        await user.sees("Ready")


@synchronous
async def test_a_base_model_is_refused_before_loading(script, copy):
    (copy / "chat_template.jinja").unlink()
    async with chatting(copy, until="Choose a model") as user:
        await user.until(lambda: "no chat template" in legend(user))
        assert not script.log


def test_a_cancelled_download_does_not_block_the_next():
    def cancel(done):
        if done:
            raise model_manager.Cancelled

    bar = _progress_bar(cancel)(total=9, mininterval=0)
    with pytest.raises(model_manager.Cancelled):
        bar.update(1)
    following = threading.Thread(target=lambda: _progress_bar(ignore)(total=9).close(), daemon=True)
    following.start()
    following.join(30)
    assert not following.is_alive()
    with pytest.raises(model_manager.Cancelled):
        bar.close()


@synchronous
async def test_with_a_real_model_a_later_turn_computes_only_its_new_tokens(real_engine, home, new_home):
    new_home(home)
    record = Record(sampling=Sampling(temperature=0, max_tokens=12))
    async with chatting(REAL_MODEL, record, max_model_len=1024) as user:
        await user.say("What is the capital of France?")
        await user.say("And of Italy?")
        await user.sees("Paris", "Rome", format_size(user.app.models.service.plan.total_bytes))
    first, second = (message.details for message in record.branch()[1::2])
    # All but the last page, which was not full.
    assert second["cached_tokens"] == (first["prompt_tokens"] + first["reply_tokens"] - 1) // 16 * 16 > 0
    assert not (cache_folder() / "runtime").exists()  # this process says nothing of the next


@synchronous
async def test_another_programs_model_is_offered_and_loads_in_place(script, tmp_path, monkeypatch):
    monkeypatch.setenv("SNUGLLM_LM_STUDIO_MODELS", str(tmp_path / "studio"))
    write_gguf(tmp_path / "studio/acme/tiny-GGUF/tiny-Q8_0.gguf", tiny_llama(tmp_path / "llama"), "Q8_0")
    async with chatting(None, until="It fits") as user:
        await user.sees("acme/tiny-GGUF:Q8_0", "LM Studio", "512 tokens  ")
        await user.burst("\t\t\t\x1b[C")
        assert "Quantisation ‹ as stored ›" in user.screen  # it converts to nothing else
        await user.press("enter")
        await user.until(lambda: last_model() == "acme/tiny-GGUF:Q8_0")


@synchronous
async def test_the_model_command_takes_a_path_as_a_terminal_drops_it(script, tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "my model")
    async with chatting(tiny) as user:
        await user.send(f"/model '{folder}'")
        await user.press("enter")
        await user.until(lambda: last_model() == str(folder))
