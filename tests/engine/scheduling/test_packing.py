from hypothesis import given
from hypothesis import strategies as st

from snugllm.engine.scheduling.packing import Packer


@given(
    st.lists(st.lists(st.integers(1, 80), min_size=1, max_size=30), min_size=1, max_size=5), st.integers(1, 9)
)
def test_every_text_runs_once_within_the_limits_and_no_request_waits_for_anothers_end(requests, most_texts):
    packer, seen, first_served = Packer(64, most_texts), [], {}
    for owner, lengths in enumerate(requests):
        packer.add(owner, lengths)
    steps = 0
    while packer:
        step, steps = packer.next_step(), steps + 1
        assert 0 < len(step) <= most_texts
        assert len(step) == 1 or sum(requests[owner][index] for owner, index in step) <= 64
        seen += step
        first_served = {owner: steps for owner, _ in step} | first_served
    assert sorted(seen) == [(owner, at) for owner, each in enumerate(requests) for at in range(len(each))]
    assert max(first_served.values()) <= len(requests)


def test_a_removed_request_runs_no_more():
    packer = Packer(4, 4)
    for owner in "ab":
        packer.add(owner, [4, 4])
    assert packer.next_step() == [("a", 1)]
    packer.remove("a")
    assert [packer.next_step(), packer.next_step(), len(packer)] == [[("b", 1)], [("b", 0)], 0]
