"""The memory of compiled grammars is conserved."""

import random
from collections import Counter

import pytest

from snugllm.engine.text.structured.pool import LARGE_POOL_BYTES, GrammarPool, charge_bytes


@pytest.mark.parametrize("seed", range(20))
def test_a_pool_keeps_to_its_size_and_never_evicts_a_grammar_in_use(seed):
    chance, pool, replies, compiled = random.Random(seed), GrammarPool(LARGE_POOL_BYTES), Counter(), {}
    sizes = {text: charge_bytes(text, int(2 ** chance.uniform(16, 27))) for text in "abcdefghijkl"}
    for _ in range(300):
        text, action = chance.choice([*sizes]), chance.random()
        if action < 0.2:
            pool.find(text, sizes[text]).failed |= chance.random() < 0.2
        elif action < 0.6 and replies:
            pool.release(text := chance.choice([*replies]))
            replies -= {text: 1}
        else:
            wanted = replies + Counter([text])
            needed = sum(sizes[each] + n * ((64 << 10) + sizes[each] // 32) for each, n in wanted.items())
            assert pool.reserve(text, sizes[text]) == (needed <= LARGE_POOL_BYTES)
            if needed <= LARGE_POOL_BYTES:
                compiled[text] = compiled[text] if replies[text] else pool.find(text, sizes[text])
                replies = wanted
            else:
                assert replies  # so any grammar runs once the others have ended
        assert sum(sizes[each] for each in replies) <= pool.held_bytes <= LARGE_POOL_BYTES
        assert all(pool.find(each, sizes[each]) is compiled[each] for each in replies)
