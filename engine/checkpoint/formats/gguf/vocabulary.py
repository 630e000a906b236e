"""Which tokenizer a GGUF file has, known from its keys alone.

The file names the rule that splits text into words, but does not hold it. A wrong rule raises no error and
only makes replies worse, so a name that is not listed here is refused.
"""

from dataclasses import dataclass, replace
from typing import Literal

from ....errors import BadCheckpoint, Unsupported, brief
from ...config import Config
from .header import LongArray

PREFIX = "tokenizer.ggml."
_ORIGINAL = "Use the model's safetensors version, which comes with its own tokenizer"
_STRINGS, _INTEGERS, _FLOATS = (8,), (0, 1, 2, 3, 4, 5, 10, 11), (6, 12)  # GGUF's value types
_LLAMA3_BOS_ID = 128000


@dataclass(frozen=True)
class Scheme:
    """How text becomes tokens. `byte_level` and `merges` rank by a list of merges, `scores` by scores."""

    name: str
    kind: Literal["byte_level", "merges", "scores", "word_piece", "unigram"] = "byte_level"
    patterns: tuple[str, ...] = ()  # each splits the words that the one before it left
    ignore_merges: bool = False  # a word that is a token is taken whole
    adds_bos: bool = False


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _by_word(digits: str, letters: str = r"\p{L}") -> tuple[str]:
    return (rf"{_CONTRACTION}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}",)


def _by_case(digits: str, ending: str = "") -> tuple[str]:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return (rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",)


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CJK = "[\u0800-\u9fa5\uac00-\ud7ff]+"
# The letters that have a case, but for some scripts and the mathematical alphabets.
_LEFT_OUT = (
    "\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c88\u2d00-\u2d2d\ua790-\uab68"
    "\U00010570-\U000105bc\U00016e40-\U0001df1e"
)
_CASED = r"[\p{Lu}\p{Ll}\p{Lt}&&[^" + _LEFT_OUT + "]]"
_DEEPSEEK = (
    r"[\r\n]",
    rf"\s?{_CASED}+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    _CJK,
    r"\p{N}+",
)
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, _DIGIT)
_DEEPSEEK_V3 = (
    _THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)
_BYTE_LEVEL = {
    ("llama-bpe", "llama3", "llama-v3", "falcon3"): Scheme(
        "", patterns=_by_word(_THREE_DIGITS), ignore_merges=True, adds_bos=True
    ),
    ("dbrx", "smaug-bpe", "chatglm-bpe"): Scheme("", patterns=_by_word(_THREE_DIGITS)),
    ("glm4",): Scheme("", patterns=_by_word(_THREE_DIGITS), ignore_merges=True),
    ("qwen2", "deepseek-r1-qwen"): Scheme("", patterns=_by_word(_DIGIT)),
    ("qwen35",): Scheme("", patterns=_by_word(_DIGIT, r"\p{L}\p{M}")),
    ("tekken", "pixtral"): Scheme("", patterns=_by_case(_DIGIT), ignore_merges=True, adds_bos=True),
    ("gpt-4o",): Scheme("", patterns=_by_case(_THREE_DIGITS, f"{_CONTRACTION}?")),
    ("gpt-2",): Scheme("", patterns=(_GPT2,)),
    ("smollm", "starcoder", "refact"): Scheme("", patterns=(_DIGIT, _GPT2)),
    ("deepseek-llm",): Scheme("", patterns=_DEEPSEEK),
    ("deepseek-coder",): Scheme("", patterns=_DEEPSEEK_CODER),
    ("deepseek-v3",): Scheme("", patterns=_DEEPSEEK_V3),
}
PRE_TOKENIZERS = {name: replace(each, name=name) for names, each in _BYTE_LEVEL.items() for name in names}
SENTENCEPIECE, GEMMA4 = Scheme("llama", "scores", adds_bos=True), Scheme("gemma4", "merges", adds_bos=True)


def checked_scheme(keys: Config) -> Scheme:
    """Raises if the tokenizer is unknown, or if the header shows that the vocabulary is damaged."""
    scheme = _scheme(keys)
    count = _length(keys, "tokens", "strings", _STRINGS, (str,))
    if scheme.kind in ("byte_level", "merges"):
        _length(keys, "merges", "strings", _STRINGS, (str,))
    lengths = {}
    if keys.has(PREFIX + "token_type"):
        lengths["token_type"] = _length(keys, "token_type", "whole numbers", _INTEGERS, (int,))
    if scheme.kind in ("scores", "unigram"):
        lengths["scores"] = _length(keys, "scores", "numbers", _INTEGERS + _FLOATS, (int, float))
    for key, length in lengths.items():
        if length != count:
            raise damaged(keys, f"it has {count:,} tokens, but {PREFIX}{key} has {length:,} entries")
    return scheme


def damaged(keys: Config, fault: str) -> BadCheckpoint:
    found = f"The vocabulary in {keys.file} is damaged: {fault}."
    return BadCheckpoint(found, "Download the file again, or convert the model again.")


def _scheme(keys: Config) -> Scheme:
    model, architecture = keys.text(PREFIX + "model", "none"), keys.text("general.architecture", "")
    if model in ("none", "no_vocab"):
        raise BadCheckpoint(f"{keys.file} has no tokenizer.", "Convert the model again, with its tokenizer.")
    if model == "gemma4" or (model, architecture) == ("llama", "gemma4"):  # the latter is Ollama's
        return GEMMA4
    if model == "llama":
        return SENTENCEPIECE
    if architecture == "bert" and model in ("bert", "t5"):
        return Scheme(model, "word_piece" if model == "bert" else "unigram")
    if model != "gpt2":
        found = f"{keys.file} has a tokenizer of the type {brief(model)}, which snugllm does not know."
        raise Unsupported(found, f"{_ORIGINAL}.")
    if not (name := _pre_tokenizer(keys, architecture)):
        raise Unsupported(
            f"{keys.file} does not name its pre-tokenizer, so its text cannot be split as in training.",
            f"{_ORIGINAL}, or a GGUF file that was converted after April 2024.",
        )
    if name not in PRE_TOKENIZERS:
        found = f"{keys.file} needs the pre-tokenizer {brief(name)}, which snugllm does not know."
        raise Unsupported(found, f"{_ORIGINAL}.")
    return PRE_TOKENIZERS[name]


def _pre_tokenizer(keys: Config, architecture: str) -> str | None:
    """Ollama's files leave it out for Mistral 3 and Llama 3, and name the wrong one for gpt-oss and GLM."""
    if own := {"gptoss": "gpt-4o", "glm4moelite": "glm4"}.get(architecture):
        return own
    if (name := keys.text(PREFIX + "pre", "")) not in ("", "default"):
        return name
    if architecture == "llama" and keys.values.get(PREFIX + "bos_token_id") == _LLAMA3_BOS_ID:
        return "llama-bpe"
    return "tekken" if architecture == "mistral3" else None


def _length(keys: Config, key: str, what: str, kinds: tuple[int, ...], types: tuple[type, ...]) -> int:
    value = keys.values.get(PREFIX + key)
    if isinstance(value, LongArray) and value.kind in kinds:
        return value.count
    if isinstance(value, list) and all(type(each) in types for each in value):
        return len(value)
    raise damaged(keys, f"{PREFIX}{key} is {'missing' if value is None else f'not a list of {what}'}")
