"""The scheduler against a model of the cache that records which tokens each slot was computed from."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from snugllm.engine.planning.plan import Capacity
from snugllm.engine.scheduling.scheduler import Scheduler
from snugllm.engine.scheduling.sequence import Sequence
from support import lines_in


def step(scheduler):
    chunks = scheduler.next_batch()
    scheduler.commit(chunks)
    for chunk in chunks:
        if chunk.samples:
            chunk.sequence.tokens.append(7)
    return chunks


@pytest.mark.parametrize("seed", range(120))
def test_every_sequence_reads_its_own_tokens_and_ends_and_no_page_is_lost(seed):
    chance = random.Random(seed)
    capacity = Capacity(96, chance.randint(1, 6), chance.choice([6, 17, 64]), chance.randint(6, 14))
    if seed % 2:
        window = {"windows": chance.randint(1, 3), "window_tokens": chance.choice([1, 5, 16, 23, 200])}
        capacity = replace(capacity, **window, short_tokens=chance.choice([0, 40]))
    if not (speculates := seed % 3):
        capacity = replace(capacity, snapshots=chance.randint(0, 3))
    scheduler, slots, window_slots, limits, states = Scheduler(capacity), {}, {}, {}, {-1: []}

    def contents(sequence, at, drafts=()):
        return len(sequence.tokens) <= capacity.short_tokens, [*sequence.tokens, *drafts][: at + 1]

    def guessed(chunk):
        return scheduler.extend(chunk, chance.choices(range(2), k=chance.randint(0, 20)))

    scored = {}
    pool, stems, arrivals = scheduler.pool, [chance.choices(range(9), k=70) for _ in range(2)], 30
    for _ in range(20_000):
        if arrivals and chance.random() < 0.3:
            group = chance.choice([None, "a", "a", "b"]) if seed % 5 > 1 else None
            sequence = Sequence(chance.choice(stems)[: chance.randint(1, 70)], {8}, group)
            limits[sequence], arrivals = chance.randint(len(sequence.tokens) + 1, 96), arrivals - 1
            if chance.random() < 0.3:
                sequence.score_prompt(0)
                scored[sequence] = []
            scheduler.add(sequence)
        if limits and chance.random() < 0.02:
            del limits[cancelled := chance.choice(list(limits))]
            scheduler.remove(cancelled)
        for sequence in limits if seed % 7 > 4 else ():
            sequence.paused = chance.random() < 0.2
        chunks = scheduler.next_batch()
        assert bool(chunks) == bool(limits) or any(sequence.paused for sequence in scheduler.running)
        assert len(scheduler.running) <= capacity.sequences
        assert not any(chunk.samples and chunk.sequence.paused for chunk in chunks)
        assert all(chunk.start < chunk.end for chunk in chunks)
        assert sum(chunk.end - chunk.start for chunk in chunks) <= capacity.step_tokens
        if speculates and all(chunk.decodes for chunk in chunks):
            chunks = [guessed(chunk) for chunk in chunks]
        for chunk in chunks:
            assert chunk.start + chunk.size <= capacity.context_tokens
            for at in range(chunk.start, chunk.start + chunk.size):
                written = contents(chunk.sequence, at, chunk.drafts)
                slots[chunk.sequence.pages[at // 16], at % 16] = written
                if capacity.windows:
                    window_slots[chunk.sequence.window_pages[at // 16], at % 16] = written
        for chunk in chunks if scheduler.states else ():
            read, written = chunk.sequence.slots
            assert states[read] == [*chunk.sequence.tokens[: chunk.start]] and 0 <= written < capacity.states
            assert sum(written in other.sequence.slots for other in chunks) == 1
            states[written] = [*chunk.sequence.tokens[: chunk.end]]
        for chunk in chunks if capacity.windows else ():
            for at in range(max(0, chunk.start - capacity.window_tokens + 1), chunk.end):
                assert window_slots[chunk.sequence.window_pages[at // 16], at % 16] == contents(
                    chunk.sequence, at
                )
        for chunk in chunks:
            assert all(chunk.start <= at < chunk.end for at in chunk.scored)
            if chunk.sequence in scored:
                scored[chunk.sequence] += chunk.scored
                if chunk.samples:
                    assert scored[chunk.sequence] == [*range(chunk.sequence.prompt_length - 1)]
        scheduler.commit(chunks)
        for chunk in chunks:
            sequence = chunk.sequence
            assert all(
                slots[sequence.pages[at // 16], at % 16] == contents(sequence, at) for at in range(chunk.end)
            )
            if chunk.samples:
                accepted = min(chance.randint(0, len(chunk.drafts)), limits[sequence] - chunk.end - 1)
                sequence.tokens.extend([*chunk.drafts[:accepted], chance.randrange(2)])
                if chunk.drafts:
                    assert scheduler.settle(chunk) == accepted and sequence.pending == 1
                    assert len(sequence.pages) == -(-sequence.computed // 16)
                    assert not sequence.short or sequence.computed <= capacity.short_tokens
                if len(sequence.tokens) == limits[sequence]:
                    del limits[sequence]
                    scheduler.remove(sequence)
        assert pool.free + pool.reusable + pool.held == pool.capacity
        assert pool.held == len({page for sequence in scheduler.running for page in sequence.pages})
        if windows := scheduler.windows:
            held = {page for each in scheduler.running for page in each.window_pages[each.window_start :]}
            assert windows.pool.held == len(held)
            assert windows.pool.free + windows.pool.reusable + len(held) == capacity.window_pages
        if not arrivals and not limits:
            break
    assert (arrivals, limits, pool.held) == (0, {}, 0)
    assert not any(keeper.pool.held for keeper in (scheduler.windows, scheduler.states) if keeper)


@pytest.mark.parametrize("seed", range(40))
def test_a_prompt_that_waits_for_pages_starts_as_soon_as_if_it_were_tried_at_every_step(seed):
    def history(*, forgetful):
        chance, sequences, steps = random.Random(seed), [], []
        windows = {"windows": 3, "window_tokens": 23} if seed % 2 else {}
        scheduler = Scheduler(Capacity(128, 4, 17, 10, **windows))
        for _ in range(300):
            if chance.random() < 0.2:
                sequences.append(Sequence([chance.randrange(2)] * chance.randint(1, 110)))
                scheduler.add(sequences[-1])
            if forgetful:
                scheduler._stuck.clear()
            chunks = step(scheduler)
            steps.append([(sequences.index(chunk.sequence), chunk.start, chunk.end) for chunk in chunks])
            for chunk in chunks:
                if chunk.sequence.generated == 12:
                    scheduler.remove(chunk.sequence)
        return steps

    assert history(forgetful=False) == history(forgetful=True)


def test_a_steps_work_does_not_grow_with_the_context_or_the_queue():
    def lines_run(context, queued):
        pages = context // 16
        scheduler = Scheduler(Capacity(context + 64, 4, context, pages + 4))
        scheduler.add(Sequence(range(context - 15)))
        step(scheduler)
        for _ in range(queued):  # the first finds half of its pages, and has no room for the rest
            scheduler.add(Sequence([*range(context // 2), *[0] * (context // 2)]))
        for _ in range(16):  # until its pages have been named, which happens once
            step(scheduler)
        return lines_in(lambda: [step(scheduler) for _ in range(32)])

    assert lines_run(256, 10) == lines_run(4096, 100)


def distinct(chance, length, **options):
    return Sequence(chance.choices(range(1, 1000), k=length), **options)


def any_kind(chance, capacity):
    """Full attention, with sliding windows, or with linear attention."""
    windows = {"windows": capacity.sequences + 1, "window_tokens": 40}
    return replace(capacity, **chance.choice([{}, windows, {"snapshots": chance.randint(0, 3)}]))


def finish(scheduler, reply_tokens):
    for sequence in [*scheduler.running]:
        if sequence.generated >= reply_tokens:
            scheduler.remove(sequence)


@pytest.mark.parametrize("seed", range(40))
def test_beside_long_prompts_a_short_request_has_its_first_token_within_three_steps(seed):
    chance = random.Random(seed)
    # The cache holds from one to four of the long prompts, and there may be more of them than places.
    capacity = any_kind(chance, Capacity(2048, 4, 64, chance.choice([128, 512])))
    scheduler, system = Scheduler(capacity), chance.choices(range(9), k=chance.choice([0, 20]))
    for _ in range(chance.randint(1, 20)):
        prompt, group = [*system, *distinct(chance, chance.randint(1800, 1900)).tokens], object()
        for _ in range(chance.choice([1, 1, 16])):
            scheduler.add(Sequence(prompt, group=group))
    for _ in range(chance.randint(0, 10)):
        step(scheduler)
    scheduler.add(short := Sequence([*system, *distinct(chance, chance.randint(1, 40)).tokens]))
    for _ in range(3):
        step(scheduler)
    assert short.generated


def test_a_next_turn_is_short_however_long_its_cached_conversation_is():
    scheduler, chance = Scheduler(Capacity(2048, 4, 64, 512)), random.Random(0)
    scheduler.add(first := distinct(chance, 1900))
    while not first.generated:
        step(scheduler)
    scheduler.remove(first)
    for sequence in (distinct(chance, 1000), distinct(chance, 1000), turn := Sequence([*first.tokens, 1, 2])):
        scheduler.add(sequence)
    step(scheduler)
    assert turn.generated


@pytest.mark.parametrize("seed", range(30))
def test_endless_short_requests_do_not_starve_a_long_prompt(seed):
    chance = random.Random(seed)
    capacity = any_kind(chance, Capacity(1024, 4, 64, chance.choice([64, 70, 256])))
    scheduler, reply_tokens = Scheduler(capacity), chance.randint(1, 12)
    longs = [distinct(chance, 900) for _ in range(2)]
    for sequence in (distinct(chance, 200), *longs):
        scheduler.add(sequence)
    # Each prompt in turn gets half of what three streams leave, and may wait for a reply to end.
    for _ in range(2000 // 30 + 3 * (reply_tokens + 5)):
        while len(scheduler.waiting) < 6:
            scheduler.add(distinct(chance, chance.randint(1, 20)))
        step(scheduler)
        finish(scheduler, reply_tokens)
    assert all(sequence.generated for sequence in longs)


@pytest.mark.parametrize("seed", range(30))
def test_requests_come_to_share_the_sequences_equally_and_all_their_choices_end(seed):
    chance = random.Random(seed)
    scheduler, asked, sequences = Scheduler(any_kind(chance, Capacity(256, 16, 256, 256))), {}, []
    for group in "abcde"[: chance.randint(2, 5)]:
        prompt, asked[group] = distinct(chance, chance.randint(1, 60)).tokens, chance.choice([1, 3, 16, 20])
        sequences += (choices := [Sequence(prompt, group=group) for _ in range(asked[group])])
        for choice in choices:
            scheduler.add(choice)
        for _ in range(3):
            step(scheduler)
        assert choices[0].generated
        # Without snapshots each choice computes its own prompt, and 16 * 60 tokens take four steps.
        for _ in range(4):
            step(scheduler)
        shares = Counter(sequence.group for sequence in scheduler.running)
        assert shares.total() == min(16, len(sequences))
        assert all(shares[each] >= min(count, max(shares.values()) - 1) for each, count in asked.items())
    settled = scheduler.preemptions
    while step(scheduler):
        finish(scheduler, 36)
    assert {sequence.generated for sequence in sequences} == {36} and scheduler.preemptions == settled


def test_choices_that_fill_the_cache_give_way_but_only_if_that_makes_room():
    scheduler, chance = Scheduler(Capacity(128, 16, 256, 8)), random.Random(0)
    for _ in range(8):
        scheduler.add(Sequence([1], group="many"))
    step(scheduler)
    scheduler.add(whole := distinct(chance, 120))
    step(scheduler)
    assert scheduler.preemptions == 0
    scheduler.remove(whole)
    scheduler.add(other := distinct(chance, 40))
    step(scheduler)
    assert other.generated and scheduler.preemptions == 3


def test_with_one_place_requests_take_turns():
    scheduler, order = Scheduler(Capacity(64, 1, 16, 4)), ""
    for group in "aaaabbc":
        scheduler.add(Sequence([1], group=group))
    while chunks := step(scheduler):
        order += chunks[0].sequence.group
        finish(scheduler, 1)
    assert order == "abcabaa"


@pytest.mark.parametrize("group", ["one request", None])
@pytest.mark.parametrize("kind", [{}, {"windows": 9, "window_tokens": 40}, {"snapshots": 1}])
def test_a_prompt_that_many_share_is_computed_once(kind, group):
    scheduler, tokens = Scheduler(Capacity(1024, 8, 64, 512, **kind)), 0
    for _ in range(8):
        scheduler.add(Sequence(range(1000), group=group))
    while chunks := step(scheduler):
        tokens += sum(chunk.size for chunk in chunks if chunk.start < 1000)
        finish(scheduler, 9)
    assert tokens == 1000 + 7 * (1000 % 16)


def test_a_long_prompt_does_not_hold_up_a_stream():
    scheduler, stream = Scheduler(Capacity(1024, 4, 32, 128)), Sequence([1])
    scheduler.add(stream)
    step(scheduler)
    scheduler.add(Sequence(range(1000)))
    assert [[chunk.end - chunk.start for chunk in step(scheduler)] for _ in range(3)] == [[1, 31]] * 3


def test_beside_a_stream_scored_prompts_share_part_of_a_step_and_leave_the_rest():
    scheduler, stream = Scheduler(Capacity(1024, 4, 256, 256)), Sequence([1])
    scheduler.add(stream)
    step(scheduler)
    for length, scored in ((1000, True), (1000, True), (100, False)):
        scheduler.add(sequence := Sequence(range(length)))
        if scored:
            sequence.score_prompt(0)
    assert [chunk.end - chunk.start for chunk in step(scheduler)] == [1, 32, 100]
    scheduler.remove(stream)
    scheduler.remove(sequence)
    assert [chunk.end - chunk.start for chunk in step(scheduler)] == [256]


def test_a_later_turn_computes_only_its_new_tokens_on_the_lowest_pages():
    scheduler, first = Scheduler(Capacity(1024, 4, 256, 128)), Sequence(range(70))
    scheduler.add(first)
    step(scheduler)
    scheduler.remove(first)
    scheduler.add(second := Sequence(range(90)))
    [chunk] = step(scheduler)
    assert (chunk.start, second.cached_tokens, list(second.pages)) == (64, 64, [0, 1, 2, 3, 4, 5])


@pytest.mark.parametrize(("kept", "cached"), [(1500, 1488), (1490, 1488), (1000, 992), (997, 992), (500, 0)])
def test_with_windows_a_next_turn_reuses_the_reply_or_else_the_prompt(kept, cached):
    capacity = Capacity(4096, 1, 64, 256, windows=2, window_tokens=100)
    scheduler, first = Scheduler(capacity), Sequence(range(1000))
    scheduler.add(first)
    while len(first.tokens) < 1500:
        step(scheduler)
    scheduler.remove(first)
    scheduler.add(second := Sequence([*first.tokens[:kept], *range(40)]))
    step(scheduler)
    assert second.cached_tokens == cached and capacity.window_pages * 16 < 400


def test_snapshots_serve_a_next_turn_an_edit_and_another_conversation_with_the_same_system_prompt():
    scheduler, end = Scheduler(Capacity(4096, 1, 256, 256, snapshots=3)), 0

    def cached(*messages):
        tokens = [token for letter, length in messages for token in [ord(letter)] * (length - 1) + [end]]
        scheduler.add(sequence := Sequence([*tokens, 1, 2, 3], turn_ends={end}))
        while sequence.generated < 50:
            step(scheduler)
        scheduler.remove(sequence)
        return sequence.cached_tokens

    system, question, answer = ("s", 200), ("q", 100), ("a", 30)
    assert cached(system, question) == 0
    assert cached(system, ("o", 70)) == 192
    assert cached(system, question, answer, ("r", 40)) == 288
    assert cached(system, question, answer, ("e", 40)) == 288


def test_a_long_loop_of_tool_calls_keeps_the_snapshots_of_its_question_and_of_the_system_prompt():
    scheduler, end, think = Scheduler(Capacity(8192, 1, 256, 512, snapshots=3)), 0, [7, 8]

    def cached(tokens):
        scheduler.add(sequence := Sequence([*tokens, *think, 9], turn_ends={end}))
        while sequence.generated < 3:
            step(scheduler)
        scheduler.remove(sequence)
        return sequence.cached_tokens

    system = [1] * 207 + [end]
    history, asked = [*system], 0
    for turn in (10, 20, 30):
        history += [turn] * 47 + [end]
        assert cached(history) == asked
        asked, with_thoughts = len(history), [*history]
        for result in range(turn + 1, turn + 7):
            shared, call = len(with_thoughts), [result] * 29 + [end]
            with_thoughts += think + call
            history += [5, 6, *call]  # as the template writes it once the user has spoken again
            assert cached(with_thoughts) == shared
    assert cached(system + [2] * 47 + [end]) == len(system)
