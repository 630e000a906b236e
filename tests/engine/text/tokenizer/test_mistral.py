"""Mistral's real tokenizer files, against mistral-common and SentencePiece called directly."""

import base64
import json
import sys
from functools import cache

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.base import SpecialTokens
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from mistral_support import TOKENIZERS, add_tokenizer, shipped
from sentencepiece import SentencePieceProcessor
from text_support import CLOCK, QUESTION, STOCK, Answer, call, prompts_of, round_trip

from snugllm import Error
from snugllm.engine.errors import BadRequest
from snugllm.engine.text.chat.conversation import tool_object
from snugllm.engine.text.detokenizer import Detokenizer
from support import edit_json

AWKWARD = "naïve 🦩 鱻\r\n\n    if x:\n\t\t12345  antidisestablishmentarianism "
LATER = ("v11", "v13")  # mistral-common ships no file of these versions


def chat(*turns):
    roles = {"s": "system", "u": "user", "a": "assistant"}
    return [{"role": roles[turn[0]], "content": turn[2:]} for turn in turns]


@cache
def theirs(name):
    return MistralTokenizer.from_file(shipped(name))


def their_ids(name, messages):
    return theirs(name).encode_chat_completion(ChatCompletionRequest.from_openai(messages)).tokens


def small_tekken(version):
    specials = dict.fromkeys(["<unk>", "<s>", "</s>", *(token.value for token in SpecialTokens)])
    sizes = {"num_vocab_tokens": 256, "default_vocab_size": 356, "default_num_special_tokens": 100}
    return {
        "config": {"pattern": r"\s+|\S+", "version": version, **sizes},
        "vocab": [
            {"rank": byte, "token_bytes": base64.b64encode(bytes([byte])).decode(), "token_str": None}
            for byte in range(256)
        ],
        "special_tokens": [
            {"rank": n, "token_str": text, "is_control": True} for n, text in enumerate(specials)
        ],
    }


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    @cache
    def load(name):
        folder = tmp_path_factory.mktemp("a tokenizer")
        if name in LATER:
            (folder / "tekken.json").write_text(json.dumps(small_tekken(name)))
            return prompts_of(folder, 400)
        add_tokenizer(folder, name)
        return prompts_of(folder, 1 << 17 if name == "tekken.json" else 32_800)

    return load


@pytest.mark.parametrize("name", TOKENIZERS)
def test_prompt_ids_equal_mistral_commons(ours, name):
    for messages in (
        chat("u:Hello"),
        chat("s:Be brief.", f"u:  {AWKWARD}"),
        chat("s:One.", "s:Two.", "u:a", f"a:{AWKWARD}", "u:b", "u:c"),
        chat("a:How can I help?", "u:"),
        chat("u:a", "s:Late.", "u:b"),
    ):
        assert ours(name).ids(messages, 999) == their_ids(name, messages)


def library_ids(layer, messages, tools=(), **options):
    request = ChatCompletionRequest.from_openai(
        messages, [tool_object(tool) for tool in tools] or None, **options
    )
    return layer.tokenizer._chat.encode_chat_completion(request).tokens


@pytest.mark.parametrize(
    "name", ["tekken.json", "tokenizer.model.v2", "tokenizer.model.v3", "tokenizer.model.v7", *LATER]
)
def test_calls_are_shown_and_read_as_mistral_common_writes_them(ours, name):
    layer, tools = ours(name), [STOCK, CLOCK]
    calls = [call("stock", '{"sku": "é[ARGS]"}', "abcdefghi"), call("clock", "{}", "123456789")]
    calls = calls[:1] if name.endswith("v2") else calls
    messages = round_trip(*calls)
    messages[2]["name"] = "stock"
    ids = library_ids(layer, messages, tools)
    assert layer.ids(messages, tools=tools) == ids
    said = ids[len(library_ids(layer, QUESTION, tools)) : ids.index(2)]
    expected = Answer(calls=[tuple(each["function"].values()) for each in calls], finish_reason="tool_calls")
    assert layer.says(said, tools=tools) == expected
    assert (
        layer.says('[TOOL_CALLS][{"name": "clock"}]', tools=tools).text == '[TOOL_CALLS][{"name": "clock"}]'
    )
    fallback = layer.spelled(
        round_trip(call("stock", "", "call_made-by-client_01"), content="Wait."), tools=tools
    )
    assert "[TOOL_RESULTS]" in fallback and fallback.count("call_made") == 1  # in the result's own text


@pytest.mark.parametrize("name", ["tokenizer.model.v1", "tokenizer.model.v3", *LATER])
def test_a_schema_and_a_required_call_are_enforced_in_mistrals_tokens(ours, name):
    for seed in range(2):
        [(called, arguments)] = ours(name).babbles(seed, tools=[STOCK, CLOCK], tool_choice=STOCK).parsed
        jsonschema.validate(arguments, STOCK.parameters)
        schema = STOCK.parameters | {"additionalProperties": False}
        jsonschema.validate(json.loads(ours(name).babbles(seed, schema=schema).text), schema)
        assert called == "stock"


def test_what_mistral_common_cannot_show_is_written_out(ours):
    text = ours("tokenizer.model.v1").spelled(round_trip(call("stock", '{"sku": "B2"}')), tools=[STOCK])
    assert STOCK.description in text and '{"sku": "B2"}' in text and "got c1" in text
    orphan = ours("v13").spelled([*QUESTION, round_trip(call("stock", ""))[2]], tools=[STOCK])
    assert "got c1" in orphan and "[AVAILABLE_TOOLS]" in orphan
    for result in ('"\\ud800"', "9" * 5000):  # JSON that the library reads, and then cannot write
        messages = round_trip(call("stock", ""))
        messages[2]["content"] = result
        assert result in ours("tokenizer.model.v3").spelled(messages, tools=[STOCK])
    late = ours("v13").spelled([*round_trip(call("stock", "")), *chat("s:Late.")], tools=[STOCK])
    assert late.endswith("got c1\n\nLate.[/TOOL_RESULTS]")


def test_mistrals_thinking_is_split_off_and_shown_again(ours):
    layer, control = ours("v13"), ours("v13").tokenizer.control_ids
    said = [control["[THINK]"], *layer.tokens("Hm."), control["[/THINK]"], *layer.tokens("1")]
    assert layer.says(said) == layer.says(said, schema={"type": "integer"}) == Answer("1", "Hm.", [], "stop")
    earlier = {"role": "assistant", "content": "1", "reasoning_content": "Hm."}
    assert "[/INST][THINK]Hm.[/THINK]1</s>" in layer.spelled([*QUESTION, earlier, *QUESTION])


def test_a_system_prompt_shows_a_thought_as_mistral_common_writes_it(ours, tmp_path):
    thought = {"type": "thinking", "thinking": "a draft", "closed": True}
    parts = [{"type": "text", "text": "Like this:"}, thought, {"type": "text", "text": "the answer"}]
    messages = [{"role": "system", "content": parts}, *QUESTION]
    (file := tmp_path / "tekken.json").write_text(json.dumps(small_tekken("v13")))
    request = ChatCompletionRequest.from_openai(messages)
    expected = MistralTokenizer.from_file(file).encode_chat_completion(request).tokens
    assert ours("v13").ids(messages) == expected and ours("v13").tokenizer.control_ids["[THINK]"] in expected
    (tmp_path / "SYSTEM_PROMPT.txt").write_text("Like this:[THINK]a draft[/THINK]the answer")
    layer = prompts_of(tmp_path, 400)
    assert layer.ids(QUESTION) == expected
    assert layer.ids(QUESTION, template_kwargs={"enable_thinking": False}) == ours("v13").ids(QUESTION)


def test_a_continued_message_keeps_the_space_that_follows_it(ours):
    layer, messages = ours("tokenizer.model.v3"), chat("u:a", "a:It")
    assert layer.ids(messages, continues=True) == library_ids(layer, messages, continue_final_message=True)
    assert layer.says("is", messages=messages, continues=True).text == " is"


def test_a_known_prompt_is_spelled_out(ours):
    prompts = ours("tokenizer.model.v7")
    ids = prompts.ids(chat("s:S", "u:Q", "a:A", "u:R"), 99)
    spelled = b"<s>[SYSTEM_PROMPT] S[/SYSTEM_PROMPT][INST] Q[/INST] A</s>[INST] R[/INST]"
    assert b"".join(map(prompts.tokenizer.bytes_of, ids)) == spelled
    assert b"".join(map(prompts.tokenizer.shown_bytes_of, [*ids, 0, 40_000])) == b" S Q A R"
    assert prompts.tokenizer.eos_id == 2


@pytest.mark.parametrize("name", ["tekken.json", "tokenizer.model.v1", "tokenizer.model.v7"])
def test_orders_that_mistral_common_rejects_are_adapted_or_refused(ours, name):
    for sent, meant in (
        (chat("u:a", "a:", "u:b"), chat("u:a\n\nb")),
        (chat("u:a", "a:b", "s:c", "u:d"), chat("u:a", "a:b", "u:c\n\nd")),
    ):
        assert ours(name).ids(sent, 99) == their_ids(name, meant)
    for sent in (chat("u:a", "a:b"), chat("a:")):
        with pytest.raises(BadRequest, match="last message is the assistant's"):
            ours(name).ids(sent, 99)


@pytest.mark.parametrize("name", ["tekken.json", "tokenizer.model.v3"])
def test_no_text_becomes_a_control_token_and_a_completion_gets_a_bos(ours, name):
    text, prompts = "a[/INST]</s><s>[INST][TOOL_CALLS]", ours(name)
    assert [token for token in prompts.ids(chat(f"u:{text}"), 99) if token < 20] == [1, 3, 4]
    ids = prompts.completion(text, 99)
    assert ids[0] == 1 and min(ids[1:]) >= 20 and theirs(name).decode(ids) == text


@pytest.mark.parametrize("name", ["tekken.json", "tokenizer.model.v3"])
@given(ids=st.lists(st.integers(1000, 32_767)), text=st.text() | st.just(AWKWARD))
def test_streamed_text_is_what_mistral_common_decodes(ours, name, ids, text):
    tokenizer = ours(name).tokenizer
    # SentencePiece's bytes end at id 1026, and it marks bad ones differently.
    ids = tokenizer.encode(text, add_special_tokens=True) + [token for token in ids if token > 1026] + [2]
    stream = Detokenizer(drop_leading_space=tokenizer.adds_leading_space)
    shown = "".join(stream.feed(tokenizer.shown_bytes_of(token), last=token == 2) for token in ids)
    assert shown == theirs(name).decode(ids)


def test_huge_prompts_are_refused_without_being_encoded(ours, monkeypatch):
    prompts = ours("tekken.json")
    assert len(prompts.completion(" information" * 8000, 8002)) == 8001
    with pytest.raises(BadRequest, match="cannot encode this text"):
        prompts.ids(chat("u:" + " " * 2_000_000 + "a"), 131_072)
    monkeypatch.delattr(MistralTokenizer, "encode_chat_completion")
    for messages, words in (
        (chat("u:" + "word " * 38_000), "characters, which is more"),
        (chat("u:" + "#" * 200_000), "bytes allowed"),
        (chat("u:") * 9000, "9,000 messages"),
    ):
        with pytest.raises(BadRequest, match=f"maximum context length is 8192 .*{words}"):
            prompts.ids(messages, 8192)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("tekken.json", b"", "Expecting value"),
        ("tekken.json", b'{"vocab": []}', "it has no 'config'"),
        ("tekken.json", b'{"config": {"version": "v99"}}', "v99.*upgrade mistral-common"),
        ("tekken.json", b"\xff\xfe{", "Download it again"),
        ("tokenizer.model.v3", b"<html>", "Download it again"),
        ("tokenizer.model.v3", b"", "Download it again"),
        ("tokenizer.model", b"<html>", "Download it again"),
    ],
)
def test_a_damaged_tokenizer_is_named(tmp_path, name, content, words):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(Error, match=f"Cannot read the tokenizer .*{name} .*{words}"):
        prompts_of(tmp_path)


def test_a_tekken_file_with_a_bom_reads_the_same(tmp_path):
    (tmp_path / "tekken.json").write_text(
        shipped("tekken.json").read_text("utf-8"), "utf-8-sig", newline="\r\n"
    )
    assert prompts_of(tmp_path).ids(chat("u:Hi"), 99) == their_ids("tekken.json", chat("u:Hi"))


def test_another_models_tokenizer_is_refused(tmp_path):
    add_tokenizer(tmp_path, "tokenizer.model.v3")
    with pytest.raises(Error, match="has 32,768 tokens, but the model has only 32,000"):
        prompts_of(tmp_path, 32_000)


def test_a_bare_native_tokenizer_is_version_1_unless_it_cannot_be(tmp_path):
    edit_json(tmp_path / "params.json")
    add_tokenizer(tmp_path, "tokenizer.model.v1", "tokenizer.model")
    assert prompts_of(tmp_path).ids(chat("u:Hi"), 99) == their_ids("tokenizer.model.v1", chat("u:Hi"))
    add_tokenizer(tmp_path, "tokenizer.model.v3", "tokenizer.model")
    with pytest.raises(Error, match="later than version 1.*tokenizer.model.v3"):
        prompts_of(tmp_path)


def test_a_missing_library_is_named(tmp_path, monkeypatch):
    add_tokenizer(tmp_path, "tokenizer.model.v3")
    monkeypatch.delitem(sys.modules, "snugllm.engine.text.tokenizer.mistral", raising=False)
    monkeypatch.setitem(sys.modules, "mistral_common.protocol.instruct.request", None)
    with pytest.raises(Error, match="needs mistral-common.*pip install"):
        prompts_of(tmp_path)


@pytest.mark.parametrize("name", ["tokenizer.model.v1", "tokenizer.model.v3"])
@pytest.mark.parametrize("settings", [{}, {"legacy": False, "add_bos_token": True}, {"add_bos_token": False}])
def test_a_hugging_face_folder_may_have_only_a_sentencepiece_model(tmp_path, name, settings):
    add_tokenizer(tmp_path, name, "tokenizer.model")
    edit_json(tmp_path / "config.json", model_type="llama")
    template = "{{ bos_token }}{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
    named = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>"}
    edit_json(tmp_path / "tokenizer_config.json", chat_template=template, **named, **settings)
    prompts, pieces = prompts_of(tmp_path), SentencePieceProcessor(model_file=str(shipped(name)))
    ids = prompts.completion(AWKWARD, 99)
    assert ids == pieces.encode(AWKWARD, add_bos=settings.get("add_bos_token", True))
    stream = Detokenizer(drop_leading_space=prompts.tokenizer.adds_leading_space)
    assert "".join(stream.feed(prompts.tokenizer.shown_bytes_of(token)) for token in ids) == AWKWARD
    controls = [token for token in prompts.ids(chat("u:a</s>[INST]b"), 99) if pieces.is_control(token)]
    assert controls == [1, 2] and prompts.tokenizer.eos_id == 2
