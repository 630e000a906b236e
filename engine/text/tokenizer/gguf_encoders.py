"""The tokenizers of encoders in GGUF files: BERT's WordPiece, and XLM-RoBERTa's Unigram."""

from collections.abc import Callable
from typing import Any

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

from ...checkpoint.config import Config
from ...checkpoint.formats.gguf.vocabulary import PREFIX, damaged

_SPACE = "\u2581"


def word_piece(keys: Config, tokens: list[str], controls: set[str]) -> Any:
    """The file marks where a word begins, and BERT marks where one goes on."""
    pieces = (
        text if text in controls else text[1:] if text[:1] == _SPACE else f"##{text}" for text in tokens
    )
    ids = {piece: index for index, piece in enumerate(pieces)}
    _require(keys, ids, "[UNK]", "[CLS]", "[SEP]")
    inner = Tokenizer(models.WordPiece(ids, unk_token="[UNK]"))
    # Older files do not say. An uncased vocabulary has no "The".
    lowercase = keys.boolean(PREFIX + "normalizer.lowercase", "The" not in ids)
    strips = keys.boolean(PREFIX + "normalizer.strip_accents", lowercase)
    inner.normalizer = normalizers.BertNormalizer(lowercase=lowercase, strip_accents=strips)
    inner.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    inner.post_processor = processors.BertProcessing(("[SEP]", ids["[SEP]"]), ("[CLS]", ids["[CLS]"]))
    return inner


def unigram(keys: Config, tokens: list[str], controls: set[str], array: Callable[[str], list[Any]]) -> Any:
    """`array` reads one of the vocabulary's other lists."""
    ids = {text: index for index, text in enumerate(tokens) if text in controls}
    _require(keys, ids, "<unk>", "<s>", "</s>")
    inner = Tokenizer(models.Unigram([*zip(tokens, map(float, array("scores")), strict=False)], ids["<unk>"]))
    steps: list[Any] = []
    if charsmap := bytes(byte & 255 for byte in array("precompiled_charsmap")):
        try:
            steps.append(normalizers.Precompiled(charsmap))
        except Exception:  # the library raises a bare one
            raise damaged(keys, "its precompiled_charsmap cannot be read") from None
    if keys.boolean(PREFIX + "remove_extra_whitespaces"):
        steps += [normalizers.Replace(Regex(" {2,}"), " "), normalizers.Strip()]
    inner.normalizer = normalizers.Sequence(steps)
    scheme = "always" if keys.boolean(PREFIX + "add_space_prefix", True) else "never"
    inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme)
    inner.post_processor = processors.RobertaProcessing(("</s>", ids["</s>"]), ("<s>", ids["<s>"]))
    return inner


def _require(keys: Config, ids: dict[str, int], *tokens: str) -> None:
    if missing := [token for token in tokens if token not in ids]:
        raise damaged(keys, f"it has no {missing[0]} token")
