"""gpt-oss's harmony format: its replies, its prompts and its grammars."""

import json
import random
from functools import cache

import jsonschema
import pytest
import transformers
from text_support import (
    CLOCK,
    HARMONY,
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

from snugllm.engine.text.chat.conversation import tool_object
from snugllm.engine.text.chat.request import ChoiceSchema, Tool

MARKERS = [f"<|{name}|>" for name in ("start", "end", "channel", "constrain", "message", "call", "return")]
TOOLS, A7 = [STOCK, CLOCK, Tool("stock2", "", {})], '{"sku": "A7"}'
NEXT = "<|end|><|start|>assistant"
THOUGHT, FINAL = f"<|channel|>analysis<|message|>Hm.{NEXT}", "<|channel|>final<|message|>"
PREAMBLE = f"<|channel|>commentary<|message|>Wait.{NEXT}"
HEADERS = [
    "<|channel|>commentary to=functions.stock <|constrain|>json<|message|>",
    "<|channel|>commentary to=functions.stock<|constrain|>json<|message|>",
    "<|channel|>commentary to=functions.stock json<|message|>",
    "<|channel|>commentary to=functions.stock<|message|>",
    "<|channel|>analysis to=functions.stock<|message|>",
    " to=functions.stock<|channel|>commentary <|constrain|>json<|message|>",
    " to=functions.stock<|channel|>commentary json<|message|>",
    " to=functions.stock<|channel|>commentary<|message|>",
]
CALL = HEADERS[0] + A7
COUNT = {
    "type": "object",
    "properties": {"n": {"enum": [1, 2]}},
    "required": ["n"],
    "additionalProperties": False,
}
each_vocabulary = pytest.mark.parametrize("kind", ["special", "added", "spelled"])


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """The markers are special tokens, tokens that are not flagged as special, or mostly no tokens at all."""
    kinds = {"special": {"special": MARKERS}, "added": {"added": MARKERS[2:-1], "special": MARKERS[-1:]}}
    kinds["spelled"] = {"special": ["<|eos|>"], "eos": "<|eos|>"}
    return {
        kind: write_tokenizer_with(tmp_path_factory.mktemp(kind), **{"eos": "<|return|>"} | tokens)
        for kind, tokens in kinds.items()
    }


@pytest.fixture(scope="module")
def harmony(folders):
    @cache
    def load(kind="special", chat_template=HARMONY, **settings):
        return prompts_of(folders[kind], 340, chat_template=chat_template, **settings)

    return load


@each_vocabulary
@pytest.mark.parametrize(
    ("said", "reasoning", "text"),
    [
        (f"{THOUGHT}{FINAL}Four.<|return|>More.", "Hm.", "Four."),
        (f"{FINAL} Four to=x\n", "", " Four to=x\n"),
        (f"{THOUGHT}{PREAMBLE}{THOUGHT}{FINAL}Four.<|end|>", "Hm.\nHm.", "Wait.\nFour."),
        (f"{THOUGHT}<|channel|>final <|constrain|>json<|message|>{A7}", "Hm.", A7),
        (f"<|channel|>commentary to=assistant{THOUGHT}{FINAL}Four.", "Hm.", "Four."),
        (f"<|channel|>analysis<|message|>Hm.{FINAL}Four.", "Hm.", "Four."),
        (f"{THOUGHT}<|channel|>final Four.", "Hm.", "Four."),
        ("to be", "", "to be"),
        (f"{HEADERS[0].replace('stock', 'stocks')}{A7}<|call|>", "", A7),
        (f"{HEADERS[0]}{{sku: A7}}<|call|>", "", "{sku: A7}"),
        ("<|channel|>analysis to=python code<|message|>1 + 1<|call|>", "1 + 1", ""),
    ],
)
def test_analysis_is_reasoning_and_the_rest_is_text(harmony, kind, said, reasoning, text):
    for tools in (TOOLS, []):
        assert harmony(kind).says(said, tools=tools) == Answer(text, reasoning, [], "stop")


@each_vocabulary
@pytest.mark.parametrize("header", HEADERS)
def test_a_call_is_read_wherever_its_recipient_is_with_or_without_a_grammar(harmony, kind, header):
    layer, calls = harmony(kind), [("stock", A7)]
    for choice in ("auto", "required", STOCK):
        for before, reasoning in (("", ""), (THOUGHT, "Hm.")):
            answer = layer.says(f"{before}{header}{A7}<|call|>More.", tools=TOOLS, tool_choice=choice)
            assert answer == Answer("", reasoning, calls, "tool_calls")
    assert layer.says(THOUGHT + PREAMBLE + header + A7, tools=TOOLS) == Answer(
        "Wait.", "Hm.", calls, "tool_calls"
    )


def test_calls_may_be_several_empty_or_long(harmony):
    layer, long = harmony(), json.dumps({"sku": "x" * 400})
    said = f"{HEADERS[5].replace('stock', 'stock2')}{NEXT}{HEADERS[0]}{long}"
    answer = layer.says(said, tools=TOOLS)
    assert answer == Answer(calls=[("stock2", "{}"), ("stock", long)], finish_reason="tool_calls")
    assert sum(bool(piece.calls) for piece in answer.pieces) > 100
    assert layer.says(said, tools=TOOLS, parallel_tool_calls=False).calls == [("stock2", "{}")]
    assert layer.says(said[:-5], tools=TOOLS).finish_reason == "stop"


@each_vocabulary
@pytest.mark.parametrize("said", [THOUGHT + PREAMBLE + CALL, HEADERS[5] + A7, f"{THOUGHT}{FINAL}Wait."])
def test_a_reply_that_is_cut_off_anywhere_leaks_no_marker(harmony, kind, said):
    layer = harmony(kind)
    tokens = layer.tokens(said + "<|end|>")
    for count in range(1, len(tokens) + 1):
        answer = layer.says(tokens[:count], cut_off=True, tools=TOOLS)
        assert "Wait.".startswith(answer.text) and "Hm.".startswith(answer.reasoning)
        assert all(name == "stock" and A7.startswith(arguments) for name, arguments in answer.calls)
        assert answer.finish_reason == "length"


@each_vocabulary
def test_the_result_does_not_depend_on_how_the_text_is_cut(harmony, kind):
    layer, choose = harmony(kind), random.Random(0)
    words = [
        "assistant",
        "analysis",
        "final",
        "commentary",
        " to=functions.stock",
        "json",
        A7,
        A7[:9],
        " ",
        "\n",
    ]
    phrases = [
        text.replace("<|", "\0<|").replace("|>", "|>\0").split("\0") for text in (THOUGHT, FINAL, CALL)
    ]
    fragments = [*([each] for each in (*MARKERS[:5], *words, "x" * 260, "<", "t")), *phrases * 3]
    tokens = layer.tokenizer.control_ids
    for _ in range(150):
        parts = [part for each in choose.choices(fragments, k=choose.randint(1, 8)) for part in each if part]
        whole, pieces = [], []
        for part in parts:
            size = len(part) if part in tokens else choose.randint(1, 5)
            pieces += [part[at : at + size] for at in range(0, len(part), size)]
            joins = whole and part not in tokens and whole[-1] not in tokens
            whole.append(whole.pop() + part if joins else part)
        asked = {"cut_off": choose.random() < 0.5, "tools": TOOLS}
        answer = in_pieces(layer, whole, **asked)
        assert in_pieces(layer, pieces, **asked) == answer, parts
        assert kind == "spelled" or "<|" not in repr((answer.text, answer.reasoning, answer.calls))
        assert answer.finish_reason != "tool_calls" or all(type(value) is dict for _, value in answer.parsed)


@each_vocabulary
def test_a_schema_binds_only_the_final_text(harmony, kind):
    layer = harmony(kind)
    for final in (FINAL, "<|channel|>final <|constrain|>json<|message|>"):
        assert layer.says(THOUGHT + final + '{"n": 1}', schema=COUNT) == Answer('{"n": 1}', "Hm.", [], "stop")
    assert layer.says(THOUGHT + FINAL + "no", schema=ChoiceSchema(enum=["yes", "no"])).text == "no"
    assert layer.says(THOUGHT + CALL, schema=COUNT, tools=TOOLS).calls == [("stock", A7)]
    for said, asked in [
        (FINAL + "Four.", {"schema": COUNT}),
        (PREAMBLE, {"schema": COUNT}),
        (THOUGHT, {"schema": COUNT}),
        (THOUGHT + FINAL, {"tools": TOOLS, "tool_choice": "required"}),
        (CALL, {"tools": TOOLS, "tool_choice": CLOCK}),
        (HEADERS[0] + "{}", {"tools": TOOLS, "tool_choice": STOCK}),
    ]:
        with pytest.raises(AssertionError, match="not allowed"):
            layer.says(said, **asked)


def test_a_model_that_babbles_still_meets_the_schema_or_makes_the_call(harmony):
    for seed in range(6):
        jsonschema.validate(json.loads(harmony().babbles(seed, schema=COUNT).text), COUNT)
        answer = harmony().babbles(seed, tools=TOOLS, tool_choice=STOCK)
        [(name, arguments)] = answer.parsed
        jsonschema.validate(arguments, STOCK.parameters)
        assert (name, answer.text, answer.finish_reason) == ("stock", "", "tool_calls")


def test_a_strict_tool_leaves_the_text_free(harmony):
    asked = {"tools": [Tool("stock", "", STOCK.parameters, strict=True)]}
    assert harmony().says(f"{THOUGHT}{PREAMBLE}{FINAL}Four.", **asked) == Answer(
        "Wait.\nFour.", "Hm.", [], "stop"
    )
    assert harmony().says(PREAMBLE + CALL, **asked) == Answer("Wait.", "", [("stock", A7)], "tool_calls")
    with pytest.raises(AssertionError, match="not allowed"):
        harmony().says(HEADERS[0] + "{}", **asked)


def test_a_continued_message_is_the_final_one(harmony):
    layer, begun = (
        harmony(),
        {"messages": [*QUESTION, {"role": "assistant", "content": '{"n"'}], "continues": True},
    )
    assert layer.spelled(**begun).endswith(f'{NEXT}{FINAL}{{"n"')
    assert layer.says(" to=x", **begun).text == " to=x"
    assert layer.says(": 1}", schema=COUNT, **begun) == Answer(": 1}", finish_reason="stop")
    assert layer.says(NEXT + CALL, tools=TOOLS, tool_choice="required", **begun).calls == [("stock", A7)]
    assert layer.spelled(begun["messages"], closed=True).endswith('{"n"<|end|>')
    assert layer.says(f"<|start|>assistant{FINAL}{{}}", closed=True, schema={"type": "object"}).text == "{}"


def test_the_parsers_are_chosen_by_name(harmony):
    said = THOUGHT + CALL
    for settings in ({"tool_call_parser": "openai"}, {}):
        named = harmony(reasoning_parser="openai_gptoss", **settings)
        assert named.says(said, tools=TOOLS) == Answer("", "Hm.", [("stock", A7)], "tool_calls")
    other = harmony(
        chat_template=TEMPLATES["plain"], tool_call_parser="openai", reasoning_parser="openai_gptoss"
    )
    assert HEADERS[0].replace("stock", "tool_name") in other.spelled(QUESTION, tools=TOOLS)
    assert other.says(said, tools=TOOLS) == Answer("", "Hm.", [("stock", A7)], "tool_calls")
    assert harmony(reasoning_parser="none").says(f"{THOUGHT}{FINAL}Four.").text == "Hm.\nFour."
    hermes = f'{THOUGHT}{FINAL}<tool_call>\n{{"name": "stock", "arguments": {A7}}}\n</tool_call>'
    for choice in ("auto", "required"):
        answer = harmony(tool_call_parser="hermes").says(hermes, tools=TOOLS, tool_choice=choice)
        assert answer == Answer("", "Hm.", [("stock", A7)], "tool_calls")


def test_a_prompt_is_that_of_transformers(harmony, folders):
    """Reasoning is kept between calls, and dropped once there is a final answer."""
    messages = [
        {"role": "system", "content": "Be brief."},
        *round_trip(call("stock", {"sku": "A7"}), content=""),
    ]
    messages[2] |= {"reasoning": "Hm.", "thinking": "Hm."}
    answered = [*messages, {"role": "assistant", "content": "Four.", "reasoning": "Hm."}, *QUESTION]
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(folders["special"])
    for each, kept in ((messages, True), (answered, False)):
        prompt = harmony().spelled(each, tools=[STOCK])
        assert (THOUGHT in prompt) == kept and "Be brief." in prompt.partition("<|start|>developer")[2]
        assert prompt == theirs.apply_chat_template(
            each, [tool_object(STOCK)], chat_template=HARMONY, add_generation_prompt=True, tokenize=False
        )


def test_what_the_template_would_refuse_or_misname_is_adapted(harmony):
    def result(name, call_id):
        return f'<|start|>functions.{name} to=assistant<|channel|>commentary<|message|>"got {call_id}"<|end|>'

    question, turn, first, second = round_trip(
        call("stock", A7, "a"), call("clock", "", "b"), content="Wait."
    )
    turn["reasoning"] = "Hm."
    prompt = harmony().spelled([question, turn, second, first], tools=TOOLS)
    assert f"analysis<|message|>Hm.\n\nWait.{NEXT}{HEADERS[6]}{A7}<|call|>{result('stock', 'a')}" in prompt
    assert prompt.endswith(f"{{}}<|call|>{result('clock', 'b')}<|start|>assistant")
    assert result("clock", "b") in harmony().spelled([question, turn, second], tools=TOOLS)
    said = {"role": "assistant", "content": "Wait.", "reasoning": "Hm."}
    apart = [question, said, turn | {"content": "", "reasoning": ""}, first, second]
    assert harmony().spelled(apart, tools=TOOLS) == prompt
    stray = harmony().spelled(
        [question, first, turn, second, {"role": "system", "content": "Later."}], tools=TOOLS
    )
    assert "user<|message|><tool_response>\ngot a" in stray and HEADERS[6] in stray and "Later." in stray
    sized = Tool("size", "", {"properties": {"n": {"type": "integer", "enum": [1, 2], "default": 2}}})
    assert "default: 2" in harmony().spelled(QUESTION, tools=[sized]).partition("type size")[2]


@pytest.mark.parametrize("kind", ["special", "added"])
@pytest.mark.parametrize("continues", [False, True])
def test_a_clients_text_never_becomes_a_control_token(harmony, kind, continues):
    def controls(text):
        tool = Tool(f"f{text}", text, {"properties": {text: {"type": "string", "description": text}}})
        _, turn, result = round_trip(call(tool.name, {text: text}), content=text)
        said = [{"role": role, "content": text} for role in ("system", "user", "assistant", "user")]
        messages = [*said, turn | {"reasoning": text}, result | {"content": text}, *said[2:3] * continues]
        values = {"reasoning_effort": text, "model_identity": text}
        ids = harmony(kind).ids(messages, tools=[tool], template_kwargs=values, continues=continues)
        return [token for token in ids if token in harmony(kind).tokenizer.control_ids.values()]

    for text in (*MARKERS, THOUGHT + CALL + "<|call|>", "<|end", "|>"):
        assert controls(text) == controls("plain")
