"""MTP heads, draft models, and the rollback of recurrent states."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
import transformers
from drafted import always_draft, write_head
from llama_cpp_tools import convert, needs_llama_cpp
from placed import placed
from speculating import SIZES, replies, started, tokens, varied_requests

from snugllm import Error, Sampling, Settings, plan
from snugllm.engine.models.model import open_model
from snugllm.engine.planning.advice.remedies import find_remedies
from snugllm.engine.planning.plan import Stage, StepCost
from snugllm.engine.planning.problem import pose
from snugllm.engine.speculation.costs import Costs
from support import QWEN_3_5, QWEN_3_5_EXPERTS, edit_json, random_tokens, refused, write_model

HYBRIDS = {"qwen3_5_text": QWEN_3_5, "qwen3_5_moe_text": QWEN_3_5_EXPERTS}
GREEDY = Sampling(temperature=0, max_tokens=20, ignore_eos=True)


def with_head(folder, family="qwen3_5_text"):
    model = transformers.AutoModelForCausalLM.from_pretrained(write_model(folder, family, **HYBRIDS[family]))
    return model, write_head(folder, model.model)


def check_guesses(service, model, head, sampling=GREEDY):
    always_draft(service, heard := [])
    replies(service, [service.completion_request(random_tokens(30), sampling)])
    assert len(heard) > 1
    for known, found in heard[:2] + heard[-1:]:
        theirs = [*head.guesses(model, known, len(found))]
        assert [each.token for each in found] == [token for token, _ in theirs]
        assert [each.logprob for each in found] == pytest.approx([value for _, value in theirs], abs=1e-4)


@pytest.mark.parametrize("family", HYBRIDS)
def test_an_mtp_heads_guesses_match_transformers_layers(tmp_path, family):
    model, head = with_head(tmp_path, family)
    with started(tmp_path) as service:
        assert service.plan.drafter == "mtp"
        check_guesses(service, model, head)


@pytest.mark.parametrize("family", [pytest.param(each, marks=needs_llama_cpp) for each in HYBRIDS])
def test_so_do_those_of_a_head_that_llama_cpp_converted(tmp_path, family):
    model, head = with_head(folder := tmp_path / "model", family)
    edit_json(folder / "config.json", mtp_num_hidden_layers=1)
    convert(folder, file := tmp_path / "m.gguf", has_tokenizer=True)
    with started(file, dtype="float32") as service:
        assert service.plan.drafter == "mtp"
        check_guesses(service, model, head)


def test_on_a_gpu_the_head_and_the_rollback_are_in_graphs(machine, tmp_path, monkeypatch):
    model, head = with_head(tmp_path)
    cuda, sizes = machine().cuda, {"max_num_seqs": 1, "max_num_batched_tokens": 32, "threads": None}
    monkeypatch.setattr("snugllm.engine.service.replanning.check_kernels", lambda *_: None)
    monkeypatch.setattr(
        "snugllm.engine.service.replanning.measured_step_cost", lambda *_: StepCost(0, 0, 0, 0)
    )
    monkeypatch.setattr("snugllm.engine.runtime.profile._run_full", lambda *_: None)
    with started(tmp_path, speculative_config={"num_speculative_tokens": 1}, **sizes) as service:
        check_guesses(service, model, head, Sampling(temperature=0, max_tokens=4, ignore_eos=True))
        assert set(cuda.log[len(cuda.log) - cuda.log[::-1].index("graph") - 12 :]) <= {
            "copy in",
            "graph",
            "copy out",
        }


def test_a_head_takes_its_embeddings_from_the_first_stage(machine, tmp_path, monkeypatch):
    model, head = with_head(tmp_path)
    machine()
    stages = Stage("cpu", 0, 3), Stage("cuda:0", 3, 4, embeds=False)
    with placed(*stages), started(tmp_path, backend="reference", speculation=True, threads=None) as service:
        check_guesses(service, model, head)


@pytest.mark.parametrize("drafter", ["mtp", "qwen3_5_text", "gemma3_text"])
def test_a_reply_has_the_same_bits_whatever_drafts_for_it(tmp_path, drafter):
    with_head(folder := tmp_path / "model")
    with started(folder, speculation=False) as service:
        expected = replies(service, varied_requests(service))
    changes = {"head_dim": 12, "sliding_window": 5} if drafter == "gemma3_text" else QWEN_3_5
    draft = None if drafter == "mtp" else write_model(tmp_path / "draft", drafter, **changes)
    with started(folder, draft_model=draft) as service:
        assert replies(service, varied_requests(service)) == expected
        service.loop.scheduler.pool.capacity = max(9, service.loop.scheduler.pool._never_used)
        always_draft(service)
        assert replies(service, varied_requests(service)) == expected
        stats = service.loop.stats
        assert stats.draft_tokens > 100 and stats.held_pages == 0
        if draft:
            assert service.loop._proposer.model.scheduler.pool.held == 0


@pytest.mark.parametrize(
    ("family", "changes"),
    [("qwen3_5_text", QWEN_3_5), ("gemma3_text", {"head_dim": 12, "sliding_window": 5})],
)
def test_a_model_that_drafts_for_itself_is_always_right(tmp_path, family, changes):
    """Which it is only if its own KV cache and states follow the reply, with each token's random number."""
    folder = write_model(tmp_path, family, **changes)
    with started(folder, draft_model=folder) as service:
        always_draft(service)
        for seeds in ((1,), (1, 2)):  # the first prompt is then found in the draft's prefix cache
            asked = [
                (random_tokens(40, seed), Sampling(seed=seed, max_tokens=41, ignore_eos=True))
                for seed in seeds
            ]
            found = replies(service, [service.completion_request(*each) for each in asked])
            assert all(0 <= each[-1].draft_tokens - each[-1].accepted_tokens <= 3 for each in found)
            assert all(each[-1].accepted_tokens > 20 for each in found)


@pytest.mark.parametrize("right", range(5))
def test_drafts_that_are_right_for_so_many_tokens_leave_plain_decodings_states(tmp_path, right):
    folder, states = write_model(tmp_path, "qwen3_5_text", **QWEN_3_5), {}

    def run(future=None):
        with started(folder, speculation=future is not None) as service:
            loop, prepare = service.loop, service.loop._prepare

            def note(chunks):
                [(sequence, buffers)] = [(chunk.sequence, loop.runner.buffers) for chunk in chunks]
                held = [
                    buffers[f"{at}.{name}"][sequence.slots[0]]
                    for at in range(3)
                    for name in ("state", "conv_state")
                ]
                seen = np.concatenate([each.ravel() for each in held]) * bool(sequence.computed)
                assert np.array_equal(states.setdefault(sequence.computed, seen), seen)
                return prepare(chunks)

            def propose(wishes):
                later = {each: [*future[each.generated :], *[0] * 4] for each in wishes}
                return {each: [*ids[:right], *(id ^ 1 for id in ids[right:4])] for each, ids in later.items()}

            loop._prepare, loop._proposer.propose = note, propose
            return replies(service, [service.completion_request(random_tokens(17), GREEDY)])[0]

    expected = run()
    known = len(states)
    found = run(tokens(expected))
    assert found == expected and len(states) == known
    assert found[-1].accepted_tokens == 19 - math.ceil(19 / (1 + right))


def test_a_head_is_left_out_where_it_would_cost_the_context_that_was_asked_for(tmp_path):
    with_head(tmp_path)
    sizes = {"max_model_len": 512, "max_num_seqs": 1, "max_num_batched_tokens": 8}
    whole, bare = (
        plan(Settings(tmp_path, **sizes, speculative_config=each)) for each in (None, {"method": "ngram"})
    )
    assert (whole.drafter, bare.drafter) == ("mtp", "ngram")
    assert whole.total_bytes - bare.total_bytes == pytest.approx(whole.drafter_bytes, abs=3 * 4096)
    tight = plan(Settings(tmp_path, **sizes, memory_limit=bare.total_bytes))
    assert (tight.drafter, tight.max_model_len) == ("ngram", 512)


def test_a_draft_model_is_in_the_plan_and_has_its_own_quantisation(tiny):
    def planned(**options):
        return plan(Settings(tiny, **SIZES, **options))

    alone, both = planned(), planned(speculative_config={"model": str(tiny), "num_speculative_tokens": 2})
    assert both.total_bytes - alone.total_bytes == pytest.approx(both.drafter_bytes, rel=0.1)
    assert (both.weights_bytes, both.capacity.draft_tokens) == (2 * alone.weights_bytes, 2)
    narrow = planned(draft_model=tiny, draft_quantization="int8")
    assert narrow.quantization is None and narrow.drafter_bytes < both.drafter_bytes
    assert planned(speculative_config={"method": "eagle3", "model": "no/such"}).drafter == "ngram"


def test_a_remedy_leaves_out_a_draft_model_that_does_not_fit(tiny):
    alone = Settings(tiny, **SIZES)
    alone = replace(alone, memory_limit=plan(alone).total_bytes)
    for draft in ({"draft_model": tiny}, {"speculative_config": {"model": str(tiny)}}):
        settings = replace(alone, **draft)
        remedies = find_remedies(pose(open_model(settings), settings, "serve"))
        [remedy] = [each for each in remedies if each.codes == ("no_draft",)]
        assert remedy.plan.drafter == plan(remedy.settings).drafter == "ngram"


def test_a_model_in_vllms_option_that_cannot_draft_is_left_out_with_a_warning(tiny, copy):
    edit_json(copy / "config.json", model_type="some_assistant", architectures=["SomeAssistant"])
    for draft in (
        {"model": str(copy)},
        {"model": str(copy / "gone")},
        {"model": str(tiny), "quantization": "awq"},
    ):
        settings = Settings(tiny, speculative_config=draft | {"num_speculative_tokens": None})
        assert plan(settings).drafter == "ngram"
        assert [each.code for each in open_model(settings).notices] == ["draft_unused"]
        with pytest.raises(Error):
            plan(Settings(tiny, draft_model=draft["model"], draft_quantization=draft.get("quantization")))


def test_a_draft_with_another_vocabulary_is_refused_before_its_weights_are_read(tiny, copy):
    stored = json.loads((copy / "tokenizer.json").read_text())
    ids = stored["model"]["vocab"]
    first, second = (text for text, at in ids.items() if at in (37, 38))
    ids[first], ids[second] = ids[second], ids[first]
    (copy / "tokenizer.json").write_text(json.dumps(stored))
    with refused("bad_setting", "another vocabulary.*token 37"), started(tiny, draft_model=copy):
        pass
    (copy / "model.safetensors").unlink()
    edit_json(copy / "config.json", vocab_size=2000)
    with refused("bad_setting", "2,000 tokens, against 331"):
        plan(Settings(tiny, draft_model=copy))


@pytest.mark.parametrize(
    ("options", "fact"),
    [
        ({"draft_model": "x", "speculation": False}, "contradict"),
        ({"draft_quantization": "int4"}, "No draft model"),
        ({"speculative_config": {"num_speculative_tokens": 0}}, "num_speculative_tokens is 0"),
        ({"draft_model": "a/b", "speculative_config": {"model": "c/d"}}, "both name"),
    ],
)
def test_settings_that_cannot_draft_are_refused(tiny, options, fact):
    with pytest.raises(Error, match=fact):
        plan(Settings(tiny, **options))


def test_costs_follow_the_times_of_steps_and_forget_a_slow_spell():
    costs = Costs(StepCost(0.15, 0, 0, 0, draft_round=0.1))
    for drafts, seconds in [(0, 0.05), (3, 0.055), (7, 0.2)] * 5:
        costs.time_step([9], drafts, seconds)
    costs.time_round(0.3)  # which read a prompt
    assert costs.of_round == 0.1
    for _ in range(8):
        costs.time_round(0.01)
    relative = [
        cost / costs.of_step([9], 0)
        for cost in (costs.of_step([9], 3), costs.of_step([9], 7), costs.of_round)
    ]
    assert relative == pytest.approx([1.1, 4, 0.2])
    for _ in range(300):
        costs.time_step([9], 0, 0.05)
    assert costs.of_step([9], 7) == pytest.approx(1 + 7 * 0.15)
