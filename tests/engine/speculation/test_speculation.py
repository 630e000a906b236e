"""Speculation changes how many steps a reply takes, and nothing else. Plain decoding is the oracle."""

import queue
from contextlib import closing
from dataclasses import replace

import pytest
import torch
import transformers
from speculating import replies, started, tell_the_future, tokens, varied_requests

from snugllm import Error, Sampling, Settings, plan
from support import QWEN_3_5, VOCABULARY, edit_json, random_tokens, their_logits, write_model

MODELS = {
    "llama": {},
    "gemma3_text": {
        "head_dim": 12,
        "sliding_window": 5,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "qwen3_5_text": QWEN_3_5,
    "phi3": {  # it is computed again when it outgrows 64 tokens
        "pad_token_id": 0,
        "original_max_position_embeddings": 64,
        "rope_scaling": {"type": "longrope", "short_factor": [1.0] * 6, "long_factor": [3.0] * 6},
    },
}


@pytest.mark.parametrize("family", MODELS)
def test_every_delta_is_the_same_to_the_bit_alone_in_a_batch_and_when_set_aside(tmp_path, family):
    folder = write_model(tmp_path, family, **MODELS[family])
    with started(folder, speculation=False) as service:
        expected = replies(service, varied_requests(service))
        assert service.loop.stats.draft_tokens == 0
    assert expected[4][-1].stop_string and len(expected[8]) == 14 and len(expected[0]) == 108
    with started(folder) as service:
        requests, loop = varied_requests(service), service.loop
        loop.scheduler.pool.capacity = 9
        tell_the_future(service, requests, map(tokens, expected))
        assert replies(service, requests) == expected and loop.stats.preemptions
        for request, deltas in zip(requests, expected, strict=True):
            before = loop.stats
            assert replies(service, [request]) == [deltas]
            accepted = loop.stats.accepted_tokens - before.accepted_tokens
            assert 0 < accepted < len(deltas)
        assert loop.stats.held_pages == 0 and loop.stats.draft_tokens > loop.stats.accepted_tokens


def test_lookup_saves_steps_and_a_next_turn_reuses_the_pages_of_accepted_tokens(tiny):
    def converse(**options):
        with started(tiny, **options) as service:
            steps, run = [], service.loop.runner.run
            service.loop.runner.run = lambda *arguments: steps.append(None) or run(*arguments)
            sampling = Sampling(seed=1, max_tokens=90, logit_bias={40: 30, 41: 28}, logprobs=1)
            [first] = replies(service, [service.completion_request([5], sampling)])
            counts = len(steps), service.loop.stats
            second = [*service.stream(service.completion_request([5, *tokens(first)], sampling))]
        return first, second, *counts

    *plain, plain_steps, _ = converse(speculation=False)
    first, second, steps, load = converse()
    assert [first, second] == plain and second[0].cached_tokens == 80
    assert steps == plain_steps - load.accepted_tokens < plain_steps / 2
    assert load.accepted_tokens < load.draft_tokens


def test_a_reader_that_fails_or_leaves_among_accepted_tokens_hears_no_more_and_holds_no_page(tiny):
    with started(tiny) as service:
        request, heard = service.completion_request([40] * 30, Sampling(logit_bias={40: 100})), []
        ended = queue.SimpleQueue()

        def emit(event):
            heard.append(event)
            if isinstance(event, Error):
                ended.put(service.loop.stats)
            elif len(heard) == 3:
                raise KeyError

        service.loop.submit(service._job(request, emit))
        load = ended.get(timeout=120)
        assert (load.accepted_tokens, load.held_pages) == (7, 0)
        with closing(service.stream(request)) as deltas:
            assert tokens(next(deltas) for _ in range(3)) == [40] * 3
        replies(service, [replace(request, max_tokens=1)])
        assert len(heard) == 4 and service.loop.stats.held_pages == 0


def check_against_transformers(service, folder, count):
    """Where sums depend on the step's size, the logprobs are only close."""
    prompt = random_tokens(3)
    sampling = Sampling(temperature=0, max_tokens=count, ignore_eos=True, logprobs=0, repetition_penalty=1.1)
    requests = [service.completion_request(prompt, sampling)]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    lengths = {"max_new_tokens": count, "eos_token_id": None}
    [whole] = model.generate(torch.tensor([prompt]), repetition_penalty=1.1, **lengths).tolist()
    tell_the_future(service, requests, [whole[3:]])
    [deltas] = replies(service, requests)
    theirs = their_logits(folder, whole)[2:-1].log_softmax(1)[range(count), whole[3:]]
    assert tokens(deltas) == whole[3:]
    assert [delta.logprobs[0] for delta in deltas] == pytest.approx(theirs.tolist(), abs=1e-4)
    assert 0 < service.loop.stats.accepted_tokens < service.loop.stats.draft_tokens


@pytest.mark.parametrize(("family", "options"), [("llama", {"backend": "reference"}), ("gpt_neox", {})])
def test_the_reference_and_transformers_speculate_when_asked(tmp_path, family, options):
    folder = write_model(tmp_path, family)
    assert plan(Settings(folder, **options)).capacity.draft_tokens == 0
    with started(folder, speculation=True, max_num_seqs=1, **options) as service:
        check_against_transformers(service, folder, 30)


def test_on_a_gpu_it_is_on_unless_turned_off_and_its_steps_are_captured(machine, tmp_path, monkeypatch):
    folder = write_model(tmp_path, num_hidden_layers=1)
    cuda, sizes = machine().cuda, {"max_num_seqs": 1, "max_num_batched_tokens": 8}
    assert plan(Settings(folder, speculation=False, **sizes)).graph_sizes == (1,)
    monkeypatch.setattr("snugllm.engine.service.replanning.check_kernels", lambda *_: None)
    with started(folder, threads=None, **sizes) as service:
        assert service.plan.graph_sizes == (1, 2, 4, 8)
        cuda.log.clear()
        check_against_transformers(service, folder, 9)
        assert set(cuda.log) == {"copy in", "graph", "copy out"}


@pytest.mark.parametrize(
    ("family", "changes"), [("mamba", {}), ("gemma2", {"head_dim": 12, "sliding_window": 7})]
)
def test_it_is_refused_for_a_state_that_cannot_be_wound_back(tmp_path, family, changes):
    folder = write_model(tmp_path, family, **changes)
    with (
        pytest.raises(Error, match="cannot be wound back"),
        started(folder, speculation=True, max_num_seqs=1),
    ):
        pass


def test_the_plan_holds_its_rows_and_knows_that_other_experts_make_a_row_dearer(copy):
    on, off = (plan(Settings(copy, max_num_seqs=1, speculation=value)) for value in (None, False))
    assert [
        buffer.shape for each in (on, off) for buffer in each.decoder.buffers if buffer.name == "logits"
    ] == [
        (8, VOCABULARY),
        (1, VOCABULARY),
    ]
    assert on.runtime_bytes > off.runtime_bytes
    experts = {"num_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 512}
    edit_json(copy / "config.json", model_type="qwen3_moe", **experts)
    (copy / "model.safetensors").unlink()
    assert on.step_cost.row < 0.2 < 0.8 < plan(Settings(copy)).step_cost.row < 1


@pytest.mark.parametrize("sizes", [{"max_model_len": 2}, {"max_model_len": 5}, {"max_num_batched_tokens": 3}])
def test_the_smallest_plans_start_and_fill_their_context(tiny, sizes):
    with started(tiny, **sizes) as service:
        [deltas] = replies(service, [service.completion_request([40], Sampling(logit_bias={40: 100}))])
        assert tokens(deltas) == [40] * (service.plan.max_model_len - 1)
