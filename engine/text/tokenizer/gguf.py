"""The tokenizer in a GGUF file: its vocabulary is rebuilt with `tokenizers`, and its templates are Jinja."""

from array import array
from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from typing import Any, cast

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from ...checkpoint.formats.gguf.chat_templates import NO_TEMPLATE, chat_templates
from ...checkpoint.formats.gguf.format import GgufFormat
from ...checkpoint.formats.gguf.header import read_array
from ...checkpoint.formats.gguf.vocabulary import PREFIX, checked_scheme, damaged
from ...checkpoint.sources.source import Source
from ...errors import brief
from ..options import TextOptions
from .gguf_encoders import unigram, word_piece
from .hugging_face import HuggingFaceTokenizer

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)  # the values of token_type
_SPACE = "\u2581"
_LONGEST_PIECE = 512  # SentencePiece's limit. Cutting a piece everywhere costs the square of its length.
# What templates call a token, and what the file does.
_NAMED = {"bos": "bos", "eos": "eos", "unk": "unknown", "sep": "seperator", "pad": "padding", "mask": "mask"}
# A file has room for one EOS token, and it is often not the one that ends a turn.
_ENDINGS = (
    *("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|end|>"),
    *("<end_of_turn>", "<turn|>", "<|tool_response>", "<|return|>", "<|call|>"),
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
)
_GLM_ENDINGS = ("<|user|>", "<|observation|>")


class GgufTokenizer(HuggingFaceTokenizer):
    """Reads only the header, so a model on the hub need not have been downloaded."""

    _NO_TEMPLATE = NO_TEMPLATE

    def __init__(
        self, name: str, source: Source, stored: GgufFormat, vocab_size: int, options: TextOptions
    ) -> None:
        vocabulary = _Vocabulary(source, stored, vocab_size)
        self.keys, self.stop_ids = vocabulary.keys, vocabulary.stop_ids()
        templates = {} if options.template else chat_templates(self.keys)
        super().__init__(name, vocabulary.build(), vocabulary.named, templates, options)


def gguf_vocabulary(source: Source, stored: GgufFormat, vocab_size: int) -> Any:
    """A `tokenizers.Tokenizer`."""
    return _Vocabulary(source, stored, vocab_size).build()


class _Merges:
    """A sequence of pairs of pieces that takes 8 bytes a pair. A list would exceed the memory plan."""

    def __init__(self, tokens: list[str], pairs: Iterable[tuple[int, int]]) -> None:
        self._tokens, self._ids = tokens, array("I", chain.from_iterable(pairs))

    def __len__(self) -> int:
        return len(self._ids) // 2

    def __getitem__(self, rank: int) -> tuple[str, str]:
        return self._tokens[self._ids[2 * rank]], self._tokens[self._ids[2 * rank + 1]]

    def __iter__(self) -> Iterator[tuple[str, str]]:
        pieces = map(self._tokens.__getitem__, self._ids)
        return zip(pieces, pieces, strict=True)


class _Vocabulary:
    def __init__(self, source: Source, stored: GgufFormat, vocab_size: int) -> None:
        self._source, self._file = source, stored.config_file
        self.keys = keys = stored.keys(source)
        self._scheme = checked_scheme(keys)
        self._architecture = keys.text("general.architecture", "")
        self._tokens: list[str] = self._array("tokens")
        self._types: list[int] = self._array("token_type") or [_NORMAL] * len(self._tokens)
        if strange := set(self._types).difference(range(_BYTE + 1)):
            raise damaged(keys, f"a token has the type {min(strange)}")
        # Gemma 3 lists image tokens that the language model has no rows for.
        if _NORMAL in self._types[vocab_size:] and self._architecture != "gemma3":
            raise damaged(keys, f"it has {len(self._tokens):,} tokens, but the model has only {vocab_size:,}")
        del self._tokens[vocab_size:], self._types[vocab_size:]
        self._ids = self._index()
        declared = {name: self._declared(f"{key}_token_id") for name, key in _NAMED.items()}
        self.named = {f"{name}_token": self._tokens[ids[0]] for name, ids in declared.items() if ids}
        # Converters mistake some of these for text, and a template could then not write them.
        for text in (*self.named.values(), *_ENDINGS):
            if text[:1] == "<" and text in self._ids and self._types[self._ids[text]] == _NORMAL:
                self._types[self._ids[text]] = _CONTROL

    def _array(self, key: str) -> list[Any]:
        return list(read_array(self._source, self._file, self.keys.values.get(PREFIX + key, [])))

    def _index(self) -> dict[str, int]:
        """Leaves out the padding that fills the embedding's last rows, so that it has no text."""
        ids: dict[str, int] = {}
        for index, (text, kind) in enumerate(zip(self._tokens, self._types, strict=True)):
            if not text or (kind != _NORMAL and text == f"[PAD{index}]"):
                self._types[index] = _UNUSED
            elif ids.setdefault(text, index) != index:
                raise damaged(self.keys, f"the token {brief(text)} is listed twice")
        return ids

    def _declared(self, key: str) -> list[int]:
        ids = sorted(self.keys.token_ids(PREFIX + key) - {-1, (1 << 32) - 1})  # both stand for none
        for index in ids:
            if not 0 <= index < len(self._tokens):
                raise damaged(self.keys, f"{PREFIX}{key} is {index}, but it has {len(self._tokens):,} tokens")
        return ids

    def stop_ids(self) -> frozenset[int]:
        keys = ("eos_token_id", "eot_token_id", "eom_token_id", "eos_token_ids")
        endings = (*_ENDINGS, *(_GLM_ENDINGS if "glm" in self._scheme.name else ()))
        endings += ("<eos>",) if self._architecture.startswith("gemma") else ()
        ids = {index for key in keys for index in self._declared(key)}
        ids |= {self._ids[text] for text in endings if text in self._ids}
        if self._ids.keys() >= {"<|end|>", "<|return|>", "<|call|>"}:
            ids.remove(self._ids["<|end|>"])  # in harmony it ends the reasoning, and the answer follows
        return frozenset(ids)

    def build(self) -> Any:
        scheme, byte_level = self._scheme, self._scheme.kind == "byte_level"
        if scheme.kind in ("word_piece", "unigram"):
            controls = {text for text, kind in zip(self._tokens, self._types, strict=True) if kind != _NORMAL}
            known = (self.keys, self._tokens, controls)
            inner = word_piece(*known) if scheme.kind == "word_piece" else unigram(*known, self._array)
            inner.add_tokens(list(self._added_tokens()))
            return inner
        merges = _Merges(
            self._tokens, self._scored_merges() if scheme.kind == "scores" else self._listed_merges()
        )
        options: dict[str, Any] = {"ignore_merges": scheme.ignore_merges, "byte_fallback": not byte_level}
        if not byte_level and (unknown := self.named.get("unk_token")) in self._ids:
            options |= {"unk_token": unknown, "fuse_unk": True}
        inner = Tokenizer(models.BPE(self._ids, cast(Any, merges), **options))
        (self._split_into_words if byte_level else self._mark_spaces)(inner)
        inner.add_tokens(list(self._added_tokens()))
        inner.post_processor = self._post_processor()
        return inner

    def _listed_merges(self) -> Iterator[tuple[int, int]]:
        id_of = self._ids.get
        for merge in self._array("merges"):
            cut = merge.find(" ", 1)
            left, right = merge[:cut], merge[cut + 1 :]
            first, second = id_of(left), id_of(right)
            if cut < 0 or first is None or second is None or left + right not in self._ids:
                raise damaged(self.keys, f"the merge {brief(merge)} does not join two tokens into a third")
            yield first, second

    def _scored_merges(self) -> Iterator[tuple[int, int]]:
        """SentencePiece joins the two neighbours that make the token with the best score."""
        tokens, ids, scores = self._tokens, self._ids, self._array("scores")
        made = [index for index, kind in enumerate(self._types) if kind == _NORMAL]
        if any(len(tokens[index]) > _LONGEST_PIECE for index in made):
            raise damaged(self.keys, f"a token is longer than {_LONGEST_PIECE} characters")
        if len({scores[index] for index in made}) == 1:  # converted from tokenizer.json, which has no scores
            scores = [-index for index in range(len(tokens))]
        made.sort(key=scores.__getitem__, reverse=True)
        id_of = ids.get
        for _, group in groupby(made, scores.__getitem__):
            tied = [tokens[index] for index in group]
            pairs = [
                (left, right)
                for text in tied
                for cut in range(len(text) - 1, 0, -1)
                if (left := id_of(text[:cut])) is not None and (right := id_of(text[cut:])) is not None
            ]
            # Runs of spaces tie, and the leftmost pair wins, so a run grows before another is begun.
            if len(tied) > 1:
                pairs.sort(key=lambda pair: (len(tokens[pair[0]]), len(tokens[pair[1]])), reverse=True)
            yield from pairs

    def _split_into_words(self, inner: Any) -> None:
        if self.keys.boolean(PREFIX + "normalizer.nfc"):
            inner.normalizer = normalizers.NFC()
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self._scheme.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        inner.pre_tokenizer, inner.decoder = (
            pre_tokenizers.Sequence([*splits, to_bytes]),
            decoders.ByteLevel(),
        )

    def _mark_spaces(self, inner: Any) -> None:
        usual = self._scheme.kind == "scores" and not self._architecture.startswith("gemma")
        marking: list[Any] = [normalizers.Replace(" ", _SPACE)]
        unmarking: list[Any] = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        if self.keys.boolean(PREFIX + "add_space_prefix", usual) and self._scheme.kind == "scores":
            marking.append(normalizers.Prepend(_SPACE))
            unmarking.append(decoders.Strip(" ", 1, 0))
        inner.normalizer, inner.decoder = normalizers.Sequence(marking), decoders.Sequence(unmarking)

    def _added_tokens(self) -> Iterator[Any]:
        """Those that are matched whole in a text."""
        phi3 = self._architecture == "phi3" and self._scheme.kind == "scores"
        for text, kind in zip(self._tokens, self._types, strict=True):
            if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED):
                strips = phi3 and text not in ("<unk>", "<s>", "<|endoftext|>")  # the space that follows it
                yield AddedToken(text, special=kind != _USER_DEFINED, normalized=False, rstrip=strips)

    def _post_processor(self) -> Any:
        """Adds BOS and EOS to a raw prompt. A chat template writes its own."""
        always = self._scheme.name == "gemma4"  # whose first files wrongly said false
        adds_bos = always or self.keys.boolean(PREFIX + "add_bos_token", self._scheme.adds_bos)
        adds = {"bos": adds_bos, "eos": self.keys.boolean(PREFIX + "add_eos_token")}
        ids = {
            name: found[0] for name in adds if adds[name] and (found := self._declared(f"{name}_token_id"))
        }
        single = [part for part in ("bos", "$A", "eos") if part == "$A" or part in ids]
        return processors.TemplateProcessing(single=single, special_tokens=list(ids.items()))
