"""Requests as other languages serialise them, and values that are newer than this server."""

import json

import pytest
from served import CHAT, COMPLETIONS, MESSAGES, RESPONSES, TOOL, call, user

EMPTY = {"type": "object", "properties": {}}


def calls_on_each_route(server, schema):
    openai, anthropic = server.openai, server.anthropic
    function, asked = {"name": "stock", "parameters": schema}, {"model": "m", "tool_choice": "required"}
    tools = [{"type": "function", "function": function}]
    chat = openai.chat.completions.create(messages=user("Hi"), tools=tools, **asked)
    response = openai.responses.create(input="Hi", tools=[{"type": "function", **function}], **asked)
    tools, asked = [{"name": "stock", "input_schema": schema}], asked | {"tool_choice": {"type": "any"}}
    message = anthropic.messages.create(messages=user("Hi"), max_tokens=200, tools=tools, **asked)
    texts = (chat.choices[0].message.tool_calls[0].function.arguments, response.output[0].arguments)
    return [*map(json.loads, texts), message.content[0].input]


def test_schemas_are_read_as_their_writers_meant_them(scripted):
    server, text = scripted(), {"type": "string"}
    for schema, arguments in [
        ([], {}),
        (EMPTY | {"properties": []}, {}),
        (EMPTY | {"required": {}}, {}),
        ({"properties": {"a": EMPTY | {"properties": [], "required": {}}, "b": []}}, {"a": {}, "b": 1}),
        ({"properties": {"a": {"type": "array", "items": []}}, "$defs": []}, {"a": [1]}),
        ({"type": "OBJECT", "properties": {"a": {"type": "STRING", "enum": None}}}, {"a": "x"}),
        ({"type": "dict", "properties": {"a": {"type": ["float", "NULL"]}}}, {"a": 1.5}),
        ({"properties": {"a": {"type": "ARRAY", "maxItems": "3"}}}, {"a": [1]}),
        (
            {"properties": {"a": {"anyOf": [{"type": "number"}, text | {"pattern": "^(?!-$).+$"}]}}},
            {"a": 1.5},
        ),
        ({"properties": {"a": text | {"required": True}}}, {"a": "x"}),
        ({"properties": {"required": {"const": []}, "properties": {"const": {}}}}, {"required": []}),
    ]:
        server.script.say(call(**arguments))
        assert calls_on_each_route(server, schema) == [arguments] * 3, schema


def test_minus_one_is_no_limit_and_logprobs_may_be_a_boolean(scripted):
    server, said = scripted(), "More than the sixteen tokens of a completion."
    server.script.say(said)
    for name in ("max_tokens", "max_completion_tokens"):
        assert (
            server.post(CHAT, messages=user("Hi"), **{name: -1})["choices"][0]["message"]["content"] == said
        )
    assert server.openai.responses.create(model="m", input="Hi", max_output_tokens=-1).output_text == said
    assert server.post(MESSAGES, messages=user("Hi"), max_tokens=-1)["content"][0]["text"] == said
    without, given = (
        server.post(COMPLETIONS, prompt="Hi", max_tokens=-1, logprobs=each)["choices"][0]
        for each in (False, True)
    )
    assert (without["text"], without["logprobs"]) == (said, None)
    assert given["logprobs"]["token_logprobs"][0] == -0.5


@pytest.mark.parametrize(("effort", "shown"), [("high", "xhigh"), ("Minimal", "low"), ("ultra", "medium")])
def test_any_effort_is_served_on_each_route(scripted, effort, shown):
    server = scripted("three efforts")
    server.openai.chat.completions.create(model="m", messages=user("Hi"), reasoning_effort=effort)
    server.openai.responses.create(model="m", input="Hi", reasoning={"effort": effort})
    thinks = {"thinking": {"type": "adaptive"}, "output_config": {"effort": effort}}
    server.anthropic.messages.create(model="m", max_tokens=9, messages=user("Hi"), **thinks)
    assert server.script.prompt.startswith(f"Effort: {shown}.")
    assert server.script.prompts == server.script.prompts[:1] * 3


def test_tools_of_an_unknown_type_are_left_out_unless_there_are_no_others(scripted, caplog):
    server, new = scripted(), {"type": "teleport_2031", "name": "beam"}
    server.post(CHAT, messages=user("Hi"), tools=[new, TOOL])
    server.post(MESSAGES, messages=user("Hi"), tools=[new, {"name": "stock"}])
    server.post(RESPONSES, input="Hi", tools=[new, {"type": "function", "name": "stock"}])
    for prompt in map(server.script.tokenizer.decode, server.script.prompts):
        assert "stock" in prompt and "beam" not in prompt
    assert "teleport_2031" in caplog.text
    for route in (CHAT, MESSAGES):
        server.post(route, 400, messages=user("Hi"), tools=[new])


def test_a_call_before_the_end_of_a_thought_reaches_the_client(scripted):
    server, asked = scripted("thinking"), {"model": "m", "messages": user("Hi")}
    server.script.say(f"I will look.\n{call(sku='A7')}")
    choice = server.openai.chat.completions.create(tools=[TOOL], **asked).choices[0]
    assert (choice.message.reasoning, choice.finish_reason) == ("I will look.", "tool_calls")
    asked |= {"max_tokens": 200, "thinking": {"type": "adaptive"}, "tools": [{"name": "stock"}]}
    with server.anthropic.messages.stream(**asked) as stream:
        thought, use = stream.get_final_message().content
    assert (thought.thinking, use.input) == ("I will look.", {"sku": "A7"})
