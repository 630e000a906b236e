"""Split plans on the stand-in GPUs, with graphs replayed. The CPU kernels, on one device, are the oracle."""

from contextlib import closing, nullcontext

import pytest
from placed import placed

from gpucheck.stand_in import FakeGpu
from snugllm import Sampling, Settings, plan
from snugllm.engine.models.model import open_model
from snugllm.engine.planning.plan import Stage
from snugllm.engine.runtime.sampler import Sampler
from snugllm.engine.runtime.self_test import self_test_for
from snugllm.engine.scheduling.sequence import Chunk, Sequence
from snugllm.engine.service.startup import Listener, prepare
from snugllm.kernels import self_test
from snugllm.kernels.cuda.backend import CudaBackend
from snugllm.kernels.cuda.checks.comparer import Comparer
from snugllm.kernels.cuda.checks.expert_cache import check_expert_cache
from snugllm.kernels.cuda.layout import OWN_BYTES
from snugllm.kernels.interface import Unavailable
from support import (
    GEMMA_4_EXPERTS,
    GEMMA_4_SHARING,
    MIB,
    QWEN_3_5_EXPERTS,
    VOCABULARY,
    loaded_runner,
    random_tokens,
    write_model,
)

SIZES = {"max_model_len": 80, "max_num_seqs": 4, "max_num_batched_tokens": 64}
QWEN = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "num_hidden_layers": 3}
SHARED = QWEN_3_5_EXPERTS | {"num_hidden_layers": 2, "layer_types": ["full_attention"] * 2}
GPT_OSS = {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 8, "sliding_window": 9}
FIRST, SECOND = "cuda:0", "cuda:1"
PLACEMENTS = {
    "experts in RAM": ("qwen3_moe", QWEN, [Stage(FIRST, 0, 3, True, 3, 5)]),
    "experts with biases in RAM": ("gpt_oss", GPT_OSS, [Stage(FIRST, 0, 2, True, 2, 4)]),
    "experts on the CPU": ("qwen3_5_moe_text", SHARED, [Stage(FIRST, 0, 2, True, 2)]),
    "experts with norms on the CPU": (
        "gemma4_text",
        GEMMA_4_EXPERTS | {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]},
        [Stage(FIRST, 0, 2, True, 1)],
    ),
    "a dense split": (
        "llama",
        {"tie_word_embeddings": True},
        [Stage("cpu", 0, 1), Stage(FIRST, 1, 2, False)],
    ),
    "embeddings on the CPU": (
        "gemma4_text",
        GEMMA_4_SHARING,
        [Stage("cpu", 0, 0), Stage(FIRST, 0, 4, False)],
    ),
    "two GPUs": ("llama", {}, [Stage(FIRST, 0, 1), Stage(SECOND, 1, 2, False)]),
    "two GPUs with a cache each": (
        "qwen3_moe",
        QWEN,
        [Stage(FIRST, 0, 1, True, 1, 4), Stage(SECOND, 1, 3, False, 3, 4)],
    ),
}


def logprobs(runner, prompt_tokens):
    """Of a prompt, then of three sequences at once, which a graph pads, and then of one."""
    sequences = [Sequence(random_tokens(length, length)) for length in (prompt_tokens, 1, 1)]
    for sequence, pages in zip(sequences, ([0, 1, 2, 3, 4], [5], [6]), strict=True):
        sequence.pages.extend(pages)
        sequence.window_pages.extend(pages * ("window_table" in runner.buffers))
    found = []
    for running in (sequences[:1], sequences, sequences[1:2]):
        chunks = [Chunk(each, each.computed, len(each.tokens)) for each in running]
        samplers = [Sampler(Sampling(temperature=0, logprobs=5), [], VOCABULARY) for _ in running]
        found += [pick.likeliest for pick in runner.run(chunks, samplers)]
        for each in running:
            each.computed = len(each.tokens)
            each.tokens.append(7)
    return found


def on_the_cpu(folder, prompt_tokens):
    with placed(), loaded_runner(folder, device="cpu", **SIZES) as (runner, _):
        return [pytest.approx(each, abs=1e-4) for each in logprobs(runner, prompt_tokens)]


@pytest.mark.parametrize("name", PLACEMENTS)
def test_a_split_model_answers_as_a_whole_one_does(machine, tmp_path, name):
    family, changes, stages = PLACEMENTS[name]
    folder, cuda = (
        write_model(tmp_path / "model", family, **changes),
        machine(FakeGpu(), FakeGpu(uuid="GPU-2")).cuda,
    )
    with placed(*stages), loaded_runner(folder, **SIZES) as (runner, planned):
        runner.capture(4)
        cuda.log.clear()
        assert logprobs(runner, 6) == on_the_cpu(folder, 6)
        segments = sum(1 + len(s.offloaded) * s.hands_over for s in stages if s.device != "cpu")
        assert cuda.log.count("graph") == 2 * segments
        for index in cuda.contexts:
            buffer_bytes = planned.placement(f"cuda:{index}").buffer_bytes
            assert cuda.used_bytes(index) == cuda.machine.context_bytes + OWN_BYTES + buffer_bytes


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("moe"), "qwen3_moe", **QWEN)


@pytest.mark.parametrize("early_copies", [False, True])
def test_a_prompts_experts_are_copied_beside_the_layer_before(machine, qwen, early_copies):
    machine(early_copies=early_copies)
    with placed(Stage(FIRST, 0, 3, True, 3, 8)), loaded_runner(qwen, **SIZES) as (runner, _):
        assert logprobs(runner, 64) == on_the_cpu(qwen, 64)


def test_the_stand_in_shows_experts_that_are_used_before_their_copy_is_waited_for(machine, qwen, monkeypatch):
    machine()
    launch = CudaBackend._launch

    def copying_aside(backend, kernel, *arguments, **constants):
        with backend.gpu.aside() if kernel.__name__ == "copy_misses" else nullcontext():
            launch(backend, kernel, *arguments, **constants)

    with placed(Stage(FIRST, 0, 3, True, 3, 8)), loaded_runner(qwen, **SIZES) as (runner, _):
        monkeypatch.setattr(CudaBackend, "_launch", copying_aside)
        assert logprobs(runner, 2) != on_the_cpu(qwen, 2)


def test_the_stand_in_shows_a_residual_that_is_passed_on_before_it_is_waited_for(machine, tiny, monkeypatch):
    machine(FakeGpu(), FakeGpu(uuid="GPU-2"))
    with placed(*PLACEMENTS["two GPUs"][2]), loaded_runner(tiny, **SIZES) as (runner, _):
        monkeypatch.setattr(runner.backends[FIRST].gpu, "wait", lambda: None)
        assert logprobs(runner, 2) != on_the_cpu(tiny, 2)


def test_two_gpus_start_by_vllms_flag_and_each_is_measured(machine, tiny, monkeypatch):
    cuda, notices, tested = machine(FakeGpu(), FakeGpu(uuid="GPU-2"), context_bytes=1200 * MIB).cuda, [], []
    monkeypatch.setattr(self_test, "run_self_test", lambda _, asked: tested.append(asked.device))
    settings = Settings(
        tiny, tensor_parallel_size=2, max_model_len=16, max_num_seqs=1, max_num_batched_tokens=2
    )
    with closing(prepare(settings, "serve", Listener(on_notice=notices.append)).load()) as service:
        assert [notice.code for notice in notices] == ["split_by_layers", "planned_again", "planned_again"]
        assert tested == [FIRST, SECOND] and [*service.memory] == [FIRST, SECOND, "cpu"]
        for index, device in enumerate(tested):
            assert (
                service.memory[device].now_bytes() == cuda.used_bytes(index) <= service.plan.bytes_on(device)
            )
        assert len([*service.stream(service.completion_request([5], Sampling(max_tokens=1)))]) == 1


def test_experts_run_on_the_cpu_if_ram_cannot_be_pinned(machine, tmp_path, monkeypatch):
    folder = write_model(tmp_path / "model", "qwen3_moe", **QWEN | {"moe_intermediate_size": 256})
    machine(fault="register")
    monkeypatch.setattr(self_test, "run_self_test", lambda *_: None)
    sizes, notices = {"max_model_len": 16, "max_num_seqs": 1, "max_num_batched_tokens": 1}, []
    limit_bytes = plan(Settings(folder, **sizes)).total_bytes - MIB // 2
    settings = Settings(folder, memory_limit=limit_bytes, **sizes)
    prepared = prepare(settings, "serve", Listener(on_notice=notices.append))
    assert prepared.frontend.plan.decoder.stage.expert_slots
    with closing(prepared.load()) as service:
        assert [notice.code for notice in notices] == ["no_pinning"] and service.plan.decoder.stage.hands_over
        assert len([*service.stream(service.completion_request([5], Sampling(max_tokens=1)))]) == 1


def test_the_first_use_check_covers_the_expert_cache(machine, qwen, monkeypatch):
    machine()
    with placed(Stage(FIRST, 0, 3, True, 3, 8)):
        asked = self_test_for(open_model(Settings(qwen)).spec, plan(Settings(qwen, **SIZES)))
    assert asked.caches_experts and {
        each.stack for each in asked.matrices if each.use == "linear_by_expert"
    } == {4}
    with closing(Comparer(asked)) as on:
        check_expert_cache(on)
        monkeypatch.setattr(on.backend.gpu, "join", lambda: None)
        with pytest.raises(Unavailable, match="pinned RAM"):
            check_expert_cache(on)
