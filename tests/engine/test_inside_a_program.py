"""snugllm inside someone else's program."""

import copy
import json
import pickle
import subprocess
import sys
from contextlib import asynccontextmanager
from dataclasses import asdict

import openai
import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

from snugllm import Engine, Error, Plan, Sampling, Settings, create_app, plan
from snugllm.engine import errors
from support import LLAMA_8B, MIB, REAL_MODEL, TEMPLATE, edit_json


def test_an_engine_made_in_a_lifespan_is_mounted_beside_the_hosts_routes(tiny):
    @asynccontextmanager
    async def lifespan(host):
        async with await Engine.aopen(Settings(tiny)) as engine:
            host.mount("/llm", create_app(engine, served_model_names="m", api_key=["old", "new"]))
            yield

    host = FastAPI(lifespan=lifespan)
    host.get("/own")(lambda: "ours")
    with TestClient(host, base_url="http://localhost") as http:
        client = openai.OpenAI(base_url="http://localhost/llm/v1", api_key="new", http_client=http)
        asked = {
            "model": "m",
            "messages": [{"role": "user", "content": "Hi"}],
            "max_tokens": 5,
            "temperature": 0,
        }
        chunks = client.chat.completions.create(stream=True, **asked)
        streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        assert streamed == client.chat.completions.create(**asked).choices[0].message.content != ""
        statuses = [http.get(path).status_code for path in ("/own", "/llm/health", "/llm/v1/models")]
        assert statuses == [200, 200, 401] and http.get("/nothing").json() == {"detail": "Not Found"}
    assert http.get("/llm/health").status_code == 503


def test_reasoning_is_kept_out_of_the_text(tiny):
    thinks = TEMPLATE.replace("assistant\n", "assistant\n<think>")
    greedy, asked = Sampling(temperature=0, max_tokens=12), [{"role": "user", "content": "Hi"}]
    replies = []
    for parser in ("qwen3", "none"):
        with Engine(Settings(tiny, chat_template=thinks, reasoning_parser=parser)) as engine:
            deltas = list(engine.chat(asked, greedy))
        replies.append(["".join(getattr(d, part) for d in deltas).strip() for part in ("reasoning", "text")])
    assert replies[0] == replies[1][::-1] and replies[0][0] and not replies[0][1]


CHILD = """
import json, logging, multiprocessing, signal, sys, threading
import psutil

def state():
    loggers = [logging.root, logging.getLogger("snugllm"), logging.getLogger("uvicorn")]
    return (
        [signal.getsignal(number) for number in signal.valid_signals()],
        signal.set_wakeup_fd(-1),
        [(logger.level, logger.propagate, [*logger.handlers]) for logger in loggers],
    )

def work(name, results):
    before, resident = state(), lambda: psutil.Process().memory_info().rss
    from snugllm import Engine, Sampling, Settings, create_app

    sizes = []
    for _ in range(2):
        with Engine(Settings(name, max_model_len=256)) as engine:
            app = create_app(engine)
            asked = [{"role": "user", "content": "What is the capital of France?"}]
            text = "".join(delta.text for delta in engine.chat(asked, Sampling(temperature=0, max_tokens=8)))
            untouched, loaded = state() == before, resident()
        sizes.append((loaded, resident()))  # though the engine and its app are still referred to
    threads = [thread.name for thread in threading.enumerate() if thread.name.startswith("snugllm")]
    results.send((text, untouched, sizes, threads, engine.plan))

if __name__ == "__main__":
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    child = context.Process(target=work, args=(sys.argv[1], theirs), daemon=True)
    child.start()
    theirs.close()
    *facts, plan = ours.recv()
    child.join()
    print(json.dumps([*facts, plan.weights_bytes, child.exitcode]))
"""


def test_a_spawned_daemonic_child_runs_it_untouched_and_gets_its_memory_back(real_engine, tmp_path):
    (tmp_path / "host.py").write_text(CHILD)
    output = subprocess.check_output([sys.executable, tmp_path / "host.py", REAL_MODEL], timeout=300)
    text, untouched, sizes, threads, weights_bytes, exit_code = json.loads(output)
    assert (text, untouched, threads, exit_code) == ("The capital of France is Paris.", True, [], 0)
    assert all(loaded - closed >= weights_bytes for loaded, closed in sizes)
    assert sizes[1][1] - sizes[0][1] < 64 * MIB


def copies(value):
    return [pickle.loads(pickle.dumps(value)), copy.deepcopy(value), type(value).from_json(value.to_json())]


def test_settings_survive_pickle_deepcopy_and_json():
    settings = Settings("m", gpu_memory_utilization=1, max_model_len="auto", hf_overrides={"a": [{"b": 1.5}]})
    assert copies(settings) == [settings] * 3 and len({settings, *copies(settings)}) == 1
    assert json.loads(settings.to_json()) == asdict(settings)
    assert Settings.from_json('{"model": "m", "memory_limit": "1g"}') == Settings("m", memory_limit=1 << 30)
    assert copies(Settings("./caf\udce9/")) == [Settings("./caf\udce9/")] * 3  # a path that is not UTF-8


AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"quantization_config": AWQ},
        {"model_type": "mixtral", "num_local_experts": 2, "sliding_window": 64},
    ],
    ids=["plain", "quantised", "experts"],
)
def test_a_plan_survives_pickle_deepcopy_and_json(tmp_path, machine, changes):
    machine()
    edit_json(tmp_path / "config.json", **LLAMA_8B | {"num_hidden_layers": 1, "vocab_size": 1000} | changes)
    planned = plan(Settings(tmp_path))
    assert copies(planned) == [planned] * 3 and len({planned, *copies(planned)}) == 1
    assert (
        json.loads(planned.to_json())["total_bytes"] == copies(planned)[2].total_bytes == planned.total_bytes
    )


@pytest.mark.parametrize(
    ("kind", "text", "words"),
    [
        (Settings, '{"model": "m", "sed": 1}', "no field 'sed'"),
        (Settings, '{"model": "m", "threads": "two"}', "threads: 'two'"),
        (Settings, '{"model": "m", "threads": 0}', "--threads is 0"),
        (Settings, "[" * 99_999, "not the JSON of Settings"),
        (Plan, '{"model": "m"}', "missing"),
        (Plan, b"\xff", "not the JSON of Plan"),
    ],
    ids=range(6),
)
def test_other_json_is_refused(kind, text, words):
    with pytest.raises(Error, match=words) as refusal:
        kind.from_json(text)
    assert refusal.value.code == "bad_setting"


def test_every_error_survives_pickle():
    kinds = [kind for kind in vars(errors).values() if isinstance(kind, type) and issubclass(kind, Error)]
    for error in (*(kind("Cause.", "Fix.") for kind in kinds), errors.BadRequest("Cause.", "Fix.", "top_p")):
        twin = pickle.loads(pickle.dumps(error))
        assert (type(twin), vars(twin), str(twin)) == (type(error), vars(error), "Cause. Fix.")
