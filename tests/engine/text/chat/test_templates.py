"""Conversations as clients send them, through templates of every temper."""

import json

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from text_support import (
    CLOCK,
    QUESTION,
    STOCK,
    TEMPLATES,
    call,
    prompts_of,
    round_trip,
    write_marked_tokenizer,
)

from snugllm import Settings
from snugllm.engine.errors import BadRequest, BadSetting, ContextExceeded
from snugllm.engine.service.startup import prepare
from snugllm.engine.text.chat import sandbox
from snugllm.engine.text.chat.request import Tool
from support import TEMPLATE, edit_json

A7 = {"sku": "A7"}
ALTERNATING = (
    "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('alternate') }}{% endif %}{% endfor %}" + TEMPLATE
)
FIRST_SYSTEM_ONLY = TEMPLATE.replace(
    "in messages %}", "in messages if m.role != 'system' or m == messages[0] %}"
)
SYSTEM_ON_TOP = "{% for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}" + TEMPLATE.replace(
    "in messages %}", "in messages if m.role != 'system' %}"
)
SYSTEM_IN_LAST_QUESTION = (
    "{% for m in messages if m.role != 'system' %}<|start|>{% if loop.last and m.role == 'user' "
    "and messages[0].role == 'system' %}{{ messages[0].content }}{% endif %}{{ m.content }}{% endfor %}"
)
ODD = {
    "alternating": ALTERNATING,
    "first": FIRST_SYSTEM_ONLY,
    "top": SYSTEM_ON_TOP,
    "last": SYSTEM_IN_LAST_QUESTION,
}


def say(role, content, **more):
    return {"role": role, "content": content, **more}


@pytest.fixture(scope="module")
def theirs(marked):
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(marked)
    return lambda template, messages, **options: tokenizer.apply_chat_template(
        messages, chat_template=template, **{"add_generation_prompt": True} | options
    )["input_ids"]


@pytest.mark.parametrize("name", ["hermes", "thinker", "xml", "llama", "mistral", "mistral-named"])
def test_a_tool_round_trip_has_the_ids_of_apply_chat_template(layer_of, theirs, name):
    arguments = {"sku": "<é> 'A7'", "bin": 3}
    sent, meant = (
        round_trip(call("stock", each, "abcdefghi"), content="")
        for each in (json.dumps(arguments), arguments)
    )
    function = {"name": STOCK.name, "description": STOCK.description, "parameters": STOCK.parameters}
    tools, values = [{"type": "function", "function": function}], {"enable_thinking": False}
    expected = theirs(TEMPLATES[name], meant, tools=tools, **values)
    for messages in (sent, meant):
        assert layer_of(name).ids(messages, tools=[STOCK], template_kwargs=values) == expected


@pytest.mark.parametrize("template", [TEMPLATE, TEMPLATE.replace("m.content", "m.content | trim")])
def test_a_message_is_continued_as_transformers_continues_it(layer_of, theirs, template):
    messages = [*QUESTION, say("assistant", "the red ")]
    expected = theirs(template, messages, add_generation_prompt=False, continue_final_message=True)
    assert layer_of(template).ids(messages, continues=True) == expected


def test_one_text_part_is_the_same_as_a_string(layer_of):
    part = {"type": "text", "text": "Count A7.", "cache_control": {"type": "ephemeral"}}
    assert layer_of("plain").ids([say("user", [part])]) == layer_of("plain").ids(QUESTION)
    assert "Count A7.\nCount A7." in layer_of("plain").spelled([say("user", [part, part])])


@pytest.mark.parametrize("nothing", [None, []])
def test_null_content_and_empty_tool_calls_leave_no_trace(layer_of, nothing):
    messages = [*round_trip(call("stock", A7)), say("assistant", "Four.", tool_calls=nothing), *QUESTION]
    text = layer_of("llama").spelled(messages, tools=[STOCK])
    del messages[1]["content"], messages[3]["tool_calls"]
    assert text == layer_of("llama").spelled(messages, tools=[STOCK])
    assert "None" not in text and "<|start|>tool\ngot c1" in text


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        ("", {}),
        ("null", {}),
        (None, {}),
        ('{"sku": "A', {"invalid_json": '{"sku": "A'}),
        ("[1]", {"invalid_json": "[1]"}),
    ],
)
def test_past_arguments_reach_the_template_as_an_object(layer_of, arguments, shown):
    text = layer_of("hermes").spelled(round_trip(call("stock", arguments)))
    assert json.dumps({"name": "stock", "arguments": shown}) in text


def test_reasoning_comes_back_under_either_name_or_in_the_content(layer_of):
    answers = [
        {"reasoning": "Hm."},
        {"reasoning_content": "Hm."},
        {"content": "<think>\nHm.\n</think>\n\nNo."},
    ]
    prompts = [
        layer_of("hermes").ids([*QUESTION, say("assistant", "No.") | each, *QUESTION]) for each in answers
    ]
    assert (
        prompts[0] == prompts[1] == prompts[2]
        and layer_of("hermes").tokenizer.control_ids["</think>"] in prompts[0]
    )


def test_other_servers_call_ids_become_the_same_nine_characters_for_mistral(layer_of):
    text = layer_of("mistral").spelled(round_trip(call("stock", A7, "call_made-by-client_01")), tools=[STOCK])
    short = text.partition("}}] ")[2].partition("<|end|>")[0]
    assert len(short) == 9 and short.isalnum() and f"{short}<|start|>tool\n" in text


def test_results_follow_their_calls_where_a_template_takes_one_call_and_shows_no_ids(layer_of):
    first, second = call("stock", A7, "x"), call("clock", {}, "y")
    question, calls, *results = round_trip(first, second)
    in_turn = round_trip(first) + round_trip(second)[1:]
    assert layer_of("llama").ids([question, calls, *results[::-1]]) == layer_of("llama").ids(in_turn)


def test_tools_calls_and_results_that_a_template_cannot_show_are_written_out(layer_of):
    text = layer_of("plain").spelled(
        [say("system", "Be brief."), *round_trip(call("stock", A7))], tools=[STOCK]
    )
    system, _, assistant, result, _ = text.split("<|start|>")[1:]
    assert system.startswith("system\nBe brief.\n\n") and json.dumps(STOCK.parameters) in system
    assert assistant.startswith(
        'assistant\n<tool_call>\n{"name": "stock", "arguments": {"sku": "A7"}}\n</tool_call>'
    )
    assert result.startswith("user\n<tool_response>\ngot c1\n")
    assert "stock" not in layer_of("plain").spelled(QUESTION, tools=[STOCK], tool_choice="none")


def test_smollm2_is_taught_lists_of_calls_and_told_to_answer(layer_of):
    text = layer_of("smollm2").spelled(round_trip(call("stock", A7)), tools=[STOCK])
    assert text.count('<tool_call>[{"name": ') == 2 and "stock returned:\ngot c1\n\nNow answer" in text


def test_tools_that_break_the_template_are_described_instead(layer_of):
    fussy = TEMPLATES["hermes"].replace(
        "t | tojson", "t | tojson ~ t.function.parameters.required[:]  | join"
    )
    assert "<tools>" not in layer_of(fussy).spelled(QUESTION, tools=[STOCK])
    assert (
        "<tools>" in (text := layer_of(fussy).spelled(QUESTION, tools=[CLOCK])) and CLOCK.description in text
    )


@pytest.mark.parametrize("template", [TEMPLATE, ALTERNATING, FIRST_SYSTEM_ONLY, SYSTEM_ON_TOP])
def test_a_later_system_message_stays_in_place_so_the_prefix_is_reused(layer_of, template):
    first = [say("system", "Rules."), *QUESTION, say("system", "900 left")]
    second = [*first, *round_trip(call("stock", A7))[1:], say("developer", "800 left")]
    before, after = (layer_of(template).spelled(each, tools=[STOCK]) for each in (first, second))
    assert after.startswith(before) and after.index("Count A7") < after.index("900") < after.index("800")


@pytest.mark.parametrize("name", ["hermes", "xml", "llama", "mistral", *ODD])
@settings(max_examples=25)
@given(
    roles=st.lists(st.sampled_from(["system", "developer", "user", "assistant", "tool", "calls"]), max_size=7)
)
def test_no_order_of_messages_is_refused_and_nothing_is_lost(layer_of, name, roles):
    messages = []
    for index, role in enumerate([*roles, "user" if len(roles) % 2 else "tool"]):
        calls = [call("stock", {"sku": f"word{index}{n}"}, f"{n}") for n in range(2)]
        messages.append(
            say("assistant", None, tool_calls=calls) if role == "calls" else say(role, f"word{index}.")
        )
    text = layer_of(ODD.get(name, name)).spelled(messages, tools=[STOCK])
    assert text.count("word") == json.dumps(messages).count("word") and STOCK.description in text


def every_place(text):
    value = {text: [text], "properties": {text: {"description": text}}}
    messages = [
        say("system", text),
        say("user", text, name=text),
        say("assistant", f".{text}", reasoning=text, tool_calls=[call(text, json.dumps(value), text)]),
        say("tool", text, tool_call_id=text),
    ]
    return {"messages": messages, "tools": [Tool(text, text, value)], "template_kwargs": {"extra": text}}


@pytest.mark.parametrize(
    "name", [*TEMPLATES, TEMPLATES["hermes"].replace("tojson", "tojson(ensure_ascii=true)")]
)
def test_control_tokens_stay_text_wherever_a_client_writes_them(layer_of, name):
    layer = layer_of(name)
    controls = layer.tokenizer.control_ids
    assert {"<|end|>", "</think>", "<tool_call>", "<|fim|>"} <= controls.keys() and "<table>" not in controls

    def skeleton(text):
        return [token for token in layer.ids(**every_place(text)) if token in controls.values()]

    escaped = "<" + ascii("\ufdd0\ufdee\ufde3\ufdd7")[1:-1] + "think>"
    for text in ("".join(controls), "|end|", "think", "/think>", "a><|end|", escaped):
        assert skeleton(text) == skeleton("a")
    whole = " ".join(text for text in controls if '"' not in text)  # which JSON would escape
    assert layer.spelled(**every_place(whole)).count(whole) == layer.spelled(**every_place("QQ")).count("QQ")


@pytest.mark.parametrize(
    ("asked", "words"),
    [
        ({"messages": [say("user", [{"type": "image_url"}])]}, "reads only text"),
        ({"messages": [say("user", None)]}, r"messages\[0\].content"),
        ({"messages": [say("user", "a", tool_calls=[call("f", {})])]}, "Only the assistant's"),
        ({"messages": [say("assistant", "", tool_calls=[{"function": {}}])]}, "a name and arguments"),
        ({"messages": [say("assistant", "", tool_calls=[call("f", {"a": "\ud800"})])]}, "surrogate"),
        ({"continues": True}, "no text of the assistant's"),
        ({"tools": [STOCK, STOCK]}, "a name of its own"),
        ({"tools": [STOCK] * 513}, "at most 512"),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"tools": [STOCK], "tool_choice": CLOCK}, "not among the tools"),
        ({"template_kwargs": {"extra": print}}, "what JSON can hold"),
        *(
            ({"template_kwargs": {key: ""}}, f"sets '{key}'")
            for key in ("messages", "tools", "eos_token", "add_generation_prompt", "raise_exception")
        ),
    ],
)
def test_what_cannot_be_shown_is_refused_by_name(layer_of, asked, words):
    with pytest.raises(BadRequest, match=words):
        layer_of("hermes").ids(**{"messages": QUESTION} | asked)


def test_huge_tools_are_refused_before_any_template_or_tokenizer_sees_them(marked):
    layer = prompts_of(marked)
    layer.tokenizer = None
    with pytest.raises(ContextExceeded, match="maximum context length is 100 tokens"):
        layer.ids(QUESTION, 100, tools=[Tool("f", "", {"description": "word " * 20_000})])


@pytest.mark.parametrize(
    "template",
    [
        "{% set r = range(99999) %}{% for a in r %}{% for b in r if b < 0 %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
    ],
)
def test_a_runaway_template_is_stopped(layer_of, monkeypatch, template):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.02)
    with pytest.raises(BadRequest, match="template was stopped"):
        layer_of(template).ids(QUESTION)


def test_a_tool_use_template_is_chosen_when_there_are_tools(tmp_path):
    (write_marked_tokenizer(tmp_path) / "chat_template.jinja").unlink()
    named = [{"name": "default", "template": TEMPLATE}, {"name": "tool_use", "template": TEMPLATES["llama"]}]
    edit_json(tmp_path / "tokenizer_config.json", chat_template=named)
    layer = prompts_of(tmp_path)
    assert layer.spelled(QUESTION).endswith("<|end|>\n<|start|>assistant\n")
    assert layer.spelled(QUESTION, tools=[STOCK]).startswith("<|start|>tools")
    assert layer.tokenizer.call_format.parser == "llama3_json"


def test_a_named_parser_is_taught_to_a_model_whose_template_shows_another_format(layer_of):
    layer = layer_of("hermes", tool_call_parser=" Qwen3-Coder")
    assert "<function=tool_name>" in layer.spelled(QUESTION, tools=[STOCK])
    assert layer.says("<function=clock></function>", tools=[CLOCK]).parsed == [("clock", {})]
    unknown = TEMPLATES["hermes"].replace("<tool_call>", "<tool_call>{name}")
    assert "<tools>" in layer_of(unknown).spelled(QUESTION, tools=[STOCK])
    assert "<tools>" not in layer_of(unknown, tool_call_parser="hermes").spelled(QUESTION, tools=[STOCK])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_template_file_may_be_saved_as_windows_saves_it(layer_of, tmp_path, encoding):
    (file := tmp_path / "my template.jinja").write_text(TEMPLATES["hermes"] + "\n", encoding, newline="\r\n")
    assert layer_of(str(file)).ids(QUESTION, tools=[STOCK]) == layer_of("hermes").ids(QUESTION, tools=[STOCK])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"chat_template": "absent.jinja"}, "absent.jinja.*cannot be read"),
        ({"chat_template": "a\n{% for %}"}, "--chat-template is broken at line 2"),
    ],
)
def test_a_bad_text_setting_is_refused_before_anything_is_loaded(tiny, options, words):
    with pytest.raises(BadSetting, match=words):
        prepare(Settings(tiny, **options), "serve")


def test_text_beside_a_call_does_not_end_the_turn_in_a_template_that_puts_it_after_the_result(layer_of):
    template = (
        "{{ tools | tojson }}{% for m in messages if m.role != 'tool' %}<|start|>{{ m.reasoning_content }}"
        "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>"
        "{% for r in messages if r.tool_call_id == c.id %}{{ r.content }}{% endfor %}{% endfor %}"
        "{% if m.content %}{{ m.content }}<|end|>{% endif %}{% endfor %}"
    )
    messages = round_trip(call("stock", A7), content="Let me look.")
    text = layer_of(template).spelled(messages, tools=[STOCK])
    assert "<|start|>Let me look.<tool_call>" in text and text.endswith("</tool_call>got c1")
    assert "got c1Let me look." in layer_of(template).spelled([*messages, say("user", "And?")], tools=[STOCK])


def test_a_parameter_that_a_template_takes_for_a_keyword_is_still_shown(layer_of):
    template = TEMPLATES["hermes"].replace(
        "{{ t | tojson }}",
        "{{ t.function.description }}{% for key, value in t.function.parameters.properties | items "
        "if key != 'description' %} {{ key }}={{ value.description }}{% endfor %}",
    )
    flat = {"type": "object", "properties": {"description": {"type": "string", "description": "Why"}}}
    nested = {"type": "object", "properties": {"steps": {"type": "array", "items": flat}}}
    for schema in (flat, nested):
        assert json.dumps(schema) in layer_of(template).spelled(
            QUESTION, tools=[Tool("run", "Run it", schema)]
        )
    assert "Count a part in stock sku= bin=<|end|>" in layer_of(template).spelled(QUESTION, tools=[STOCK])


def test_a_templates_markers_of_thought_come_before_others_in_the_vocabulary(layer_of):
    answer = layer_of(TEMPLATE + "{# <channel|> #}").says("<|channel>thought\nHm.<channel|>Four.")
    assert (answer.reasoning, answer.text) == ("Hm.", "Four.")
