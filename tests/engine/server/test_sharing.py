"""One request's choices, or its costly schema, beside other requests."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import jsonschema
import pytest
from served import COMPLETIONS, wait_until

from snugllm import Sampling
from snugllm.engine.text.structured import compiler, pool

COLOURS = {"type": "array", "items": {"enum": ["red", "green", "blue"]}, "minItems": 4, "maxItems": 6}
REFERRING = {"$defs": {"colours": COLOURS}, "$ref": "#/$defs/colours"}


def text_of(server, schema, **body):
    return server.post(COMPLETIONS, prompt="a", max_tokens=80, guided_json=schema, **body)["choices"][0][
        "text"
    ]


def pools_of(server):
    return server.service.outputs._grammar_compiler().pools


def replies_charged(server):
    return sum(each.replies for one in pools_of(server).values() for each in [*one._grammars.values()])


def hold_up(monkeypatch, owner, name, only=lambda *_: True):
    """Events: that a call has begun, and that it may go on."""
    began, may_end, original = threading.Event(), threading.Event(), getattr(owner, name)

    def held(*arguments):
        if only(*arguments):
            began.set()
            assert may_end.wait(60)
        return original(*arguments)

    monkeypatch.setattr(owner, name, held)
    return began, may_end


def test_a_request_does_not_wait_for_anothers_choices(scripted):
    server = scripted(settings={"max_num_seqs": 4})
    server.script.say("ab", end="")
    with closing(server.send_only(COMPLETIONS, prompt="a", n=4, max_tokens=8000)):
        wait_until(lambda: server.service.loop.stats.running == 4)
        server.post(COMPLETIONS, prompt="b", max_tokens=2)
        assert server.service.loop.stats.preemptions == 1


@pytest.mark.parametrize("stage", ["check", "matcher", "mask"])
def test_other_requests_run_while_a_costly_schema_is_at_work(scripted, monkeypatch, stage):
    server = scripted()
    expected = text_of(server, COLOURS)
    monkeypatch.setattr(compiler, "LARGE_BYTES", 1 << 20)
    monkeypatch.setattr(compiler, "_check_cost_in_subprocess", lambda *_: 2 << 20)
    where = {
        "check": (compiler, "_check_cost_in_subprocess"),
        "matcher": (
            compiler.Grammar,
            "matcher",
            lambda grammar: grammar.large and "matchers" in threading.current_thread().name,
        ),
        "mask": (compiler.GrammarMatcher, "work_ahead", lambda matcher, _: matcher._grammar.large),
    }
    began, may_end = hold_up(monkeypatch, *where[stage])
    monkeypatch.setattr(compiler, "_SLOW_SECONDS", 60)
    with ThreadPoolExecutor(1) as client:
        costly = client.submit(text_of, server, REFERRING)
        try:
            assert began.wait(60)
            assert server.post(COMPLETIONS, prompt="a")["choices"][0]["text"] == "Fine."
            assert text_of(server, COLOURS) == expected
        finally:
            may_end.set()
        assert costly.result() == expected


def test_a_reply_is_the_same_bits_if_its_masks_are_slow(babbling, monkeypatch):
    def ask(seconds):
        monkeypatch.setattr(compiler, "_SLOW_SECONDS", seconds)
        reply = babbling.post(
            COMPLETIONS, prompt="a", max_tokens=80, guided_json=COLOURS, n=3, seed=1, logprobs=1
        )
        return reply["choices"], reply["usage"]["completion_tokens"]

    began, may_end = hold_up(monkeypatch, compiler.GrammarMatcher, "work_ahead")
    may_end.set()
    quick = ask(60)
    assert not began.is_set() and ask(-1) == quick and began.is_set()
    for choice in quick[0]:
        jsonschema.validate(json.loads(choice["text"]), COLOURS)


def test_a_client_that_leaves_during_a_mask_is_charged_until_it_ends(scripted, monkeypatch):
    server = scripted()
    monkeypatch.setattr(compiler, "_SLOW_SECONDS", -1)
    began, may_end = hold_up(monkeypatch, compiler.GrammarMatcher, "work_ahead")
    with closing(server.send_only(COMPLETIONS, prompt="a", guided_json=COLOURS)):
        assert began.wait(60)
    wait_until(lambda: not server.service.loop.stats.running)
    assert replies_charged(server) == 1
    may_end.set()
    wait_until(lambda: not replies_charged(server))


def test_grammars_wait_for_their_memory_and_hold_up_nobody_else(scripted, monkeypatch):
    server, together, held = scripted(), [], []
    monkeypatch.setattr(compiler, "charge_bytes", lambda *_: pool.LARGE_POOL_BYTES * 2 // 5)
    large, loop = pools_of(server)[True], server.service.loop

    def watch(chunks):
        together.append(len(chunks))
        held.append(large.held_bytes)

    server.script.before_step = watch
    server.script.going.clear()
    words = [f"word number {index}" for index in range(6)]
    with ThreadPoolExecutor(7) as clients:
        replies = [clients.submit(text_of, server, {"const": word}) for word in words]
        plain = clients.submit(server.post, COMPLETIONS, prompt="a")
        wait_until(lambda: loop.stats.running + loop.stats.waiting == 7)
        server.script.going.set()
        assert [json.loads(reply.result()) for reply in replies] == words and plain.result()
    assert max(together) <= 3 and 0 < max(held) <= pool.LARGE_POOL_BYTES
    assert not replies_charged(server)


def test_many_choices_do_not_keep_the_grammars_memory_from_another_request(scripted, monkeypatch):
    server, order = scripted(), []
    room_for_two = pool.LARGE_POOL_BYTES * 15 // 16
    monkeypatch.setattr(compiler, "charge_bytes", lambda *_: room_for_two)
    loop = server.service.loop
    server.script.before_step = lambda chunks: order.extend(c.sequence for c in chunks if not c.decodes)
    server.script.going.clear()
    with ThreadPoolExecutor(2) as clients:
        many = clients.submit(text_of, server, COLOURS, n=12)
        wait_until(lambda: loop.stats.running + loop.stats.waiting == 12)
        other = clients.submit(text_of, server, COLOURS)
        wait_until(lambda: loop.stats.running + loop.stats.waiting == 13)
        server.script.going.set()
        assert many.result() == other.result()
    assert len(order) == 13 and len({sequence.group for sequence in order[:5]}) == 2


def test_a_grammar_is_charged_what_compiling_it_took_and_what_its_lexer_may_grow_to(scripted):
    def charged(schema):
        return service.completion_request("a", Sampling(), schema=schema).grammar.size_bytes

    service = scripted().service
    words = [f"{index * 2654435761:024x}"[::-1] for index in range(8000)]
    assert charged(COLOURS) < 1 << 20 and charged({"enum": words}) > 3 << 20
    assert 30 << 20 < charged({"type": "string", "maxLength": 10**9}) < pool.LARGE_POOL_BYTES
