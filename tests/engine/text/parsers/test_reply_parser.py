"""Tool calls that a model writes before it has closed its reasoning."""

from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from text_support import STOCK, TEMPLATES, Answer, in_pieces
from tokenizers import Tokenizer

from snugllm.engine.text.chat.messages import ToolCall
from snugllm.engine.text.parsers.formats import ANALYSIS, REASONING_PARSERS

CALLS = [ToolCall("", "stock", {"sku": "A7"}), ToolCall("", "stock", {"sku": "B2", "bin": 3})]
THINKING = {each: name for name, each in REASONING_PARSERS.items() if each != ANALYSIS}


@pytest.mark.parametrize(
    ("name", "thinking"), [*product(sorted(TEMPLATES.keys() - {"plain", "thinker"}), THINKING)]
)
def test_calls_in_a_thought_count_only_if_the_model_ends_its_turn_there(layer_of, marked, name, thinking):
    layer = layer_of(name, reasoning_parser=THINKING[thinking])
    written = layer.tokenizer.call_format.write(CALLS)
    said = f"{thinking.opener}{thinking.label}I will look.\n{written}"
    # Special tokens are shown in no text, and Gemma's and Mistral's markers are special.
    shown = Tokenizer.from_file(str(marked / "tokenizer.json")).decode(layer.tokens(written))
    thought = f"I will look.\n{shown}"
    meant = layer.says(said, tools=[STOCK])
    assert (meant.reasoning, meant.text, meant.finish_reason) == ("I will look.", "", "tool_calls")
    assert meant.parsed == [(call.name, call.arguments) for call in CALLS]
    assert layer.says(said, tools=[STOCK], parallel_tool_calls=False).calls == meant.calls[:1]
    assert layer.says(f"{said}{thinking.closer}No.", tools=[STOCK]) == Answer("No.", thought, [], "stop")
    assert layer.says(said, tools=[STOCK], cut_off=True) == Answer("", thought, [], "length")


CALL = '<tool_call>{"name": "stock", "arguments": {"sku": "A7"}}</tool_call>'


@settings(max_examples=100)
@given(st.lists(st.sampled_from(["Hm.", "\n", CALL, CALL[:30], "<tool_call>", "</think>", "<"]), max_size=6))
def test_no_reasoning_is_lost_and_the_size_of_the_tokens_changes_nothing(layer_of, parts):
    layer, said = layer_of("thinker", False), "".join(parts)
    whole = in_pieces(layer, [said], tools=[STOCK])
    assert whole == in_pieces(layer, list(said), tools=[STOCK])
    if "</think>" in said or not whole.calls:
        assert whole.reasoning == said.partition("</think>")[0].strip()
