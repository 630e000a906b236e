"""Most of these leave the probes out, or put a small module in torch's place, since each is a process."""

import os
import resource
import shutil
import sys
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import metadata
from types import SimpleNamespace

import psutil
import pynvml
import pytest
from huggingface_hub import constants

from gpucheck.stand_in import FakeGpu
from snugllm.engine import installation
from snugllm.engine.diagnosis.machine import c_compiler, gpus, host, hub_access, packages, probes
from snugllm.engine.diagnosis.machine.c_compiler import compiler_checks, compiler_notice
from snugllm.engine.diagnosis.machine.survey import machine_checks
from snugllm.engine.hardware import cgroups, torch_build
from snugllm.engine.hardware.processes import MemoryHolder
from snugllm.kernels.child_process import Outcome

GIB = 1 << 30
SECRET = "hf_verysecret"


@pytest.fixture(autouse=True)
def only(monkeypatch):
    """Names the probes that run. None does otherwise."""
    real = {name: getattr(probes, name) for name in ("kernels", "hub", "triton", "torch")}

    def choose(*names):
        for name, probe in real.items():
            monkeypatch.setattr(probes, name, probe if name in names else lambda *_: None)

    choose()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    for limit in ("_MOST_SECONDS", "_HUB_SECONDS"):  # however busy this machine is
        monkeypatch.setattr(probes, limit, 600)
    return choose


def by_code(checks=None):
    return {check.code: check for check in checks or machine_checks()}


def faults(checks=None):
    """Those of this machine's own disk and memory aside."""
    found = by_code(checks).values()
    return {c.code: c for c in found if c.state in ("warning", "error") and not c.code.startswith("low_")}


def test_a_healthy_machine_with_a_gpu_passes_every_probe(machine, only, monkeypatch):
    machine()
    only("kernels", "hub", "triton", "torch")
    monkeypatch.setattr(packages, "_fault", lambda *_: None)
    found = by_code()
    assert not faults(found.values()).keys() - {"no_compiler"}
    assert found["driver"].message == "580.65.06, for CUDA up to 13.0"
    assert found["gpu"].message == "Stand-in GPU, 23.52 GiB free of 23.52 GiB"
    assert found["torch"].message == f"{metadata.version('torch')}, for CUDA 13.0, runs on cuda:0"
    assert found["triton"].message == metadata.version("triton").partition("+")[0]
    assert found["cpu_kernels"].state == "ok" and "hub_offline" in found


@pytest.mark.parametrize(
    ("gpu", "facts", "words"),
    [
        (FakeGpu(), {"torch_cuda": None}, "built without CUDA"),
        (FakeGpu(), {"driver_cuda": 12_080}, "needs a driver for CUDA 13"),
        (FakeGpu(capability=(6, 1)), {}, "compute capability 6.1"),
        (FakeGpu(lost=True), {}, "does not answer"),
        (FakeGpu(), {"nvml_error": pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH}, "old one is still running"),
    ],
)
def test_a_gpu_that_cannot_be_used_is_explained_and_needs_no_compiler(
    machine, monkeypatch, gpu, facts, words
):
    machine(gpu, **facts)
    monkeypatch.setenv("CC", "missing")
    ((code, check),) = faults().items()
    assert code == "gpu_unusable" and words in check.message and check.fix


def test_a_binary_is_not_told_to_change_its_packages(machine, monkeypatch, tmp_path):
    machine(torch_cuda=None)
    (tmp_path / "snugllm-flavour").write_text("cpu\n")
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    assert faults()["gpu_unusable"].fix == "This file is for CPUs: use the CUDA one."
    assert installation.reinstall("torch").startswith(f"Delete {tmp_path},")


def test_whoever_holds_a_gpu_is_named(machine, monkeypatch):
    machine(FakeGpu(used_bytes=10 * GIB))
    monkeypatch.setattr(gpus, "holders", lambda _: [])
    assert "hold 10.00 GiB" in faults()["gpu_in_use"].message
    others = [MemoryHolder(7, "ollama", 9 * GIB), *(MemoryHolder(number, "Xorg", 0) for number in (8, 9, 10))]
    monkeypatch.setattr(gpus, "holders", lambda _: others)
    expected = "In use by ollama (pid 7, 9.00 GiB), Xorg (pid 8), Xorg (pid 9), 1 more."
    assert faults()["gpu_in_use"].message == expected
    machine(FakeGpu(used_bytes=GIB))
    assert by_code()["gpu_in_use"].state == "info"


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("raise ImportError('libcudnn.so.9: cannot open')", "failed (libcudnn.so.9: cannot open)"),
        ("import os; os.kill(os.getpid(), 11)", "crashed (Segmentation fault"),
        ("raise SystemExit('no way')", "crashed (no way)"),
        ("import time; time.sleep(60)", "had not ended after 0.2 seconds"),
    ],
)
def test_a_broken_torch_is_diagnosed(only, monkeypatch, tmp_path, source, words):
    (tmp_path / "torch.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)  # for a core dump
    if "sleep" in source:
        monkeypatch.setattr(probes, "_MOST_SECONDS", 0.2)
    only("torch")
    before = psutil.Process().children()
    check = faults()["torch_broken"]
    assert words in check.message and check.state == "warning"
    assert psutil.Process().children() == before


def test_stopping_early_ends_the_probes(only):
    only("torch")
    before, checks = psutil.Process().children(), machine_checks()
    next(check for check in checks if check.topic == "Disk")
    assert psutil.Process().children() != before
    checks.close()
    assert psutil.Process().children() == before


def on_gpu(machine, gpu, **facts):
    machine(gpu)
    found = gpus.Gpus()
    list(found.checks())
    return by_code([*probes._torch_checks(found, Outcome(facts, "crashed (Aborted)"))])


@pytest.mark.parametrize(
    ("capability", "architectures", "has_code"),
    [
        ((8, 9), "sm_75 sm_86 sm_90", True),
        ((8, 0), "sm_75 sm_86", False),
        ((12, 0), "sm_90 sm_100", False),
        ((12, 1), "sm_120", True),
        ((12, 0), "sm_90 compute_90", True),
        ((10, 3), "sm_100a compute_90a", False),
        ((10, 3), "sm_100f", True),
    ],
)
def test_the_gpu_is_held_against_torchs_own_list(machine, capability, architectures, has_code):
    facts = {"version": "2.11", "architectures": architectures.split(), "runs": has_code}
    assert [*on_gpu(machine, FakeGpu(capability=capability), **facts)] == [
        "torch" if has_code else "torch_architecture"
    ]


def test_a_torch_that_fails_beside_a_gpu_is_an_error_unless_the_gpu_is_only_full(machine):
    assert on_gpu(machine, FakeGpu())["torch_broken"].state == "error"
    check = on_gpu(machine, FakeGpu(), version="2.11")["cuda_broken"]
    assert (check.state, check.message) == ("error", "Starting it on cuda:0 crashed (Aborted).")
    assert on_gpu(machine, FakeGpu(), version="2.11", out_of_memory=True)["gpu_full"].state == "warning"


def test_a_torch_that_fails_under_a_ulimit_is_put_down_to_it_first(machine, monkeypatch):
    assert "ulimit" not in on_gpu(machine, FakeGpu())["torch_broken"].fix
    limited = replace(probes.find_host(), limited_by="ulimit -v")
    monkeypatch.setattr(probes, "find_host", lambda **_: limited)
    assert "first lift `ulimit -v`" in on_gpu(machine, FakeGpu())["torch_broken"].fix


def test_a_missing_torch_is_reported_once(machine, only, monkeypatch):
    machine()
    monkeypatch.setattr(torch_build, "find_spec", lambda _: None)
    only("torch")
    real = probes.torch
    monkeypatch.setattr(probes, "torch", lambda found: replace(real(found), command=("site",)))
    ((code, check),) = faults().items()
    assert (code, check.state) == ("torch_broken", "error") and "not installed" in check.message


def test_a_surprise_costs_only_its_own_check(only, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: {}["MemTotal"])
    monkeypatch.setattr(sys, "executable", "/nowhere/python")
    only("kernels")
    checks = list(machine_checks())
    assert [check.topic for check in checks if check.code == "unchecked"] == ["CPU", "Kernels"]
    assert {"limits", "packages"} <= by_code(checks).keys()


@pytest.mark.parametrize(
    ("facts", "state"),
    [
        ({"chosen": "avx2", "best": "avx2"}, "ok"),
        ({"chosen": "sse2", "best": "avx2"}, "info"),
        ({"chosen": "sse2", "best": "sse2"}, "warning"),
        ({"error": "libLLVM is missing"}, "error"),
    ],
)
def test_the_cpus_features_are_judged(facts, state):
    assert [check.state for check in probes._kernel_checks(Outcome(facts, ""))] == [state]


def test_what_tritons_build_lacks_is_named(monkeypatch, tmp_path):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(c_compiler, "_headers", lambda: tmp_path)
    assert f"apt install gcc python3.{sys.version_info.minor}-dev`" in compiler_notice().fix
    (tmp_path / "Python.h").touch()
    assert "apt install gcc`" in compiler_notice().fix
    (tmp_path / "clang").write_text("#!/bin/sh\necho 'a.h:1: fatal error: stdlib.h: missing' >&2; exit 1")
    (tmp_path / "clang").chmod(0o755)
    assert compiler_notice() is None
    assert "(stdlib.h: missing)" in next(compiler_checks()).message
    monkeypatch.setenv("CC", "ccache clang")
    assert "CC is 'ccache clang'" in compiler_notice().message


def test_limits_are_listed(monkeypatch):
    monkeypatch.setattr(cgroups, "memory_limits", lambda: [(2**63 - 4096, GIB), (4 * GIB, GIB)])
    monkeypatch.setattr(cgroups, "core_quotas", lambda: [1.5])
    monkeypatch.setattr(
        resource, "getrlimit", lambda kind: (64 * GIB if kind == resource.RLIMIT_AS else -1, -1)
    )
    found = by_code()
    assert found["limits"].message == "4.00 GiB (cgroup), 1.5 cores (cgroup), 64.00 GiB (ulimit -v)"
    assert found["low_memory"].fix == "Raise the cgroup limit."


def test_folders_are_tried_and_left_as_they_were(monkeypatch, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "unmounted")
    (tmp_path / "file").touch()
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "link" / "hub"))
    monkeypatch.setenv("SNUGLLM_HOME", str(tmp_path / "file"))
    assert [check.code for check in host.disk_checks()] == ["unwritable"] * 3
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "new" / "hub"))
    monkeypatch.setenv("SNUGLLM_HOME", str(tmp_path / "my home"))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=GIB))
    assert [check.code for check in host.disk_checks()] == ["low_disk", "disk"]
    assert sorted(os.listdir(tmp_path)) == ["file", "link"]


def test_packages_are_held_to_our_ranges_and_triton_to_torchs(monkeypatch):
    needs = {
        "snugllm": ["rich>=13", "torch>=2.11", "typer>=1", "triton>=3.6", "ray; extra == 'ray'", "jinja2"],
        "torch": ["triton==3.6.0; python_version > '3'", "sympy"],
    }
    versions = {"snugllm": "1", "rich": "12.0", "torch": "2.12.0a0+git1", "triton": "3.9.0", "jinja2": "3"}
    monkeypatch.setattr(metadata, "requires", needs.get)
    monkeypatch.setattr(packages, "_version", versions.get)
    assert [(check.state, check.fix) for check in packages.package_checks(with_triton=True)] == [
        ("warning", "Run `pip install 'rich>=13'`."),
        ("error", "Run `pip install 'typer>=1'`."),
        ("warning", "Run `pip install 'triton==3.6.0'`."),
    ]
    assert len([*packages.package_checks(with_triton=False)]) == 2


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        accepted = self.headers.get("Authorization") == f"Bearer {SECRET}"
        self.send_response((200 if accepted else 401) if "whoami" in self.path else self.server.status)
        self.send_header("Location", "/elsewhere")
        self.end_headers()

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def mock_hub(monkeypatch, tmp_path):
    """`ask()` does the probe's work in this process."""
    for name in (*hub_access._TOKEN_VARIABLES, "HF_HUB_OFFLINE"):
        monkeypatch.delenv(name, raising=False)

    def ask(**settings):
        facts = {}
        monkeypatch.setattr(hub_access, "tell", facts.update)
        usual = {"ENDPOINT": server.url, "HF_HUB_OFFLINE": False, "HF_TOKEN_PATH": str(tmp_path / "token")}
        for name, value in (usual | settings).items():
            monkeypatch.setattr(constants, name, value)
        hub_access.ask()
        checks = [*hub_access.hub_checks(Outcome(facts, ""))]
        assert "secret" not in repr((facts, checks))
        return by_code(checks)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.status, server.ask = [], 307, ask
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_token_is_placed_and_tried_but_never_shown(mock_hub, monkeypatch, tmp_path):
    found = mock_hub.ask()
    assert (found["hub"].state, found["hub_token"].state, len(mock_hub.requests)) == ("ok", "info", 1)
    (tmp_path / "token").write_text(f"{SECRET}\r\n")
    assert mock_hub.ask()["hub_token"].message == f"From {tmp_path / 'token'}, and accepted"
    monkeypatch.setenv("HF_TOKEN", f"{SECRET}2")
    assert mock_hub.ask()["bad_token"].message == "The hub rejects the one in HF_TOKEN."
    monkeypatch.setenv("HF_TOKEN", f"“{SECRET}”")
    assert "cannot be read or sent" in mock_hub.ask()["bad_token"].message
    mock_hub.requests.clear()
    assert [*mock_hub.ask(HF_HUB_OFFLINE=True)] == ["hub_offline", "hub_token"] and not mock_hub.requests


def test_a_hub_that_refuses_is_named_without_its_credentials(mock_hub):
    mock_hub.status, address = 503, mock_hub.url.removeprefix("http://")
    check = mock_hub.ask(ENDPOINT=f"http://secret:secret@{address}/secret")["hub_unreachable"]
    assert check.message == f"Cannot use {address} (HTTP 503)."
    assert hub_access._host(f"https://secret:a/secret#@{address}?key=secret") == address


def test_a_silent_hub_is_given_up_on(mock_hub, monkeypatch):
    monkeypatch.setattr(hub_access, "_REQUEST_SECONDS", 0.05)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as silent:
        found = mock_hub.ask(ENDPOINT=f"http://127.0.0.1:{silent.server_port}")
    assert "no answer in 0.05 seconds" in found["hub_unreachable"].message
