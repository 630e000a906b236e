"""The figures to compare with are those that vLLM printed in public reports."""

import shlex
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from snugllm import Settings
from snugllm.engine.diagnosis.vllm.estimate import estimate_vllm
from snugllm.engine.hardware.device import Device
from snugllm.engine.models.model import open_model
from support import GIB, LLAMA_8B, edit_json, refused


def shape(model_type, width, inner, layers, heads, kv_heads, vocabulary, **more):
    keys = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    sizes = dict(zip(keys, (width, inner, layers, heads), strict=True))
    sizes |= {"num_key_value_heads": kv_heads, "vocab_size": vocabulary}
    return LLAMA_8B | sizes | {"model_type": model_type} | more


AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}
SIGLIP = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27}
DELTA = {"linear_num_key_heads": 16, "linear_num_value_heads": 48, "full_attention_interval": 4}
CONFIGS = {
    "llama": LLAMA_8B,
    "qwen-7b": shape("qwen2", 3584, 18_944, 28, 28, 4, 152_064),
    "qwen-32b": shape("qwen2", 5120, 27_648, 64, 40, 8, 152_064, quantization_config=AWQ),
    "gemma": {
        "model_type": "gemma3",
        "text_config": shape(
            "gemma3_text", 5376, 21_504, 62, 32, 16, 262_208, head_dim=128, sliding_window=1024
        ),
        "vision_config": SIGLIP,
    },
    "hybrid": shape("qwen3_5_text", 5120, 17_408, 64, 24, 4, 248_320, head_dim=256, **DELTA),
    "mistral": LLAMA_8B | {"model_type": "mistral", "sliding_window": None},
    "custom": LLAMA_8B
    | {"model_type": "homemade", "auto_map": {"AutoConfig": "a.B", "AutoModelForCausalLM": "a.C"}},
    "known": LLAMA_8B | {"auto_map": {"AutoConfig": "a.B"}},
}


@cache
def model(name, *files):
    with tempfile.TemporaryDirectory() as folder:
        edit_json(Path(folder) / "config.json", **CONFIGS[name])
        for file in files:
            edit_json(Path(folder) / file)
        opened = open_model(Settings(folder))
        opened.checkpoint.source.files  # noqa: B018, listed while the folder is there
    return replace(opened, checkpoint=replace(opened.checkpoint, name="my model"))


def gpu(gib, capability=(8, 9), held_gib=0):
    total, free = int(gib * GIB), int((gib - held_gib) * GIB)
    return Device("cuda", "GPU", total, free, free, "cuda:0", 1, capability=capability)


def estimate(name, device, gpus=1, files=(), **options):
    return estimate_vllm(model(name, *files), Settings("my model", **options), device, gpus)


def codes(notices):
    return [notice.code for notice in notices]


@pytest.mark.parametrize(
    ("name", "gib", "context", "sequences", "step", "weights_gib", "cache_gib", "started"),
    [
        ("llama", 23.58, 20_000, None, None, 14.99, 3.81, True),
        ("llama", 23.58, 29_000, None, None, 14.99, 2.89, False),
        ("qwen-7b", 23.99, 4096, None, None, 14.29, 5.54, True),
        ("qwen-32b", 23.99, 4096, 64, 2048, 18.14, 1.46, True),
        ("qwen-32b", 23.99, 4096, None, 8192, 18.14, 0.77, False),
    ],
)
def test_reported_starts(name, gib, context, sequences, step, weights_gib, cache_gib, started):
    found = estimate(
        name, gpu(gib), max_model_len=context, max_num_seqs=sequences, max_num_batched_tokens=step
    )
    assert found.safe == started
    assert weights_gib <= found.asked.weights_bytes / GIB < weights_gib * 1.02
    assert cache_gib - 1.5 < found.asked.kv_cache_bytes / GIB <= cache_gib
    assert found.recommended.run.max_model_len == context


def test_the_tower_and_padded_windows_are_counted():
    found = estimate("gemma", gpu(179), max_model_len=4096, max_num_batched_tokens=8192)
    assert found.asked.weights_bytes / GIB == pytest.approx(51.79, rel=0.01)
    assert found.asked.sequence_bytes / 4096 == pytest.approx(109.86 * GIB / 205_696, rel=0.01)
    assert "vision_tower" in codes(found.notices)
    long = estimate("gemma", gpu(179), max_model_len=131_072, max_num_batched_tokens=2048).asked
    assert long.sequence_bytes == 8192 * (10 * 131_072 + 60 * (1024 + 2048 + 16))


def test_recurrent_state_limits_the_sequences():
    found = estimate("hybrid", gpu(79.2), max_model_len=2048)
    assert (found.asked.max_num_seqs, codes(found.asked.risks)) == (1024, ["too_many_sequences"])
    assert "--max-num-seqs 64" in found.recommended.command


@pytest.mark.parametrize(
    ("name", "device", "options", "risk", "words"),
    [
        ("llama", gpu(40, held_gib=10), {}, "gpu_memory_in_use", "--gpu-memory-utilization 0.72"),
        ("llama", gpu(24), {"gpu_memory_utilization": 0.97}, "graph_out_of_memory", "utilization 0.95"),
        ("llama", gpu(24), {"gpu_memory_utilization": 0.5}, "no_kv_cache_memory", "--max-model-len 4096"),
        ("llama", gpu(80), {"max_model_len": 200_000}, "context_above_limit", "--max-model-len 131072"),
        ("llama", gpu(32, (7, 0)), {"dtype": "bfloat16"}, "bfloat16_unsupported", "--dtype half"),
        ("gemma", gpu(200, (7, 5)), {"dtype": "half"}, "float16_overflows", "--dtype float32"),
    ],
)
def test_each_risk_is_named_and_put_right(name, device, options, risk, words):
    found = estimate(name, device, **{"max_model_len": 4096} | options)
    assert codes(found.asked.risks) == [risk]
    assert words in found.recommended.command


def test_gpus_share_the_weights_and_copy_kv_heads():
    one, eight, sixteen = (estimate("llama", gpu(80), gpus, max_model_len=8192) for gpus in (1, 8, 16))
    assert eight.asked.weights_bytes == pytest.approx(one.asked.weights_bytes / 8, rel=0.02)
    assert (one.asked.sequence_bytes, eight.asked.sequence_bytes) == (GIB, GIB // 8)
    assert sixteen.asked.sequence_bytes == GIB // 8
    assert "--tensor-parallel-size 8" in eight.recommended.command
    nothing = estimate("llama", gpu(12))
    assert nothing.recommended is None and nothing.notices[-1].fix.endswith("--tensor-parallel-size 2.")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"gpus": 8}, "Choose from 1, 2, 4, 28."),
        ({"gpus": 7}, "Choose from 1, 2, 4, 28."),  # which divides 28 heads, but not 4 KV heads
        ({"gpus": 0}, "Choose from"),
        ({"quantization": "int4"}, "already quantised"),
        ({"kv_cache_dtype": "float32"}, "auto or fp8"),
        ({"device": replace(gpu(64), kind="cpu")}, "--gpu-memory"),
    ],
)
def test_refusals(arguments, words):
    with refused("bad_setting", None) as refusal:
        estimate("qwen-7b", **{"device": gpu(24)} | arguments)
    assert words in refusal.value.fix


def test_the_command_has_only_what_is_needed():
    def extras(name, files=(), **options):
        words = shlex.split(estimate(name, gpu(80), files=files, **options).recommended.command)
        assert words[:7] == [
            "vllm",
            "serve",
            "my model",
            "--gpu-memory-utilization",
            "0.9",
            "--max-model-len",
            "131072",
        ]
        return " ".join(words[7:])

    assert extras("known", trust_remote_code=True, threads=2) == ""
    assert extras("custom") == "--trust-remote-code"
    assert extras("llama", kv_cache_dtype="fp8", enable_prefix_caching=False) == (
        "--kv-cache-dtype fp8 --no-enable-prefix-caching"
    )
    assert extras("mistral", ("tokenizer.json",)) == ""
    assert extras("mistral", ("tekken.json",)) == "--tokenizer-mode mistral"
    assert extras("mistral", ("tekken.json", "params.json")) == (
        "--tokenizer-mode mistral --config-format mistral --load-format mistral"
    )
    assert "--threads" in str(estimate("llama", gpu(80), threads=2).notices)


def typed(command):
    """The command's options, as if the user had given them."""
    options, words = {}, shlex.split(command)[3:]
    for word, following in zip(words, [*words[1:], "--"], strict=True):
        if word.startswith("--"):
            options[word[2:].replace("-", "_")] = following.startswith("--") or following
    return options | {"gpu_memory_utilization": float(options["gpu_memory_utilization"])}


@settings(max_examples=40)
@given(
    name=st.sampled_from(["llama", "qwen-32b", "gemma", "hybrid"]),
    spare_gib=st.floats(0, 20),
    held_gib=st.sampled_from([0, 0.7, 5]),
    capability=st.sampled_from([None, (7, 5)]),
    gpus=st.sampled_from([1, 2]),
    options=st.fixed_dictionaries(
        {},
        optional={
            "gpu_memory_utilization": st.floats(0.3, 1),
            "max_model_len": st.integers(2, 200_000) | st.just("auto"),
            "max_num_seqs": st.integers(1, 512),
            "max_num_batched_tokens": st.integers(512, 40_000),
            "kv_cache_dtype": st.just("fp8"),
            "enforce_eager": st.booleans(),
        },
    ),
)
def test_what_is_recommended_is_safe_when_typed(name, spare_gib, held_gib, capability, gpus, options):
    device = gpu(
        {"llama": 18, "qwen-32b": 21}.get(name, 58) / gpus + spare_gib + held_gib, capability, held_gib
    )
    found = estimate(name, device, gpus, **options)
    if not found.recommended:
        assert not found.safe
        return
    given_back = typed(found.recommended.command)
    assert int(given_back.pop("tensor_parallel_size", 1)) == gpus
    again = estimate(name, device, gpus, **given_back)
    assert again.safe and again.asked == found.recommended.run
    run = again.asked
    parts = (
        run.weights_bytes + run.activation_bytes + run.non_torch_bytes + run.graph_bytes + run.kv_cache_bytes
    )
    assert parts == int(run.gpu_memory_utilization * device.total_bytes)
    assert run.kv_cache_tokens >= run.max_model_len
    if found.safe and options.get("max_model_len") != "auto":
        assert run == found.asked
