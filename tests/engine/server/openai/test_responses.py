"""The Responses API, as Codex and OpenAI's client use it."""

import json
from itertools import groupby

import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter
from served import FUNCTION, RESPONSES, call

from snugllm.engine.server.fields import warn_once

STOCK = {"type": "function", **FUNCTION}
PATCH = {
    "type": "custom",
    "name": "apply_patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: begin_patch"},
}


@pytest.fixture(scope="module")
def checked():
    """A stream's events, valid by the SDK's types and numbered in order."""
    adapter = TypeAdapter(ResponseStreamEvent)

    def events(server, **body):
        valid = [adapter.validate_python(event) for event in server.events(RESPONSES, **body)]
        assert [event.sequence_number for event in valid] == list(range(len(valid)))
        return valid

    return events


def kinds(events):
    return [kind.removeprefix("response.") for kind, _ in groupby(event.type for event in events)]


def test_codexs_tools_and_replayed_items_are_understood(scripted, caplog):
    server = scripted()
    warn_once.cache_clear()
    items = [
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Count A7."}]},
        {"type": "reasoning", "summary": [], "content": None, "encrypted_content": None},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Look."}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Checking."}]},
        {"type": "message", "role": "assistant", "content": []},
        {"type": "function_call", "call_id": "c1", "name": "stock", "arguments": '{"sku":"A7"}'},
        {"type": "function_call_output", "call_id": "c1", "output": "4"},
    ]
    usual = {
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "k",
        "reasoning": None,
    }
    reply = server.post(RESPONSES, input=items, tools=[{"type": "web_search"}, STOCK], **usual)
    assert server.script.prompt.endswith(
        f"user\nCount A7.<|im_end|>\n<|im_start|>assistant\n<think>Look.</think>Checking.{call(sku='A7')}"
        "<|im_end|>\n<|im_start|>tool\n4<|im_end|>\n<|im_start|>assistant\n"
    )
    assert [tool.name for tool in Response.model_validate(reply).tools] == ["stock"]
    assert "web_search" in caplog.text and "web_search" not in server.script.prompt


def test_custom_and_namespaced_tools_make_a_round_trip(scripted, checked):
    server = scripted()
    tools = [PATCH, {"type": "namespace", "name": "mcp__shop", "description": "", "tools": [STOCK]}]
    patching = call(input='*** Begin\n"x"').replace("stock", "apply_patch")
    counting = call(sku="A7").replace("stock", "mcp__shop__stock")
    server.script.say(f"{patching}\n{counting}")
    done = [
        e.item for e in checked(server, input="Go.", tools=tools) if e.type == "response.output_item.done"
    ]
    assert "start: begin_patch" in server.script.prompt
    assert (done[0].type, done[0].name, done[0].input) == (
        "custom_tool_call",
        "apply_patch",
        '*** Begin\n"x"',
    )
    assert (done[1].namespace, done[1].name, json.loads(done[1].arguments)) == (
        "mcp__shop",
        "stock",
        {"sku": "A7"},
    )
    outputs = [
        {"type": "custom_tool_call_output", "call_id": done[0].call_id, "output": "Patched."},
        {"type": "function_call_output", "call_id": done[1].call_id, "output": [{"type": "input_image"}]},
    ]
    items = [{"role": "user", "content": "Go."}, *(item.to_dict() for item in done), *outputs]
    server.post(RESPONSES, input=items, tools=tools)
    assert all(text in server.script.prompt for text in (patching + counting, "Patched.", "cannot see"))


def test_every_item_is_opened_filled_and_closed_in_order(scripted, checked):
    server = scripted("thinking")
    server.script.say(f"Hm.</think>Oak.{call(sku='A7')}")
    events = checked(server, input="Name a tree.", tools=[STOCK])

    def item(*inside):
        return ["output_item.added", *inside, "output_item.done"]

    def part(name):
        return item("content_part.added", f"{name}.delta", f"{name}.done", "content_part.done")

    calling = item("function_call_arguments.delta", "function_call_arguments.done")
    assert kinds(events) == [
        "created",
        "in_progress",
        *part("reasoning_text"),
        *part("output_text"),
        *calling,
        "completed",
    ]
    final = events[-1].response
    assert final.output == [event.item for event in events if event.type == "response.output_item.done"]
    assert (final.output[0].summary, final.output[0].content[0].text, final.output_text) == (
        [],
        "Hm.",
        "Oak.",
    )
    assert (final.usage.input_tokens, final.usage.output_tokens_details.reasoning_tokens) == (
        len(server.script.prompts[0]),
        3,
    )
    with server.openai.responses.stream(model="m", input="Name a tree.", tools=[STOCK]) as stream:
        assert stream.get_final_response().output[2].arguments == final.output[2].arguments


def test_a_reply_that_is_cut_short_is_incomplete(scripted, checked):
    server = scripted()
    last = checked(server, input="Hi", max_output_tokens=2)[-1]
    assert last.type == "response.incomplete"
    for response in (
        last.response,
        server.openai.responses.create(model="m", input="Hi", max_output_tokens=2),
    ):
        assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
        assert (response.output_text, response.output[0].status) == ("Fi", "incomplete")


@pytest.mark.parametrize(
    ("changes", "parameter", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "stores nothing"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input", "stores nothing"),
        ({"background": True}, "background", "does not support"),
        ({"response_format": {"type": "json_object"}}, "response_format", "does not support"),
        ({"max_tokens": 5}, "max_tokens", "does not support"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "messages[0].content",
            "cannot see pictures",
        ),
        ({"input": [{"type": "function_call", "name": "stock"}]}, "input[0].call_id", "missing"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice", "web_search"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(scripted, changes, parameter, words):
    error = scripted().post(RESPONSES, 400, **{"input": "Hi"} | changes)["error"]
    assert error["param"] == parameter and words in error["message"]


def test_a_call_that_breaks_after_it_began_to_stream_is_not_completed(scripted, checked):
    server = scripted()
    server.script.say(call(sku="A7") + call(sku="B" * 300).removesuffix('"}}\n</tool_call>'))
    events = checked(server, input="Hi", tools=[STOCK])
    done = [event.item.status for event in events if event.type == "response.output_item.done"]
    whole = [item["status"] for item in server.post(RESPONSES, input="Hi", tools=[STOCK])["output"]]
    assert done == whole == ["completed", "incomplete"]
