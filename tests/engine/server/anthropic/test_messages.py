"""The Messages API, as Claude Code and Anthropic's client use it."""

import anthropic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from pydantic import TypeAdapter
from served import MESSAGES, PARAMETERS, call, user

STOCK = {"name": "stock", "description": "Count a part in stock", "input_schema": PARAMETERS}
HI = {"model": "m", "max_tokens": 200, "messages": user("Hi")}


def answer(server, **fields):
    """It must be valid by the SDK's types, and the same when its helper rebuilds it from a stream."""
    whole = Message.model_validate(server.post(MESSAGES, **HI | fields))
    with server.anthropic.messages.stream(**HI | fields) as stream:
        streamed = stream.get_final_message()

    def facts(message):
        blocks = [
            block.model_dump(include={"type", "text", "thinking", "signature", "name", "input"})
            for block in message.content
        ]
        prompt_tokens = message.usage.input_tokens + message.usage.cache_read_input_tokens
        return blocks, message.stop_reason, message.stop_sequence, prompt_tokens, message.usage.output_tokens

    assert facts(streamed) == facts(whole)
    return whole


def test_thinking_text_and_calls_are_blocks_that_make_a_round_trip(scripted):
    server, fields = scripted("thinking"), {"tools": [STOCK], "thinking": {"type": "adaptive"}}
    server.script.say(f"Hm.</think>Both.{call(sku='A7')}\n{call(sku='B2', bin=3)}")
    message = answer(server, **fields)
    thought, text, first, second = message.content
    assert (thought.thinking, text.text, message.stop_reason) == ("Hm.", "Both.", "tool_use")
    assert (first.input, second.input) == ({"sku": "A7"}, {"sku": "B2", "bin": 3})
    TypeAdapter(list[RawMessageStreamEvent]).validate_python(server.events(MESSAGES, **HI | fields))

    results = [
        {"type": "tool_result", "tool_use_id": first.id, "content": [{"type": "text", "text": "4"}]},
        {"type": "tool_result", "tool_use_id": second.id, "content": "No bin.", "is_error": True},
        {"type": "text", "text": "Well?"},
    ]
    messages = [*user("Hi"), {"role": "assistant", "content": message.content}, *user(results)]
    server.anthropic.messages.create(**HI | fields | {"messages": messages})
    assert server.script.prompt.endswith(
        f"assistant\n<think>Hm.</think>Both.{call(sku='A7')}{call(sku='B2', bin=3)}<|im_end|>\n"
        "<|im_start|>tool\n4<|im_end|>\n<|im_start|>tool\nError: No bin.<|im_end|>\n"
        "<|im_start|>user\nWell?<|im_end|>\n<|im_start|>assistant\n<think>"
    )


def test_stop_reasons_and_no_thinking_unless_asked_for(scripted):
    server = scripted("thinking")
    assert (answer(server).stop_reason, answer(server).content[0].text) == ("end_turn", "Fine.")
    stopped = answer(server, stop_sequences=["ne"])
    assert (stopped.stop_reason, stopped.stop_sequence, stopped.content[0].text) == (
        "stop_sequence",
        "ne",
        "Fi",
    )
    server.script.say(call(bin=3, sku="ZX-4410-LONG"))
    cut = answer(server, tools=[STOCK], max_tokens=55)
    assert (cut.stop_reason, cut.content[0].input) == ("max_tokens", {"bin": 3})


def test_a_system_message_among_the_turns_is_accepted_and_counted(scripted):
    server = scripted()
    body = {
        "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
        "messages": [*user("Name a bird."), {"role": "system", "content": "Use lower case."}],
        "tools": [STOCK],
    }
    usual = {
        "metadata": {"user_id": "u"},
        "context_management": {"edits": []},
        "output_config": {"effort": "high"},
    }
    usage = server.post(f"{MESSAGES}?beta=true", max_tokens=32, **body, **usual)["usage"]
    assert (
        "system\nBe brief.<|im_end|>\n<|im_start|>user\nName a bird.\nUse lower case." in server.script.prompt
    )
    counted = server.anthropic.beta.messages.count_tokens(model="m", **body).input_tokens
    assert counted == usage["input_tokens"] == len(server.script.prompts[-1])
    assert server.anthropic.messages.count_tokens(model="m", messages=user("a" * 9000)).input_tokens > 9000


def test_claude_codes_next_turn_reuses_the_prefix(scripted):
    server, messages = scripted(), []
    for turn in range(2):
        marked = {"cache_control": {"type": "ephemeral"}} if turn else {}
        system = [
            {"type": "text", "text": f"x-anthropic-billing-header: cch=0000{turn};"},
            {"type": "text", "text": "Fixed text. " * 40, **marked},
        ]
        messages += [
            *user(f"Step {turn}."),
            {"role": "system", "content": f"<total_tokens>{turn}</total_tokens>"},
        ]
        reply = server.post(MESSAGES, max_tokens=8, system=system, messages=messages)
        messages.append({"role": "assistant", "content": reply["content"]})
    first, second = server.script.prompts
    assert second[: len(first)] == first and "billing" not in server.script.prompt
    assert reply["usage"]["cache_read_input_tokens"] > len(first) - 16
    assert reply["usage"]["cache_read_input_tokens"] + reply["usage"]["input_tokens"] == len(second)


@pytest.mark.parametrize(
    ("changes", "kind", "words"),
    [
        ({"model": "claude"}, "not_found_error", "Ask for m"),
        ({"messages": user([{"type": "image"}])}, "invalid_request_error", "cannot see pictures"),
        (
            {"messages": user([{"type": "tool_use", "id": "c", "name": "n"}])},
            "invalid_request_error",
            "tool_use",
        ),
        ({"tools": [{"type": "web_search_20250305", "name": "w"}]}, "invalid_request_error", "web_search"),
        ({"mcp_servers": [{"type": "url"}]}, "invalid_request_error", "mcp_servers"),
        ({"stop": ["."]}, "invalid_request_error", "does not support stop"),
    ],
)
def test_errors_have_anthropics_shape(scripted, changes, kind, words):
    with pytest.raises(anthropic.APIStatusError) as caught:
        scripted().anthropic.messages.create(**HI, extra_body=changes)
    body = caught.value.body
    assert (body["type"], body["error"]["type"]) == ("error", kind) and words in body["error"]["message"]


def test_a_limit_of_no_tokens_fills_the_cache(scripted):
    server, messages = scripted(), user("Fixed text. " * 40)
    message = answer(server, messages=messages, max_tokens=0)
    assert (message.content, message.stop_reason, message.usage.output_tokens) == ([], "max_tokens", 0)
    assert server.post(MESSAGES, messages=messages)["usage"]["input_tokens"] <= 16
    server.post(MESSAGES, 400, messages=messages, max_tokens=-2)


def test_counting_goes_past_the_models_own_context_up_to_the_stated_limit(scripted):
    server, route, most = scripted(), f"{MESSAGES}/count_tokens", 16_384 + 4 * 8192
    empty = server.post(route, messages=user(""))["input_tokens"]
    assert server.service.model.spec.max_model_len < 40_000
    assert server.post(route, messages=user("a" * 40_000))["input_tokens"] == empty + 40_000
    refusal = server.post(route, 400, messages=user("a" * most))["error"]["message"]
    assert f"context length is 8192 tokens, and no more than {most:,} are counted" in refusal
