"""Which of a model's files to use. Mistral publishes config, weights and tokenizer twice, in two formats."""

import re
from dataclasses import dataclass
from pathlib import PurePosixPath

from ...errors import BadSetting
from ...settings import Settings, flag
from ..sources.source import Folder, Source, read_config

HF, MISTRAL, AUTO = "hf", "mistral", "auto"
CONFIGS = {HF: "config.json", MISTRAL: "params.json"}
SINGLES = {HF: "model.safetensors", MISTRAL: "consolidated.safetensors"}
INDEXES = {kind: f"{single}.index.json" for kind, single in SINGLES.items()}

_BARE = "tokenizer.model"
_HF_VOCABULARIES = (("tokenizer.json",), ("vocab.json", "merges.txt"), (_BARE,))
_TEKKEN = re.compile(r"[^/]*tekken[^/]*\.json")
_VERSIONED = re.compile(r"[^/]+\.model\.v(\d{1,4})(m\d+)?")
_NATIVE_SHARD = re.compile(r"consolidated[^/]*\.safetensors")
_NUMBERED = re.compile(r"(?P<stem>.+-)(?P<number>\d+)(?P<rest>-of-0*(?P<count>[1-9]\d{0,3})\.safetensors)")


@dataclass(frozen=True)
class Formats:
    """Each is hf or mistral, or auto while it is still to be detected. The names are those of `Settings`."""

    config_format: str = AUTO
    load_format: str = AUTO
    tokenizer_mode: str = AUTO

    @classmethod
    def asked(cls, settings: Settings) -> "Formats":
        return cls(settings.config_format, settings.load_format, settings.tokenizer_mode)


@dataclass(frozen=True)
class Selection:
    formats: Formats
    shards: tuple[str, ...]  # as listed, so some may be missing
    vocabulary_files: tuple[str, ...]  # empty if there is no tokenizer

    @property
    def config_file(self) -> str:
        return CONFIGS[self.formats.config_format]


def select(name: str, source: Source, asked: Formats, at_hand: str | None = None) -> Selection:
    """`at_hand` is the format whose weights are already downloaded."""
    weights = asked.load_format
    if weights == AUTO:
        weights = _detect_weights(source, at_hand)
    shards = _shards(source, weights)
    if not shards and asked.load_format != AUTO:
        raise _unmet(name, "load_format", weights, f"{SINGLES[weights]} or {INDEXES[weights]}")

    config = asked.config_format
    if config == AUTO:
        config = next((kind for kind in (weights, HF, MISTRAL) if CONFIGS[kind] in source.files), weights)
    elif CONFIGS[config] not in source.files:
        raise _unmet(name, "config_format", config, CONFIGS[config])

    tokenizer = _detect_tokenizer(source) if asked.tokenizer_mode == AUTO else asked.tokenizer_mode
    vocabulary = _vocabulary_files(source, tokenizer)
    if not vocabulary and asked.tokenizer_mode != AUTO:
        wanted = "tokenizer.json" if tokenizer == HF else "tekken.json or tokenizer.model.v*"
        raise _unmet(name, "tokenizer_mode", tokenizer, wanted)
    return Selection(Formats(config, weights, tokenizer), shards, vocabulary)


def _unmet(name: str, setting: str, kind: str, wanted: str) -> BadSetting:
    return BadSetting(
        f"{flag(setting)} is {kind}, but {name} has no {wanted}.",
        f"Leave {flag(setting)} out, and the format is detected.",
    )


def _detect_weights(source: Source, at_hand: str | None) -> str:
    """Of two whole sets, Hugging Face's: most other programs use it, so they share one download."""
    for kind in dict.fromkeys((at_hand or HF, HF, MISTRAL)):
        if CONFIGS[kind] in source.files and _is_whole(source, kind):
            return kind
    return next((kind for kind in (HF, MISTRAL) if _shards(source, kind)), HF)


def weights_at_hand(snapshot: Folder) -> str | None:
    """The format of which all the shards are here, or failing that some."""
    begun = [kind for kind in (HF, MISTRAL) if snapshot.files.intersection(_shards(snapshot, kind))]
    return max(begun, key=lambda kind: _is_whole(snapshot, kind), default=None)


def _is_whole(source: Source, kind: str) -> bool:
    shards = _shards(source, kind)
    return bool(shards) and source.files.issuperset(shards) and not _is_lfs_pointer(source, shards[0])


def _is_lfs_pointer(source: Source, file: str) -> bool:
    """In a clone, it is usual to pull only one of the two sets."""
    return isinstance(source, Folder) and source.read(file, 64)[0].startswith(b"version https://git-lfs")


def _shards(source: Source, kind: str) -> tuple[str, ...]:
    if SINGLES[kind] in source.files:
        return (SINGLES[kind],)
    if INDEXES[kind] not in source.files:
        return _unlisted_native_shards(source) if kind == MISTRAL else _lone_gptq_file(source)
    index = read_config(source, INDEXES[kind])
    names = index.section("weight_map").values.values()
    if not names or not all(isinstance(name, str) and PurePosixPath(name).name == name for name in names):
        raise index.complaint("weight_map", "a map from tensors to files in the same folder")
    return tuple(sorted(set(names)))


def _lone_gptq_file(source: Source) -> tuple[str, ...]:
    """As AutoGPTQ names it: gptq_model-4bit-128g.safetensors."""
    names = tuple(filter(re.compile(r"gptq_model-\dbit-+\d+g\.safetensors").fullmatch, source.files))
    return names if len(names) == 1 else ()


def _unlisted_native_shards(source: Source) -> tuple[str, ...]:
    """consolidated-00002-of-00003.safetensors tells of the two others."""
    names = set(filter(_NATIVE_SHARD.fullmatch, source.files))
    if names and (part := _NUMBERED.fullmatch(min(names))):
        digits, count = len(part["number"]), int(part["count"])
        names |= {f"{part['stem']}{number:0{digits}}{part['rest']}" for number in range(1, count + 1)}
    return tuple(sorted(names))


def _detect_tokenizer(source: Source) -> str:
    """Mistral's own is the reference for its models, which come with a params.json.

    Without one, a second tokenizer means a fine-tune, whose own tokens and template Mistral's file lacks.
    """
    own, native = _vocabulary_files(source, MISTRAL), CONFIGS[MISTRAL] in source.files
    other = _vocabulary_files(source, HF)
    if own == (_BARE,):  # which does not say how to write a chat, so anything that does is better
        return MISTRAL if native and own == other and "tokenizer_config.json" not in source.files else HF
    described = other and (other != (_BARE,) or "tokenizer_config.json" in source.files)
    return MISTRAL if own and (native or not described) else HF


def _vocabulary_files(source: Source, kind: str) -> tuple[str, ...]:
    if kind == HF:
        return next((files for files in _HF_VOCABULARIES if source.files.issuperset(files)), ())
    if tekken := [file for file in source.files if _TEKKEN.fullmatch(file)]:
        return ("tekken.json" if "tekken.json" in tekken else max(tekken),)
    if versions := [(int(match[1]), file) for file in source.files if (match := _VERSIONED.fullmatch(file))]:
        return (max(versions)[1],)
    return (_BARE,) if _BARE in source.files else ()
