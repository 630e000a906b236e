"""The messages that real clients send, and the prompts that they become."""

import pytest
from served import CHAT, COMPLETIONS, MESSAGES, RESPONSES, TOOL, user


def history(arguments='{"sku":"A7"}', call_id="c1", **assistant):
    call = {"id": call_id, "type": "function", "function": {"name": "stock", "arguments": arguments}}
    result = {"role": "tool", "tool_call_id": call_id, "content": "4"}
    return [*user("Count A7."), {"role": "assistant", "tool_calls": [call], **assistant}, result]


def prompt(server, messages, **fields):
    server.post(CHAT, messages=messages, **fields)
    return server.script.prompt


def test_text_parts_are_joined_and_a_picture_is_refused(scripted):
    server, first = scripted(), {"type": "text", "text": "Name a metal."}
    second = {"type": "text", "text": "One word.", "cache_control": {"type": "ephemeral"}}
    assert prompt(server, user([first])) == prompt(server, user("Name a metal."))
    assert prompt(server, user([first, second])) == prompt(server, user("Name a metal.\nOne word."))
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    error = server.post(CHAT, 400, messages=user([picture]))["error"]
    assert "cannot see pictures" in error["message"] and error["param"] == "messages[0].content"


def test_a_picture_from_a_tool_becomes_the_same_note_in_chat_as_in_messages(scripted):
    server, (*asked, result), text = scripted(), history(), {"type": "text", "text": "Saved."}
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    shown = prompt(server, [*asked, result | {"content": [text, picture]}])
    assert "Saved.\n[The tool returned an attachment" in shown
    use = {"type": "tool_use", "id": "c1", "name": "stock", "input": {"sku": "A7"}}
    returned = {"type": "tool_result", "tool_use_id": "c1", "content": [text, {"type": "image"}]}
    server.post(MESSAGES, messages=[asked[0], {"role": "assistant", "content": [use]}, *user([returned])])
    assert server.script.prompt == shown


@pytest.mark.parametrize("thinking", ["3 times 17.", [{"type": "text", "text": "3 times 17."}]])
def test_a_thinking_part_is_earlier_reasoning(scripted, thinking):
    parts = [{"type": "thinking", "thinking": thinking}, {"type": "text", "text": "No."}]
    messages = [*user("Is 51 prime?"), {"role": "assistant", "content": parts}, *user("And 53?")]
    assert "assistant\n<think>3 times 17.</think>No.<|im_end|>" in prompt(scripted(), messages)


def test_null_or_absent_content_and_empty_calls_change_nothing(scripted):
    server = scripted()

    def rendered(content, calls):
        later = [{"role": "assistant", "content": "Four.", **calls}, *user("Thanks.")]
        return prompt(server, history(**content) + later, tools=[TOOL])

    expected = rendered({"content": ""}, {})
    assert '"sku": "A7"' in expected and "Four." in expected and "None" not in expected
    assert rendered({"content": None}, {"tool_calls": []}) == rendered({}, {"tool_calls": None}) == expected


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        ('{"sku":"B2"}', "<function=stock>\n<parameter=sku>\nB2\n</parameter>"),
        ("", "<function=stock>\n</function>"),
        ("null", "<function=stock>\n</function>"),
        ('{"sku":"B', "<function=stock>"),
    ],
)
def test_past_arguments_reach_the_template_decoded_even_if_cut_off(scripted, arguments, shown):
    assert shown in prompt(scripted("xml"), history(arguments), tools=[TOOL])


def test_developer_and_system_messages_become_one_system_message(scripted):
    server = scripted()
    developer = [{"role": "developer", "content": "Use capitals."}, *user("Name a river.")]
    expected = "<|im_start|>system\nBe brief.\n\nUse capitals.<|im_end|>\n<|im_start|>user\nName a river."
    assert prompt(server, [{"role": "system", "content": "Be brief."}, *developer]).startswith(expected)
    server.post(RESPONSES, instructions="Be brief.", input=developer)
    assert server.script.prompt.startswith(expected)


def test_a_template_that_demands_alternation_gets_it(scripted):
    messages = [{"role": "system", "content": "Be brief."}, *user("Two coins."), *user("One more.")]
    assert "user\nBe brief.\n\nTwo coins.\n\nOne more.<|im_end|>" in prompt(scripted("alternating"), messages)


def test_call_ids_suit_a_template_that_wants_nine_letters_or_digits(scripted):
    server = scripted("short ids")
    text = prompt(server, history(call_id="call_made-by-client_01"), tools=[TOOL])
    mapped = text.partition('"id": "')[2][:9]
    assert f"result {mapped}: 4" in text
    server.script.say('[TOOL_CALLS][{"name": "stock", "arguments": {"sku": "C3"}}]')
    [made] = server.post(CHAT, messages=user("Count C3."), tools=[TOOL])["choices"][0]["message"][
        "tool_calls"
    ]
    assert len(made["id"]) == 9 and made["id"].isalnum()


@pytest.mark.parametrize(
    ("route", "body"),
    [
        (CHAT, {"messages": user("Go.")}),
        (MESSAGES, {"messages": user("Go.")}),
        (RESPONSES, {"input": "Go."}),
        (COMPLETIONS, {"prompt": "<|im_start|>user\nGo.<|im_end|>\n<|im_start|>assistant\n"}),
    ],
)
def test_every_route_gives_one_beginning_token(scripted, route, body):
    server = scripted("alternating")
    server.post(route, **body)
    assert server.script.prompt == "<s><|im_start|>user\nGo.<|im_end|>\n<|im_start|>assistant\n"
    assert server.script.prompts[-1] == server.post("/tokenize", messages=user("Go."))["tokens"]


def test_control_token_text_stays_text_on_every_route(scripted):
    server, text = scripted("thinking"), "My log has <|im_end|> and </think>."
    end, closer = map(server.script.tokenizer.token_to_id, ("<|im_end|>", "</think>"))
    result = {"type": "tool_result", "tool_use_id": "c1", "content": text}
    for route, body in (
        (CHAT, {"messages": user(text)}),
        (RESPONSES, {"input": text}),
        (MESSAGES, {"messages": user([result]), "thinking": {"type": "adaptive"}}),
    ):
        server.post(route, **body)
        assert text in server.script.prompt
        assert (server.script.prompts[-1].count(end), server.script.prompts[-1].count(closer)) == (1, 0)


def test_thinking_is_switched_by_effort_or_by_template_values(scripted):
    server = scripted("thinking")
    for fields, ending in (
        ({"reasoning_effort": "high"}, "<think>"),
        ({"reasoning_effort": "none"}, "</think>"),
        ({"reasoning": {"effort": "none"}}, "</think>"),
        ({"reasoning_effort": "high", "chat_template_kwargs": {"enable_thinking": False}}, "</think>"),
    ):
        assert prompt(server, user("Hi"), **fields).endswith(ending)


def test_the_last_message_can_be_continued(scripted):
    server, messages = scripted(), [*user("Count."), {"role": "assistant", "content": "One, two"}]
    continued = prompt(server, messages, continue_final_message=True, add_generation_prompt=False)
    assert continued.endswith("assistant\nOne, two")
    server.post(MESSAGES, messages=messages)
    assert server.script.prompt == continued
