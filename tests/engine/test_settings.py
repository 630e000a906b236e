import copy
import pickle
from pathlib import Path

import pytest

from snugllm import Error, Sampling, Settings
from snugllm.engine.settings import gpu_count, gpu_indices
from support import GIB


@pytest.mark.parametrize(
    ("name", "typed", "value"),
    [
        *(("memory_limit", typed, 6 * GIB) for typed in ("6GiB", "6g", "6 gib", "6144MiB", str(6 * GIB))),
        ("memory_limit", "6GB", 6 * 10**9),
        ("memory_limit", "1.5 GiB", 3 * GIB // 2),
        *(("max_model_len", typed, 8192) for typed in ("8192", "8K", "8,192", " 8192 ")),
        ("max_model_len", "8k", 8000),
        ("max_model_len", "25.6k", 25_600),
        *(("max_model_len", typed, "auto") for typed in ("auto", "AUTO", "-1", -1)),
        ("dtype", "Half", "float16"),
        ("device", "CPU", "cpu"),
        *(
            ("device", typed, "cuda:1,cuda:0")
            for typed in ("cuda:1,0", " cuda:1, cuda:0", "cuda:1 cuda:0", "CUDA1,CUDA0", ["cuda:1", "cuda:0"])
        ),
        ("cpu_offload_gb", 0, 0.0),
        ("revision", " refs/pr/12 ", "refs/pr/12"),
        *(
            ("hf_overrides", typed, {"a": [1, {"b": None}]})
            for typed in ('{"a": [1, {"b": null}]}', {"a": (1, {"b": None})})
        ),
        ("hf_overrides", "{}", None),
        ("chat_template", Path("my chat.jinja"), "my chat.jinja"),
        ("tool_call_parser", "Hermes", "hermes"),
        ("reasoning_parser", "", "auto"),
        ("seed", 0, 0),
    ],
)
def test_spellings(name, typed, value):
    settings = Settings("m", **{name: typed})
    assert getattr(settings, name) == value
    assert pickle.loads(pickle.dumps(settings)) == copy.deepcopy(settings) == settings


@pytest.mark.parametrize(
    ("options", "count", "indices"),
    [
        ({"device": "cuda"}, None, ()),
        ({"device": "cuda:3"}, 1, (3,)),
        ({"device": "cuda:3,1", "tensor_parallel_size": 2}, 2, (3, 1)),
        ({"tensor_parallel_size": 2, "pipeline_parallel_size": 3}, 6, ()),
    ],
)
def test_the_gpus_that_were_asked_for(options, count, indices):
    settings = Settings("m", **options)
    assert (gpu_count(settings), gpu_indices(settings)) == (count, indices)


@pytest.mark.parametrize(
    "options",
    [
        *({"memory_limit": value} for value in ("lots", "6", "-1g", "nan", 1.5)),
        *({"max_model_len": value} for value in ("8x", "0", 1.5, True, "1.5", "9" * 5000)),
        *({"gpu_memory_utilization": value} for value in (0, 90, float("nan"), "0.9")),
        {"gpu_memory_utilization": 0.5, "memory_limit": "1g"},
        {"max_num_seqs": 9, "max_num_batched_tokens": 8},
        {"dtype": "int3"},
        {"threads": 0},
        {"backend": "vulkan"},
        *({"device": value} for value in ("cuda:x", "cpu:1", "cuda:-1", None)),
        *({"device": value} for value in ("cuda:0,0", "cuda:0,cpu", "xpu:0,xpu:1", "0,1", "cuda,cuda", [])),
        {"device": "cuda:0,1", "tensor_parallel_size": 2, "pipeline_parallel_size": 2},
        {"device": "cuda:0,1", "tensor_parallel_size": 1},
        {"device": "cuda:0", "pipeline_parallel_size": 2},
        {"device": "cpu", "tensor_parallel_size": 2},
        {"tensor_parallel_size": 0},
        *({"cpu_offload_gb": value} for value in (-1, float("nan"), float("inf"), "4", True)),
        {"cpu_offload_gb": 4, "offload": False},
        {"cpu_offload_gb": 0, "offload": True},
        {"offload": "yes"},
        {"enforce_eager": "yes"},
        {"enable_prefix_caching": None},
        {"speculation": "yes"},
        *({"revision": value} for value in ("", "../../x", "/etc", "a b", "a\0", "\ud800", 7)),
        *(
            {"hf_overrides": value}
            for value in ("{'a': 1}", "[1]", '{"a": NaN}', "[" * 99_999, {1: 2}, {"a": len}, len)
        ),
        {"hf_overrides": {"a": [[[0] * 99] * 99] * 99}},
        *({"chat_template": value} for value in (" ", 5)),
        {"tool_call_parser": 1},
        *({"seed": value} for value in (-1, 1 << 64, True, "1")),
    ],
)
def test_a_bad_setting_says_how_to_put_it_right(options):
    with pytest.raises(Error) as caught:
        Settings("m", **options)
    assert caught.value.fix and str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": float("nan")},
        {"top_p": 1.1},
        {"max_tokens": 0},
        {"seed": 1.5},
        {"stop": [1]},
        {"logit_bias": {"1": 1}},
    ],
)
def test_a_bad_sampling_value_is_named(options):
    with pytest.raises(Error, match=next(iter(options))):
        Sampling(**options)


@pytest.mark.parametrize(
    "text", ['{"model": "m", "trust_remote_code": "yes"}', '{"model": "m", "threads": true}', "[]"]
)
def test_json_of_the_wrong_type_is_refused_and_not_converted(text):
    with pytest.raises(Error, match="wrong type|not an object") as refusal:
        Settings.from_json(text)
    assert refusal.value.code == "bad_setting"
