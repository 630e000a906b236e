"""The plan is what gets allocated, and the process stays inside it."""

import ctypes
import mmap
import re
import shutil
import subprocess
import sys
import threading
import tracemalloc
from contextlib import closing
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from snugllm import Engine, Error, Sampling, Settings
from snugllm.engine.hardware.processes import resident_bytes
from snugllm.engine.models.model import open_model
from snugllm.engine.planning.buffers import largest_work
from snugllm.engine.runtime.model_runner import NativeRunner
from snugllm.engine.runtime.profile import Profile, full_step, peak_resident_bytes
from snugllm.engine.runtime.sampler import Sampler
from snugllm.engine.service import replanning
from snugllm.engine.service.startup import Process, prepare
from snugllm.kernels.registry import BUILT_IN
from support import (
    GEMMA_4_SHARING,
    GIB,
    MIB,
    QWEN_3_5_EXPERTS,
    REAL_MODEL,
    edit_json,
    loaded_runner,
    write_model,
)

BENCH = Path(__file__).parents[3] / "scripts" / "bench.py"
SHAPES = {"llama": {}, "qwen3_5_moe_text": QWEN_3_5_EXPERTS, "gemma4_text": GEMMA_4_SHARING}


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("family", SHAPES)
def test_the_buffers_are_exactly_the_plans(tmp_path, family, backend, monkeypatch):
    tiny = write_model(tmp_path, family, **SHAPES[family])
    mapped, real = [], mmap.mmap
    monkeypatch.setattr(
        mmap, "mmap", lambda file, size, **options: mapped.append(size) or real(file, size, **options)
    )
    with loaded_runner(tiny, backend=backend) as (runner, plan):
        assert mapped == [plan.weights_bytes, plan.kv_cache_bytes, *mapped[2:]]
        assert sum(mapped) == plan.total_bytes - plan.runtime_bytes
        found = {name: (tuple(array.shape), array.nbytes) for name, array in runner.buffers.items()}
        assert found == {buffer.name: (buffer.shape, buffer.size_bytes) for buffer in plan.decoder.buffers}
        spans = sorted((torch.as_tensor(array).data_ptr(), array.nbytes) for array in runner.buffers.values())
        assert all(start + size <= after for (start, size), (after, _) in pairwise(spans))


def growth_during_the_largest_step(backend):
    """At their peaks: resident memory, which sees native allocations, and what Python and numpy allocate."""
    with loaded_runner(REAL_MODEL, backend=backend, max_model_len=512) as (runner, plan):
        chunks, spec = full_step(plan, plan.max_num_batched_tokens), open_model(Settings(REAL_MODEL)).spec
        samplers = [Sampler(Sampling(top_k=9, top_p=0.9, logprobs=20), [], spec.vocab_size) for _ in chunks]
        runner.run(chunks, samplers)
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = resident_bytes()
        tracemalloc.start()
        runner.run(chunks, samplers)
        traced = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        bound = BUILT_IN[backend].transient_bytes(
            largest_work(spec, plan.decoder.weights, plan.max_num_batched_tokens)
        )
        return peak_resident_bytes() - before, traced, bound


def test_a_step_allocates_nothing_large_outside_the_plan(real_engine):
    resident, traced, bound = growth_during_the_largest_step("cpu")
    assert bound == 0 and resident < MIB and traced < 64 * 1024  # one row of logits is 192 KiB


def test_the_reference_allocates_within_its_declared_bound(real_engine):
    resident, _, bound = growth_during_the_largest_step("reference")
    assert MIB < resident <= bound


def with_first_layers(layers, folder):
    """The real tokenizer, vocabulary and widths, which are what the memory outside the buffers follows."""
    source, kept = open_model(Settings(REAL_MODEL)).checkpoint.source.path, re.compile(r"layers\.(\d+)")
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = load_file(source / "model.safetensors")
    names = [name for name in tensors if all(int(index) < layers for index in kept.findall(name))]
    save_file({name: tensors[name] for name in names}, folder / "model.safetensors")
    edit_json(folder / "config.json", num_hidden_layers=layers)
    return folder


@pytest.mark.parametrize("layers", [2, pytest.param(30, marks=pytest.mark.slow)])
def test_a_server_under_the_worst_load_stays_inside_its_plan(real_engine, tmp_path, layers):
    model = with_first_layers(layers, tmp_path / "model")
    command = [sys.executable, BENCH, "memory", "--model", model, "--max-model-len", "512"]
    table = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    cold, warm = [tuple(map(int, row)) for row in re.findall(r"\| (\d+) \| (\d+) \|", table)]
    assert cold[1] <= cold[0] and warm[0] - 300 <= warm[1] <= warm[0]


def test_closing_returns_the_memory_and_the_threads(real_engine):
    before, threads = resident_bytes(), threading.active_count()
    with Engine(Settings(REAL_MODEL, threads=3)) as engine:
        assert resident_bytes() > before + engine.plan.weights_bytes * 0.9
    assert resident_bytes() < before + 100 * MIB
    assert threading.active_count() <= threads


def started_with_a_runtime_of(size_bytes, monkeypatch, tmp_path, **options):
    monkeypatch.setenv("SNUGLLM_HOME", str(tmp_path))
    monkeypatch.setattr(replanning, "profile", lambda *_: Profile(size_bytes, 0))
    prepared = prepare(Settings(REAL_MODEL, **options), "chat", process=Process(owned=True))
    with closing(prepared.load()) as service:
        return prepared.frontend.plan, service.plan


def test_a_larger_runtime_shrinks_only_what_was_left_unset(real_engine, monkeypatch, tmp_path):
    announced, final = started_with_a_runtime_of(560 * MIB, monkeypatch, tmp_path, memory_limit="1GiB")
    assert final.max_model_len < announced.max_model_len == 8192
    assert final.runtime_bytes > 560 * MIB and final.total_bytes <= GIB


def test_a_larger_runtime_is_refused_before_any_weight_is_read(real_engine, monkeypatch, tmp_path):
    monkeypatch.setattr(NativeRunner, "load", lambda *_: pytest.fail("weights were read"))
    with pytest.raises(Error, match="more than the budget"):
        started_with_a_runtime_of(560 * MIB, monkeypatch, tmp_path, memory_limit="1GiB", max_model_len=8192)
