"""Starting on a stand-in GPU: the measurement of the overhead, and the fallbacks."""

import gc
import os
import shutil
from contextlib import closing

import pytest
import torch

from gpucheck.stand_in import FakeGpu
from snugllm import Engine, Error, Sampling, Settings, plan
from snugllm.engine.home import note_path
from snugllm.engine.runtime.model_runner import NativeRunner
from snugllm.engine.service.startup import Listener, Process, prepare
from snugllm.kernels import self_test
from snugllm.kernels.cuda.layout import OWN_BYTES
from support import GIB, MIB, llm, random_tokens, their_logits

SMALL = {"max_num_seqs": 1, "max_num_batched_tokens": 2}
PROMPT = random_tokens(3)


@pytest.fixture
def self_tests(monkeypatch):
    """Counts the self-tests, in place of running them."""
    seen = []
    monkeypatch.setattr(self_test, "run_self_test", lambda _, shapes: seen.append(shapes))
    return seen


def prepared_for(model, notices, **options):
    listener = Listener(on_notice=notices.append)
    return prepare(Settings(model, **SMALL | options), "serve", listener, Process(owned=True))


def started(model, **options):
    """The plan in force and what was said, once a reply has been found right."""
    notices = []
    with closing(prepared_for(model, notices, **options).load()) as service:
        [delta] = service.stream(
            service.completion_request(PROMPT, Sampling(temperature=0, max_tokens=1, logprobs=0))
        )
    expected = their_logits(model, PROMPT)[-1].log_softmax(0)
    assert delta.token_ids == (expected.argmax(),) and delta.logprobs[0] == pytest.approx(
        expected.max().item(), abs=1e-4
    )
    return service.plan, " ".join(f"{notice.message} {notice.fix}" for notice in notices)


def test_the_first_start_checks_and_measures_and_the_next_remembers_both(machine, tiny, self_tests):
    gpu = machine(context_bytes=400 * MIB)
    first, said = started(tiny)
    assert (first.backend, first.runtime_measured, said, len(self_tests)) == ("cuda", False, "", 1)
    assert gpu.cuda.used_bytes() == 400 * MIB  # closing gave back all but the context
    assert plan(Settings(tiny, **SMALL)).runtime_bytes == (400 + 160) * MIB + OWN_BYTES < first.runtime_bytes
    started(tiny)
    assert len(self_tests) == 1


@pytest.mark.parametrize("change", [{"driver_cuda": 12_080, "torch_cuda": (12, 8)}, {"name": "Other"}])
def test_another_gpu_or_version_is_checked_and_measured_afresh(machine, tiny, self_tests, change):
    machine()
    started(tiny)
    machine(FakeGpu(**change)) if "name" in change else machine(**change)
    assert not started(tiny)[0].runtime_measured and len(self_tests) == 2


def test_a_larger_context_shrinks_the_cache_and_the_gpu_stays_within_the_budget(machine, tiny, self_tests):
    gpu, notices = machine(context_bytes=900 * MIB), []
    prepared = prepared_for(tiny, notices, memory_limit="1100MiB")
    with closing(prepared.load()) as service:
        announced, memory = prepared.frontend.plan, service.memory["cuda:0"]
        assert memory.now_bytes() == memory.peak_bytes() == memory.when_full_bytes == gpu.cuda.used_bytes()
        assert service.plan.kv_cache_bytes < announced.kv_cache_bytes
        assert gpu.cuda.used_bytes() == service.plan.buffer_bytes + 900 * MIB + OWN_BYTES
        assert gpu.cuda.used_bytes() < service.plan.total_bytes <= 1100 * MIB
    assert [notice.message for notice in notices] == [
        "The runtime measured 901 MiB, which is more than expected."
    ]


def test_a_context_that_leaves_no_room_is_refused_before_any_weight_is_read(
    machine, tiny, self_tests, monkeypatch
):
    gpu = machine(context_bytes=1200 * MIB)
    monkeypatch.setattr(NativeRunner, "load", lambda *_: pytest.fail("weights were read"))
    with pytest.raises(Error, match="more than the budget of 1.00 GiB"):
        started(tiny, memory_limit="1GiB")
    assert gpu.cuda.used_bytes() == 1200 * MIB


def test_one_start_beside_another_program_does_not_bar_the_next(machine, tiny, self_tests):
    machine(context_bytes=1300 * MIB)
    started(tiny)
    machine(context_bytes=450 * MIB)
    started(tiny, memory_limit="1GiB")
    assert plan(Settings(tiny, memory_limit="1GiB", **SMALL)).runtime_measured


def test_the_references_temporaries_do_not_hide_a_larger_context(machine, tiny, self_tests):
    machine()
    usual = started(tiny, backend="reference")[0]
    machine(context_bytes=(450 + 40) * MIB)
    assert "more than expected" in started(tiny, backend="reference")[1] and usual.runtime_bytes > 490 * MIB


def test_an_error_of_cublas_in_a_warm_up_step_falls_back(machine, tiny, self_tests, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`")

    machine()
    monkeypatch.setattr("snugllm.kernels.cuda.backend.CudaBackend.linear", fail)
    planned, said = started(tiny)
    assert planned.backend == "reference" and "warm-up step failed on cuda:0 (CUDA error: CUBLAS" in said


@pytest.mark.parametrize("facts", [{"fault": "init"}, {"torch_cuda": None}])
def test_a_budget_that_moves_to_ram_is_pointed_out(machine, tiny, self_tests, facts):
    machine(**facts)
    assert "now applies to RAM" in started(tiny, memory_limit="4GiB")[1]


def test_a_gpu_that_triton_can_use_beats_a_larger_one(machine, tiny):
    machine(FakeGpu(capability=(6, 1)), FakeGpu(uuid="GPU-1", total_bytes=12 * GIB), torch_cuda=(12, 6))
    assert plan(Settings(tiny)).device == "cuda:1"
    machine(FakeGpu(capability=(7, 0)), torch_cuda=(12, 8))
    assert plan(Settings(tiny)).device == "cpu"


def test_a_cache_that_triton_cannot_write_is_named(machine, tiny, tmp_path):
    machine(triton="real")
    variables = {"TRITON_LIBCUDA_PATH": str(tmp_path), "TRITON_CACHE_DIR": str(tiny / "config.json" / "x")}
    done = llm("chat", tiny, "-p", "Hi", "--backend", "cuda", environment=variables)
    assert done.returncode == 2 and "Set TRITON_CACHE_DIR" in done.stderr


def test_memory_that_went_during_the_download_is_noticed(machine, tiny, self_tests):
    gpu = machine()
    prepared = prepared_for(tiny, [], memory_limit="2GiB")
    gpu.gpus[0].used_bytes = 22 * GIB
    with pytest.raises(Error, match="budget of 2.00 GiB is more than the 1.52 GiB free on cuda:0"):
        prepared.load()


def test_a_start_that_is_cancelled_while_reading_weights_gives_its_buffers_back(machine, tiny, self_tests):
    def cancel(progress):
        if progress.stage == "Loading weights":
            held.append(gpu.cuda.used_bytes())
            raise KeyboardInterrupt

    gpu, held = machine(context_bytes=400 * MIB), []
    with pytest.raises(KeyboardInterrupt):
        prepare(Settings(tiny, **SMALL), "serve", Listener(cancel)).load()
    gc.collect()
    assert held[0] > gpu.cuda.used_bytes() == 400 * MIB


def test_a_gpu_that_nvml_has_lost_is_not_measured_as_empty(machine, tiny, self_tests):
    gpu = machine()
    with closing(prepared_for(tiny, []).load()) as service:
        gpu.gpus[0].uuid = "GPU-other"
        assert service.memory["cuda:0"].peak_bytes() is None


def test_running_out_while_starting_is_a_plain_error(machine, tiny, self_tests):
    machine(context_bytes=23 * GIB)
    with pytest.raises(Error, match="out of memory") as refusal:
        started(tiny, memory_limit="2GiB")
    assert refusal.value.code == "does_not_fit"


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("skip modulate", "The gate kernel differs from the reference"),
        ("abort gather", "self-test crashed (Aborted)"),
    ],
)
def test_a_wrong_or_crashing_kernel_falls_back_to_the_reference_on_the_gpu(machine, tiny, fault, words):
    machine(fault=fault)
    planned, said = started(tiny)
    assert (planned.device, planned.backend, planned.graph_sizes) == ("cuda:0", "reference", ())
    assert words in said and "at a fraction of the speed" in said


def test_without_a_c_compiler_the_real_triton_fails_and_the_command_says_what_to_install(
    machine, tiny, tmp_path
):
    machine(triton="real")
    bare = {"PATH": "", "TRITON_LIBCUDA_PATH": str(tmp_path), "TRITON_CACHE_DIR": str(tmp_path / "triton")}
    assert shutil.which("cc") and "CC" not in os.environ
    done = llm("chat", tiny, "-p", "Hi", "--max-tokens", "2", environment=bare)
    assert done.returncode == 0 and done.stdout and "leaked" not in done.stderr
    assert (
        "takes a C compiler and Python's headers" in done.stderr and "apt install gcc python3." in done.stderr
    )
    assert "made again: in float32, on Stand-in GPU (cuda:0), with the reference backend" in done.stderr
    done = llm("chat", tiny, "-p", "Hi", "--backend", "cuda", environment=bare)
    assert done.returncode == 2 and "Or use --backend reference." in done.stderr


def test_a_failed_capture_falls_back_to_eager(machine, tiny, self_tests):
    gpu = machine(fault="capture")
    planned, said = started(tiny)
    assert (planned.backend, planned.graph_sizes) == ("cuda", ()) and "graph" not in gpu.cuda.log
    assert "could not be captured (CUDA error: operation failed" in said and "slows decoding" in said
    assert started(tiny, enforce_eager=True)[1] == ""


def test_a_capture_that_fails_in_the_check_is_never_tried_here_and_the_kernels_are_still_checked(
    machine, tiny
):
    gpu = machine(fault="capture")
    gpu.fault = ""  # for this process
    planned, said = started(tiny)
    assert (planned.backend, planned.graph_sizes) == ("cuda", ()) and "could not be captured" in said
    assert len([*(note_path("self-tests").parent.iterdir())]) == 1


def test_a_gpu_on_which_torch_cannot_start_falls_back_to_the_cpu_unless_it_was_asked_for(
    machine, tiny, self_tests
):
    machine(fault="init")
    planned, said = started(tiny)
    assert (planned.device, planned.backend) == ("cpu", "cpu")
    assert "could not start on cuda:0 (CUDA unknown error" in said and "runs on the CPU instead" in said
    for options in ({"device": "cuda"}, {"backend": "cuda"}):
        with pytest.raises(Error, match="could not start on cuda:0"):
            started(tiny, **options)


def test_a_check_that_hangs_is_given_up_on(machine, tiny, monkeypatch):
    machine()
    monkeypatch.setattr(self_test, "_MOST_SECONDS", 0.05)
    planned, said = started(tiny)
    assert planned.backend == "reference" and "had not ended" in said


def test_an_engine_made_in_inference_mode_runs_on_the_second_gpu_and_remembers_nothing(
    machine, tiny, self_tests
):
    gpu = machine(FakeGpu(used_bytes=GIB), FakeGpu(uuid="GPU-1"))
    with torch.inference_mode():
        engine = Engine(Settings(tiny, backend="reference", **SMALL))
    with engine:
        assert len([*engine.complete(PROMPT, Sampling(max_tokens=2, ignore_eos=True))]) == 2
    assert (
        gpu.cuda.contexts == [1] and not plan(Settings(tiny, backend="reference", **SMALL)).runtime_measured
    )
