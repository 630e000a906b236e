"""The Python API, the Ray Serve application, and what a plug-in imports."""

import asyncio
import copy
import inspect
import json
import logging
import pickle
from importlib import import_module

import httpx2 as httpx
import pytest
from release.parrot import ANSWER, POISON, THOUGHT
from release.surface import HERE, assert_shape, doctor

import snugllm
from snugllm import Delta, Engine, Error, Plan, Sampling, Settings, create_app, plan

HELLO = [{"role": "user", "content": "Hello"}]
# As the release's `to_json` wrote them: with only a model, and with every field set.
UNSET, ALL_SET = (HERE / "written" / "settings.jsonl").read_text("utf-8").splitlines()
SAMPLING = {
    "max_tokens": 4,
    "temperature": 0.5,
    "top_k": 5,
    "top_p": 0.9,
    "min_p": 0.1,
    "seed": 7,
    "logprobs": 2,
    "repetition_penalty": 1.1,
    "presence_penalty": 0.1,
    "frequency_penalty": 0.1,
    "ignore_eos": True,
    "logit_bias": {5: -1.0},
    "stop": ("never",),
}
PLAN = """
    model device threads weights_bytes kv_cache_bytes activation_bytes runtime_bytes total_bytes
    kv_bytes_per_token kv_cache_tokens sequence_bytes max_model_len max_num_seqs max_num_batched_tokens dtype
    kv_cache_dtype quantization backend runtime_measured estimated
"""
APP_DEFAULTS = {
    "served_model_names": (),
    "api_key": None,
    "allowed_hosts": (),
    "allowed_origins": (),
    "max_queue": 1024,
    "keep_alive": 10,
}
SPELLINGS = {
    "dtype": "auto bfloat16 bf16 float16 fp16 half float32 fp32 float torch.float16",
    "kv_cache_dtype": "auto bfloat16 float16 float32 fp8 fp8_e4m3 float8",
    "quantization": "none int8 int4 awq awq_marlin gptq gptq_marlin fp8 modelopt compressed-tensors",
    "device": "auto cpu cuda gpu cuda:1",
    "backend": "auto cpu cuda reference",
    "tokenizer_mode": "auto hf mistral",
    "config_format": "auto hf mistral",
    "load_format": "auto hf mistral safetensors",
}
PLUG_IN_CLASSES = {
    "layouts": "Coding Layout Memory ReferenceLayout Work",
    "interface": """Array Backend Batch Draws Exchange Heads Matrix Norm Picks Resources Routes Routing Rule
        Unavailable""",
    "reference": "ReferenceBackend",
}
OPERATIONS = """
    allocate view exchange free_bytes copy store store_codes record capture replay close embed add_norm linear
    linear_by_head route linear_by_expert combine rotate_and_cache attend gate modulate add cap convolve recur
    select sample
"""
PLUG_IN = """
from snugllm.kernels.layouts import Memory, ReferenceLayout
from snugllm.kernels.reference import ReferenceBackend

class Beads(ReferenceLayout):
    backend_class = "released_plug_in:BeadsBackend"
    devices = ("beads",)
    dtypes = ("float32",)

    def find_device(self, kind, index):
        return Memory("Bead Frame", total_bytes=4 << 30, free_bytes=3 << 30)

class BeadsBackend(ReferenceBackend):
    pass
"""


def settings_for(parrot):
    return Settings(parrot, backend="reference", max_model_len=256)


@pytest.fixture
def engine(parrot):
    with Engine(settings_for(parrot)) as engine:
        yield engine


def raised(action):
    with pytest.raises(Error) as caught:
        action()
    return caught.value


def test_the_names():
    names = {"Delta", "Engine", "Error", "Plan", "Sampling", "Settings", "create_app", "plan"}
    assert names <= set(snugllm.__all__) and all(getattr(snugllm, name).__name__ == name for name in names)


@pytest.mark.parametrize(
    ("function", "positional", "keywords"),
    [
        (Settings, "model", {key: value for key, value in json.loads(UNSET).items() if key != "model"}),
        (Sampling, "", dict.fromkeys(SAMPLING) | {"stop": (), "ignore_eos": False}),
        (create_app, "engine", APP_DEFAULTS),
        *((function, "settings", {}) for function in (plan, Engine, Engine.aopen)),
        *((function, "self messages sampling", {}) for function in (Engine.chat, Engine.achat)),
        *((function, "self prompt sampling", {}) for function in (Engine.complete, Engine.acomplete)),
        *((function, "text", {}) for function in (Settings.from_json, Plan.from_json)),
    ],
    ids=lambda value: getattr(value, "__qualname__", ""),
)
def test_the_signatures(function, positional, keywords):
    signature, names = inspect.signature(function), positional.split()
    assert list(signature.bind(*names, **keywords).arguments)[: len(names)] == names
    signature.bind(**dict.fromkeys(names))
    assert {name: signature.parameters[name].default for name in keywords} == keywords


@pytest.mark.parametrize("text", [UNSET, ALL_SET], ids=["unset", "all set"])
def test_the_releases_settings_load(text):
    settings, values = Settings.from_json(text), json.loads(text)
    assert {name: getattr(settings, name) for name in values} == values and settings == Settings(**values)
    assert json.loads(settings.to_json()).items() >= values.items()
    assert settings == pickle.loads(pickle.dumps(settings)) == copy.deepcopy(settings)
    assert Settings.from_json('{"model": "a/b"}') == Settings("a/b")
    with pytest.raises(AttributeError):
        settings.seed = 1


def test_settings_take_the_command_lines_spellings():
    for name, spellings in SPELLINGS.items():
        for spelling in spellings.split():
            Settings("a/b", **{name: spelling})
    sizes = [Settings("a/b", memory_limit=size).memory_limit for size in ("6GiB", "6g", "6GB", "512MiB")]
    lengths = [Settings("a/b", max_model_len=length).max_model_len for length in ("8k", "8K", "auto", -1)]
    assert (sizes, lengths) == ([6 << 30, 6 << 30, 6 * 10**9, 512 << 20], [8000, 8192, "auto", "auto"])
    assert Settings("a/b", hf_overrides='{"a": 1}').hf_overrides == {"a": 1}
    assert Settings("a/b", gpu_memory_utilization=0.5).gpu_memory_utilization == 0.5


def test_a_plan_has_its_attributes_and_survives_copying(parrot):
    made = plan(Settings(parrot))
    values = {name: getattr(made, name) for name in PLAN.split()}
    assert isinstance(made, Plan) and json.loads(made.to_json()).items() >= values.items()
    assert made == Plan.from_json(made.to_json()) == pickle.loads(pickle.dumps(made)) == copy.deepcopy(made)
    assert_shape("plan-attributes", values)


def test_replies(engine):
    sampling = Sampling(**SAMPLING)
    assert {name: getattr(sampling, name) for name in SAMPLING} == SAMPLING
    deltas = list(engine.chat(HELLO, sampling))
    assert all(isinstance(delta, Delta) for delta in deltas) and isinstance(engine.plan, Plan)
    assert "".join(delta.text for delta in deltas) == ANSWER
    assert "".join(delta.reasoning for delta in deltas) == THOUGHT
    steps = [step for d in deltas for step in zip(d.token_ids, d.logprobs, d.top_logprobs, strict=True)]
    assert len(steps) == 4 and all(top[token] == logprob for token, logprob, top in steps)
    assert [delta.finish_reason for delta in deltas] == [None] * (len(deltas) - 1) + ["length"]
    *_, again = engine.chat(HELLO)
    assert again.finish_reason == "stop" and 0 < again.cached_tokens < again.prompt_tokens
    assert [next(engine.complete(prompt)).prompt_tokens for prompt in ("abc", [5, 6])] == [3, 2]


def test_the_async_twins(parrot):
    async def run():
        async with await Engine.aopen(settings_for(parrot)) as engine:
            for reply in (engine.achat(HELLO), engine.acomplete("abc")):
                assert ANSWER in "".join([delta.text async for delta in reply])
            await engine.aclose()

    asyncio.run(run())


def test_errors_have_codes_and_survive_copying(engine, parrot):
    errors = {
        "bad_setting": raised(lambda: Settings("a/b", dtype="nonsense")),
        "model_not_found": raised(lambda: plan(Settings("./nowhere"))),
        "does_not_fit": raised(lambda: plan(Settings(parrot, memory_limit="2MiB"))),
        "invalid_value": raised(lambda: Sampling(temperature=-1)),
        "context_length_exceeded": raised(lambda: engine.complete([5] * 256)),
        "engine_failure": raised(lambda: list(engine.complete(POISON))),
    }
    engine.close()
    errors["not_ready"] = raised(lambda: list(engine.chat(HELLO)))
    for code, error in errors.items():
        for each in (error, pickle.loads(pickle.dumps(error)), copy.deepcopy(error)):
            assert (each.code, each.message, each.fix) == (code, error.message, error.fix)
        assert error.message in str(error)


def test_notices_go_to_the_logger(parrot, caplog):
    caplog.set_level(logging.INFO, "snugllm")
    plan(Settings(parrot, enforce_eager=True, hf_overrides={"nonsense": 1}))
    assert {("snugllm", logging.INFO), ("snugllm", logging.WARNING)} <= {r[:2] for r in caplog.record_tuples}


def test_the_app_takes_its_keywords_and_says_when_its_engine_has_stopped(engine):
    keywords = {"served_model_names": "m", "api_key": ["sesame"], "max_queue": 1, "keep_alive": 0}
    app = create_app(engine, allowed_hosts="llm.example", allowed_origins="https://page.example", **keywords)

    async def get(route, **headers):
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
            return await client.get(f"http://llm.example{route}", headers=headers)

    admitted = asyncio.run(get("/v1/models/m", authorization="Bearer sesame", origin="https://page.example"))
    assert (admitted.status_code, asyncio.run(get("/v1/models/m")).status_code) == (200, 401)
    engine.close()
    stopped = asyncio.run(get("/health"))
    assert (stopped.status_code, stopped.json()["error"]["code"]) == (503, "not_ready")


def test_ray_serve_builds_a_deployment_of_the_same_name():
    serve = pytest.importorskip("ray.serve")
    build = import_module("snugllm.ray_serve").build
    application = build(args=json.loads(ALL_SET) | APP_DEFAULTS | {"device": "cpu"})
    assert isinstance(application, serve.Application) and application._bound_deployment.name == "snugllm"


@pytest.mark.parametrize("module", PLUG_IN_CLASSES)
def test_the_classes_that_a_plug_in_imports(module):
    imported = import_module(f"snugllm.kernels.{module}")
    assert [name for name in PLUG_IN_CLASSES[module].split() if not hasattr(imported, name)] == []


def test_the_operations_that_a_plug_in_replaces():
    assert not set(OPERATIONS.split()) - set(dir(import_module("snugllm.kernels.interface").Backend))


def test_the_names_that_plug_ins_were_told_of():
    layouts, interface = (import_module(f"snugllm.kernels.{name}") for name in ("layouts", "interface"))
    stated = """
        backend_class devices dtypes formats fp8_cache find_device activation_dtype matrix_parts scratch_bytes
        logit_rows transient_bytes needs_torch captures speculates row_cost trial_module
    """
    assert issubclass(layouts.ReferenceLayout, layouts.Layout)
    assert issubclass(interface.Unavailable, Exception)
    assert issubclass(import_module("snugllm.kernels.reference").ReferenceBackend, interface.Backend)
    assert not set(stated.split()) - set(dir(layouts.ReferenceLayout))
    assert "masks" in inspect.signature(interface.Draws).parameters


def test_a_plug_in_is_found_by_its_entry_point_and_runs(parrot, tmp_path, monkeypatch):
    (metadata := tmp_path / "site" / "beads-1.dist-info").mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: beads\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[snugllm.backends]\nbeads = released_plug_in:Beads\n")
    (metadata.parent / "released_plug_in.py").write_text(PLUG_IN)
    monkeypatch.syspath_prepend(metadata.parent)
    report = doctor(parrot, "--device", "beads", code=0)
    assert (report["device"]["name"], report["plan"]["backend"]) == ("Bead Frame", "beads")
    with Engine(Settings(parrot, backend="beads", max_model_len=256)) as engine:
        assert ANSWER in "".join(delta.text for delta in engine.chat(HELLO))
