"""What chat completions make of a model's tokens, through OpenAI's own client."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from served import CHAT, COMPLETIONS, MESSAGES, RESPONSES, TOOL, call, user

HI = {"model": "m", "messages": user("Hi")}
LEGS = {
    "type": "object",
    "properties": {"n": {"type": "integer"}},
    "required": ["n"],
    "additionalProperties": False,
}


def answer(server, **fields):
    """The one choice, which must be valid by the SDK's types and the same when streamed."""
    whole = ChatCompletion.model_validate(server.post(CHAT, **HI | fields))
    *chunks, done = server.events(CHAT, **HI | fields)
    assert done == "[DONE]"
    [choice], streamed = whole.choices, [ChatCompletionChunk.model_validate(c).choices[0] for c in chunks]
    assert [each.finish_reason for each in streamed] == [None] * (len(chunks) - 1) + [choice.finish_reason]
    for name in ("content", "reasoning", "reasoning_content"):
        joined = "".join(getattr(each.delta, name, None) or "" for each in streamed)
        assert joined == (getattr(choice.message, name, None) or "")
    pieces = [piece.function.arguments for each in streamed for piece in each.delta.tool_calls or ()]
    assert "".join(pieces) == "".join(each.function.arguments for each in choice.message.tool_calls or ())
    return choice


def arguments(choice):
    return [json.loads(each.function.arguments) for each in choice.message.tool_calls or ()]


def test_max_completion_tokens_bounds_reasoning_and_text_together(scripted):
    server = scripted("thinking")
    server.script.say("Hm</think>Cat, dog")
    choice = answer(server, max_completion_tokens=6, max_tokens=50)
    assert (choice.message.reasoning, choice.message.content, choice.finish_reason) == ("Hm", "Cat", "length")
    usage = server.post(CHAT, **HI, max_tokens=6)["usage"]
    assert (usage["completion_tokens"], usage["completion_tokens_details"]) == (6, {"reasoning_tokens": 2})


def test_max_tokens_is_lowered_to_the_room_left(scripted):
    server = scripted(settings={"max_model_len": 128})
    server.script.say("yes ", end="")
    reply = server.post(CHAT, **HI, max_tokens=32_000)
    assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (128, "length")
    assert server.post(MESSAGES, **HI, max_tokens=32_000)["stop_reason"] == "max_tokens"


@pytest.mark.parametrize("stream", [False, True])
def test_an_over_long_prompt_is_refused_before_any_header_in_words_that_agents_know(scripted, stream):
    server, text = scripted(settings={"max_model_len": 128}), "word " * 100
    for route, body in (
        (CHAT, {"messages": user(text)}),
        (COMPLETIONS, {"prompt": text}),
        (RESPONSES, {"input": text}),
    ):
        error = server.post(route, 400, stream=stream, **body)["error"]
        assert error["code"] == "context_length_exceeded"
        assert error["message"].startswith("This model's maximum context length is 128 tokens")
    error = server.post(MESSAGES, 400, stream=stream, messages=user(text))["error"]
    assert error["message"].startswith("prompt is too long") and not server.script.prompts


def test_usage_has_a_last_chunk_only_when_asked_for(scripted):
    server = scripted()
    *plain, done = server.events(CHAT, **HI)
    assert done == "[DONE]" and all(chunk["choices"] and "usage" not in chunk for chunk in plain)
    assert plain[0]["choices"][0]["delta"]["role"] == "assistant"
    assert all("content" in chunk["choices"][0]["delta"] for chunk in plain)
    *chunks, last, done = server.events(CHAT, **HI, n=2, stream_options={"include_usage": True})
    assert len({(chunk["id"], chunk["created"]) for chunk in (*chunks, last)}) == 1
    assert last["choices"] == [] and all(chunk["usage"] is None for chunk in chunks)
    prompt_tokens = len(server.script.prompts[-1])
    assert (last["usage"]["prompt_tokens"], last["usage"]["total_tokens"]) == (
        prompt_tokens,
        prompt_tokens + 12,
    )
    options = {"include_usage": True, "continuous_usage_stats": True}
    counts = [
        chunk["usage"]["completion_tokens"]
        for chunk in server.events(CHAT, **HI, stream_options=options)[:-1]
    ]
    assert counts == sorted(counts) and counts[-1] == 6


def test_parallel_calls_are_numbered_and_each_begins_with_its_id(scripted):
    server = scripted()
    server.script.say(f"Both.\n{call(sku='A7')}\n{call(sku='B2')}")
    server.script.before_step = lambda _: time.sleep(0.001)  # so that a call spans chunks
    firsts = {}
    for chunk in server.events(CHAT, **HI, tools=[TOOL])[:-1]:
        for piece in chunk["choices"][0]["delta"].get("tool_calls", ()):
            assert ("id" in piece) == (firsts.setdefault(piece["index"], piece) is piece)
    assert [(i, piece["type"], piece["function"]["name"]) for i, piece in firsts.items()] == [
        (0, "function", "stock"),
        (1, "function", "stock"),
    ]
    with server.openai.chat.completions.stream(**HI, tools=[TOOL]) as stream:
        [choice] = stream.get_final_completion().choices
    assert arguments(choice) == [{"sku": "A7"}, {"sku": "B2"}] and choice.message.content.strip() == "Both."
    assert len({each.id for each in choice.message.tool_calls}) == 2
    assert arguments(answer(server, tools=[TOOL], parallel_tool_calls=False)) == [{"sku": "A7"}]


def test_a_whole_call_finishes_as_a_call_and_a_cut_one_by_length(scripted):
    server = scripted()
    server.script.say(call(sku="ZX-4410-LONG", bin=27))
    whole = answer(server, tools=[TOOL], max_tokens=200)
    assert (whole.finish_reason, whole.message.content) == ("tool_calls", None)
    for max_tokens in (1, 12, 45):
        cut = answer(server, tools=[TOOL], max_tokens=max_tokens)
        assert cut.finish_reason == "length" and not cut.message.content


def test_tool_choice_is_enforced_with_no_flag(scripted):
    server, other = scripted(), {"type": "function", "function": {"name": "wave"}}
    server.script.say("Good morning.")
    for fields in (
        {"tools": [TOOL]},
        {"tools": [TOOL], "tool_choice": "auto"},
        {"tools": [], "tool_choice": "auto"},
    ):
        assert answer(server, **fields).message.content == "Good morning."
    subset = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [other]}}
    for choice, names in (("required", {"stock", "wave"}), (other, {"wave"}), (subset, {"wave"})):
        forced = answer(server, tools=[TOOL, other], tool_choice=choice, max_tokens=99)
        assert forced.finish_reason == "tool_calls" and forced.message.tool_calls[0].function.name in names
    server.script.say(call(sku="A7"))
    assert not answer(server, tools=[TOOL], tool_choice="none").message.tool_calls
    for fields in ({"tool_choice": "required"}, {"tools": [TOOL], "tool_choice": other}):
        assert server.post(CHAT, 400, **HI, **fields)["error"]["param"] == "tool_choice"


@pytest.mark.parametrize(("written", "expected"), [("3", 3), ("third", "third")])
def test_xml_arguments_take_the_schemas_types(scripted, written, expected):
    server = scripted("xml")
    parameters = f"<parameter=sku>\n00750\n</parameter>\n<parameter=bin>\n{written}\n</parameter>"
    server.script.say(f"<tool_call>\n<function=stock>\n{parameters}\n</function>\n</tool_call>")
    assert arguments(answer(server, tools=[TOOL])) == [{"sku": "00750", "bin": expected}]


def test_a_stop_string_is_found_across_tokens_and_never_leaks(scripted):
    server = scripted()
    server.script.say("red green blue black")
    for stop in ("en blu", ["en blu"]):
        choice = answer(server, stop=stop)
        assert (choice.message.content, choice.finish_reason, choice.stop_reason) == (
            "red gre",
            "stop",
            "en blu",
        )
    assert answer(server, stop="blackbird").message.content == "red green blue black"
    assert answer(server, stop="en blu", include_stop_str_in_output=True).message.content == "red green blu"


def test_a_character_is_never_split(scripted):
    server = scripted()
    server.script.say("🦩 鱻 🪵")
    server.script.before_step = lambda _: time.sleep(0.001)
    assert answer(server).message.content == "🦩 鱻 🪵"
    assert answer(server, max_tokens=6).message.content == "🦩 \ufffd"


@pytest.mark.parametrize("end", ["<|im_end|>", "<|eot|>", "<|eom|>"])
def test_every_end_token_ends_a_reply(scripted, end):
    server = scripted()
    server.script.say(f"2{end}user: more")
    choice = answer(server, max_tokens=300)
    assert (choice.message.content, choice.finish_reason) == ("2", "stop")


def test_min_tokens_and_stop_token_ids(scripted):
    server = scripted()
    server.script.say("ab")
    assert server.post(CHAT, **HI, min_tokens=4)["usage"]["completion_tokens"] == 6
    for fields in ({}, {"ignore_eos": True}):
        choice = answer(server, stop_token_ids=[server.script.tokenizer.token_to_id("b")], **fields)
        assert (choice.message.content, choice.finish_reason) == ("a", "stop")


@pytest.mark.parametrize("name", ["reasoning", "reasoning_content"])
def test_reasoning_goes_in_and_out_under_both_names(scripted, name):
    server = scripted("thinking")
    server.script.say("No factor.</think>Yes.")
    messages = [
        *user("Is 51 prime?"),
        {"role": "assistant", name: "3 times 17.", "content": "No."},
        *user("53?"),
    ]
    message = answer(server, messages=messages).message
    assert "<think>3 times 17.</think>No." in server.script.prompt
    assert (message.reasoning, message.reasoning_content, message.content) == (
        "No factor.",
        "No factor.",
        "Yes.",
    )
    assert not hasattr(answer(server, include_reasoning=False).message, name)


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_schema", "json_schema": {"name": "legs", "schema": LEGS}}},
        {"response_format": {"type": "json_object", "schema": LEGS}},
        {"guided_json": json.dumps(LEGS)},
        {"structured_outputs": {"json": LEGS}},
    ],
)
def test_a_schema_binds_only_what_follows_the_thinking(scripted, fields):
    server = scripted("thinking")
    server.script.say('Three fours.</think>{"n": 12} legs')
    message = answer(server, **fields).message
    assert (message.reasoning, json.loads(message.content)) == ("Three fours.", {"n": 12})
    server.script.say("Three fours.</think>{}")
    assert answer(server, max_tokens=17, **fields).message.content.startswith('{"n')


@pytest.mark.parametrize("route", [CHAT, COMPLETIONS])
def test_a_choice_is_one_of_the_given_texts_exactly(scripted, route):
    server, texts = scripted(), ["no", "no, sir", '"é" /\\|\n', "\x7f🦩<|im_start"]
    for fields in ({"guided_choice": texts}, {"structured_outputs": {"choice": texts}}):
        for said, expected in (*zip(texts, texts, strict=True), ("nobody", "no"), (" no", texts[2])):
            server.script.say(said)
            [choice] = server.post(route, **HI, prompt="Hi", max_tokens=30, **fields)["choices"]
            text = choice["message"]["content"] if route == CHAT else choice["text"]
            assert (text, choice["finish_reason"]) == (expected, "stop")


@pytest.mark.parametrize("reasoning_parser", ["auto", "none"])
def test_json_has_no_blank_space_before_it(scripted, reasoning_parser):
    server = scripted(settings={"reasoning_parser": reasoning_parser})
    server.script.say('\n {"n": 12}')
    assert answer(server, guided_json=LEGS, stop="\n").message.content == '{"n": 12}'


def test_a_choice_binds_only_what_follows_the_thinking(scripted):
    server = scripted("thinking")
    server.script.say("Hm.</think>\n\nyes, I think")
    message = answer(server, guided_choice=["no", "yes"]).message
    assert (message.reasoning, message.content) == ("Hm.", "yes")


def test_edge_values_of_sampling_work_alone_and_together(babbling):
    def text(**fields):
        return babbling.post(CHAT, **HI, max_tokens=8, seed=1, return_token_ids=True, **fields)["choices"][0][
            "token_ids"
        ]

    greedy, sampled = text(temperature=0), text()
    assert greedy != sampled
    cases = [({"top_k": top_k}, sampled) for top_k in (0, -1, 9_999_999)]
    cases += [(fields, greedy) for fields in ({"temperature": 1e-12}, {"top_p": 1e-4}, {"top_k": 1.0})]
    cases.append(({"top_k": 0, "temperature": 1e-4}, greedy))
    with ThreadPoolExecutor(len(cases)) as pool:
        assert list(pool.map(lambda case: text(**case[0]), cases)) == [expected for _, expected in cases]


@pytest.mark.parametrize(
    ("changes", "parameter"),
    [
        ({"messages": []}, "messages"),
        ({"messages": None}, "messages"),
        ({"messages": "Hi"}, "messages"),
        ({"messages": [{"role": "wizard", "content": "Hi"}]}, "messages[0].role"),
        ({"temperature": "hot"}, "temperature"),
        ({"temperature": -1}, "temperature"),
        ({"max_tokens": True}, "max_tokens"),
        ({"top_p": 2}, "top_p"),
        ({"n": 0}, "n"),
        ({"n": 129}, "n"),
        ({"stop": 5}, "stop"),
        ({"logit_bias": {"99999": 1}}, "logit_bias"),
        ({"logit_bias": {"word": 1}}, "logit_bias"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"n": 128, "logprobs": True, "top_logprobs": 20}, "max_tokens"),
        ({"tools": [{"type": "function"}]}, "tools[0].function"),
        ({"tools": [{"type": "custom"}]}, "tools[0].type"),
        ({"tool_choice": "sometimes"}, "tool_choice"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        ({"response_format": {"type": "json_schema", "json_schema": LEGS}}, "response_format.json_schema"),
        ({"response_format": {"type": "json_object"}, "guided_json": LEGS}, "response_format"),
        ({"guided_json": {"type": "nothing"}}, "response_format"),
        ({"guided_choice": []}, "guided_choice"),
        ({"guided_choice": ["a", ""]}, "guided_choice[1]"),
        ({"structured_outputs": {"regex": "a+"}}, "regex"),
        ({"min_tokens": 2, "tools": [TOOL]}, "min_tokens"),
        ({"stop_token_ids": [99999]}, "stop_token_ids"),
        ({"add_generation_prompt": True, "continue_final_message": True}, "add_generation_prompt"),
        ({"chat_template": "{{ 1 }}"}, "chat_template"),
        ({"best_of": 2}, "best_of"),
        ({"functions": [{"name": "old"}]}, "functions"),
    ],
)
def test_a_bad_field_is_named_in_openais_error_object(scripted, changes, parameter):
    with pytest.raises(openai.BadRequestError) as caught:
        scripted().openai.chat.completions.create(**HI, extra_body=changes)
    assert (caught.value.type, caught.value.param) == ("invalid_request_error", parameter)


def test_a_seed_of_minus_one_is_no_seed(babbling):
    def tokens(seed):
        body = HI | {"max_tokens": 16, "seed": seed, "ignore_eos": True, "return_token_ids": True}
        return babbling.post(CHAT, **body)["choices"][0]["token_ids"]

    assert tokens(-1) != tokens(-1) and tokens(-2) == tokens(-2)


def test_the_models_own_end_tokens_may_be_named_beside_tools(scripted):
    server = scripted()
    server.script.say(call(sku="A7"), end="<|eot|>")
    ends = [server.script.tokenizer.token_to_id(end) for end in ("<|im_end|>", "<|eot|>")]
    for tool_choice in ("auto", "required"):
        choice = answer(server, tools=[TOOL], tool_choice=tool_choice, stop_token_ids=ends)
        assert choice.finish_reason == "tool_calls"
        assert [each.function.arguments for each in choice.message.tool_calls] == ['{"sku": "A7"}']
    refusal = server.post(CHAT, 400, **HI, tools=[TOOL], stop_token_ids=[*ends, 50])
    assert refusal["error"]["param"] == "stop_token_ids"
