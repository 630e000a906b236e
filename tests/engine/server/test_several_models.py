"""Real tiny models in one server, behind the real routes."""

import gc
import logging
import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import pairwise

import openai
import pytest
from gguf_files import OLLAMA_LIBRARY, pull, tiny_llama, write_gguf
from huggingface_hub import constants
from pooled import write_decoder, write_encoder
from served import CHAT, COMPLETIONS, user, wait_until

from snugllm import Sampling
from snugllm.cli.serve.several import Lineup
from snugllm.engine.planning.lineup import Listed, open_members
from snugllm.engine.runtime.model_runner import NativeRunner
from snugllm.engine.server.app import build_app
from snugllm.engine.server.policy import Policy
from snugllm.engine.service import replanning
from support import MIB, edit_json, refused

HELLO = {"messages": user("Hi"), "max_tokens": 4, "temperature": 0}
ROOM_FOR_ONE = 450 * MIB  # the process takes 342, and a model with its grammars about 75


@pytest.fixture(scope="module")
def cache(scripted_folder, tmp_path_factory):
    """A Hugging Face cache that has org/a, org/b, an encoder, a reranker, and two that cannot run."""
    root = tmp_path_factory.mktemp("hub")

    def snapshot(name):
        (refs := root / f"models--org--{name}" / "refs").mkdir(parents=True)
        (refs / "main").write_text("0" * 40)
        return refs.parent / "snapshots" / ("0" * 40)

    for name in ("a", "b", "damaged", "huge"):
        folder = shutil.copytree(scripted_folder("json"), snapshot(name))
        edit_json(folder / "config.json", max_position_embeddings=1 << 20 if name == "huge" else 512)
        if name == "damaged":
            (folder / "tokenizer.json").write_text("{")
    (folder := snapshot("encoder")).mkdir(parents=True)
    write_encoder(folder)
    write_decoder(snapshot("Qwen3-Reranker"), kind="AutoModelForCausalLM")
    return root


@pytest.fixture
def several(server, cache, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr("snugllm.engine.checkpoint.sources.hub.Repository.read_ahead", _no_hub)
    # This process is far larger than a server's.
    monkeypatch.setattr(replanning, "profile", lambda *_: replanning.Profile(0, 0))
    monkeypatch.setattr(gc, "freeze", lambda: None)

    def serve(*listed, on_demand=False, idle_seconds=None, **options):
        lineup = Lineup(listed, {"threads": 1} | options, idle_seconds, on_demand=on_demand)
        server.multiplexer = stack.enter_context(closing(lineup.catalogue.multiplexer))
        server.app = build_app(lineup.catalogue, Policy())
        assert server.http.get("/health").status_code == 503
        lineup.load()
        return server

    with ExitStack() as stack:
        yield serve


def _no_hub(_):
    pytest.fail("The hub was asked.")


def listed(cache, name, *names, **options):
    return Listed(str(next(cache.glob(f"models--org--{name}/snapshots/*"))), names or (name,), options)


def loaded(server):
    return [each["id"] for each in server.http.get("/v1/models").json()["data"] if each["loaded"]]


def test_each_request_goes_to_its_model(several, cache, tiny_engine):
    server = several(
        listed(cache, "encoder"),
        listed(cache, "a", "first", "alias"),
        listed(cache, "b", max_model_len=128, override_generation_config={"max_new_tokens": 3}),
        max_model_len=256,
        kv_cache_dtype="float32",
    )
    contexts = {model.id: model.max_model_len for model in server.openai.models.list()}
    assert list(contexts.items())[1:] == [("first", 256), ("alias", 256), ("b", 128)]
    alone = "".join(
        delta.text for delta in tiny_engine.chat(user("Hi"), Sampling(max_tokens=4, temperature=0))
    )
    for asked, name in (("ALIAS", "alias"), ("", "first")):
        reply = server.openai.chat.completions.create(model=asked, **HELLO)
        assert (reply.model, reply.choices[0].message.content) == (name, alone)
    assert server.anthropic.messages.create(model="b", messages=user("Hi"), max_tokens=2).model == "b"
    assert (
        server.post(CHAT, model="b", messages=user("Hi"), ignore_eos=True)["usage"]["completion_tokens"] == 3
    )
    assert server.openai.embeddings.create(model="", input="a").model == "encoder"

    with pytest.raises(openai.BadRequestError, match=r"encoder makes embeddings.*first or b.*/v1/embeddings"):
        server.openai.chat.completions.create(model="encoder", **HELLO)
    with pytest.raises(openai.NotFoundError, match="not served here"):
        server.openai.chat.completions.create(model="org/a", **HELLO)
    metrics = server.http.get("/metrics").text
    assert 'vllm:generation_tokens_total{model_name="first"} 8.0' in metrics
    assert 'vllm:time_to_first_token_seconds_count{model_name="b"} 2.0' in metrics
    report = server.http.get("/plan").json()
    assert report["placements"][0]["total_bytes"] == sum(m["own_bytes"] for m in report["models"]) + 342 * MIB


def test_a_reranker_that_could_generate_scores_beside_others_and_is_preferred(several, cache):
    reranker, pair = listed(cache, "Qwen3-Reranker"), {"query": "red", "documents": ["blue"]}
    server = several(listed(cache, "encoder"), reranker)
    assert server.post("/rerank", **pair)["model"] == "Qwen3-Reranker"
    message = server.post("/v1/embeddings", 404, model="ada", input="a")["error"]["message"]
    assert message.endswith("Ask for encoder.")


def test_only_an_unasked_reranker_with_company_is_made_to_score(cache, tmp_path):
    def task(*models, **options):
        return open_members(models, options)[0].model.task

    reranker, other = listed(cache, "Qwen3-Reranker"), listed(cache, "a")
    plain = Listed(str(shutil.copytree(reranker.model, tmp_path / "reranking" / "Qwen3")))
    assert task(reranker, other) == "score"
    assert task(reranker) == task(reranker, other, task="generate") == task(plain, other) == "generate"


def test_a_model_that_is_loaded_on_demand_is_never_the_default(several):
    server, pair = several(on_demand=True), {"query": "red", "documents": ["blue"]}
    assert 0 < server.post("/rerank", model="org/Qwen3-Reranker", **pair)["results"][0]["relevance_score"] < 1
    assert "names no model" in server.post("/rerank", 400, **pair)["error"]["message"]


def test_models_that_do_not_fit_together_are_refused(several, cache):
    with refused("does_not_fit", "Together the models need"):
        several(listed(cache, "a"), listed(cache, "b"), memory_limit=ROOM_FOR_ONE)
    with refused("bad_setting", "Two models are called X"):
        several(listed(cache, "a", "x"), listed(cache, "b", "X"))


def test_on_demand_models_swap_under_concurrent_requests(several):
    server = several(on_demand=True, memory_limit=ROOM_FOR_ONE)
    assert server.http.get("/health").status_code == 200 and loaded(server) == []
    names = ["org/a", "ORG/B"] * 6
    with ThreadPoolExecutor(3) as clients:
        replies = list(clients.map(lambda name: server.post(CHAT, model=name, **HELLO), names))
    assert [reply["model"] for reply in replies] == [name.lower() for name in names]
    assert all(reply["choices"] == replies[0]["choices"] for reply in replies) and len(loaded(server)) == 1


def test_other_programs_models_load_on_demand_under_their_own_names(several, tmp_path, monkeypatch):
    store, studio = tmp_path / ".ollama/models", tmp_path / "studio"
    monkeypatch.setenv("OLLAMA_MODELS", str(store))
    monkeypatch.setenv("SNUGLLM_LM_STUDIO_MODELS", str(studio))
    tiny_llama(folder := tmp_path / "llama")
    weights = write_gguf(studio / "pub/Small-GGUF/Small-Q8_0.gguf", folder, "Q8_0").read_bytes()
    for manifest in ("first/latest", "sized/1b", "sized/3b"):
        pull(tmp_path, f"{OLLAMA_LIBRARY}/{manifest}", model=weights)
    server, body = several(Listed("first:latest"), on_demand=True), {"prompt": "a", "max_tokens": 1}
    for asked, name in (
        ("first", "first:latest"),
        ("sized:3B", "sized:3b"),
        ("pub/Small-GGUF", "pub/Small-GGUF:Q8_0"),
        ("small", "pub/Small-GGUF:Q8_0"),
    ):
        assert server.post(COMPLETIONS, model=asked, **body)["model"] == name
    assert len(server.multiplexer.loaded) == 3
    assert (
        "Ask for sized:1b or sized:3b."
        in server.post(COMPLETIONS, 404, model="sized", **body)["error"]["message"]
    )


def test_a_bad_request_for_another_model_evicts_nothing(several, cache):
    server = several(on_demand=True, memory_limit=ROOM_FOR_ONE, max_model_len=1 << 20)
    server.post(CHAT, model="org/a", **HELLO)
    first, folder = server.multiplexer.loaded[0].service, listed(cache, "b").model
    for name, status, code in (
        ("org/huge", 400, "does_not_fit"),
        ("org/encoder", 400, "wrong_task"),
        ("org/absent", 404, "model_not_found"),
        (folder, 404, "model_not_found"),
        ("org/../org/b", 404, "model_not_found"),
    ):
        assert server.post(CHAT, status, model=name, **HELLO)["error"]["code"] == code
    server.post(CHAT, 400, model="org/b", messages=3)
    assert [entry.service for entry in server.multiplexer.loaded] == [first]


def test_a_failed_load_leaves_the_others_serving(several):
    server = several(on_demand=True)
    server.post(CHAT, model="org/a", **HELLO)
    assert "tokenizer" in server.post(CHAT, 400, model="org/damaged", **HELLO)["error"]["message"]
    assert loaded(server) == ["org/a"] and server.http.get("/health").status_code == 200


def test_a_reply_is_never_cut_short_by_an_eviction(several, monkeypatch):
    server, going, run = (
        several(on_demand=True, memory_limit=ROOM_FOR_ONE),
        threading.Event(),
        NativeRunner.run,
    )
    server.post(CHAT, model="org/a", **HELLO)
    [first] = server.multiplexer.loaded
    monkeypatch.setattr(NativeRunner, "run", lambda *given: going.wait(30) and run(*given))
    with ThreadPoolExecutor(2) as clients:
        slow = clients.submit(server.post, COMPLETIONS, model="org/a", prompt="a", ignore_eos=True)
        wait_until(lambda: first.service.loop.stats.running)
        other = clients.submit(server.post, CHAT, model="org/b", **HELLO)
        wait_until(lambda: first.draining)
        going.set()
        assert slow.result()["usage"]["completion_tokens"] == 16 and other.result()["model"] == "org/b"


def test_an_idle_model_leaves_nothing_behind_and_comes_back(several, cache):
    server = several(listed(cache, "a"), idle_seconds=0.3)
    schema = {"type": "json_schema", "json_schema": {"schema": {"type": "boolean"}}}
    reply = server.post(CHAT, **HELLO, response_format=schema)
    service = server.multiplexer.loaded[0].service
    parts = [
        weakref.ref(each)
        for each in (service, service.loop.runner, service.prompts.tokenizer, service.outputs)
    ]
    del service
    wait_until(lambda: not any(part() for part in parts))
    assert loaded(server) == [] and server.http.get("/health").status_code == 200
    assert server.post(CHAT, **HELLO, response_format=schema)["choices"] == reply["choices"]


def test_models_on_one_device_never_step_at_once(several, cache, monkeypatch):
    server, run, stepping, order = several(listed(cache, "a"), listed(cache, "b")), NativeRunner.run, [], []

    def step(runner, *given):
        stepping.append(runner)
        threading.Event().wait(0.002)
        order.append((runner, len(stepping)))
        try:
            return run(runner, *given)
        finally:
            stepping.remove(runner)

    monkeypatch.setattr(NativeRunner, "run", step)
    body = {"prompt": "a", "max_tokens": 100, "ignore_eos": True, "seed": 1}
    with ThreadPoolExecutor(2) as clients:
        list(clients.map(lambda name: server.post(COMPLETIONS, model=name, **body), "ab"))
    assert {count for _, count in order} == {1}
    assert sum(one[0] is not other[0] for one, other in pairwise(order)) > 20


def test_the_log_has_a_line_a_request_and_none_of_its_text(scripted, caplog):
    server = scripted(api_keys="key")
    caplog.set_level(logging.INFO, "snugllm.requests")

    def line(route=CHAT, key="key", **body):
        caplog.clear()
        server.http.post(route, json=body, headers={"x-api-key": key})
        wait_until(lambda: caplog.messages)
        [message] = caplog.messages
        assert "secret" not in message and message.isprintable()
        return message

    usage = server.openai.chat.completions.create(model="m", messages=user("secret " * 9)).usage
    wait_until(lambda: caplog.messages)
    facts = dict(word.split("=") for word in line(messages=user("secret " * 9), stream=True).split()[3:])
    assert (facts["model"], int(facts["prompt_tokens"])) == ("m", usage.prompt_tokens)
    assert int(facts["output_tokens"]) == usage.completion_tokens and int(facts["cached_tokens"]) >= 64
    assert float(facts["tokens/s"]) > 0 and float(facts["ttft"][:-1]) <= float(facts["time"][:-1])
    assert "400" in line(messages="secret") and "messages" in line(messages=[{"role": "secret"}])
    assert "logit_bias" in line(messages=user("a"), logit_bias={"secret": 1})
    assert "context_length_exceeded" in line(messages=user("secret " * 2000))
    assert r"\x1b[2J\n" in line(model="\x1b[2J\n", messages=user("a"))
    assert r"/\x1b[2J 404" in line("/%1B[2J") and "401" in line(key="secret")
