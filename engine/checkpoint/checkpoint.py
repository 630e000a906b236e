"""A model's config and tensor headers, and which of its files are needed."""

import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from ..errors import BadCheckpoint, BadSetting, Error, Unsupported
from ..events import Notice
from .config import MAX_JSON_BYTES, Config, refuse_lfs_pointer
from .formats.gguf.format import GgufFormat
from .formats.gguf.vocabulary import checked_scheme
from .formats.hugging_face import HF
from .formats.interface import CheckpointFormat, StoredTensor
from .formats.safetensors import USUAL_HEADER_BYTES
from .formats.selection import FORMATS, AskedFormats, Selection, select
from .overrides import idle_overrides, overridden
from .sentence_transformers import MODULES_FILE, pipeline_files
from .sources.gguf_models import Quantisations
from .sources.source import Folder, Source, read_config

_READERS = 32
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl", ".pickle")
QUANTISATION_FILES = ("quantize_config.json", "quant_config.json", "hf_quant_config.json")
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_COMPANIONS = (
    *(each.config_file for each in FORMATS),
    "generation_config.json",
    *QUANTISATION_FILES,
    *PROCESSOR_FILES,
)
# Files that a model may lack, but whose absence changes its replies or its context limit.
OPTIONAL_FILES = frozenset(
    ("config.json", "generation_config.json", "tokenizer_config.json", "chat_template.jinja", MODULES_FILE)
)
# In the name or the type of a model that may have a modules.json. No other is worth asking the hub about.
_MAY_POOL = re.compile("embed|rerank|bert", re.IGNORECASE)


@dataclass(frozen=True)
class Checkpoint:
    """The config and the tensors' names are Hugging Face's, whichever format the files are in."""

    name: str  # what to call it, and what finds it again
    source: Source
    config: Config
    tensors: dict[str, StoredTensor]  # empty if there is only a config
    selection: Selection
    shard_bytes: dict[str, int]  # of whole files, with any tensors that are never loaded
    overrides: Mapping[str, Any] = field(default_factory=dict)  # which `config` has taken in
    notices: tuple[Notice, ...] = ()
    sampling: Mapping[str, Any] = field(default_factory=dict)  # defaults from its store, which come first
    quantisations: Quantisations | None = None  # if it is one of several, and the planner is to choose
    projector_path: Path | None = None  # of its mmproj file, if its store says which that is

    @property
    def is_gguf(self) -> bool:
        return isinstance(self.selection.weights, GgufFormat)

    @property
    def gguf_keys(self) -> Config | None:
        return stored.keys(self.source) if isinstance(stored := self.selection.weights, GgufFormat) else None

    @property
    def small_files(self) -> list[str]:
        """Everything needed but the weights."""
        if self.is_gguf:
            return []
        chosen = self.selection
        companions = (
            *_COMPANIONS,
            *chosen.weights.weights_companions,
            *chosen.tokenizer.tokenizer_companions,
        )
        present = (file for file in companions if file in self.source.files)
        return [*present, *chosen.vocabulary_files, *pipeline_files(self.source)]

    def read_again(self, folder: Folder) -> "Checkpoint":
        """From where it was downloaded to, which may also hold the other format."""
        same = AskedFormats(self.selection.config, self.selection.weights, self.selection.tokenizer)
        return read_config_and_headers(self.name, folder, same).overridden(self.overrides)

    def overridden(self, overrides: Mapping[str, Any]) -> "Checkpoint":
        config, notices = overridden(self.config, overrides), idle_overrides(self.config, overrides)
        return replace(self, config=config, overrides=overrides, notices=(*self.notices, *notices))

    def check_runnable(self) -> None:
        """A config is enough to plan from, but not to run."""
        if not self.tensors:
            raise BadCheckpoint(
                f"{self.name} has a config but no safetensors weights.",
                "To run it, add them or give its hub id.",
            )
        if not self.selection.vocabulary_files:
            raise BadCheckpoint(
                f"{self.name} has no tokenizer.", "To run it, add the model's tokenizer.json or tekken.json."
            )
        if keys := self.gguf_keys:
            checked_scheme(keys)
        if isinstance(self.source, Folder):
            for file in self.small_files:
                refuse_lfs_pointer(self.source.describe(file), self.source.read(file, 64)[0])

    def download_bytes(self) -> int:
        """Raises if the disk cannot hold them."""
        return self.source.check_room(self.shard_bytes)


def first_reads() -> dict[str, int]:
    """What planning usually begins with, and how many bytes it asks of each."""
    whole = dict.fromkeys((HF.config_file, HF.index_file), MAX_JSON_BYTES + 1)
    return whole | {HF.single_file: USUAL_HEADER_BYTES}


def runnable_selection(source: Source, asked: AskedFormats) -> Selection | None:
    """None unless the config, the weights and a tokenizer are all there."""
    try:
        found = select("", source, asked)
    except BadSetting:
        return None
    whole = (
        found.shards and found.vocabulary_files and source.files >= {found.config.config_file, *found.shards}
    )
    return found if whole else None


def absent_companions(source: Source, selection: Selection) -> frozenset[str]:
    """Those of the optional files that would be read if they were there."""
    absent = OPTIONAL_FILES - source.files
    if not _MAY_POOL.search(
        f"{source.describe('')} {read_config(source, HF.config_file).values.get('model_type')}"
    ):
        absent -= {MODULES_FILE}
    if selection.tokenizer is not HF:
        return absent.difference(HF.tokenizer_companions)
    if read_config(source, "tokenizer_config.json").has("chat_template"):
        return absent - {"chat_template.jinja"}
    return absent


def read_config_and_headers(
    name: str, source: Source, asked: AskedFormats, at_hand: CheckpointFormat | None = None
) -> Checkpoint:
    selection = select(name, source, asked, at_hand)
    files = selection.shards
    if not files and (refusal := unreadable_format(name, source.files)):
        raise refusal
    if missing := [file for file in files if file not in source.files]:
        raise BadCheckpoint(
            f"{source.describe(missing[0])} is missing: it is one of {len(files)} shards.", "Download it."
        )
    if selection.config.config_file not in source.files:
        raise BadCheckpoint(
            f"{name} has no config.json or params.json.",
            "Give the model in Hugging Face's format or Mistral's: one of those, and safetensors.",
        )
    with ThreadPoolExecutor(_READERS) as pool:
        for file in source.files.intersection(QUANTISATION_FILES):  # so that the source has it at hand
            pool.submit(read_config, source, file)
        # A GGUF file's config comes from the same headers as its tensors, so it waits for them.
        reading = (
            None
            if selection.config.config_file in files
            else pool.submit(selection.config.read_config, source)
        )
        read_tensors = partial(selection.weights.read_tensors, source)
        headers = dict(zip(files, pool.map(read_tensors, files), strict=True))
    config = reading.result() if reading else selection.config.read_config(source)
    tensors = {key: t for header in headers.values() for key, t in header.items()}
    # A safetensors file may have been renamed, so its tensors' names decide.
    for each in FORMATS if selection.weights in FORMATS else [selection.weights]:
        config, tensors = each.translate(config, tensors)
    sizes = {
        file: max((tensor.offset + tensor.size_bytes for tensor in header.values()), default=0)
        for file, header in headers.items()
    }
    return Checkpoint(name, source, config, tensors, selection, sizes)


def unreadable_format(name: str, files: frozenset[str]) -> Error | None:
    suffixes = {PurePosixPath(file).suffix.lower() for file in files if file != "training_args.bin"}
    if stray := sorted(file for file in files if file.endswith(".safetensors")):
        return BadCheckpoint(
            f"{name} has {stray[0]}, but neither {HF.single_file} nor the {HF.index_file} that lists shards.",
            "Download the rest of the model.",
        )
    if ".gguf" in suffixes:
        return Unsupported(
            f"{name} has GGUF files, but only a model's companions: mmproj, imatrix or draft files.",
            "Give the language model's own GGUF file.",
        )
    if suffixes.intersection(_PICKLES):
        return Unsupported(
            f"{name} has its weights as a pickle, which can run code when it is opened.",
            "Use a safetensors copy; transformers' save_pretrained writes one.",
        )
    return None
