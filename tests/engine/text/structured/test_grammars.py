"""Schemas and required calls, enforced on a model that picks at random, against jsonschema."""

import json
import sys

import jsonschema
import pytest
from text_support import CLOCK, QUESTION, STOCK, TEMPLATES, Answer, prompts_of

from snugllm import Sampling, Settings
from snugllm.engine.errors import BadRequest
from snugllm.engine.service.startup import prepare
from snugllm.engine.text.chat.messages import ToolCall
from snugllm.engine.text.chat.request import Chat, Tool
from snugllm.engine.text.output_factory import OutputFactory
from support import VOCABULARY

LEGS = {
    "type": "object",
    "properties": {"n": {"type": "integer"}},
    "required": ["n"],
    "additionalProperties": False,
}
TREE = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6, "format": "unheard-of"},
        "format": {"oneOf": [{"const": "a"}, {"const": 2}]},
        "code": {"type": "string", "pattern": "^[A-C]{2}$"},
        "parts": {
            "type": "array",
            "items": {"$ref": "#/$defs/part"},
            "minItems": 1,
            "maxItems": 2,
            "uniqueItems": False,
        },
    },
    "required": ["name", "format", "code", "parts"],
    "additionalProperties": False,
    "$defs": {"part": {"anyOf": [{"type": "integer", "minimum": 3, "maximum": 40}, {"type": "boolean"}]}},
}
PLANT = Tool("plant.a-tree", "", TREE)
TOOLS = [STOCK, CLOCK, PLANT]


def check_calls(answer):
    assert answer.finish_reason == "tool_calls" and answer.text == ""
    for name, arguments in answer.parsed:
        jsonschema.validate(arguments, next(tool.parameters for tool in TOOLS if tool.name == name))
    return [name for name, _ in answer.calls]


@pytest.mark.parametrize("has_tokens", [True, False])
@pytest.mark.parametrize("name", sorted(set(TEMPLATES) - {"thinker"}))
def test_a_required_or_named_call_is_made(layer_of, name, has_tokens):
    layer = layer_of(name, has_tokens, reasoning_parser="none")
    for seed in range(3):
        assert check_calls(layer.babbles(seed, limit=3000, tools=TOOLS, tool_choice="required"))
        assert check_calls(layer.babbles(seed, tools=TOOLS, tool_choice=PLANT)) == [PLANT.name]
        assert (
            len(
                check_calls(
                    layer.babbles(seed, tools=TOOLS, tool_choice="required", parallel_tool_calls=False)
                )
            )
            == 1
        )


@pytest.mark.parametrize("has_tokens", [True, False])
@pytest.mark.parametrize("name", ["hermes", "smollm2", "llama", "mistral", "mistral-named"])
def test_a_schema_with_tools_allows_the_json_or_the_models_own_calls(layer_of, name, has_tokens):
    layer, asked = layer_of(name, has_tokens), {"tools": TOOLS, "schema": {"type": "object"}}
    calls = [ToolCall("", "stock", {"sku": "A7"}), ToolCall("", "clock", {})]
    assert check_calls(layer.says(layer.tokenizer.call_format.write(calls), **asked)) == ["stock", "clock"]
    for text in ('{"n": 1}', '{"name": "stock", "n": 1}', '{"name": "stocks"}'):
        assert layer.says(text, **asked) == Answer(text, finish_reason="stop")
    with pytest.raises(AssertionError, match="token 1 is not allowed"):
        layer.says("Hello", **asked)


@pytest.mark.parametrize("name", ["plain", "hermes", "thinker"])
def test_the_content_matches_the_schema(layer_of, name):
    for seed in range(8):
        answer = layer_of(name).babbles(seed, schema=TREE)
        jsonschema.validate(json.loads(answer.text), TREE)
        assert answer.finish_reason == "stop"


@pytest.mark.parametrize("has_tokens", [True, False])
@pytest.mark.parametrize(("name", "start"), [("hermes", "<think>\n"), ("thinker", "")])
def test_a_constraint_begins_when_the_thinking_ends(layer_of, name, start, has_tokens):
    layer, thought = layer_of(name, has_tokens), start + "3 < 4 {legs}.\n</think>\n\n"
    assert layer.says(thought + '{"n": 12}', schema=LEGS) == Answer('{"n": 12}', "3 < 4 {legs}.", [], "stop")
    called = layer.says(
        thought + '<tool_call>\n{"name": "clock", "arguments": {}}', tools=TOOLS, tool_choice=CLOCK
    )
    assert check_calls(called) == ["clock"]
    assert layer.says(start.strip() + '</think>{"n":1}', schema=LEGS).text == '{"n":1}'
    for wrong in (thought + "Twelve", start + "The turn ends here."):
        with pytest.raises(AssertionError, match="not allowed"):
            layer.says(wrong, schema=LEGS)


@pytest.mark.parametrize("start", ["", "{", '{"n"', '{"n":', '{"n": 1'])
@pytest.mark.parametrize("blank", " \n\t")
def test_blank_space_cannot_run_on(layer_of, start, blank):
    loosened = LEGS | {"x-guidance": {"whitespace_flexible": True}}
    with pytest.raises(AssertionError, match="not allowed"):
        layer_of("hermes").says(start + blank * 3, cut_off=True, schema=loosened)


@pytest.mark.parametrize("vocabulary", [993, 1024])
def test_only_text_is_allowed_in_a_string_where_the_model_has_more_ids_than_the_tokenizer(marked, vocabulary):
    layer = prompts_of(marked, vocabulary)
    reply = layer.reply(schema={"type": "string"})
    reply.read(*layer.tokens('"'), last=False)
    mask = reply.allowed()
    assert len(mask) == 128
    allowed = {token for token in range(1024) if mask[token // 8] >> token % 8 & 1}
    assert {*layer.tokens("the <table>")} <= allowed and max(allowed) < VOCABULARY
    assert not allowed & {*layer.tokenizer.control_ids.values()}


@pytest.mark.parametrize("has_tokens", [True, False])
@pytest.mark.parametrize("name", ["hermes", "xml"])
def test_a_strict_tool_may_be_left_alone_but_not_called_wrongly(layer_of, name, has_tokens):
    layer, tools = layer_of(name, has_tokens), [Tool("stock", "", STOCK.parameters, strict=True), CLOCK]
    said = 'Well.\n<tool_call>\n{"name": "stock", "arguments": {"sku": "A7"}}\n</tool_call>'
    assert layer.says(said, tools=tools) == Answer("Well.", "", [("stock", '{"sku": "A7"}')], "tool_calls")
    assert layer.says("A <tool> is\nnot needed.", tools=tools).text == "A <tool> is\nnot needed."
    assert layer.says("<think>Hm.</think>\n\nNo.", tools=tools) == Answer("No.", "Hm.", [], "stop")
    assert layer.says(said.replace("stock", "clock"), tools=tools).parsed == [("clock", {"sku": "A7"})]
    with pytest.raises(AssertionError, match="not allowed"):
        layer.says(said.replace('"A7"', "7"), tools=tools)


def test_a_strict_tool_cannot_be_called_in_a_form_that_is_not_enforced(layer_of):
    with pytest.raises(AssertionError, match="not allowed"):
        layer_of("xml").says("<function=f></function>", tools=[Tool("f", "", STOCK.parameters, strict=True)])


def test_every_end_token_may_end_what_matches(marked):
    layer = prompts_of(marked, VOCABULARY)
    layer.replies = OutputFactory(
        layer.tokenizer, VOCABULARY, frozenset({1, other := layer.tokens("<|fim|>")[0]})
    )
    for end in (1, other):
        assert layer.says([*layer.tokens("12"), end], schema={"type": "integer"}) == Answer(
            "12", "", [], "stop"
        )


def test_a_continued_message_counts_toward_the_schema(layer_of):
    begun = [*QUESTION, {"role": "assistant", "content": '{"n":'}]
    assert layer_of("hermes").says(" 4}", messages=begun, continues=True, schema=LEGS).text == " 4}"
    with pytest.raises(BadRequest, match="not the start of JSON"):
        layer_of("hermes").reply(begun, continues=True, schema={"type": "array"})


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ([], "Give an object"),
        ({"type": "word"}, "word"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"anyOf": [{"type": "string", "pattern": "^(?!a).$"}, {"type": "null"}]}, "look-around"),
        ({"type": "string", "pattern": "("}, "cannot be enforced"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
        ({"$ref": "#/$defs/absent"}, "absent"),
        ({"$ref": "#"}, "leads back to itself"),
        ({"items": {"$ref": "other.json"}}, "nothing is ever fetched"),
        ({"const": float("nan")}, "what JSON can hold"),
        ({"allOf": [{"pattern": f"{n}"} for n in range(200)]}, "too costly"),
        ({"$ref": "#/0"} | {f"{n}": {"items": {"$ref": f"#/{n + 1}"}} for n in range(3000)}, "too costly"),
        (nested(70), "more than 64 deep"),
        ({"enum": ["a" * 300_000]}, "256 KiB"),
        ({"allOf": [{"anyOf": [{"required": [f"{k}{n}"]} for k in "ab"]} for n in range(30)]}, "too large"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_before_the_reply(layer_of, schema, words):
    chat, layer = Chat(QUESTION, schema=schema), layer_of("plain", False)
    with pytest.raises(BadRequest, match=words) as refusal:
        layer.replies.chat(chat, layer.chat(chat, 999), Sampling())
    assert refusal.value.parameter == "response_format" and len(str(refusal.value)) < 400


def test_only_constraints_need_llguidance(marked, monkeypatch):
    monkeypatch.delitem(sys.modules, "snugllm.engine.text.structured.compiler", raising=False)
    monkeypatch.setitem(sys.modules, "llguidance", None)
    layer = prompts_of(marked, VOCABULARY)
    assert layer.says("Hello", tools=TOOLS).text == "Hello"
    with pytest.raises(BadRequest, match="needs llguidance.*pip install"):
        layer.reply(schema=LEGS)


def test_a_running_model_obeys_and_a_seeded_run_repeats(tiny):
    def run():
        settings = Settings(tiny, seed=7, backend="reference")
        service = prepare(settings, "serve").load()
        sampling, schema = (
            Sampling(max_tokens=40, ignore_eos=True),
            TREE["properties"]["parts"] | {"$defs": TREE["$defs"]},
        )
        requests = [service.completion_request("the", sampling, schema=schema)] * 3
        requests.append(service.chat_request(Chat(QUESTION, schema=schema), sampling))
        texts = ["".join(delta.text for delta in service.stream(request)) for request in requests]
        service.close()
        for text in texts:
            jsonschema.validate(json.loads(text), schema)
        return texts

    first = run()
    assert run() == first and len(set(first[:3])) > 1
