"""A model that would write digits for ever."""

import json

import jsonschema
import pytest
from text_support import Answer

from snugllm.engine.text.chat.request import Tool

NUMBER = {"type": "number"}
HOLDER = {"type": "object", "properties": {"n": NUMBER}, "required": ["n"], "additionalProperties": False}


def insists(layer, start, digit, **asked):
    reply, answer, script = layer.reply(**asked), Answer(), layer.tokens(start)
    liked = [*(layer.tokens(text)[-1] for text in digit + "}]1"), layer.tokenizer.eos_id]
    while not answer.finish_reason:
        mask = int.from_bytes(reply.allowed(), "little")
        token = next(t for t in (*script[:1], *liked, *range(mask.bit_length())) if mask >> t & 1)
        drafted, script = list(map(bytes, reply.allowed_after([token]))), script[1:]
        answer.add(reply.read(token, last=len(answer.pieces) == 150))
        assert answer.finish_reason or drafted == [bytes(reply.allowed())]
    return answer


@pytest.mark.parametrize(
    ("schema", "start", "digit"),
    [
        (NUMBER, "1.", "1"),
        (NUMBER, "1e", "1"),
        ({"type": "integer"}, "-1", "0"),
        (HOLDER, '{"n": 1', "0"),
        ({"type": "array", "items": NUMBER}, "[0.", "0"),
        ({"type": "object"}, '{"n": 1', "0"),
        (NUMBER | {"exclusiveMinimum": 0}, "0.", "0"),
    ],
)
def test_a_number_ends(layer_of, schema, start, digit):
    answer = insists(layer_of("hermes"), start, digit, schema=schema)
    assert answer.finish_reason == "stop" and len(answer.text) < 32
    jsonschema.validate(json.loads(answer.text), schema)


def test_a_number_in_a_required_call_ends(layer_of):
    start = '<tool_call>\n{"name": "f", "arguments": {"n": 1'
    answer = insists(layer_of("hermes"), start, "0", tools=[Tool("f", "", HOLDER)], tool_choice="required")
    assert (answer.parsed, answer.finish_reason) == ([("f", {"n": 10**19})], "tool_calls")


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"type": "string"}, "7" * 50),
        ({"type": "string", "pattern": "^[0-9,]+$"}, "7" * 50),
        ({"type": "integer"}, 2**64),
        ({"const": "7" * 50}, "7" * 50),
        (NUMBER, -2.2250738585072014e-308),
    ],
)
def test_digits_in_a_string_or_a_thought_and_numbers_of_64_bits_are_free(layer_of, schema, value):
    answer = layer_of("thinker").says(f"{'7' * 50}</think>{json.dumps(value)}", schema=schema)
    assert (answer.reasoning, json.loads(answer.text)) == ("7" * 50, value)
