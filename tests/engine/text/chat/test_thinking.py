"""Efforts, thinking switches and reasoning markers, which each template spells in its own way."""

import importlib.util
from pathlib import Path

import pytest
from text_support import HARMONY, QUESTION, STOCK, TEMPLATES, Answer, call, round_trip

from snugllm.engine.errors import BadRequest
from snugllm.engine.server.fields import thinking_values
from snugllm.engine.text.chat.request import Effort

TURNS = "{% for m in messages %}<|start|>{{ m.role }} {{ m.content }}<|end|>{% endfor %}"


def scale(words, variable="reasoning_effort"):
    return (
        f"{{% if {variable} is defined and {variable} not in {words.split()} %}}"
        f"{{{{ raise_exception('No such effort.') }}}}{{% endif %}}{TURNS} {{{{ {variable} }}}}"
    )


@pytest.mark.parametrize(
    ("template", "words"),
    [
        (scale("low medium xhigh"), "low low low medium xhigh xhigh xhigh"),
        (scale("low medium high"), "low low low medium high high high"),
        (scale("no_think low high"), "no_think low low high high high high"),
        (scale("low high max", "thinking_effort"), "low low low high high max max"),
        (TURNS + " {{ reasoning_effort }}", " ".join(Effort)),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_takes(layer_of, template, words):
    prompts = (layer_of(template).spelled(QUESTION, template_kwargs=thinking_values(e, {})) for e in Effort)
    assert [prompt.split()[-1] for prompt in prompts] == words.split()


def test_the_clients_own_template_variables_are_not_adapted(layer_of):
    values = thinking_values("low", {"reasoning_effort": "high"})
    with pytest.raises(BadRequest, match="No such effort"):
        layer_of(scale("low medium xhigh")).spelled(QUESTION, template_kwargs=values)


@pytest.mark.parametrize("test", ["thinking", "not disable_reasoning", "thinking_mode == 'enabled'"])
def test_a_switch_of_another_name_follows_the_effort(layer_of, test):
    layer = layer_of(f"{TURNS}{{{{ ' on' if {test} else ' off' }}}}")
    prompts = (layer.spelled(QUESTION, template_kwargs=thinking_values(e, {})) for e in ("none", "low"))
    assert [prompt.split()[-1] for prompt in prompts] == ["off", "on"]


MARKERS = [
    ("<think>", "</think>"),
    ("<|channel>thought\n", "<channel|>"),
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),  # which no parser is named for
]


def opening(opener, closer, ending):
    template = TEMPLATES["thinker"].replace("assistant\n<think>\n", f"assistant\n{{{{ {ending!r} }}}}")
    return template.replace("<think>", opener).replace("</think>", closer)


@pytest.mark.parametrize(("opener", "closer"), MARKERS)
@pytest.mark.parametrize("begun", ["", "\n", "Okay,"])
def test_a_thought_that_the_prompt_leaves_open_is_reasoning_after_any_role(layer_of, opener, closer, begun):
    layer = layer_of(opening(opener, closer, opener + begun))
    for messages in (QUESTION, round_trip(call("stock", "{}"))):
        for schema in (None, {"type": "integer"}):
            answer = layer.says(f"It said 12.{closer}12", messages=messages, schema=schema)
            assert answer == Answer("12", "It said 12.", finish_reason="stop")


def test_a_tag_that_names_an_effort_is_closed_by_its_own_closer(layer_of):
    layer = layer_of(opening("<ifm|think>", "</ifm|think>", "<ifm|think_fast>\n"))
    for schema in (None, {"type": "integer"}):
        answer = layer.says("It said 12.</ifm|think_fast>12", schema=schema)
        assert answer == Answer("12", "It said 12.", finish_reason="stop")


@pytest.mark.parametrize(("opener", "closer"), MARKERS)
def test_an_opener_that_a_message_only_mentions_opens_no_thought(layer_of, opener, closer):
    messages = [{"role": "user", "content": f"What is {opener} for?"}]
    assert layer_of(opening(opener, closer, "")).says("A tag.", messages=messages).text == "A tag."


def test_thinking_parts_reach_a_template_that_takes_them(layer_of):
    layer = layer_of(
        "{% for m in messages %}<|start|>{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for p in m.content %}{{ p.text or '[THINK]' + p.thinking + '[/THINK]' }}{% endfor %}"
        "{% endif %}{% endfor %}"
    )
    parts = [{"type": "thinking", "thinking": "a draft"}, {"type": "text", "text": "the answer"}]
    messages = [{"role": "system", "content": parts}, *QUESTION, {"role": "assistant", "content": parts}]
    assert layer.spelled([*messages, *QUESTION]).count("<|start|>[THINK]a draft[/THINK]the answer") == 2


@pytest.mark.parametrize(
    "demand",
    [
        "{% for tool in tools %}{% endfor %}",
        "{% for m in messages if m.role == 'assistant' %}{{ m.reasoning_content + '' }}{% endfor %}",
    ],
)
def test_a_template_that_needs_empty_values_gets_them(layer_of, demand):
    prompt = layer_of(demand + TURNS).spelled(round_trip(call("stock", "{}")), tools=[STOCK])
    assert STOCK.description in prompt and "got c1" in prompt


def test_the_script_for_folders_of_templates_tells_those_that_work():
    path = Path(__file__).parents[4] / "scripts" / "chat_templates.py"
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(script := importlib.util.module_from_spec(spec))
    unread = TEMPLATES["hermes"].replace("think>", "muse>")
    sources = (TEMPLATES["lfm2"], HARMONY, TEMPLATES["plain"], "{{ messages[-1].content }}", unread)
    verdicts = [script.outcome(source).verdict for source in sources]
    assert verdicts == ["native", "native", "taught", "fails", "fails"]
