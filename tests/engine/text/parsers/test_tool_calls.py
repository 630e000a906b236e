"""Tool calls and reasoning, read from what a scripted model says."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from text_support import (
    CLOCK,
    QUESTION,
    STOCK,
    TEMPLATES,
    Answer,
    call,
    in_pieces,
    prompts_of,
    round_trip,
    write_tokenizer_with,
)

from snugllm.engine.text.chat.messages import ToolCall
from snugllm.engine.text.chat.request import Tool
from snugllm.engine.text.parsers.cursor import Cursor

TOOLS = [STOCK, CLOCK]
A7, B2 = '{"sku": "A7"}', '{"sku": "B2", "bin": 3}'
ONE, TWO = f'{{"name": "stock", "arguments": {A7}}}', f'{{"name": "stock", "arguments": {B2}}}'
XML_ONE = "<function=stock>\n<parameter=sku>\nA7\n</parameter>\n</function>"
XML_TWO = "<function=stock>\n<parameter=sku>\nB2\n</parameter>\n<parameter=bin>\n3\n</parameter>\n</function>"
GLM_ONE = "<tool_call>stock\n<arg_key>sku</arg_key>\n<arg_value>A7</arg_value>\n</tool_call>"
GLM_TWO = GLM_ONE.replace("A7", "B2</arg_value>\n<arg_key>bin</arg_key>\n<arg_value>3")
PAIRS = {
    "glm45": f"{GLM_ONE}\n{GLM_TWO}",
    "glm47": f"{GLM_ONE}{GLM_TWO}".replace("\n", ""),
    "lfm2": """<|tool_call_start|>[stock(sku='A7'), stock(sku="B2", bin=3)]<|tool_call_end|>""",
    "hermes": f"<tool_call>\n{ONE}\n</tool_call>\n<tool_call>\n{TWO}\n</tool_call>",
    "smollm2": f"<tool_call>[\n{ONE},\n{TWO}\n]</tool_call>",
    "xml": f"<tool_call>\n{XML_ONE}\n</tool_call>\n<tool_call>\n{XML_TWO}\n</tool_call>",
    "llama": f"{ONE}; {TWO}".replace("arguments", "parameters"),
    "mistral": f'[TOOL_CALLS] [{ONE}, {TWO[:-1]}, "id": "abcdefghi"}}]',
    "mistral-named": f"[TOOL_CALLS]stock[CALL_ID]abcdefghi[ARGS]{A7}[TOOL_CALLS]stock[ARGS]{B2}",
    "gemma4": '<|tool_call>call:stock{sku:<|"|>A7<|"|>}<tool_call|>'
    '<|tool_call>call:stock{sku:<|"|>B2<|"|>,bin:3}<tool_call|>',
}
BOTH = [("stock", A7), ("stock", B2)]
each_family = pytest.mark.parametrize("name", PAIRS)
marked_or_not = pytest.mark.parametrize("has_tokens", [True, False])


@each_family
@marked_or_not
def test_parallel_calls_are_read_with_no_flags_and_each_has_an_index_and_an_id(layer_of, name, has_tokens):
    answer = layer_of(name, has_tokens).says(PAIRS[name], tools=TOOLS)
    assert answer == Answer(calls=BOTH, finish_reason="tool_calls")
    assert len(set(answer.ids)) == 2 and all(re.fullmatch("[A-Za-z0-9]{9}", each) for each in answer.ids)


@each_family
def test_a_reply_ends_at_its_first_call_if_they_may_not_be_parallel(layer_of, name):
    answer = layer_of(name).says(PAIRS[name], tools=TOOLS, parallel_tool_calls=False)
    assert answer == Answer(calls=BOTH[:1], finish_reason="tool_calls")


@pytest.mark.parametrize("asked", [{}, {"tools": []}, {"tools": TOOLS, "tool_choice": "none"}])
def test_nothing_is_parsed_unless_a_call_is_allowed(layer_of, asked):
    assert layer_of("hermes").says(PAIRS["hermes"], **asked) == Answer(PAIRS["hermes"], finish_reason="stop")


@pytest.mark.parametrize(
    ("name", "said", "text", "calls"),
    [
        ("hermes", f"Let me see.\n<tool_call>{ONE}</tool_call> Wait.\n", "Let me see.\nWait.", BOTH[:1]),
        ("hermes", f"<tool_call>{ONE}", "", BOTH[:1]),
        ("hermes", f"Use <tool_call> so: <tool_call>{ONE}</tool_call>", "Use <tool_call> so:", BOTH[:1]),
        ("hermes", f'<tool_call>{{"arguments": {A7}, "name": "stock"}}', "", BOTH[:1]),
        ("hermes", "<tool_call>" + json.dumps({"name": "stock", "arguments": A7}), "", BOTH[:1]),
        ("hermes", '<tool_call>{"name": "clock"}</tool_call>', "", [("clock", "{}")]),
        ("hermes", '<tool_call>{"name": "clock", "arguments": null}', "", [("clock", "{}")]),
        (
            "hermes",
            "<tool_call>" + ONE.replace("A7", '</tool_call>}\n\\"'),
            "",
            [("stock", '{"sku": "</tool_call>}\\n\\""}')],
        ),
        ("xml", f"Sure.\n\n{XML_ONE}\n</tool_call>", "Sure.", BOTH[:1]),
        ("xml", "<tool_call><function=clock></function></tool_call>", "", [("clock", "{}")]),
        (
            "xml",
            XML_ONE.replace("A7", ' a\n</parameter> "b"</parameter>\n\n'),
            "",
            [("stock", json.dumps({"sku": ' a\n</parameter> "b"</parameter>\n\n'}))],
        ),
        ("llama", f'<|python_tag|>{{"type": "function", {ONE[1:]}', "", BOTH[:1]),
        ("gemma4", f"Sure.<|tool_call>call:stock{A7}", "Sure.", BOTH[:1]),
        ("gemma4", "<|tool_call>call:clock{}<tool_call|>", "", [("clock", "{}")]),
        (
            "gemma4",
            '<|tool_call>call:stock{sku:<|"|>}"\n\\<|"|>, a b:[-1.5,None,{<|"|>c:<|"|>:true}]}<tool_call|>',
            "",
            [("stock", json.dumps({"sku": '}"\n\\', "a b": [-1.5, None, {"c:": True}]}))],
        ),
        ("glm47", "Sure.<tool_call>clock</tool_call>", "Sure.", [("clock", "{}")]),
        ("glm45", GLM_ONE.removesuffix("</tool_call>"), "", BOTH[:1]),
        ("glm45", GLM_ONE.replace("A7", "00750"), "", [("stock", '{"sku": "00750"}')]),
        (
            "glm45",
            GLM_ONE.replace("A7", '\n a</arg_value>\n"b"\n'),
            "",
            [("stock", json.dumps({"sku": '\n a</arg_value>\n"b"\n'}))],
        ),
        ("mistral-named", f"Sure.[TOOL_CALLS]stock{A7}", "Sure.", BOTH[:1]),
    ],
)
def test_the_ways_in_which_models_stray_are_understood(layer_of, name, said, text, calls):
    assert layer_of(name).says(said, tools=TOOLS) == Answer(text, "", calls, "tool_calls")


@marked_or_not
@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("hermes", " Write <tool_call> and </tool_call>, or <tool_\n"),
        ("hermes", f"<tool_call>{ONE.replace('stock', 'other')}</tool_call>"),
        ("hermes", '<tool_call>{"name": "stock", "arguments": {"sku": A7}}</tool_call> Oops.'),
        ("hermes", '<tool_call>{"name": "stock", "arguments": {"bin": NaN}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "stock", "arguments": {"sku": "A'),
        ("hermes", '<tool_call>{"name": "stock", "sku": "A7"}</tool_call>'),
        ("hermes", ONE),
        ("smollm2", "<tool_call>[1, 2]</tool_call>"),
        ("xml", "<tool_call><function=stock>A7</function></tool_call>"),
        ("glm45", GLM_ONE.replace("stock", "other")),
        ("glm45", GLM_ONE.replace("<arg_value>", "")),
        ("glm47", "Write <tool_call> first."),
        ("llama", '{"name": "stock"}'),
        ("llama", '{"name": "Ann", "age": 3}'),
        ("llama", f"It looks like this: {ONE}"),
    ],
)
def test_text_that_only_looks_like_a_call_stays_text(layer_of, name, said, has_tokens):
    assert layer_of(name, has_tokens).says(said, tools=TOOLS) == Answer(said, finish_reason="stop")


def test_a_marker_that_has_a_token_means_nothing_when_it_is_spelled_out(layer_of):
    layer = layer_of("thinker")
    quoted = f"</think><tool_call>{ONE}</tool_call>"
    letters = [token for letter in quoted for token in layer.tokens(letter)]
    answer = layer.says(letters + layer.tokens("</think>") + letters, tools=TOOLS)
    assert answer == Answer(quoted, quoted, finish_reason="stop")


@each_family
def test_a_call_that_is_cut_off_ends_with_length_and_leaves_no_markup(layer_of, name):
    layer = layer_of(name)
    tokens = layer.tokens(("<|python_tag|>" if name == "llama" else "") + PAIRS[name])
    for count in range(1, len(tokens) + 1):
        answer = layer.says(tokens[:count], cut_off=True, tools=TOOLS)
        assert (answer.text, answer.finish_reason) == ("", "length")
        assert all(whole.startswith(got) for (_, got), whole in zip(answer.calls, (A7, B2), strict=False))
    assert answer.calls == BOTH


@pytest.mark.parametrize("name", ["hermes", "xml", "glm47"])
def test_long_arguments_stream_as_they_come(layer_of, name):
    said = PAIRS[name].replace("A7", "x" * 400)
    answer = layer_of(name).says(said, tools=TOOLS)
    assert answer.parsed[0] == ("stock", {"sku": "x" * 400}) and answer.finish_reason == "tool_calls"
    assert sum(bool(piece.calls) for piece in answer.pieces) > 100
    unfinished = layer_of(name).says(said[:390], tools=TOOLS)
    assert (unfinished.text, len(unfinished.calls), unfinished.finish_reason) == ("", 1, "stop")


def test_a_call_that_breaks_after_it_began_to_stream_is_not_offered_to_be_run(layer_of):
    arguments = f'{{"sku": "{"x" * 400}",}}'
    answer = layer_of("hermes").says(f"<tool_call>{ONE.replace(A7, arguments)}\n</tool_call>", tools=TOOLS)
    assert answer == Answer(calls=[("stock", arguments)], finish_reason="stop")


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "00750", "00750"),
        ({"type": "string"}, "null", "null"),
        ({"type": "integer"}, "007", 7),
        ({"type": "integer"}, "three", "three"),
        ({"type": "number"}, "-1.5e2", -150.0),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/list"}, '[1, "a"]', [1, "a"]),
        ({"$ref": "#/properties/x"}, '{"a": 1}', {"a": 1}),
        ({"type": "object"}, "{broken", "{broken"),
    ],
)
def test_xml_arguments_take_their_types_from_the_schema(layer_of, schema, text, value):
    tool = Tool("f", "", {"properties": {"x": schema}, "$defs": {"list": {"type": "array"}}})
    answer = layer_of("xml").says(
        f"<function=f>\n<parameter=x>\n{text}\n</parameter>\n</function>", tools=[tool]
    )
    assert answer.calls == [("f", json.dumps({"x": value}))]


@pytest.mark.parametrize("name", ["glm45", "glm47"])
def test_glms_tags_are_tokens_which_only_the_model_and_the_template_write(tmp_path, name):
    tags = [f"<{end}{tag}>" for tag in ("tool_call", "arg_key", "arg_value") for end in ("", "/")]
    write_tokenizer_with(tmp_path, added=tags)
    layer = prompts_of(tmp_path, 400, chat_template=TEMPLATES[name])
    assert layer.says(PAIRS[name], tools=TOOLS) == Answer(calls=BOTH, finish_reason="tool_calls")
    written = layer.tokenizer.call_format.write([ToolCall("", n, json.loads(each)) for n, each in BOTH])
    assert written == PAIRS[name]
    assert written.split("</tool_call>")[0] in layer.spelled(round_trip(call("stock", A7)), tools=TOOLS)
    controls = {layer.tokenizer.control_ids[tag] for tag in tags}
    assert not controls & set(layer.ids([{"role": "user", "content": PAIRS[name]}]))
    named = prompts_of(tmp_path, 400, tool_call_parser=name, reasoning_parser=name)
    assert named.says(f"<think>Hm.</think>{PAIRS[name]}", tools=TOOLS) == Answer(
        "", "Hm.", BOTH, "tool_calls"
    )


FRAGMENTS = [
    *("<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "<|python_tag|>", "</think>", "stock", "a b"),
    *(ONE, ONE[:20], ONE[:-4], ONE[-4:], A7, XML_ONE, XML_ONE[:34], XML_ONE[34:], "</parameter>", "x" * 260),
    *(GLM_ONE, GLM_ONE[:52], GLM_ONE[52:], "<arg_key>", "</arg_value>"),
    *'{}[],;"\\\n <',
]


@each_family
@settings(max_examples=60)
@given(parts=st.lists(st.sampled_from(FRAGMENTS), max_size=9), size=st.integers(1, 7), cut_off=st.booleans())
def test_the_result_does_not_depend_on_how_the_text_is_cut(layer_of, name, parts, size, cut_off):
    layer, text = layer_of(name, False), "." * (not parts) + "".join(parts)
    whole = in_pieces(layer, [text], cut_off=cut_off, tools=TOOLS)
    pieces = [text[start : start + size] for start in range(0, len(text), size)]
    assert in_pieces(layer, pieces, cut_off=cut_off, tools=TOOLS) == whole
    assert whole.calls or cut_off or whole.text == text
    assert whole.finish_reason != "tool_calls" or all(isinstance(value, dict) for _, value in whole.parsed)


@pytest.mark.parametrize("start", ["", "<think>", "<tool_call>", f"<tool_call>{ONE[:-4]}", XML_ONE[:34]])
@pytest.mark.parametrize("filler", ["a", "\n", "<"])
def test_no_text_is_kept_to_be_read_again(layer_of, monkeypatch, start, filler):
    sizes, extend = [], Cursor.extend
    monkeypatch.setattr(
        Cursor, "extend", lambda self, text: (extend(self, text), sizes.append(len(self._text)))
    )
    layer_of("xml").says(start + filler * 300, tools=TOOLS)
    assert len(sizes) > 300 and max(sizes) < 30


@marked_or_not
@pytest.mark.parametrize(
    ("name", "said", "reasoning", "text"),
    [
        ("hermes", "<think>\n3 times 17.\n</think>\n\nNo.\n", "3 times 17.", "No.\n"),
        ("hermes", " No <think>, no </think>.", "", " No <think>, no </think>."),
        ("thinker", "3 times 17.\n</think>\n\nNo </think>.", "3 times 17.", "No </think>."),
        ("thinker", "<think>Hm.</think>No.", "Hm.", "No."),
        ("thinker", "Never\n\ndone", "Never\n\ndone", ""),
    ],
)
def test_reasoning_is_split_off_starting_from_the_prompts_state(
    layer_of, name, said, reasoning, text, has_tokens
):
    assert layer_of(name, has_tokens).says(said) == Answer(text, reasoning, finish_reason="stop")


def test_nothing_is_reasoning_where_thinking_is_off_or_unknown(layer_of):
    said = "<think>a</think>b"
    assert layer_of("hermes").says(said, template_kwargs={"enable_thinking": False}).text == said
    assert (
        layer_of("plain", False).says(said).text
        == layer_of("hermes", reasoning_parser="none").says(said).text
        == said
    )
    assert layer_of("plain", False, reasoning_parser="deepseek_r1").says(said).text == "b"


def test_a_continued_message_may_be_in_the_middle_of_a_thought(layer_of):
    begun = [*QUESTION, {"role": "assistant", "content": "<think>\nSo"}]
    for name in ("hermes", "thinker"):
        assert layer_of(name).spelled(begun, continues=True).endswith("assistant\n<think>\nSo")
        assert layer_of(name).says(" it is.</think>Yes", messages=begun, continues=True) == Answer(
            "Yes", " it is.", [], "stop"
        )
    begun[-1]["content"] = "It"
    assert layer_of("thinker").says(" is.", messages=begun, continues=True).text == " is."


def test_calls_follow_reasoning_and_stop_strings_end_only_the_content(layer_of):
    said = f"<tool_call>{TWO}</tool_call></think>See<tool_call>{ONE}</tool_call> this sku."
    answer = layer_of("thinker").says(said, tools=TOOLS, stop=["sku", "See!"])
    assert answer == Answer("Seethis ", f"<tool_call>{TWO}</tool_call>", BOTH[:1], "tool_calls")


@pytest.mark.parametrize("asked", [{}, {"tools": TOOLS}])
def test_a_stop_string_and_a_character_may_be_split_across_tokens(layer_of, asked):
    answer = layer_of("plain", False).says("🦩 鱻 red green blue", stop=["en blu"], **asked)
    assert (answer.text, answer.pieces[-1].stop_string) == ("🦩 鱻 red gre", "en blu")
    layer = layer_of("plain", False)
    assert layer.says(layer.tokens("a🦩")[:-1], cut_off=True, **asked) == Answer("a\ufffd", "", [], "length")


def test_gemmas_channel_is_reasoning_without_its_name(layer_of):
    answer = layer_of("plain", reasoning_parser="gemma4").says(
        "<|channel>thought\nthought so\n<channel|>Yes."
    )
    assert answer == Answer("Yes.", "thought so", finish_reason="stop")
