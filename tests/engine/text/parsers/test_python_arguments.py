"""LFM2's calls, against Python's own way of writing values."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from text_support import STOCK, Answer, in_pieces

SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False)
TEXTS = st.text("a '\"\\\n\t,:)]}=\x01é🦩", max_size=8)
VALUES = st.recursive(SCALARS | TEXTS, lambda v: st.lists(v) | st.dictionaries(TEXTS, v), max_leaves=5)


def written(arguments):
    return f"<|tool_call_start|>[stock({arguments})]<|tool_call_end|>"


@settings(max_examples=100)
@given(VALUES, st.sampled_from([repr, json.dumps]))
def test_a_value_is_read_as_python_or_json_wrote_it(layer_of, value, write):
    answer = in_pieces(layer_of("lfm2"), list(written(f"sku={write(value)}, bin=3")), tools=[STOCK])
    assert answer.parsed == [("stock", {"sku": value, "bin": 3})]


@pytest.mark.parametrize(
    ("text", "value"),
    [("'it's'", "it's"), ('"""a\n"b" c"""', 'a\n"b" c'), (r"'C:\d'", r"C:\d"), ("(1,)", [1])],
)
def test_looser_literals_are_read(layer_of, text, value):
    assert layer_of("lfm2").says(written(f"sku={text}"), tools=[STOCK]).parsed == [("stock", {"sku": value})]


@pytest.mark.parametrize("arguments", ["'A7'", "sku=A7", "sku=1 + 1", "sku=open('x')", "sku=" + "[" * 99])
def test_what_is_not_keywords_with_literals_stays_text(layer_of, arguments):
    said = written(arguments)
    assert layer_of("lfm2").says(said, tools=[STOCK]) == Answer(said, finish_reason="stop")
