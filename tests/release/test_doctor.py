"""The keys and codes of `llm doctor --json`, in each of its forms."""

import json
import shutil
import subprocess
from types import SimpleNamespace

import huggingface_hub.constants
import pytest
from release import inside
from release.surface import GIB, HERE, HUB_ID, LLAMA_8B, LLM, assert_shape, codes, doctor, write_config

LOGS = json.loads((HERE / "logs.json").read_text())
GEMMA = {"model_type": "gemma3_text", "head_dim": 128, "sliding_window": 512, "num_hidden_layers": 6}
HYBRID = {"model_type": "qwen3_5_text", "head_dim": 128, "linear_num_value_heads": 32}
# What only a damaged or unusual machine, hub or checkpoint brings about.
RARE_CODES = """
    driver gpu no_gpu gpu_unusable gpu_hidden gpu_unsupported gpu_in_use gpu_full slow_back_end low_memory
    memory disk unwritable low_disk packages missing_package package_version compiler no_compiler cpu_kernels
    slow_cpu hub hub_unreachable bad_token triton triton_broken torch torch_broken torch_architecture
    cuda_broken unchecked over_plan not_measured planned_again no_graphs which_card remote_code vision_tower
    disk_full error history client_too_slow
"""
CPU_ISAS = "avx512-bf16 avx512-vnni avx512 avx2-vnni avx2 sse2 neon"  # the values of SNUGLLM_CPU_ISA


def test_a_model_that_fits(llama):
    report = doctor(llama, "--gpu", "4090", "-q", "int8", code=0)
    assert_shape("doctor-fits", report)
    assert report["fits"] and report["ways_out"] == []
    assert (report["device"]["kind"], report["plan"]["backend"]) == ("cuda", "cuda")
    assert report["model"] | {"architecture": "llama", "parameters": 8_030_261_248} == report["model"]
    assert {finding["severity"] for finding in report["findings"]} == {"info", "warning"}


def test_a_model_on_the_cpu(parrot):
    report = doctor(parrot, code=0)
    assert report["device"]["kind"] == report["device"]["label"] == report["plan"]["backend"] == "cpu"
    assert report["plan"]["quantization"] is None


def test_a_model_that_does_not_fit(llama, machine, monkeypatch):
    process_id = inside.occupy_gpu(machine, monkeypatch, 12 * GIB)
    report = doctor(llama, code=1)
    assert_shape("doctor-ways-out", report)
    assert (report["fits"], report["device"]["label"]) == (False, "cuda:0")
    stopped = [program for way in report["ways_out"] for program in way["stop"]]
    assert (process_id, 12 * GIB) in [(each["process_id"], each["size_bytes"]) for each in stopped]
    assert ("does_not_fit", "error") in [(each["code"], each["severity"]) for each in report["findings"]]


def test_an_error():
    report = doctor("./nowhere", code=2)
    assert_shape("doctor-error", report)
    assert [report[key] for key in ("model", "fits", "plan", "recommended")] == [None] * 4
    assert codes(report) == {"model_not_found"}


def test_a_verified_plan(parrot):
    """In a process of its own, since that is what it measures. Whether the plan held is tested elsewhere."""
    done = subprocess.run([LLM, "doctor", parrot, "--verify", "--json"], capture_output=True)
    assert done.stdout, done.stderr
    assert_shape("doctor-verify", report := json.loads(done.stdout))
    assert done.returncode == int("over_plan" in codes(report))


def test_the_estimate_for_vllm(llama):
    report = doctor(llama, "--engine", "vllm", "--gpu", "4090", code=1)
    assert_shape("doctor-vllm", report)
    assert (report["engine"], report["fits"], report["plan"]["estimated"]) == ("vllm", False, True)
    assert report["recommended"]["command"].startswith("vllm serve ")


def test_the_machine(hub, tmp_path, monkeypatch):
    cache = shutil.copytree(hub, tmp_path / "hub")
    damaged = shutil.copytree(next(cache.iterdir()), cache / "models--acme--damaged")
    next(damaged.glob("snapshots/*/config.json")).write_text("{")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=GIB))
    monkeypatch.setenv("SNUGLLM_CPU_ISA", "abacus")
    report = doctor(code=1)
    assert_shape("doctor-machine", report)
    assert {(check["code"], check["topic"], check["state"]) for check in report["checks"]} >= {
        ("cpu", "CPU", "ok"),
        ("low_disk", "Disk", "warning"),
        ("disk", "Disk", "ok"),
        ("kernels_broken", "Kernels", "error"),
        ("hub_offline", "Hub", "info"),
        ("torch", "torch", "ok"),
    }
    assert {"limits", "hub_token"} <= {check["code"] for check in report["checks"]}
    assert "kernels_broken" in codes(report) and "SNUGLLM_CPU_ISA" in json.dumps(report["findings"])
    models = {model["name"]: model for model in report["cached_models"]}
    assert [models[HUB_ID][key] for key in ("fits", "longest_model_len", "obstacle")] == [True, 2048, ""]
    assert models["acme/damaged"]["obstacle"] and not models["acme/damaged"]["fits"]


@pytest.mark.parametrize(
    ("changes", "line", "expected"),
    [
        ({}, "--gpu-memory 16.3GiB", "short_context other_machine"),
        ({}, "--gpu T4 -q int4", "dtype_changed"),
        ({}, "--gpu 1080Ti -q int4", "slow_back_end"),
        ({}, "--gpu 4090 --hf-overrides.nonsense 1 --threads 1", "new_config_key unused_option"),
        ({}, "--gpu nonsense", "bad_setting"),
        ({"hidden_size": "wide"}, "--gpu 4090", "bad_checkpoint"),
        ({"quantization_config": {"quant_method": "nonsense"}}, "--gpu 4090", "unsupported"),
        ({"model_type": "olmo"}, "--gpu 4090", "through_transformers assumed"),
        (GEMMA, "--gpu 4090 --dtype half", "dtype_unsafe"),
        ({}, "--engine vllm --gpu 4090", "estimate kv_cache_too_small"),
        ({}, "--engine vllm --gpu 4090 -tp 2 --max-model-len 200k", "assumed context_above_limit"),
        ({}, "--engine vllm --gpu 4090 --gpu-memory-utilization 1", "gpu_memory_in_use"),
        ({}, "--engine vllm --gpu A5000 --gpu-memory-utilization .96", "graph_out_of_memory"),
        (
            {},
            "--engine vllm --gpu T4 --dtype bfloat16",
            "bfloat16_unsupported no_kv_cache_memory nothing_fits",
        ),
        ({}, "--engine vllm --gpu 1080Ti", "old_card"),
        (GEMMA, "--engine vllm --gpu 4090 --dtype half", "float16_overflows"),
        (HYBRID, "--engine vllm --gpu H100 --max-model-len 1k --max-num-seqs 4096", "too_many_sequences"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_codes_of_findings(tmp_path, changes, line, expected):
    folder = write_config(tmp_path / "model", **LLAMA_8B | changes)
    assert codes(doctor(folder, *line.split())) >= set(expected.split())


def test_a_hub_that_cannot_be_asked():
    assert codes(doctor("acme/absent", code=2)) == {"hub_failure"}


def test_the_words_that_need_another_machine_are_still_in_the_source():
    source = inside.source_text()
    assert [word for word in f"{RARE_CODES} {CPU_ISAS}".split() if f'"{word}"' not in source] == []


def test_a_log(tmp_path):
    (tmp_path / "server.log").write_text(LOGS["failed"]["kv_cache_too_small"])
    report = doctor("--log", "server.log", code=1)
    assert_shape("doctor-log", report)
    assert report["log"]["program"] == "vLLM" and report["log"]["command"].startswith("llm doctor acme/")


@pytest.mark.parametrize(("state", "code"), [(state, code) for state in LOGS for code in LOGS[state]])
def test_the_codes_and_states_of_logs(state, code):
    report = doctor("--log", "-", stdin=LOGS[state][code].encode(), code=int(state == "failed"))
    assert report["log"]["state"] == state and code in codes(report)
