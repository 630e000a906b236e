"""scripts/gpu_check.py, which holds the checks of the Triton kernels."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from gpucheck.stand_in import StandIn

SCRIPT = Path(__file__).parents[2] / "scripts" / "gpu_check.py"
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux alone")


def check(*arguments, environment=None, before="pass"):
    """Its exit code, and its table as {check: (result, verdict)}."""
    program = f"import runpy, sys; {before}; runpy.run_path({str(SCRIPT)!r}, run_name='__main__')"
    done = subprocess.run(
        [sys.executable, "-Pc", program, *arguments],
        env=os.environ | (environment or {}),
        capture_output=True,
        text=True,
    )
    print(done.stdout, done.stderr)
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in done.stdout.splitlines()[2:]]
    return done.returncode, {name: (result, verdict) for name, result, verdict in rows}


EXPECTED = {
    "compile": [f"Compiles for sm_{capability}" for capability in (80, 86, 89, 90, 120)],
    "kernels": [
        *(f"Kernels, {dtype}" for dtype in ("float16", "bfloat16", "float32")),
        *("64-bit offsets", "64-bit offsets, experts"),
    ],
    "models": [
        *(
            f"Tiny {kind}, float32"
            for kind in ("llama", "deepseek_v2", "gemma3", "gemma4", "qwen3_5_moe", "GPTQ qwen3_moe")
        ),
        *("Tiny llama, bfloat16", "Tiny gemma3, int4, fp8 KV cache"),
    ],
}


@pytest.mark.parametrize("part", [pytest.param("compile", marks=pytest.mark.first), "kernels", "models"])
def test_the_quick_check_passes(part):
    code, rows = check("--no-gpu", "--quick", "--only", part)
    assert code == 0 and {rows[name][1] for name in EXPECTED[part]} == {"pass"}
    if part == "compile":
        assert all("builds of 30 kernels" in rows[name][0] for name in EXPECTED[part])
        assert rows["Instructions a weight, sm_89"][1] == "pass"


@pytest.mark.slow
def test_all_that_can_be_checked_without_a_gpu_passes():
    code, rows = check("--no-gpu")
    expected = [name for names in EXPECTED.values() for name in names]
    expected += ["Tiny windowed qwen3, float32", "Graphs against eager", "Engine, cuda backend"]
    expected += [f"Tuning's variations for sm_{capability}" for capability in (80, 86, 89, 90, 120)]
    expected += ["Speculation against plain", "Tiny qwen3_5_moe, real epsilon", "Tiny gemma4, real epsilon"]
    assert code == 0 and {rows[name][1] for name in expected} == {"pass"}


def test_each_gpu_gets_every_kernel_and_some_gpu_each_variant():
    from gpucheck.compiling import Build, share_of  # which needs Triton

    wanted = [Build(str(count), None) for count in range(1, 13) for _ in range(count)]
    shares = [share_of(wanted, index, 5) for index in range(5)]
    assert all(len({build.name for build in share}) == 12 for share in shares)
    assert {build for share in shares for build in share} == {*wanted}
    assert sum(map(len, shares)) == len(wanted) + 4 + 3 + 2 + 1 and share_of(wanted, 0, 1) == wanted


def test_the_checks_of_the_driver_pass_and_can_fail(machine, tmp_path, monkeypatch):
    from gpucheck import driver  # which needs Triton

    machine(cuda_offset_bytes=-1 << 30)
    gap, *checks = driver.checks(tmp_path)
    assert "CUDA: -1,024 MiB" in gap.result and [row.verdict for row in checks] == ["pass", "pass"]
    monkeypatch.setattr(driver, "free_now", lambda device: device)
    monkeypatch.setattr("gpucheck.fake_cuda.Graph.replay", lambda _: None)
    assert [row.verdict for row in driver.checks(tmp_path)] == ["", "FAIL", "FAIL"]


def test_a_missing_triton_fails():
    code, rows = check("--no-gpu", before="sys.modules['triton'] = None")
    assert code == 1 and rows["Packages"] == ("Missing: run `pip install triton`", "FAIL")


def test_a_missing_gpu_fails():
    code, rows = check()
    assert code == 1 and "--no-gpu" in rows["GPU"][0]


def test_a_wrong_kernel_fails():
    code, rows = check("--only", "models", environment=StandIn(fault="abort gather").environment())
    assert code == 1 and rows["Tiny models"][1] == "FAIL"


@pytest.mark.slow
def test_attention_that_writes_nothing_fails_every_check_of_it():
    code, rows = check("--only", "kernels", environment=StandIn(fault="skip attend").environment())
    assert rows["Kernels, bfloat16: failure 6"][1] == "FAIL"  # it went on after the first
    assert code == 1 and rows["Kernels, bfloat16"][1] == rows["64-bit offsets"][1] == "FAIL"


@pytest.mark.slow
def test_the_measurements_run_through_on_the_stand_in():
    code, rows = check("--only", "speed", "--rehearsal", environment=StandIn().environment())
    assert code == 0 and rows["Peak inside the plan, second start"][0].count("runtime 451 MiB when ready")
    assert "transformers" in rows["Decode, 16 streams, tokens/s"][0]
    assert rows["Peak inside the plan, quantising on load"][1] == "pass"
    assert re.fullmatch(
        r"[\d,]+ of [\d,]+ us with 1 stream; .*\d us with 16", rows["The host's work in a step, int4"][0]
    )
    assert rows["Decode at 75% of the bandwidth limit, int4"][1] == "missed"
    assert (
        rows["Offloaded: inside the limit"][1] == "pass" and "hit" in rows["Offloaded: decode, tokens/s"][0]
    )


@pytest.mark.slow
def test_the_kernels_at_real_sizes_run_through_on_the_stand_in(tmp_path):
    code, rows = check(
        "--only", "sizes", "--rehearsal", "--results", tmp_path, environment=StandIn().environment()
    )
    assert (
        code == 0
        and rows["Q4_K experts, 16 at once"][1] == "pass"
        and "GB/s" in rows["Time of FP8 down, 1 at once"][0]
    )
    assert rows["Attention of one token to 128"][1] == rows["AWQ gate_up, 1 at once"][1] == "pass"
    assert len((tmp_path / "results.jsonl").read_text().splitlines()) == len(rows)
