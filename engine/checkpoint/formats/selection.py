"""Which of a model's files to use. Mistral publishes config, weights and tokenizer twice, in two formats."""

from dataclasses import dataclass

from ...errors import BadSetting
from ...settings import Settings, flag
from ..sources.source import Folder, Source
from .gguf.format import GgufFormat
from .hugging_face import HF, SENTENCEPIECE
from .interface import CheckpointFormat
from .mistral import MISTRAL

# Of two whole sets of weights the first is used: most other programs read it, so they share one download.
FORMATS: tuple[CheckpointFormat, ...] = (HF, MISTRAL)


@dataclass(frozen=True)
class AskedFormats:
    """None is to be detected. A GGUF model is asked for as `weights=GgufFormat(file)`."""

    config: CheckpointFormat | None = None
    weights: CheckpointFormat | None = None
    tokenizer: CheckpointFormat | None = None

    @classmethod
    def of(cls, settings: Settings) -> "AskedFormats":
        named = {each.name: each for each in FORMATS}
        return cls(*map(named.get, (settings.config_format, settings.load_format, settings.tokenizer_mode)))


@dataclass(frozen=True)
class Selection:
    config: CheckpointFormat
    weights: CheckpointFormat
    tokenizer: CheckpointFormat
    shards: tuple[str, ...]  # as listed, so some may be missing
    vocabulary_files: tuple[str, ...]  # empty if there is no tokenizer


def select(
    name: str, source: Source, asked: AskedFormats, at_hand: CheckpointFormat | None = None
) -> Selection:
    """`at_hand` is the format whose weights are already downloaded."""
    if isinstance(whole := asked.weights, GgufFormat):  # which holds its own config and tokenizer
        return Selection(whole, whole, whole, whole.weight_files(source), whole.vocabulary_files(source))
    weights = asked.weights or _detect_weights(source, at_hand)
    shards = weights.weight_files(source)
    if asked.weights and not shards:
        raise _unmet(name, "load_format", weights, weights.usual_weights)

    present = (each for each in (weights, *FORMATS) if each.config_file in source.files)
    config = asked.config or next(present, weights)
    if asked.config and config.config_file not in source.files:
        raise _unmet(name, "config_format", config, config.config_file)

    tokenizer = asked.tokenizer or _detect_tokenizer(source)
    vocabulary = tokenizer.vocabulary_files(source)
    if asked.tokenizer and not vocabulary:
        raise _unmet(name, "tokenizer_mode", tokenizer, tokenizer.usual_vocabulary)
    return Selection(config, weights, tokenizer, shards, vocabulary)


def _unmet(name: str, setting: str, asked: CheckpointFormat, wanted: str) -> BadSetting:
    return BadSetting(
        f"{flag(setting)} is {asked.name}, but {name} has no {wanted}.",
        f"Leave {flag(setting)} out, and the format is detected.",
    )


def _detect_weights(source: Source, at_hand: CheckpointFormat | None) -> CheckpointFormat:
    for each in dict.fromkeys((at_hand or HF, *FORMATS)):
        if each.config_file in source.files and _is_whole(source, each):
            return each
    return next((each for each in FORMATS if each.weight_files(source)), HF)


def weights_at_hand(snapshot: Folder) -> CheckpointFormat | None:
    """The format of which all the shards are here, or failing that some."""
    begun = [each for each in FORMATS if snapshot.files.intersection(each.weight_files(snapshot))]
    return max(begun, key=lambda each: _is_whole(snapshot, each), default=None)


def _is_whole(source: Source, weights: CheckpointFormat) -> bool:
    shards = weights.weight_files(source)
    return bool(shards) and source.files.issuperset(shards) and not _is_lfs_pointer(source, shards[0])


def _is_lfs_pointer(source: Source, file: str) -> bool:
    """In a clone, it is usual to pull only one of the two sets."""
    return isinstance(source, Folder) and source.read(file, 64)[0].startswith(b"version https://git-lfs")


def _detect_tokenizer(source: Source) -> CheckpointFormat:
    """Mistral's own is the reference for its models, which come with a params.json.

    Without one, a second tokenizer means a fine-tune, whose own tokens and template Mistral's file lacks.
    """
    own, other = MISTRAL.vocabulary_files(source), HF.vocabulary_files(source)
    native, configured = MISTRAL.config_file in source.files, "tokenizer_config.json" in source.files
    if own == SENTENCEPIECE:  # which does not say how to write a chat, so anything that does is better
        return MISTRAL if native and own == other and not configured else HF
    described = other and (other != SENTENCEPIECE or configured)
    return MISTRAL if own and (native or not described) else HF
