"""Pictures through each protocol's own SDK, to a tiny model that sees."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest
from pictured import PICTURE_TOKENS, bomb, in_base64, noise, write_seeing_model
from served import CHAT, COMPLETIONS, MESSAGES, RESPONSES, user, wait_until

from snugllm import Engine, Error, Sampling, Settings
from snugllm.engine import server_notes
from snugllm.engine.service.remote import find_remote
from snugllm.engine.text.chat.request import Chat
from snugllm.engine.text.pictures import scaling
from support import MIB

ONE, OTHER = noise(1), noise(2, kind="JPEG")
GREEDY = {"model": "m", "extra_body": {"temperature": 0, "ignore_eos": True}}
OPTIONS = {"max_model_len": 512, "backend": "reference", "limit_mm_per_prompt": {"image": 3}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_seeing_model(tmp_path_factory.mktemp("sight"))


@pytest.fixture(scope="module")
def engine(folder):
    with Engine(Settings(folder, **OPTIONS)) as engine:
        yield engine


@pytest.fixture
def seeing(server, engine):
    return server.serve(engine._service)


def url(picture):
    return picture if isinstance(picture, str) else f"data:image/png;base64,{in_base64(picture)}"


def by_chat(server, *pictures, from_tool=False):
    parts = [{"type": "text", "text": "Look"}]
    parts += [{"type": "image_url", "image_url": {"url": url(each), "detail": "low"}} for each in pictures]
    call = {"id": "c1", "type": "function", "function": {"name": "shoot", "arguments": "{}"}}
    used = [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": parts},
    ]
    messages = [*user("Go"), *used] if from_tool else user(parts)
    reply = server.openai.chat.completions.create(messages=messages, max_tokens=8, **GREEDY)
    assert server.post("/tokenize", messages=messages)["count"] == reply.usage.prompt_tokens
    return reply.usage.prompt_tokens


def by_responses(server, *pictures, from_tool=False):
    parts = [{"type": "input_text", "text": "Look"}]
    parts += [{"type": "input_image", "image_url": url(each), "detail": "auto"} for each in pictures]
    call = {"type": "function_call", "call_id": "c1", "name": "shoot", "arguments": "{}"}
    used = [call, {"type": "function_call_output", "call_id": "c1", "output": parts}]
    items = [*user("Go"), *used] if from_tool else user(parts)
    return server.openai.responses.create(input=items, max_output_tokens=8, **GREEDY).usage.input_tokens


def by_messages(server, *pictures, from_tool=False):
    parts = [{"type": "text", "text": "Look"}]
    for each in pictures:
        inline = isinstance(each, bytes) and {
            "type": "base64",
            "media_type": "image/png",
            "data": in_base64(each),
        }
        parts.append({"type": "image", "source": inline or {"type": "url", "url": each}})
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "c1", "name": "shoot", "input": {}}]}
    used = [call, *user([{"type": "tool_result", "tool_use_id": "c1", "content": parts}])]
    messages = [*user("Go"), *used] if from_tool else user(parts)
    usage = server.anthropic.messages.create(messages=messages, max_tokens=8, **GREEDY).usage
    counted = server.anthropic.messages.count_tokens(model="m", messages=messages).input_tokens
    assert counted == usage.input_tokens + usage.cache_read_input_tokens
    return counted


PROTOCOLS = (by_chat, by_responses, by_messages)
REFUSED = (openai.BadRequestError, anthropic.BadRequestError)


@pytest.fixture
def jobs(engine, monkeypatch):
    loop, seen = engine._service.loop, []
    submit = loop.submit

    def noted(job):
        seen.append((job.sequence.tokens.tolist(), [each.digest for each in job.sequence.pictures]))
        submit(job)

    monkeypatch.setattr(loop, "submit", noted)
    return seen


@pytest.mark.parametrize("from_tool", [False, True])
def test_every_protocol_gives_the_engine_the_same_prompt_and_pictures(seeing, engine, jobs, from_tool):
    parts = [{"type": "image", "image": each} for each in (ONE, OTHER)]
    list(engine.chat(user(parts), Sampling(max_tokens=1)))
    counts = {ask(seeing, ONE, OTHER, from_tool=from_tool) for ask in PROTOCOLS}
    (_, digests), first, *others = jobs
    assert others == [first, first] and first[1] == digests and len(set(digests)) == 2
    assert counts == {by_chat(seeing, from_tool=from_tool) + 2 * PICTURE_TOKENS}


def test_a_screenshot_from_a_computer_call_is_seen(seeing, jobs):
    shot = {"type": "computer_screenshot", "image_url": url(ONE)}
    call = {"type": "computer_call", "call_id": "c1", "action": {"type": "screenshot"}}
    items = [*user("Go"), call, {"type": "computer_call_output", "call_id": "c1", "output": shot}]
    seeing.post(RESPONSES, input=items, max_output_tokens=1)
    assert len(jobs[0][1]) == 1


@pytest.mark.parametrize("ask", PROTOCOLS)
def test_a_bad_picture_is_refused_with_its_cause(seeing, jobs, tmp_path, ask):
    (path := tmp_path / "one.png").write_bytes(ONE)
    for pictures, cause in (
        ([ONE[:200]], "is damaged"),
        ([b"Hello"], "is not a PNG, JPEG, WebP or GIF"),
        ([bomb()], "the limit is 25 megapixels"),
        ([ONE] * 4, "4 pictures, and the limit is 3"),
    ):
        for from_tool in (False, True):
            with pytest.raises(REFUSED, match=cause):
                ask(seeing, *pictures, from_tool=from_tool)
    for elsewhere in (f"{seeing.url}/health", str(path), path.as_uri()):
        with pytest.raises(REFUSED, match="never fetches a URL or reads a path"):
            ask(seeing, elsewhere, from_tool=False)
    assert not jobs
    ask(seeing, path.as_uri(), from_tool=True)  # an agent's session goes on, with a note in its place
    assert [digests for _, digests in jobs] == [[]]


def test_a_file_id_a_malformed_part_and_a_picture_from_the_assistant_are_refused(seeing):
    def refusal(route, part, role="user"):
        messages = [{"role": role, "content": [part]}, *user("Go")]
        return seeing.post(route, 400, **{"input" if route == RESPONSES else "messages": messages})["error"][
            "message"
        ]

    assert "a file id" in refusal(RESPONSES, {"type": "input_image", "file_id": "file-1"})
    assert "a file id" in refusal(
        MESSAGES, {"type": "image", "source": {"type": "file", "file_id": "file-1"}}
    )
    assert "holds no picture" in refusal(MESSAGES, {"type": "image", "source": {"type": "base64", "data": 1}})
    assert "holds no picture" in refusal(CHAT, {"type": "image_url", "image_url": [1]})
    assert "not valid base64" in refusal(CHAT, {"type": "image_url", "image_url": "data:;base64,é"})
    assert "Only the user" in refusal(RESPONSES, {"type": "input_image", "image_url": url(ONE)}, "assistant")


@pytest.mark.parametrize("ask", PROTOCOLS)
def test_a_text_model_refuses_a_picture_unless_a_tool_returned_it(scripted, ask):
    server = scripted()
    with pytest.raises(REFUSED, match="cannot see pictures. It reads only text"):
        ask(server, ONE)
    with pytest.raises(REFUSED, match="picture or file that this model cannot see"):
        ask(server, noise(1, 700))
    ask(server, ONE, from_tool=True)
    assert "Look\n[The tool returned an attachment" in server.script.prompt


def test_the_body_may_grow_only_by_pictures_and_only_so_far(seeing):
    large = noise(3, 1400)  # 7.5 MiB in base64
    assert {ask(seeing, large) for ask in PROTOCOLS} == {by_chat(seeing, ONE)}
    escaped = json.dumps(user([{"type": "image_url", "image_url": url(large)}])).replace("+", r"\u002B")
    content = '{"messages": ' + escaped.replace("/", r"\/") + "}"
    assert seeing.http.post("/tokenize", content=content).status_code == 200
    with pytest.raises(REFUSED, match="20.* MiB for its pictures"):
        by_chat(seeing, large, large, large)
    for route, body in (
        (CHAT, {"messages": user("Hi"), "user": "a b" * MIB}),
        (COMPLETIONS, {"prompt": url(noise(3, 700))}),
    ):
        assert "bytes allowed for that." in seeing.post(route, 400, **body)["error"]["message"]


def test_waiting_pictures_count_against_admission_and_are_decoded_off_the_loop(seeing, engine, monkeypatch):
    runner, going, threads = engine._service.loop.runner, threading.Event(), set()
    run, decoded = runner.run, scaling.decoded
    monkeypatch.setattr(runner, "run", lambda *step: going.wait(60) and run(*step))
    monkeypatch.setattr(
        scaling, "decoded", lambda *given: threads.add(threading.current_thread().name) or decoded(*given)
    )
    monkeypatch.setattr("snugllm.engine.server.admission.ADMITTED_BYTES", 4 * MIB)
    body = {"messages": user([{"type": "image_url", "image_url": url(noise(4, 700))}]), "max_tokens": 1}
    with ThreadPoolExecutor(2) as pool:
        try:
            waiting = []
            for count in (1, 2):  # each holds 1.4 MiB, and arrives as 1.9 MiB
                waiting.append(pool.submit(seeing.post, CHAT, **body))
                wait_until(lambda count=count: sum(map(len, running(engine))) == count)
            assert "memory planned" in seeing.post(CHAT, 429, **body)["error"]["message"]
        finally:
            going.set()
        assert all(each.result() for each in waiting) and seeing.post(CHAT, **body)
    assert threads and all(name.startswith("snugllm-requests") for name in threads)


def running(engine):
    loop = engine._service.loop
    return loop._jobs, loop._arrived


def test_llm_chat_through_the_server_gets_the_reply_that_it_would_alone(
    seeing, engine, folder, jobs, monkeypatch
):
    noted = server_notes.NotedModel.of("m", str(folder), Settings(folder, **OPTIONS), loaded=True)
    server_notes.announce(server_notes.RunningServer(*seeing.address, (noted,)))
    try:
        remote = find_remote(Settings(folder), print)
    finally:
        server_notes.withdraw()
    sampling, parts = Sampling(temperature=0, max_tokens=6), [{"type": "image", "image": ONE}, "Look"]
    begun = Chat([*user(parts), {"role": "assistant", "content": "It is"}], continues=True)
    for chat in (Chat(user(parts)), begun):
        through, alone = (
            [(delta.text, delta.token_ids) for delta in each.stream(each.chat_request(chat, sampling))]
            for each in (remote, engine._service)
        )
        assert through == alone and jobs[-2] == jobs[-1]
    with pytest.raises(Error, match="the limit is 3"):
        remote.chat_request(Chat(user(parts * 4)), sampling)
    with pytest.raises(Error, match="a server takes 15"):
        remote.chat_request(Chat(user([{"type": "image", "image": noise(3, 1400)}] * 3)), sampling)
