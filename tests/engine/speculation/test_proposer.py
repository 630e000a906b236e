"""What is guessed, and which guesses get a row."""

import random
import tracemalloc
from array import array

import pytest

from snugllm.engine.planning.overhead import ngram_index_bytes
from snugllm.engine.planning.plan import Capacity, StepCost
from snugllm.engine.scheduling.sequence import Sequence
from snugllm.engine.speculation.drafter import Wish
from snugllm.engine.speculation.ngram import NgramIndex
from snugllm.engine.speculation.proposer import Proposer
from support import lines_in

CAPACITY = Capacity(4096, 16, 256, 256, draft_tokens=7)


def proposer(row=0.15, cached=0.0):
    return Proposer(CAPACITY, StepCost(row, cached, 0.0, 0))


def text(count, seed=0, words=50_000):
    return random.Random(seed).choices(range(words), k=count)


def speed(prompt, reply, row):
    """Beside plain decoding, if rows cost what the proposer believes."""
    proposing, sequence, whole, cost = proposer(row), Sequence(prompt), prompt + reply, 0
    while (length := len(sequence.tokens)) < len(whole):
        drafts = proposing.propose({sequence: Wish(len(whole), None)}).get(sequence, [])
        assert length + len(drafts) < len(whole)
        right = next((at for at, token in enumerate(drafts) if token != whole[length + at]), len(drafts))
        sequence.tokens.extend(whole[length : length + right + 1])
        cost += 1 + row * len(drafts)
    return len(reply) / cost


@pytest.mark.parametrize("seed", range(5))
def test_a_guess_is_what_followed_the_same_two_tokens_and_is_made_if_they_came_before(seed):
    whole, lookup = text(400, seed, words=25), NgramIndex(400)
    for length in range(1, 400):
        tokens = whole[:length]
        followers = {tokens[at] for at in range(2, length) if tokens[at - 2 : at] == tokens[-2:]}
        drafts = {token for token, _ in lookup.drafts(array("i", tokens), 1)}
        assert drafts <= followers and bool(drafts) == bool(followers)


def test_the_longest_match_wins_and_one_that_reaches_the_end_repeats():
    def guessed(tokens):
        return [token for token, _ in NgramIndex(99).drafts(array("i", tokens), 5)]

    assert guessed([1, 2, 3, 4, 5, 6, 7, 8, 9, 2, 3, 0, 1, 2, 3]) == [4, 5, 6, 7, 8]
    assert guessed([9, 1, 2, 1, 2]) == [1, 2, 1, 2, 1]


@pytest.mark.parametrize("row", [0.05, 0.15, 0.25])
def test_an_edited_quotation_is_twice_as_fast_and_chance_matches_cost_under_3_per_cent(row):
    prompt = text(3000)
    edited = [token + (at % 50 == 49) for at, token in enumerate(prompt[2400:])]
    assert speed(prompt, edited, row) > 2
    # Among 30 words, nearly every pair has come before and says nothing of the next.
    assert speed(text(1000, 1, words=30), text(1000, 2, words=30), row) > 0.97


def test_proposals_thin_out_as_the_batch_fills_and_as_rows_cost_more():
    def drafts(count, **cost):
        quoting = {Sequence(text(100, seed) + text(30, seed)): Wish(4096, None) for seed in range(count)}
        return sum(map(len, proposer(**cost).propose(quoting).values()))

    assert [drafts(count, row=0.01) for count in (1, 2, 10, 16)] == [7, 14, 6, 0]
    assert drafts(1, row=0.15) > drafts(1, row=0.15, cached=1.0) > drafts(1, row=0.9) == 0
    assert drafts(12, row=0.3) == 0


def test_a_lookups_work_does_not_grow_with_the_context_even_as_it_catches_up():
    def lines_run(context):
        tokens, lookup = array("i", [*range(context), 5, 6]), NgramIndex(1 << 16)
        first = lines_in(lambda: lookup.drafts(tokens, 7))
        for _ in range(context // 2048):
            lookup.drafts(tokens, 7)
        tokens.append(7)
        return first, lines_in(lambda: [*lookup.drafts(tokens, 7)])

    assert lines_run(3000) == lines_run(30_000)


def test_the_lookups_stay_within_the_plan_however_many_sequences_have_run():
    proposing, sequences = proposer(), [Sequence([1, 2, 3]) for _ in range(40)]
    tracemalloc.start()
    for first in range(25):
        proposing.propose(dict.fromkeys(sequences[first : first + 15 + first % 2], Wish(4096, None)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak == pytest.approx(ngram_index_bytes(CAPACITY), rel=0.05)
