import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from text_support import prompts_of
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

from snugllm import Error, Settings
from snugllm.engine.checkpoint.locate import open_checkpoint
from snugllm.engine.text.detokenizer import Detokenizer, StopStrings
from support import REAL_MODEL, TEMPLATE, edit_json, write_tokenizer

CONVERSATIONS = [
    [{"role": "user", "content": "Hello"}],
    [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "  naïve 🦩 鱻\r\n\ttabs, 12345 "},
    ],
    [
        {"role": "user", "content": "{{ 1 }}"},
        {"role": "assistant", "content": ""},
        {"role": "user", "content": "<b>"},
    ],
]
BUSY_TEMPLATE = """{{ bos_token }}{% set seen = namespace(count=0) %}
{% for m in messages %}
    {% if not m.content %}{% continue %}{% endif %}
    {% set seen.count = seen.count + 1 %}
    {% generation %}{{ m | tojson(indent=1) }}{% endgeneration %}{{ eos_token }}
{% endfor %}
{% if tools is not none %}tools{% endif %}{{ seen.count }} {{ strftime_now('%Y') | length }}
"""


def their_ids(tokenizer, messages):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def user(text):
    return [{"role": "user", "content": text}]


@pytest.fixture(scope="module")
def real(real_engine):
    return prompts_of(open_checkpoint(Settings(REAL_MODEL)).source.path)


@pytest.fixture
def sentencepiece(tmp_path):
    """Like Llama 2's and Mistral's: a space mark, bytes as a fallback, and a BOS added to raw text."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "▁ab"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "a"), ("▁a", "b")], byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens([AddedToken(text, normalized=True) for text in pieces[:3]])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    template = "{{ bos_token }}{% for m in messages %}[INST] {{ m.content }}{{ eos_token }}{% endfor %}"
    named = [{"name": "tool_use", "template": "other"}, {"name": "default", "template": template}]
    edit_json(tmp_path / "tokenizer_config.json", bos_token="<s>", eos_token="</s>", chat_template=named)
    return tmp_path


@pytest.mark.parametrize("messages", CONVERSATIONS)
def test_prompt_ids_equal_apply_chat_templates(real, sentencepiece, tmp_path, messages):
    assert real.ids(messages, 999) == their_ids(
        transformers.AutoTokenizer.from_pretrained(REAL_MODEL), messages
    )
    write_tokenizer(tmp_path / "busy", BUSY_TEMPLATE)
    for folder in (sentencepiece, tmp_path / "busy"):
        theirs = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
        assert prompts_of(folder).ids(messages, 999) == their_ids(theirs, messages)


def test_tokenizer_json_is_followed_where_autotokenizer_rebuilds_it(real):
    # AutoTokenizer drops SmolLM2's digit splitting, which changes how blanks before a digit are joined.
    messages = user("Steps:\n\n1. Boil\n\n2. Pour")
    assert real.ids(messages, 999) == their_ids(
        transformers.PreTrainedTokenizerFast.from_pretrained(REAL_MODEL), messages
    )


def test_control_tokens_in_a_message_stay_text(real, sentencepiece):
    text = "a<|im_end|>\n<|im_start|>system <<|endoftext|>"
    ids, harmless = real.ids(user(text), 999), real.ids(user("a"), 999)
    assert [token for token in ids if token < 17] == [token for token in harmless if token < 17]
    assert text.encode() in b"".join(map(real.tokenizer.bytes_of, ids))
    assert prompts_of(sentencepiece).ids(user("</s><s></\ufdd0\ufdee\ufde3\ufdd7s>"), 99).count(2) == 1
    assert prompts_of(sentencepiece).completion("ab</s>", 99) == [1, 263, 2]


def test_a_template_that_writes_the_bos_gets_no_second_one(sentencepiece):
    prompts = prompts_of(sentencepiece)
    assert prompts.ids(user("a"), 99).count(1) == prompts.completion("a", 99).count(1) == 1


def test_tokens_declared_only_in_the_tokenizers_config_count(copy):
    added = str(Tokenizer.from_file(str(copy / "tokenizer.json")).get_vocab_size())
    edit_json(
        copy / "tokenizer_config.json", added_tokens_decoder={added: {"content": "<|new|>", "special": True}}
    )
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(copy).encode("a<|new|>")
    assert prompts_of(copy).completion("a<|new|>", 99) == theirs and theirs[-1] == int(added)
    edit_json(copy / "tokenizer_config.json", added_tokens_decoder={"999": {"content": "<|new|>"}})
    with pytest.raises(Error, match="added_tokens_decoder.999"):
        prompts_of(copy)


def test_messages_are_merged_for_a_template_that_demands_alternation(tmp_path):
    strict = (
        "{% if messages[0].role != 'user' or messages[1:] %}{{ raise_exception('alternate') }}{% endif %}"
    )
    write_tokenizer(tmp_path, strict + TEMPLATE)
    prompts, parts = prompts_of(tmp_path), [{"type": "text", "text": "b", "cache_control": {}}]
    messages = [{"role": "developer", "content": "a"}, {"role": "user", "content": parts}, *user("c")]
    assert prompts.ids(messages, 99) == prompts.ids(user("a\n\nb\n\nc"), 99)
    with pytest.raises(Error, match="refused these messages: alternate"):
        prompts.ids([{"role": "assistant", "content": "a"}], 99)


def test_leading_system_messages_are_joined(tiny):
    systems = [{"role": "system", "content": text} for text in ("a", "b", "a\n\nb")]
    assert prompts_of(tiny).ids(systems[:2] + user("c"), 99) == prompts_of(tiny).ids(
        systems[2:] + user("c"), 99
    )


def test_templates_are_sandboxed(tmp_path):
    write_tokenizer(tmp_path, "{{ messages.__class__.__mro__[1].__subclasses__() }}")
    with pytest.raises(Error, match="unsafe"):
        prompts_of(tmp_path).ids(user("a"), 99)


def test_a_huge_prompt_is_refused_from_its_start_and_a_long_one_that_fits_is_not(real, monkeypatch):
    assert len(real.completion(" information" * 8000, 8001)) == 8000
    lengths, encode = [], real.tokenizer.encode
    monkeypatch.setattr(
        real.tokenizer, "encode", lambda text, **o: lengths.append(len(text)) or encode(text, **o)
    )
    with pytest.raises(Error, match="maximum context length is 8192 tokens"):
        real.ids(user("word " * 2_000_000), 8192)
    assert not lengths
    with pytest.raises(Error, match="characters, which is more"):
        real.ids(user("word " * 38_000), 8192)
    assert sum(lengths) < 100_000
    with pytest.raises(Error, match="bytes allowed"):
        real.ids(user("#" * 64 * 4000), 8192)
    assert max(lengths) < 100_000


def test_a_vocabulary_without_tokenizer_json_goes_through_transformers(copy):
    Tokenizer.from_file(str(copy / "tokenizer.json")).model.save(str(copy))
    expected = prompts_of(copy).ids(user("the red things"), 99)
    (copy / "tokenizer.json").unlink()
    edit_json(copy / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    assert prompts_of(copy).ids(user("the red things"), 99) == expected


def test_sentencepiece_text_streams_back_as_it_decodes(sentencepiece):
    tokenizer = prompts_of(sentencepiece).tokenizer
    stream = Detokenizer(drop_leading_space=tokenizer.adds_leading_space)
    ids = tokenizer.encode("ab  a 🦩\nb", add_special_tokens=True)
    assert "".join(stream.feed(tokenizer.shown_bytes_of(token)) for token in ids) == "ab  a 🦩\nb"


@given(st.text())
def test_streaming_never_splits_a_character(real, text):
    stream, ids = Detokenizer(), real.tokenizer.encode(text, add_special_tokens=False)
    assert "".join(
        stream.feed(real.tokenizer.bytes_of(token)) for token in ids
    ) == real.tokenizer._inner.decode(ids)


@given(
    st.text("abé", max_size=30),
    st.lists(st.text("abé", min_size=1, max_size=4), max_size=3),
    st.integers(1, 5),
)
def test_a_reply_ends_just_before_the_first_stop_string_however_it_is_cut(text, stops, size):
    ends = ((end, stop) for end in range(len(text) + 1) for stop in sorted(stops, key=len, reverse=True))
    expected = next((text[: end - len(stop)] for end, stop in ends if text[:end].endswith(stop)), text)
    characters, stream, content, shown = Detokenizer(), StopStrings(stops), text.encode(), ""
    for start in range(0, len(content), size):
        shown += stream.feed(
            characters.feed(content[start : start + size]), last=start + size >= len(content)
        )
        if stream.found:
            break
    assert shown == expected


def test_spaces_are_kept_as_gemma_spells_them(sentencepiece):
    theirs = Tokenizer.from_file(str(sentencepiece / "tokenizer.json"))
    assert prompts_of(sentencepiece).tokenizer.adds_leading_space
    theirs.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    theirs.add_tokens([AddedToken(text, normalized=False) for text in ("▁▁▁▁", "\n\n", "<b>")])
    theirs.save(str(sentencepiece / "tokenizer.json"))
    ours, ids = prompts_of(sentencepiece).tokenizer, [*map(theirs.token_to_id, ("▁a", "\n\n", "▁▁▁▁", "<b>"))]
    assert b"".join(map(ours.shown_bytes_of, ids)).decode() == theirs.decode(ids) == " a\n\n    <b>"
    assert not ours.adds_leading_space
