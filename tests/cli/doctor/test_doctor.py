"""The doctor's command, in this process where that is enough."""

import json
import os
import re
import shlex
import subprocess
import sys
from types import SimpleNamespace

import pynvml
import pytest
from rich.cells import cell_len
from typer.testing import CliRunner

from gpucheck.stand_in import FakeGpu
from snugllm import Error
from snugllm.cli.main import app
from snugllm.engine.diagnosis.machine.checks import Check
from snugllm.engine.hardware import bandwidth, device, processes
from snugllm.engine.service import memory
from snugllm.tui.memory_bar import PARTS
from support import GIB, LLAMA_8B, MIB, edit_json, llm

WEIGHTS = {"num_bits": 8, "strategy": "channel", "symmetric": True, "type": "int"}
INT8 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "ignore": ["lm_head"],
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": WEIGHTS}},
}


def doctor(*arguments, columns=80, **options):
    runner = CliRunner(env={"COLUMNS": str(columns)}, **options)
    return runner.invoke(app, ["doctor", *map(str, arguments)], catch_exceptions=False)


def report(*arguments):
    return json.loads(doctor(*arguments, "--json").stdout)


@pytest.fixture
def llama(tmp_path):
    edit_json(tmp_path / "config.json", **LLAMA_8B)
    return tmp_path


def test_llama_in_8_bits_has_more_kv_cache_on_a_4090_than_vllm_found(llama):
    edit_json(llama / "config.json", compression_config=INT8)
    found = report(
        llama, "--gpu-memory", "23.64GiB", "--gpu-memory-utilization", 0.9, "--max-model-len", 65536
    )
    plan = found["plan"]
    assert found["fits"] and plan["weights_bytes"] == pytest.approx(8.49 * GIB, rel=0.01)
    assert plan["sequence_bytes"] == 8 * GIB and plan["kv_cache_tokens"] >= 95_536
    assert plan["runtime_bytes"] >= GIB / 2 and plan["total_bytes"] <= 0.9 * 23.64 * GIB


def test_the_screen_reads_at_80_columns_without_colour(llama):
    done = doctor(llama, "--gpu", "4090", "--max-model-len", "16K")
    lines, found = done.stdout.splitlines(), report(llama, "--gpu", "4090", "--max-model-len", "16K")
    assert done.exit_code == 0 and "\x1b" not in done.stdout
    assert re.fullmatch("✓ .* fits, with a context of 16,384 tokens", lines[0])
    assert cell_len(lines[4]) == 80 and max(map(cell_len, lines[4:18])) == 80
    for part, name in (("Weights", "weights_bytes"), ("KV cache", "kv_cache_bytes")):
        cells = 80 * found["plan"][name] / found["device"]["total_bytes"]
        assert abs(lines[4].count(PARTS[part][0]) - cells) < 1.5
    assert re.search(
        r"Context .* 16,384 .*\n +At once .*\n +Tokens/s .*\n.* ceiling .* 1,008 GB/s", done.stdout
    )
    assert lines[-1].strip() == found["recommended"]["command"]
    assert "?" not in doctor(llama, "--gpu", "4090", charset="ascii").stdout


def test_a_narrow_screen_drops_contexts_rather_than_digits(llama):
    shown = doctor(llama, "--gpu", "H200", "--max-model-len", 2000, columns=50).stdout
    assert re.search("Context (.*)", shown)[1].split() == ["2,000", "16,384", "32,768", "65,536", "131,072"]


def test_a_context_that_only_just_fits_comes_with_a_remedy_for_a_useful_one(llama):
    def fixes(*options):
        found = report(llama, "--gpu-memory", "16.3GiB", *options)
        assert found["fits"]
        return [each["fix"] for each in found["findings"] if each["code"] == "short_context"]

    assert fixes() == [
        "Try --max-model-len 8192 --quantization int8 (8-bit weights, a slight loss of quality)."
    ]
    assert fixes("--quantization", "int8") == fixes("--max-model-len", 512) == []


def test_a_context_past_the_models_limit_is_not_put_down_to_memory(llama):
    verdict = doctor(llama, "--gpu", "4090", "--max-model-len", 200_000).stdout.splitlines()[0]
    assert verdict.endswith("does not fit as asked: its own limit is 131,072 tokens")


def test_what_a_ulimit_withholds_is_not_all_laid_to_other_programs(machine, llama, monkeypatch):
    limit = device._Limit("ulimit -v", GIB, GIB // 4, 0)
    monkeypatch.setattr(device, "_resource_limits", lambda *_: [limit])
    assert re.search("Other programs .* ulimit -v puts out of reach", doctor(llama, "--device", "cpu").stdout)


def test_every_remedy_fits_when_it_is_pasted(llama):
    gpu = ("--gpu", "RTX 4080")
    asked = (llama, *gpu, "--max-model-len", "64K", "--gpu-memory-utilization", 0.8)
    done, remedies = doctor(*asked), report(*asked)["ways_out"]
    assert done.exit_code == 1 and re.match(r"✗ .* does not fit as asked: \d+.\d+ GiB short", done.stdout)
    assert len(remedies) > 2 and "past the end" in done.stdout
    for remedy in remedies:
        again = report(*shlex.split(remedy["command"])[2:], *gpu)
        assert again["fits"] and again["plan"]["max_model_len"] == remedy["max_model_len"]


def test_a_program_on_the_gpu_is_drawn_and_named(machine, llama, monkeypatch):
    machine(FakeGpu(used_bytes=12 * GIB))
    ollama = SimpleNamespace(pid=4242, usedGpuMemory=12 * GIB)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetComputeRunningProcesses", lambda _: [ollama])
    monkeypatch.setattr(pynvml, "nvmlDeviceGetGraphicsRunningProcesses", lambda _: [])
    monkeypatch.setattr(processes, "_name", lambda _: "[bold]ollama\x1b[2J")
    shown = doctor(llama).stdout
    assert re.search(r"Other programs +12.00 GiB", shown)
    assert "Stop [bold]ollama␛[2J (process 4242)" in shown and "frees 12.00 GiB" in shown


def test_a_gpus_bandwidth_comes_from_its_driver(machine, llama, monkeypatch):
    machine()
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMaxClockInfo", lambda *_: 10_501)  # an RTX 4090's
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryBusWidth", lambda _: 384)
    assert "1,008 GB/s" in doctor(llama).stdout


def test_another_gpus_capability_decides_the_type(llama):
    assert [report(llama, "--gpu", name)["plan"]["dtype"] for name in ("T4", "L4")] == ["float16", "bfloat16"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--gpu 4090 --verify", "--verify needs a model"),
        ("m --gpu 4090 --gpu-memory 8GiB", "do not go together"),
        ("m --gpu-memory 24", "with its unit"),
        ("m --verify --gpu 4090", "do not go together"),
        ("m --log x", "no use for MODEL"),
        ("m --engine ollama", "snugllm and vllm"),
        ("m --tensor-parallel-size 2 --device cpu", "2 GPUs, but --device is cpu"),
        ("{} --gpu 4090 --device cpu", "another machine's GPU"),
    ],
)
def test_options_that_make_no_sense_are_refused(llama, arguments, words):
    with pytest.raises(Error, match=words):
        doctor(*arguments.format(llama).split())


def test_the_command_for_vllm_is_safe_when_it_is_asked_about(llama):
    asked = ("--engine", "vllm", "--gpu", "3090")
    done, found = doctor(llama, *asked), report(llama, *asked)
    assert done.exit_code == 1 and "may not start" in done.stdout and "cautious estimate" in done.stdout
    words = shlex.split(found["recommended"]["command"])
    assert words[:2] == ["vllm", "serve"] and report(*words[2:], *asked)["fits"]
    assert "each of 2 GPUs" in doctor(llama, *asked, "--tensor-parallel-size", 2).stdout
    assert "each of 2 GPUs" in doctor(llama, *asked, "--device", "cuda:0,1").stdout


def test_a_log_is_explained_from_a_file_or_a_pipe(tmp_path):
    line = "OSError: [Errno 98] Address already in use [bold]"
    (path := tmp_path / "my log.txt").write_text(f"INFO starting\r\n\x1b[31m{line}\r\n", encoding="utf-16")
    done, piped = doctor("--log", path), llm("doctor", "--log", "-", "--json", stdin=path.read_bytes())
    assert done.exit_code == piped.returncode == 1 and f"Line 2  {line}" in done.stdout
    assert json.loads(piped.stdout)["findings"] == report("--log", path)["findings"]
    with pytest.raises(Error, match="cannot be read: Is a directory"):
        doctor("--log", tmp_path)


def test_the_machines_report_has_its_faults_and_its_models(copy, monkeypatch):
    checks = [
        Check("fine", "CPU", "ok", "Fast"),
        Check("torch_broken", "torch", "error", "Crashes", "Reinstall"),
    ]
    monkeypatch.setattr("snugllm.cli.doctor.machine.machine_checks", lambda: iter(checks))
    monkeypatch.setattr(
        "snugllm.cli.doctor.machine.cached_models", lambda: {"a/b": str(copy), "a/c": str(copy.parent)}
    )
    done, found = doctor(), report()
    assert done.exit_code == 1 and re.search(
        r"✗ +torch +Crashes\n +Reinstall.*a/b .* fits.*a/c .*cannot run.*1 error", done.stdout, re.S
    )
    assert [found[key] for key in ("model", "fits", "plan", "recommended")] == [None] * 4
    assert [each["code"] for each in found["findings"]] == ["torch_broken"]


def test_verify_measures_each_part_inside_its_plan(tiny, tmp_path, new_home):
    done = llm(
        "doctor",
        tiny,
        "--verify",
        "--json",
        "--memory-limit",
        "600MiB",
        environment={"SNUGLLM_HOME": new_home(tmp_path)},
    )
    lines = {line.pop("part"): [*line.values()] for line in json.loads(done.stdout)["verified"]["lines"]}
    assert done.returncode == 0 and all(0 < measured <= planned for planned, measured in lines.values())
    assert lines["Cache"][0] == lines["Cache"][1] > 100 * MIB
    assert [*map(sum, zip(*[*lines.values()][:4], strict=True))] == lines["Total"]


def test_verify_does_not_count_what_the_doctor_held_before_it(tiny):
    script = "size = 1 << 30; b'x' * size; from snugllm.cli import main; main.run()"
    words = ["doctor", tiny, "--verify", "--json", "--memory-limit", "600MiB"]
    done = subprocess.run([sys.executable, "-Pc", script, *words], capture_output=True)
    assert (
        done.returncode == 0
        and json.loads(done.stdout)["verified"]["lines"][-1]["measured_bytes"] < 600 * MIB
    )


def test_verify_fails_when_the_plan_is_passed(machine, tiny, monkeypatch):
    monkeypatch.setattr(
        "snugllm.engine.service.replanning.Replanner._accept", lambda *_: True
    )  # this process is large
    monkeypatch.setattr(memory, "peak_resident_bytes", lambda: 9 * GIB)
    done = doctor(tiny, "--verify")
    assert done.exit_code == 1 and re.search(
        r"Total .* 9.00 GiB +-[\d,.]+ MiB.*more than planned", done.stdout, re.S
    )


def test_a_remedy_that_gives_up_more_wins_context_by_it(llama):
    asked = (
        "--gpu",
        "4090",
        "--gpu-memory-utilization",
        0.8,
        "--max-model-len",
        "64K",
        "--max-num-seqs",
        256,
    )
    actions = [remedy["action"] for remedy in report(llama, *asked)["ways_out"]]
    assert len(actions) > 2 and not any(re.fullmatch(r"--max-model-len \d+, no .*", each) for each in actions)


def test_a_bandwidth_measured_under_load_says_so_and_is_measured_again(copy, monkeypatch, tmp_path):
    monkeypatch.setattr(bandwidth, "_note", lambda _: tmp_path / "bandwidth.json")
    monkeypatch.setattr(bandwidth, "_last_cache_bytes", lambda: 1)
    monkeypatch.setattr(bandwidth, "_QUICK_SECONDS", 60)

    def source(load):
        monkeypatch.setattr(os, "getloadavg", lambda: (load, 0, 0))
        return re.search(r"as measured (.*)\.", doctor(copy, "--device", "cpu").stdout)[1]

    assert [source(load) for load in (10_000, 10_000, 0, 10_000)] == ["under load"] * 2 + ["here"] * 2


def test_nothing_is_called_safe_on_a_gpu_that_vllm_does_not_run_on(llama):
    edit_json(llama / "config.json", num_hidden_layers=2)
    asked = (llama, "--engine", "vllm", "--max-model-len", 1024, "--no-display", "--gpu")
    old, newer = report(*asked, "GTX 1080 Ti"), report(*asked, "2080 Ti")
    assert (old["fits"], old["recommended"], old["findings"][0]["code"]) == (False, None, "old_card")
    assert newer["fits"]
