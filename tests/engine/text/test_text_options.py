"""The defaults that options give a request."""

import pytest
import transformers

from snugllm import Sampling, Settings
from snugllm.engine.service.startup import Listener, prepare
from snugllm.engine.text.chat.request import Chat
from support import edit_json, refused

HI = [{"role": "user", "content": "Hi"}]


def opened(folder, **options):
    notices = []
    return prepare(Settings(folder, **options), "serve", Listener(on_notice=notices.append)).frontend, notices


def sampling(folder, asked=None, **options):
    return opened(folder, **options)[0].chat_request(Chat(HI), asked or Sampling()).sampling


def test_sampling_comes_from_the_request_then_the_override_then_the_file(copy):
    edit_json(copy / "generation_config.json", temperature=0.7, top_k=20, top_p=0.8, presence_penalty=1.5)
    found = sampling(
        copy,
        Sampling(top_p=0.5),
        override_generation_config='{"top_k": 5, "top_p": 0.9, "max_new_tokens": 7}',
    )
    assert found == Sampling(temperature=0.7, top_k=5, top_p=0.5, presence_penalty=1.5, max_tokens=7)


def test_another_generation_config_replaces_the_defaults_but_not_the_end_tokens(copy, tmp_path):
    edit_json(copy / "generation_config.json", temperature=0.7, top_k=20, eos_token_id=40)
    edit_json(tmp_path / "generation_config.json", top_k=3, max_new_tokens=-1)
    for place, expected in (("vllm", Sampling()), (tmp_path, Sampling(top_k=3))):
        generation = opened(copy, generation_config=place)[0].generation
        assert generation.defaults == expected and 40 in generation.eos_ids


def test_an_end_token_under_text_config_counts_as_it_does_in_transformers(copy):
    (copy / "generation_config.json").unlink()
    config = transformers.AutoConfig.for_model("qwen3_5_moe", text_config={"eos_token_id": 7})
    edit_json(copy / "config.json", remove=["eos_token_id"], text_config={"eos_token_id": 7})
    theirs = transformers.GenerationConfig.from_model_config(config).eos_token_id
    assert opened(copy)[0].generation.eos_ids == {1, theirs}


def test_a_request_replaces_default_template_variables_key_by_key(tiny):
    frontend, _ = opened(
        tiny,
        chat_template="{{ a }} {{ b }}{% for m in messages %} {{ m.content }}{% endfor %}",
        default_chat_template_kwargs={"a": "one", "b": "two"},
    )

    def prompt(**values):
        ids = frontend.chat_request(Chat(HI, template_kwargs=values), Sampling()).prompt
        return b"".join(map(frontend.prompts.tokenizer.bytes_of, ids)).decode()

    assert (prompt(), prompt(b="three")) == ("one two Hi", "one three Hi")


@pytest.mark.parametrize("setting", ["tool_call_parser", "reasoning_parser"])
def test_a_parser_that_we_lack_gets_a_warning_and_changes_nothing(tiny, setting):
    (plain, usual), (named, notices) = opened(tiny), opened(tiny, **{setting: "not_yet_written"})
    [warning] = [notice for notice in notices if notice not in usual]
    assert "'not_yet_written', which snugllm lacks" in warning.message
    assert named.prompts.tokenizer.call_format == plain.prompts.tokenizer.call_format


@pytest.mark.parametrize(
    "option",
    [{"tool_call_parser": "openai"}, {"tool_call_parser": "lfm2"}, {"reasoning_parser": "openai_gptoss"}],
)
def test_a_format_of_another_familys_tokens_gets_a_warning_and_changes_nothing(tiny, option):
    (plain, usual), (named, notices) = opened(tiny), opened(tiny, **option)
    [warning] = [notice for notice in notices if notice not in usual]
    assert "models and this is llama" in warning.message
    plain, named = plain.prompts.tokenizer, named.prompts.tokenizer
    assert (named.call_format, named.thinking) == (plain.call_format, plain.thinking)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"override_generation_config": {"temperature": -1}}, "--override-generation-config.*temperature"),
        ({"override_generation_config": "{top_k: 1}"}, "--override-generation-config is not JSON"),
        ({"generation_config": "absent"}, "--generation-config is 'absent'.*cannot be read"),
        ({"default_chat_template_kwargs": {"messages": []}}, "sets messages"),
    ],
)
def test_a_bad_default_is_refused_at_the_start(tiny, options, words):
    with refused("bad_setting", words):
        opened(tiny, **options)
