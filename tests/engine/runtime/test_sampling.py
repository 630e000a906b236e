"""Sampling through the public API, against transformers' own logits processors."""

from collections import Counter

import pytest
import torch
import transformers
from transformers.generation import logits_process as theirs

from snugllm import Engine, Sampling, Settings
from support import edit_json, random_tokens, their_logits

PROMPT = random_tokens(12)


@pytest.fixture(scope="module", params=["cpu", "reference"])
def engine(request, tiny):
    with Engine(Settings(tiny, backend=request.param)) as engine:
        yield engine


def tokens(engine, **options):
    return [token for delta in engine.complete(PROMPT, Sampling(**options)) for token in delta.token_ids]


@pytest.mark.parametrize(
    ("options", "warpers"),
    [
        ({"temperature": 0.3}, [theirs.TemperatureLogitsWarper(0.3)]),
        ({"top_k": 12, "top_p": 0.6}, [theirs.TopKLogitsWarper(12), theirs.TopPLogitsWarper(0.6)]),
        (
            {"temperature": 1.5, "min_p": 0.5},
            [theirs.TemperatureLogitsWarper(1.5), theirs.MinPLogitsWarper(0.5)],
        ),
    ],
)
def test_draws_follow_transformers_distribution(engine, tiny, options, warpers):
    expected = theirs.LogitsProcessorList(warpers)(None, their_logits(tiny, PROMPT)[-1:])[0].softmax(0)
    counts = Counter(tokens(engine, seed=seed, max_tokens=1, **options)[0] for seed in range(500))
    assert all(expected[token] > 0 for token in counts)
    for token, share in enumerate(expected.tolist()):
        assert abs(counts[token] - 500 * share) <= 4 * (500 * share * (1 - share)) ** 0.5 + 2


def test_the_repetition_penalty_is_transformers(engine, tiny):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny)
    output = model.generate(
        torch.tensor([PROMPT]), max_new_tokens=60, repetition_penalty=1.3, eos_token_id=None
    )
    ours = tokens(engine, temperature=0, max_tokens=60, repetition_penalty=1.3, ignore_eos=True)
    assert (
        ours
        == output[0, len(PROMPT) :].tolist()
        != tokens(engine, temperature=0, max_tokens=60, ignore_eos=True)
    )


def test_bias_presence_and_frequency_follow_openais_formula_and_leave_logprobs_alone(engine, tiny):
    options = {"presence_penalty": -1.5, "frequency_penalty": 0.4, "logit_bias": {9: 4.0, 10: -100}}
    deltas = list(
        engine.complete(
            PROMPT, Sampling(temperature=0, max_tokens=40, ignore_eos=True, logprobs=3, **options)
        )
    )
    reply = [delta.token_ids[0] for delta in deltas]
    assert 1 < reply.count(9) < 40
    for at, logits in enumerate(their_logits(tiny, PROMPT + reply[:-1])[len(PROMPT) - 1 :]):
        logprobs = logits.log_softmax(0)
        assert deltas[at].logprobs[0] == pytest.approx(logprobs[reply[at]].item(), abs=1e-4)
        assert list(deltas[at].top_logprobs[0]) == logprobs.topk(3).indices.tolist()
        counts = torch.bincount(torch.tensor(reply[:at], dtype=torch.long), minlength=len(logits))
        logits += 1.5 * (counts > 0) - 0.4 * counts
        logits[9] += 4
        logits[10] -= 100
        assert reply[at] == logits.argmax()


@pytest.mark.parametrize("options", [{"temperature": 1e-12}, {"top_k": 1}, {"top_p": 0}, {"min_p": 1}])
def test_edge_values_are_greedy(engine, options):
    assert tokens(engine, max_tokens=8, **options) == tokens(engine, max_tokens=8, temperature=0)


def test_a_seed_repeats_and_top_k_has_three_ways_of_being_off(engine):
    replies = [tokens(engine, max_tokens=12, seed=5, top_k=top_k) for top_k in (None, 0, -1, 9_999_999)]
    assert replies == [replies[0]] * 4 and replies[0] != tokens(engine, max_tokens=12, seed=-5)


def test_generation_config_gives_the_defaults_and_every_end_id(copy):
    edit_json(copy / "generation_config.json", eos_token_id=[40, 41], do_sample=True, top_k=1)
    with Engine(Settings(copy)) as engine:
        greedy = tokens(engine, max_tokens=8, temperature=0)
        assert tokens(engine, max_tokens=8) == greedy != tokens(engine, max_tokens=8, top_k=0, seed=1)
        for end in (1, 40, 41):  # the first is the tokenizer's
            [delta] = engine.complete(PROMPT, Sampling(logit_bias={end: 100}))
            assert (delta.text, delta.finish_reason) == ("", "stop")
            assert tokens(engine, logit_bias={end: 100}, ignore_eos=True, max_tokens=3) == [end] * 3
