"""A MoE behind the CPU's expert cache. The same model with its experts resident is the oracle, to the bit."""

import os
import queue
import random
from contextlib import closing
from dataclasses import replace
from functools import partial

import pytest
import torch
from placed import placed, started

from snugllm import Error, Sampling, Settings, plan
from snugllm.engine.home import experts_folder
from snugllm.engine.planning.plan import Stage
from snugllm.engine.service.startup import prepare
from support import GEMMA_4_EXPERTS, MIB, QWEN_3_5_EXPERTS, random_tokens, refused, write_model

SIZES = {"max_model_len": 64, "max_num_seqs": 3, "max_num_batched_tokens": 16, "offload": True}
QWEN = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 40, "num_hidden_layers": 3}
GPT_OSS = {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 8, "sliding_window": 9}
FEW = dict.fromkeys((40, 41, 42), 30.0)  # such a reply repeats itself, so there is something to speculate on


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch, new_home):
    monkeypatch.setenv("SNUGLLM_HOME", new_home(tmp_path / "home"))


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("moe"), "qwen3_moe", **QWEN)


def cached(slots, layers=3, offloaded=None):
    return Stage("cpu", 0, layers, offloaded_end=offloaded or layers, expert_slots=slots)


def busy_replies(service, count=6):
    """More at once than the KV cache holds, and the first is cancelled at its third token."""
    jobs, queues = [], [queue.SimpleQueue() for _ in range(count)]

    def emit(index, event):
        queues[index].put(event)
        if index == 0 and queues[0].qsize() == 3:
            service.loop.cancel(jobs[0])

    with service.loop._mail:
        for index in range(count):
            sampling = Sampling(seed=index, max_tokens=36, logprobs=2, logit_bias=FEW if index % 2 else {})
            request = service.completion_request(
                random_tokens(5 + 4 * index, index), replace(sampling, ignore_eos=True)
            )
            jobs.append(service._job(request, partial(emit, index)))
            service.loop.submit(jobs[-1])
    found = []
    for events in queues[1:]:
        deltas = [events.get(timeout=60)]
        while not deltas[-1].finish_reason:
            deltas.append(events.get(timeout=60))
        found.append([(delta.token_ids, delta.logprobs, delta.top_logprobs) for delta in deltas])
    return found


def reply(service, seed=0):
    request = service.completion_request(random_tokens(9, seed), Sampling(seed=1, max_tokens=8, logprobs=0))
    return [(delta.token_ids, delta.logprobs) for delta in service.stream(request)]


def test_any_size_of_cache_gives_the_same_bits_under_load(qwen):
    def under_load(*stages):
        with placed(*stages, pages=6), closing(prepare(Settings(qwen, **SIZES), "serve").load()) as service:
            return busy_replies(service), service.loop.stats

    expected, misses = under_load()[0], []
    for stage in (*map(cached, (8, 9, 13, 16, 23, 24)), cached(8, offloaded=1), cached(11, offloaded=2)):
        found, stats = under_load(stage)
        assert found == expected, stage
        assert stats.preemptions and stats.accepted_tokens and stats.draft_tokens > stats.accepted_tokens
        misses.append(stats.expert_lookups - stats.expert_hits)
    assert misses[0] > misses[3] > 24 >= misses[5]


@pytest.mark.parametrize(
    ("family", "changes", "options"),
    [
        ("qwen3_moe", QWEN, {"quantization": "int4"}),
        ("qwen3_moe", QWEN | {"mlp_only_layers": [0, 2], "dtype": torch.bfloat16}, {"quantization": "int8"}),
        ("gpt_oss", GPT_OSS, {}),
        ("gemma4_text", GEMMA_4_EXPERTS, {}),
        ("qwen3_5_moe_text", QWEN_3_5_EXPERTS, {}),
    ],
)
def test_each_kind_of_expert_is_written_once_and_read_by_the_next_start(tmp_path, family, changes, options):
    folder, options = write_model(tmp_path / "model", family, **changes), SIZES | options
    with started(folder, **options) as service:
        expected, spec = reply(service), service.model.spec
    written = set()
    for _ in range(2):
        with started(folder, cached(spec.moes[0].num_experts, len(spec.layers)), **options) as service:
            assert reply(service) == expected
        [file] = experts_folder().iterdir()
        written.add((file.name, file.stat().st_mtime_ns))
    assert len(written) == 1


def test_changed_weights_or_settings_are_not_answered_from_the_old_file(tmp_path):
    folder, found = tmp_path / "model", []
    for std, options in ((0.15, {}), (0.2, {}), (0.2, {"quantization": "int8"})):
        write_model(folder, "qwen3_moe", std=std, **QWEN)
        with (
            started(folder, **SIZES | options) as plain,
            started(folder, cached(8), **SIZES | options) as service,
        ):
            found.append(reply(service))
            assert found[-1] == reply(plain)
        assert len([*experts_folder().iterdir()]) == 1
    assert found[0] != found[1] != found[2]


def shrink(path, _):
    os.truncate(path, path.stat().st_size // 2)


def flip_bits(path, service):
    """One in each of the last layer's experts."""
    part, rng = service.plan.parts[-1], random.Random(0)
    experts, size = part.buffers[-1].shape
    with path.open("r+b") as file:
        for expert in range(experts):
            file.seek(at := part.offsets["2.experts"].start + expert * size + rng.randrange(size))
            byte = file.read(1)[0] ^ 1 << rng.randrange(8)
            file.seek(at)
            file.write(bytes([byte]))


def fail_to_read(path, service):
    folder = os.open(path.parent, os.O_RDONLY)
    os.dup2(folder, service.loop.runner.buffers["expert_descriptor"][0])
    os.close(folder)


@pytest.mark.parametrize("damage", [shrink, flip_bits, fail_to_read])
def test_a_damaged_file_ends_replies_with_an_error_and_poisons_no_later_one(qwen, damage, caplog):
    with started(qwen, **SIZES) as service:
        prompt, sampling = random_tokens(40), Sampling(temperature=0, max_tokens=4, logprobs=0)
        expected = [delta.logprobs for delta in service.stream(service.completion_request(prompt, sampling))]
    with started(qwen, cached(8), **SIZES) as service:
        [path] = experts_folder().iterdir()
        descriptor = service.loop.runner.buffers["expert_descriptor"][0]
        with path.open("r+b", buffering=0) as file:
            whole = file.read()
            damage(path, service)
            with refused("engine_failure", "can no longer be read as they were written. Start again"):
                next(service.stream(service.completion_request(prompt, sampling)))
            assert path.exists() == (damage is fail_to_read)  # only the file that failed is removed
            assert "no longer be read" in caplog.text
            os.pwrite(file.fileno(), whole, 0)
            os.dup2(file.fileno(), descriptor)
        assert [d.logprobs for d in service.stream(service.completion_request(prompt, sampling))] == expected


def test_a_full_disk_is_named_and_leaves_no_file(qwen, monkeypatch):
    def full(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("snugllm.engine.runtime.expert_homes.open", full, raising=False)
    with refused("disk_full", "No space left on device.*SNUGLLM_HOME"), started(qwen, cached(8), **SIZES):
        pass
    assert not [*experts_folder().iterdir()]


def test_the_solver_offloads_to_disk_only_when_asked(tmp_path):
    large = QWEN | {"hidden_size": 264, "moe_intermediate_size": 512}
    folder, sizes = write_model(tmp_path / "model", "qwen3_moe", **large), SIZES | {"offload": None}
    least_bytes = plan(Settings(folder, **sizes)).total_bytes - 12 * MIB
    with pytest.raises(Error, match="--offload .*of weights on disk, an estimated"):
        plan(Settings(folder, memory_limit=least_bytes, **sizes))
    planned = plan(Settings(folder, memory_limit=least_bytes, **SIZES))
    assert [each.device for each in planned.placements] == ["cpu", "disk"]
    assert planned.total_bytes <= least_bytes
