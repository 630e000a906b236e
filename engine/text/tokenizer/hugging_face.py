"""Hugging Face's format: a tokenizer exactly as `tokenizer.json` defines it, and a Jinja chat template."""

import json
import re
import threading
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import tokenizers
from tokenizers import normalizers, pre_tokenizers

from ....kernels.interface import first_line
from ...checkpoint.config import Config
from ...checkpoint.sources.source import Folder, read_config
from ...errors import BadCheckpoint, BadRequest
from ..chat.conversation import CheckedChat, EncodedChat, ThinkingStage
from ..chat.rendering import PromptRenderer, thinking_shown
from ..chat.template import ChatTemplate, named_tokens, template_sources
from ..options import TextOptions
from ..parsers.formats import MARKERS, ToolFormat
from .escaping import EARLY_BREAK, LATE_BREAK, SpecialTokenEscaper

_MOST_FILE_BYTES = 256 << 20
_KEPT_SPELLINGS = 1 << 13


class HuggingFaceTokenizer:
    """`inner` is a `tokenizers.Tokenizer`, `named` has `bos_token` and the like, and `sources` are Jinja."""

    _NO_TEMPLATE = (
        "has no chat template, so it is probably a base model.",
        "Use its instruct version, give a --chat-template, or ask `llm serve` for /v1/completions.",
    )

    def __init__(
        self,
        name: str,
        inner: Any,
        named: Mapping[str, str],
        sources: Mapping[str, str],
        options: TextOptions,
    ) -> None:
        self._name, self._inner = name, inner
        inner.no_truncation()
        inner.no_padding()
        self._added = added = inner.get_added_tokens_decoder()
        self._special_ids = frozenset(index for index, token in added.items() if token.special)
        early, own = normalizers.Replace(EARLY_BREAK, ""), inner.normalizer
        inner.normalizer = normalizers.Sequence([early, own]) if own else early
        late, own = pre_tokenizers.Split(LATE_BREAK, "removed"), inner.pre_tokenizer
        inner.pre_tokenizer = pre_tokenizers.Sequence([late, own]) if own else late

        decoders = _decoder_kinds(inner)
        self._byte_level, self._byte_fallback = "ByteLevel" in decoders, "ByteFallback" in decoders
        keeps_space = self._byte_level or (inner.decoder and inner.decoder.decode(["▁a"]) == " a")
        self.adds_leading_space = not keeps_space
        self._bytes: dict[int, bytes] = {}
        self._lock = threading.Lock()  # one text at a time, since the plan budgets memory for one

        self.eos_id: int | None = inner.token_to_id(named.get("eos_token", ""))
        templates = {key: ChatTemplate(sources[key]) for key in ("default", "tool_use") if key in sources}
        templates |= {"default": options.template} if options.template else {}
        written = "".join(template.source for template in templates.values())
        controls = {index: token for index, token in added.items() if _is_control(token, written)}
        self.control_ids = {token.content: index for index, token in controls.items()}
        in_template = options.thinking(written.__contains__)  # a vocabulary may have other markers too
        if not in_template and options.reasoning_parser == "auto":
            in_template = next(filter(None, (thinking_shown(t, named) for t in templates.values())), None)
        self.thinking = in_template or options.thinking(self.control_ids.__contains__)
        escaper = SpecialTokenEscaper(
            (token.content for token in controls.values() if not token.normalized),
            (token.content for token in controls.values() if token.normalized),
        )
        self._templates = {
            key: PromptRenderer(template, named, escaper, self.thinking, options)
            for key, template in templates.items()
        }

    @property
    def call_format(self) -> ToolFormat:
        return self._template(with_tools=True).call_format

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """Control tokens in a raw prompt are recognised, since the caller has applied its own template."""
        # Unlike `encode`, the batch call releases the GIL.
        with self._lock:
            [encoding] = self._inner.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        return ids

    def encode_chat(self, conversation: CheckedChat, admit: Callable[[str], None]) -> EncodedChat:
        """Messages are escaped, so only the chat template can write a control token."""
        text, stage = self.chat_text(conversation)
        admit(text)
        return self.encode(text, add_special_tokens=False), stage

    def chat_text(self, conversation: CheckedChat) -> tuple[str, ThinkingStage]:
        return self._template(with_tools=bool(conversation.tools)).text(conversation)

    def _template(self, *, with_tools: bool) -> PromptRenderer:
        key = "tool_use" if with_tools and "tool_use" in self._templates else "default"
        if key not in self._templates:
            found, fix = self._NO_TEMPLATE
            raise BadRequest(f"{self._name} {found}", fix, "messages")
        return self._templates[key]

    def bytes_of(self, token: int) -> bytes:
        if (spelled := self._bytes.get(token)) is None:
            if len(self._bytes) >= _KEPT_SPELLINGS:
                self._bytes.clear()
            spelled = self._bytes[token] = self._spell(token)
        return spelled

    def shown_bytes_of(self, token: int) -> bytes:
        return b"" if token in self._special_ids else self.bytes_of(token)

    def _spell(self, token: int) -> bytes:
        piece: str = self._inner.id_to_token(token) or ""
        # Gemma's runs of spaces are added tokens, and spelled with "▁" all the same.
        if not piece or token in (self._added if self._byte_level else self._special_ids):
            return piece.encode()
        if self._byte_level:
            alphabet = _byte_alphabet()
            return b"".join(alphabet.get(character) or character.encode() for character in piece)
        if self._byte_fallback and re.fullmatch(r"<0x[0-9A-F]{2}>", piece):
            return bytes([int(piece[3:5], 16)])
        # What the token adds in the middle of a text, where no leading space is dropped.
        once, twice = (str(self._inner.decode([token] * count)) for count in (1, 2))
        return twice[len(once) :].encode()


def read_tokenizer(
    name: str, folder: Folder, files: tuple[str, ...], options: TextOptions
) -> HuggingFaceTokenizer:
    config = read_config(folder, "tokenizer_config.json")
    inner = read_vocabulary(folder, files)
    named = named_tokens(folder, config)
    sources = {} if options.template else template_sources(folder, config)
    return HuggingFaceTokenizer(name, inner, named, sources, options)


def read_vocabulary(folder: Folder, files: tuple[str, ...]) -> Any:
    """A `tokenizers.Tokenizer`."""
    config = read_config(folder, "tokenizer_config.json")
    inner = _load(folder, files, config)
    _add_declared_tokens(inner, config)
    return inner


def _is_control(token: Any, templates: str) -> bool:
    """Many control tokens are not flagged special, and some added tokens (Gemma's `<table>`) are text."""
    text: str = token.content
    if token.special or text in MARKERS or text.startswith(("<|", "<\uff5c")):
        return True
    return text[:1] in "<[" and (text in templates or text.replace("/", "", 1) in templates)


@cache
def _byte_alphabet() -> dict[str, bytes]:
    """Byte-level BPE spells printable bytes as themselves, and the rest in order from U+0100."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    spelled = [*((byte, byte) for byte in printable), *enumerate(others, start=0x100)]
    return {chr(code): bytes([byte]) for code, byte in spelled}


def _decoder_kinds(inner: Any) -> set[str]:
    state = json.loads(inner.decoder.__getstate__()) if inner.decoder else {}
    return {part.get("type", "") for part in (state, *state.get("decoders", ()))}


def _add_declared_tokens(inner: Any, config: Config) -> None:
    """Fine-tunes often declare their new tokens only in `tokenizer_config.json`."""
    declared, known = config.section("added_tokens_decoder"), inner.get_added_tokens_decoder()
    for key in sorted(filter(str.isdecimal, declared.values), key=int):
        entry = declared.section(key)
        special = entry.boolean("special")
        if int(key) in known and known[int(key)].special >= special:
            continue
        flags = {flag: entry.boolean(flag) for flag in ("single_word", "lstrip", "rstrip")}
        flags |= {"special": special, "normalized": entry.boolean("normalized", not special)}
        inner.add_tokens([tokenizers.AddedToken(entry.text("content"), **flags)])
        if inner.token_to_id(entry.text("content")) != int(key):
            raise declared.complaint(key, "the token that tokenizer.json has, or would add, at that id")


def _load(folder: Folder, files: tuple[str, ...], config: Config) -> Any:
    name, content = folder.describe(files[0]), folder.read(files[0], _MOST_FILE_BYTES)[0]
    adds_bos = files == ("tokenizer.model",) and config.boolean("add_bos_token", True)
    try:
        if files == ("tokenizer.json",):
            return tokenizers.Tokenizer.from_buffer(content.removeprefix(b"\xef\xbb\xbf"))
        # transformers takes seconds to import, but it converts the older formats.
        from transformers import AutoTokenizer, PreTrainedTokenizerFast

        if files == ("tokenizer.model",):
            # Not the class that the config names: Llama's cuts indented text unlike SentencePiece.
            converted = PreTrainedTokenizerFast.from_pretrained(folder.path, add_bos_token=adds_bos)
        else:
            converted = AutoTokenizer.from_pretrained(
                folder.path, trust_remote_code=False, mistral_format=False
            )
        return converted.backend_tokenizer
    except Exception as error:  # both libraries raise bare exceptions
        found = f"Cannot read the tokenizer {name} ({first_line(error)})."
        raise BadCheckpoint(found, "Download it again, or add the model's tokenizer.json.") from None
