"""The cuda backend on the stand-in GPU. test_gpu_check.py compares its kernels and compiles them."""

from contextlib import closing

import pytest
import torch

from snugllm import Sampling, Settings
from snugllm.engine.models.model import open_model
from snugllm.engine.runtime.profile import full_step, warm_up
from snugllm.engine.runtime.sampler import Sampler
from snugllm.engine.scheduling.sequence import Chunk, Sequence
from snugllm.kernels.cuda.checks.attention import check_attention
from snugllm.kernels.cuda.checks.comparer import Comparer
from snugllm.kernels.cuda.checks.sampling import check_sample
from snugllm.kernels.cuda.layout import OWN_BYTES, PARTIAL_TOKENS
from snugllm.kernels.cuda.tiles import MOST_SPLITS, attention_splits, matmul_splits
from snugllm.kernels.gpu import Gpu
from snugllm.kernels.interface import Unavailable
from snugllm.kernels.self_test import AttentionShape, SelfTest
from support import VOCABULARY, loaded_runner, random_draws, random_tokens, refused

SIZES = {"max_model_len": 64, "max_num_seqs": 4, "max_num_batched_tokens": 8}
SELF_TEST = SelfTest("cuda:0", "", "float32", "float32", False, 8, 64, (8,), ())


def steps(runner):
    """Prompts, mixed batches and decoding, with other rules, pages and owners at each step."""
    sequences = [Sequence(random_tokens(24, seed)) for seed in range(3)]
    for sequence, pages in zip(sequences, ([5, 0], [1, 4], [3, 2]), strict=True):
        sequence.pages.extend(pages)
    rules = [
        Sampling(temperature=0, logprobs=2),
        Sampling(seed=1, top_k=5, repetition_penalty=1.5),
        Sampling(seed=2, top_p=0.8, logit_bias={7: 3}),
    ]
    # Which sequence, how many tokens, and whether it samples.
    for step in (
        [(0, 8, False)],
        [(0, 7, True)],
        [(0, 1, True), (1, 2, True), (2, 1, False)],
        [(2, 1, True), (0, 1, True), (1, 1, True)],
        [(1, 3, False)],
        [(1, 1, True)],
    ):
        chunks, samplers = [], []
        for index, count, samples in step:
            sequence = sequences[index]
            start, sequence.computed = sequence.computed, sequence.computed + count
            known = Sequence(sequence.tokens[: sequence.computed + (not samples)])
            known.pages = sequence.pages
            chunks.append(Chunk(known, start, sequence.computed))
            samplers += [Sampler(rules[index], known.tokens, VOCABULARY)] * samples
        yield runner.run(chunks, samplers)


def test_a_captured_step_replays_with_other_inputs_as_one_copy_in_one_graph_and_one_copy_out(machine, tiny):
    cuda = machine().cuda
    with loaded_runner(tiny, enforce_eager=True, **SIZES) as (runner, _):
        eager = [*steps(runner)]
        assert "graph" not in cuda.log
    with loaded_runner(tiny, **SIZES) as (runner, planned):
        warm_up(runner, open_model(Settings(tiny)).spec, planned)
        used_bytes, logs = cuda.used_bytes(), []
        cuda.log.clear()
        for picks, expected in zip(steps(runner), eager, strict=True):
            assert [pick.token for pick in picks] == [pick.token for pick in expected]
            for pick, other in zip(picks, expected, strict=True):
                assert pick.logprob == pytest.approx(other.logprob, abs=1e-5)
                assert pick.likeliest == pytest.approx(other.likeliest, abs=1e-5)
            logs.append(cuda.log.copy())
            cuda.log.clear()
        assert logs[2:] == [["copy in", "graph", "copy out"]] * 4
        # An eager step is launches alone too: any other of torch's operations would be logged by its name.
        assert not [name for log in logs for name in log if name.startswith("aten")]
        assert (
            cuda.used_bytes() == used_bytes == cuda.machine.context_bytes + OWN_BYTES + planned.buffer_bytes
        )


@pytest.mark.parametrize(
    "unsafe",
    [lambda x: x[0].item(), lambda x: x.tolist(), lambda x: x + 1, lambda x: x.cpu(), torch.empty_like],
)
def test_the_stand_in_refuses_to_capture_a_host_read_or_an_allocation(machine, unsafe):
    machine()
    gpu = Gpu("cuda:0", "")
    raw = gpu.allocate(8)
    with pytest.raises(Unavailable, match="not permitted when stream is capturing"):
        gpu.capture(lambda: unsafe(raw))


def test_a_step_sends_only_the_edits_in_use(machine, tiny, monkeypatch):
    machine()
    with loaded_runner(tiny, **SIZES) as (runner, planned):
        inputs, sent = runner.stages[0].io._inputs, []
        monkeypatch.setattr(inputs, "send", lambda size, send=inputs.send: sent.append(size) or send(size))
        next(steps(runner))
        assert (
            sent == [planned.decoder.offsets["edits"].start]
            and sent[0] < planned.decoder.arena_bytes["inputs"] / 4
        )


def test_a_step_sends_a_mask_straight_after_the_edits_in_use(machine, tiny, monkeypatch):
    machine()
    with loaded_runner(tiny, **SIZES) as (runner, planned):
        inputs, sent = runner.stages[0].io._inputs, []
        monkeypatch.setattr(inputs, "send", lambda size, send=inputs.send: sent.append(size) or send(size))
        samplers = [Sampler(Sampling(logit_bias={7: 100}), [], VOCABULARY) for _ in range(2)]
        samplers[1].restrict(memoryview((1 << 330).to_bytes(44, "little")))
        assert [pick.token for pick in runner.run(full_step(planned, 2), samplers)] == [7, 330]
        assert sent == [planned.decoder.offsets["edits"].start + 2 * 12 + 44]


@pytest.mark.parametrize("allocation", [1, 2, 3])
def test_refused_pinned_memory_is_not_blamed_on_the_gpu(machine, tiny, allocation):
    machine(fault=f"pin {allocation}")
    with refused("does_not_fit", "refused .* of RAM .*pinned"), loaded_runner(tiny, **SIZES):
        pass


def test_sampling_matches_the_reference_on_flat_and_tied_rows(machine, monkeypatch):
    machine()
    monkeypatch.setattr("snugllm.kernels.cuda.backend._SAMPLER", {"BLOCK": 128})
    monkeypatch.setattr("snugllm.kernels.cuda.backend._SURVEYED_TOKENS", 512)
    monkeypatch.setattr("snugllm.kernels.cuda.backend.OWN_BYTES", 8192)  # so that the rows take two turns
    torch.manual_seed(0)
    with closing(Comparer(SELF_TEST)) as on:
        check_sample(on, *random_draws(48, 1003))
        assert on.worst["sample"] < 0.1


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_logits_that_are_not_numbers_give_a_valid_id_and_a_nan_logprob(machine, tiny, bad):
    machine()
    with loaded_runner(tiny, **SIZES) as (runner, _):
        with runner.backend.gpu.active():
            runner.buffers["norm"][3:4].fill_(bad)
        picks = [pick for picks in steps(runner) for pick in picks]
    assert len(picks) == 7 and all(0 <= p.token < VOCABULARY and p.logprob != p.logprob for p in picks)


def test_a_small_batch_is_split_to_fill_the_gpu_within_the_scratch():
    assert attention_splits(128, 8, 1, decoding=True) == MOST_SPLITS
    assert attention_splits(128, 8 * 16, 16, decoding=True) == 4
    for tokens in range(1, 3000):
        splits = attention_splits(188, 1, tokens, decoding=True)
        assert splits == 1 or splits * tokens <= PARTIAL_TOKENS


def test_a_matmul_is_split_to_fill_the_gpu_and_never_more_for_more_tokens():
    assert matmul_splits(128, 1, 4096, 14_336, room=99) == 8
    assert matmul_splits(128, 1, 4096, 14_336, room=3) == 3
    assert matmul_splits(128, 1, 128_256, 4096, room=99) == 1
    splits = [matmul_splits(128, tiles, 1024, 4096, room=99) for tiles in range(1, 99)]
    assert splits == sorted(splits, reverse=True) and splits[-1] == 1


def test_attention_merges_more_splits_than_it_reads_at_once(machine):
    """In float32, the check's lone token has 16 splits, and heads of 256 channels are merged 8 at a time."""
    cuda = machine(processors=8).cuda
    with closing(Comparer(SELF_TEST)) as on:
        check_attention(on, AttentionShape(2, 1, 256, False, sinks=True))
    assert [name for name in cuda.log if name in ("attend", "merge")][-1] == "attend"
