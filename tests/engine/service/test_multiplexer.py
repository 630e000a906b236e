"""The multiplexer's policy, over models that are only sizes."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from types import SimpleNamespace

import pytest
from served import wait_until

from snugllm.engine.errors import BadCheckpoint, DoesNotFit
from snugllm.engine.planning.joint import Footprint
from snugllm.engine.service.eviction import victims
from snugllm.engine.service.multiplexer import Entry, Multiplexer
from support import refused

PROCESS = 10


def entry(name, size, **state):
    return Entry(SimpleNamespace(names=[name]), None, Footprint({"cpu": size}, {"cpu": PROCESS}), **state)


def size_of(entries):
    return PROCESS + sum(each.footprint.own["cpu"] for each in entries)


class Loader:
    """It keeps its own account of what is loaded, and of each rule that is broken."""

    process = Footprint(shared={"cpu": PROCESS})

    def __init__(self, budget):
        self.budget, self.live, self.log, self.faults = budget, {}, [], []

    def fit(self, entry, loaded):
        if size_of([entry]) > self.budget:
            raise DoesNotFit(f"{entry.name} is too large.")
        return {"cpu": self.budget}

    def load(self, entry, loaded, budgets):
        if entry.name == "damaged":
            raise BadCheckpoint("It is damaged.")
        self.faults += ["over the budget"] * (size_of([entry, *self.live]) > self.budget)
        self.faults += ["loaded twice"] * (entry in self.live)
        self.log.append(f"+{entry.name}")

        def close():
            self.faults += ["evicted in use"] * bool(self.live.pop(entry).users)
            self.log.append(f"-{entry.name}")

        self.live[entry] = SimpleNamespace(close=close, check_ready=lambda: None, users=set())
        return self.live[entry]

    def release(self):
        pass


@contextmanager
def using(multiplexer, entry):
    claim = multiplexer.claim(entry)
    try:
        claim.granted.result(30)
        (users := entry.service.users).add(claim)
        yield
        users.remove(claim)
    finally:
        multiplexer.release(claim)


def use(multiplexer, *entries):
    for each in entries:
        with using(multiplexer, each):
            pass


def test_victims_make_room_are_idle_if_that_will_do_and_none_is_needless():
    rng, waits = random.Random(0), 0
    for _ in range(2000):
        loaded = [
            entry(str(at), rng.randint(1, 40), holders=rng.random() < 0.3, used_at=rng.random())
            for at in range(rng.randint(0, 6))
        ]
        new = entry("new", rng.randint(1, 80))
        budget = max(size_of(loaded), size_of([new])) + rng.randint(0, 30)
        chosen = victims(loaded, new.footprint, {"cpu": budget})
        kept = [each for each in loaded if each not in chosen]
        assert size_of([new, *kept]) <= budget
        assert all(size_of([new, *kept, each]) > budget for each in chosen)
        idle_will_do = size_of([new, *(each for each in loaded if each.holders)]) <= budget
        assert idle_will_do == (not any(each.holders for each in chosen))
        if chosen and idle_will_do:  # the newest victim goes only because all that are older are not enough
            newest = max(each.used_at for each in chosen)
            assert (
                size_of([new, *(each for each in loaded if each.holders or each.used_at >= newest)]) > budget
            )
        waits += not idle_will_do
    assert waits > 100


@pytest.mark.parametrize("seed", range(4))
def test_under_concurrent_use_every_claim_is_served_within_the_budget(seed):
    rng, loader = random.Random(seed), Loader(100)
    entries = [entry(str(at), rng.randint(20, 80)) for at in range(5)]

    def client(seed):
        rng = random.Random(seed)
        for _ in range(60):
            if rng.random() < 0.2:  # a client that leaves at once
                multiplexer.release(multiplexer.claim(rng.choice(entries)))
            with using(multiplexer, rng.choice(entries)):
                time.sleep(rng.random() / 2000)

    with (
        closing(Multiplexer(loader, 0.002 if seed % 2 else None)) as multiplexer,
        ThreadPoolExecutor(6) as clients,
    ):
        list(clients.map(client, range(6 * seed, 6 * seed + 6)))
    assert not loader.faults and len(loader.log) > 50 and not any(each.holders for each in entries)


def test_the_least_recently_used_goes():
    loader, (a, b, c) = Loader(100), (entry(name, 40) for name in "abc")
    with closing(Multiplexer(loader)) as multiplexer:
        use(multiplexer, a, b, a, c)
        assert loader.log == ["+a", "+b", "-b", "+c"]


def test_a_busy_model_takes_no_new_request_while_another_waits_for_its_room():
    loader, a, b, small = Loader(100), entry("a", 60), entry("b", 60), entry("small", 5)
    with closing(Multiplexer(loader)) as multiplexer:
        use(multiplexer, small)
        with using(multiplexer, a):
            waiting = multiplexer.claim(b)
            wait_until(lambda: a.draining)
            later = multiplexer.claim(a)
            use(multiplexer, small)
            assert not (waiting.granted.done() or later.granted.done())
        waiting.granted.result(30)
        assert not later.granted.done()
        multiplexer.release(waiting)
        later.granted.result(30)
        assert loader.log == ["+small", "+a", "-a", "+b", "-b", "+a"]


def test_a_request_that_leaves_the_queue_evicts_nothing():
    loader, a, b = Loader(100), entry("a", 60), entry("b", 60)
    with closing(Multiplexer(loader)) as multiplexer, using(multiplexer, a):
        waiting = multiplexer.claim(b)
        wait_until(lambda: a.draining)
        later = multiplexer.claim(a)
        multiplexer.release(waiting)
        later.granted.result(30)
        assert loader.log == ["+a"]


def test_a_refused_or_failed_load_leaves_the_others():
    loader, a = Loader(100), entry("a", 60)
    with closing(Multiplexer(loader)) as multiplexer:
        use(multiplexer, a)
        with refused("does_not_fit", "huge"):
            use(multiplexer, entry("huge", 91))
        with refused("bad_checkpoint", "damaged"):
            use(multiplexer, entry("damaged", 5))
        use(multiplexer, a)
        assert loader.log == ["+a"]


def test_idle_time_counts_from_the_end_of_the_last_request():
    loader, a, unloaded = Loader(100), entry("a", 60), threading.Event()
    with closing(Multiplexer(loader, 0.1, lambda: loader.live or unloaded.set())) as multiplexer:
        with using(multiplexer, a):
            time.sleep(0.15)
            ended_at = time.monotonic()
        assert unloaded.wait(30) and time.monotonic() - ended_at >= 0.1 and not loader.faults


def test_closing_ends_those_who_wait():
    multiplexer, a = Multiplexer(Loader(100)), entry("a", 60)
    multiplexer.claim(a).granted.result(30)
    waiting = multiplexer.claim(entry("b", 60))
    multiplexer.close()
    with refused("not_ready", "shut down"):
        waiting.granted.result(30)
