"""Finding GPUs and planning for them, with the real pynvml over a fake NVML."""

import json
import os
import subprocess
import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace
from unittest.mock import patch

import psutil
import pynvml
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gpucheck.stand_in import FakeGpu, StandIn
from snugllm import Settings, plan
from snugllm.engine.hardware import cgroups, nvml, torch_build
from snugllm.engine.planning import backend_selection
from support import GIB, LLAMA_8B, MIB, edit_json, llm, refused

UUIDS = [f"GPU-{start}000000-0000-0000-0000-000000000000" for start in ("aa", "ab", "cc")]
USABLE_BYTES = (24_564 - 480) * MIB


def three(**first):
    return [FakeGpu(uuid=uuid, **(first if uuid == UUIDS[0] else {})) for uuid in UUIDS]


def chosen(**options):
    return backend_selection.choose(Settings("m", **options))


def told(found):
    return " ".join(f"{notice.message} {notice.fix}" for notice in found.notices)


@pytest.fixture
def llama(tmp_path):
    edit_json(tmp_path / "config.json", **LLAMA_8B)
    return tmp_path


NUMBERS = st.sampled_from(["0", "1", "2", " 1", "7", "-1", "1gpu", "+2", "", "x"])
NAMES = st.sampled_from([*UUIDS, "GPU-a", "GPU-c", "GPU-dd", "1"])


@settings(max_examples=400)
@given(st.lists(NUMBERS, max_size=4, unique=True) | st.lists(NAMES, min_size=1, max_size=4, unique=True))
def test_visible_devices_are_those_that_torch_counts(entries):
    # CUDA stops reading at a GPU that does not exist. torch's parser leaves that to its caller.
    read = entries[: entries.index("7")] if "7" in entries else entries
    with patch.dict(os.environ, CUDA_VISIBLE_DEVICES=",".join(read)):
        parsed = torch.cuda._parse_visible_devices()
    if entries and entries[0].startswith("GPU-"):
        ordinals = torch.cuda._transform_uuid_to_ordinals(parsed, UUIDS)
    else:
        ordinals = parsed
    assert nvml.visible(",".join(entries), UUIDS) == [UUIDS[ordinal] for ordinal in ordinals]


@pytest.mark.parametrize(
    ("setting", "device", "label", "uuid"),
    [
        (None, "auto", "cuda:1", 1),  # the first is busy
        (None, "CUDA", "cuda:1", 1),
        (None, "cuda:0", "cuda:0", 0),
        ("2,0", "auto", "cuda:0", 2),
        ("2,0", "cuda:1", "cuda:1", 0),
        ("GPU-aa,GPU-c", "auto", "cuda:1", 2),
        ("0,-1,1", "auto", "cuda:0", 0),
    ],
)
def test_the_freest_visible_gpu_is_taken_unless_one_is_named(machine, setting, device, label, uuid):
    machine(*three(used_bytes=20 * GIB))
    del os.environ["CUDA_VISIBLE_DEVICES"]
    os.environ |= {} if setting is None else {"CUDA_VISIBLE_DEVICES": setting}
    found = chosen(device=device)
    assert (found.device.label, found.device.uuid, found.backend) == (label, UUIDS[uuid], "cuda")
    assert found.device.free_bytes == USABLE_BYTES - 20 * GIB * (uuid == 0) and not found.notices


def test_unlike_gpus_are_numbered_as_cuda_numbers_them(machine, tmp_path, monkeypatch):
    machine(*three(name="Slow GPU"))
    del os.environ["CUDA_VISIBLE_DEVICES"]
    assert chosen(device="cuda:0").device.name == "Slow GPU"  # CUDA cannot be asked: there is no library
    source = """#include <string.h>
    int cuInit(unsigned flags) { return 0; }
    int cuDeviceGetCount(int *count) { *count = 3; return 0; }
    int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
    int cuDeviceGetUuid(char *out, int at) { memset(out, 0, 16); *out = "\\xcc\\xaa\\xab"[at]; return 0; }
    """
    subprocess.run(
        ["cc", "-shared", "-xc", "-", "-o", tmp_path / "libcuda.so.1"], input=source.encode(), check=True
    )
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{tmp_path}:{os.environ.get('LD_LIBRARY_PATH', '')}")
    assert [gpu.uuid for gpu in nvml.survey().gpus] == [UUIDS[2], UUIDS[0], UUIDS[1]]
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    assert [gpu.uuid for gpu in nvml.survey().gpus] == UUIDS


@pytest.mark.parametrize(("display", "left_bytes"), [(True, GIB), (False, 3 * GIB // 10)])
def test_a_plan_counts_the_context_and_leaves_room_on_a_busy_gpu(machine, llama, display, left_bytes):
    machine(FakeGpu(used_bytes=5 * GIB, display=display))
    planned = plan(Settings(llama))
    assert (planned.device, planned.backend, planned.dtype) == ("cuda:0", "cuda", "bfloat16")
    assert 8000 < planned.max_model_len < 32_768 and planned.runtime_bytes > 600 * MIB
    assert 0 <= USABLE_BYTES - 5 * GIB - left_bytes - planned.total_bytes < 3 * MIB
    with refused("does_not_fit", "the 18.52 GiB free on cuda:0.*\n  --gpu-memory-utilization 0.7"):
        plan(Settings(llama, gpu_memory_utilization=0.9))


def test_utilization_is_a_share_of_what_cuda_calls_the_total(machine, llama):
    machine()
    assert 0 <= 0.9 * USABLE_BYTES - plan(Settings(llama, gpu_memory_utilization=0.9)).total_bytes < 3 * MIB


def test_graphs_are_few_and_in_the_budget(machine, llama):
    machine()
    usual, eager = (plan(Settings(llama, max_num_seqs=20, enforce_eager=eager)) for eager in (False, True))
    assert (usual.graph_sizes, eager.graph_sizes) == ((1, 2, 4, 8, 16, 20), ())
    assert usual.runtime_bytes > eager.runtime_bytes


def test_a_model_too_large_for_the_gpu_is_offered_fewer_bits_or_else_the_cpu(machine, llama, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=64 * GIB, available=60 * GIB))
    monkeypatch.setattr(cgroups, "memory_limits", list)
    machine(FakeGpu(total_bytes=8 * GIB))
    with refused(
        "does_not_fit",
        r"free on cuda:0\)\. .*\n  --quantization int4 .*\n  --offload .*\n  --device cpu .much slower",
    ):
        plan(Settings(llama))
    machine(FakeGpu(total_bytes=4 * GIB))
    with refused("does_not_fit", r"free on cuda:0\)\. .*\n  --offload .*\n  --device cpu "):
        plan(Settings(llama))


def test_unified_memory_is_planned_as_ram_with_the_whole_process_in_it(machine, llama, monkeypatch):
    monkeypatch.setattr(
        psutil, "virtual_memory", lambda: SimpleNamespace(total=120 * GIB, available=99 * GIB)
    )
    monkeypatch.setattr(cgroups, "memory_limits", list)
    machine(FakeGpu(total_bytes=None, capability=(12, 1)))
    device = chosen().device
    assert (device.label, device.total_bytes, device.spare_bytes) == ("cuda:0", 120 * GIB, 81 * GIB)
    assert plan(Settings(llama)).runtime_bytes > 2 * GIB


@pytest.mark.parametrize("setting", ["0", UUIDS[0].replace("GPU", "MIG")])
def test_a_partitioned_gpu_has_only_its_instances_memory(machine, setting):
    machine(FakeGpu(uuid=UUIDS[0], mig_bytes=10 * GIB, reserved_bytes=0))
    os.environ["CUDA_VISIBLE_DEVICES"] = setting
    assert (chosen().device.total_bytes, chosen().device.capability) == (10 * GIB, (8, 9))


def test_an_old_nvml_and_a_lost_gpu_leave_the_rest_usable(machine):
    machine(*three(lost=True), has_memory_v2=False)
    found = chosen()
    assert (found.device.label, found.device.uuid, found.device.free_bytes) == (
        "cuda:0",
        UUIDS[1],
        USABLE_BYTES,
    )
    assert "GPU 0 of nvidia-smi's list does not answer (NVML: GPU is lost)" in told(found)


def on_the_bus(folder, monkeypatch, *devices):
    for slot, (vendor, kind) in enumerate(devices):
        (folder / str(slot)).mkdir()
        (folder / str(slot) / "vendor").write_text(f"{vendor}\n")
        (folder / str(slot) / "class").write_text(f"{kind}\n")
    monkeypatch.setattr(nvml, "PCI_DEVICES", folder)


@pytest.mark.parametrize(
    ("gpu", "facts", "words"),
    [
        (
            {},
            {"torch_cuda": None},
            "built without CUDA. Replace it with a build of torch for CUDA 13.0 or older",
        ),
        ({}, {"driver_cuda": 12_080}, "driver for CUDA 13, and driver 570.124.04 knows only 12.8. Update"),
        ({"capability": (6, 1)}, {}, r"no code for the Stand-in GPU \(compute capability 6.1\).*CUDA 12.6"),
        ({"capability": (12, 0)}, {"torch_cuda": (12, 6)}, "12.8 or newer"),
        ({}, {"nvml_error": pynvml.NVML_ERROR_LIBRARY_NOT_FOUND}, "driver is not installed.*--gpus all"),
        ({}, {"nvml_error": pynvml.NVML_ERROR_DRIVER_NOT_LOADED}, "driver is not loaded"),
        ({}, {"nvml_error": pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH}, "Reboot"),
        ({}, {"nvml_error": pynvml.NVML_ERROR_NO_PERMISSION}, "Insufficient Permissions"),
    ],
)
def test_an_unusable_gpu_is_never_passed_over_in_silence(
    machine, tiny, tmp_path, monkeypatch, caplog, gpu, facts, words
):
    machine(FakeGpu(**gpu), **facts)
    on_the_bus(tmp_path, monkeypatch, ("0x10de", "0x030000"))
    assert plan(Settings(tiny)).device == "cpu"
    [record] = caplog.records
    for options in ({"device": "cuda"}, {"backend": "cuda"}):
        with refused("unsupported", words) as refusal:
            plan(Settings(tiny, **options))
        assert (record.levelname, record.message) == ("WARNING", str(refusal.value))
    assert not chosen(device="cpu").notices and not chosen(backend="cpu").notices


@pytest.mark.parametrize(
    ("devices", "words"),
    [([], ""), ([("0x10de", "0x040300"), ("0x8086", "0x030000")], ""), ([("0x1002", "0x030000")], "AMD")],
)
def test_without_an_nvidia_gpu_only_an_amd_one_is_mentioned(machine, tmp_path, monkeypatch, devices, words):
    machine(nvml_error=pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
    on_the_bus(tmp_path, monkeypatch, *devices)
    found = chosen()
    assert found.device.kind == "cpu" and words in told(found) and bool(found.notices) == bool(words)


def test_a_hidden_or_missing_gpu_is_named(machine):
    machine(*three())
    with refused("bad_setting", r"no cuda:3. Choose from cuda:0 \(Stand-in GPU\), cuda:1"):
        chosen(device="cuda:3")
    with refused("bad_setting", "cpu backend runs on cpu, not on cuda"):
        chosen(device="cuda", backend="cpu")
    assert "--threads has no effect on cuda:0" in told(chosen(threads=2))
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    assert chosen().device.kind == "cpu" and "CUDA_VISIBLE_DEVICES is '', which hides" in told(chosen())


def test_a_gpu_without_bfloat16_gets_float16_and_says_so(machine, llama):
    machine(FakeGpu(name="Tesla T4", capability=(7, 5), total_bytes=40 * GIB))
    report = json.loads(llm("doctor", llama, "--json").stdout)
    assert report["plan"]["dtype"] == report["plan"]["kv_cache_dtype"] == "float16"
    assert report["findings"][0]["message"] == "The Tesla T4 has no bfloat16, so the model runs in float16."
    for name in ("dtype", "kv_cache_dtype"):
        with refused("bad_setting", f"T4 has no bfloat16. Use --{name.replace('_', '-')} float16."):
            plan(Settings(llama, **{name: "bfloat16"}))


def test_a_gpu_that_triton_cannot_use_is_planned_for_the_reference(machine):
    machine(FakeGpu(capability=(6, 1)), torch_cuda=(12, 6))
    found = chosen()
    assert (found.device.kind, found.backend) == ("cuda", "reference")
    assert "too old for Triton" in told(found) and "fraction of the speed" in told(found)
    with refused("unsupported", "too old for Triton. Or use --backend reference."):
        chosen(backend="cuda")


@pytest.mark.parametrize(
    ("lines", "for_gpu", "cuda"),
    [
        ("cuda: Optional[str] = '12.8'\nhip: Optional[str] = None", True, (12, 8)),
        ("cuda = None\nhip = '6.4.43482'", True, None),
        ("cuda: Optional[str] = None", False, None),
    ],
)
def test_torchs_build_is_read_from_its_version_file(tmp_path, monkeypatch, lines, for_gpu, cuda):
    (tmp_path / "version.py").write_text(f"__version__ = '2.11.0'\n{lines}\n")
    spec = ModuleSpec("torch", None, origin=str(tmp_path / "__init__.py"))
    monkeypatch.setattr(torch_build, "find_spec", lambda _: spec)
    assert torch_build.torch_build.__wrapped__() == torch_build.TorchBuild("2.11.0", for_gpu, cuda)


def test_the_doctor_plans_for_one_of_several_gpus_without_torch(llama):
    environment = os.environ | StandIn(three(used_bytes=GIB)).environment()
    command = [sys.executable, "-P", "-X", "importtime", "-m", "snugllm", "doctor", llama, "--enforce-eager"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    imported = {line.split()[-1] for line in done.stderr.splitlines()}
    assert "pynvml" in imported and not imported & {"torch", "triton", "numpy"}
    assert "Stand-in GPU (cuda:1), 23.52 GiB free of 23.52 GiB" in done.stdout
    assert done.stdout.endswith("--max-model-len 32768 --device cuda:1 --enforce-eager\n")
