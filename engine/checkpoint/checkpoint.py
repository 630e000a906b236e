"""A model's config and tensor headers, and which of its files are needed."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import PurePosixPath

from ..errors import BadCheckpoint, Error, Unsupported
from .config import Config, refuse_lfs_pointer
from .headers import StoredTensor, read_header
from .source import Folder, Source, read_config

_INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl", ".pickle")
_VOCABULARIES = (("tokenizer.json",), ("vocab.json", "merges.txt"), ("tokenizer.model",))
QUANTISATION_FILES = ("quantize_config.json", "quant_config.json", "hf_quant_config.json")
_COMPANIONS = (
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    *QUANTISATION_FILES,
    _INDEX,
)


@dataclass(frozen=True)
class Checkpoint:
    name: str  # what to call it, and what finds it again
    source: Source
    config: Config
    tensors: dict[str, StoredTensor]  # empty if there is only a config

    @property
    def shard_bytes(self) -> dict[str, int]:
        sizes: dict[str, int] = {}
        for tensor in self.tensors.values():
            sizes[tensor.file] = max(sizes.get(tensor.file, 0), tensor.offset + tensor.size_bytes)
        return sizes

    @property
    def small_files(self) -> list[str]:
        """Everything needed but the weights."""
        return [*(file for file in _COMPANIONS if file in self.source.files), *vocabulary_files(self.source)]

    def check_runnable(self) -> None:
        """A config is enough to plan from, but not to run."""
        if not self.tensors:
            raise BadCheckpoint(
                f"{self.name} has a config but no safetensors weights.",
                "To run it, add them or give its hub id.",
            )
        if not vocabulary_files(self.source):
            raise BadCheckpoint(
                f"{self.name} has no tokenizer.", "To run it, add the model's tokenizer.json."
            )
        if isinstance(self.source, Folder):
            for file in self.small_files:
                refuse_lfs_pointer(self.source.describe(file), self.source.read(file, 64)[0])

    def download_bytes(self) -> int:
        """Raises if the disk cannot hold them."""
        return self.source.check_room(self.shard_bytes)


def vocabulary_files(source: Source) -> tuple[str, ...]:
    return next((files for files in _VOCABULARIES if source.files.issuperset(files)), ())


def shards(source: Source) -> list[str]:
    """Only these: a repository may hold the same weights again in another format."""
    if _SINGLE in source.files:
        return [_SINGLE]
    if _INDEX not in source.files:
        return []
    index = read_config(source, _INDEX)
    names = index.section("weight_map").values.values()
    if not names or not all(isinstance(name, str) and PurePosixPath(name).name == name for name in names):
        raise index.complaint("weight_map", "a map from tensors to files in the same folder")
    return sorted(set(names))


def can_run(source: Source) -> bool:
    needed = shards(source)
    return bool(needed and vocabulary_files(source)) and source.files >= {"config.json", *needed}


def absent_companions(source: Source) -> set[str]:
    """Files that a model may lack, but whose absence changes its replies."""
    wanted = {"generation_config.json", "tokenizer_config.json"}
    if not read_config(source, "tokenizer_config.json").has("chat_template"):
        wanted.add("chat_template.jinja")
    return wanted - source.files


def read_config_and_headers(name: str, source: Source) -> Checkpoint:
    files = shards(source)
    if not files and (refusal := foreign_format(name, source.files)):
        raise refusal
    if "config.json" not in source.files:
        raise BadCheckpoint(
            f"{name} has no config.json.",
            "Give the model in Hugging Face's format: config.json and safetensors.",
        )
    if missing := [file for file in files if file not in source.files]:
        raise BadCheckpoint(
            f"{source.describe(missing[0])} is missing, though {_INDEX} lists it.", "Download it."
        )
    with ThreadPoolExecutor(16) as pool:
        config = pool.submit(read_config, source, "config.json")
        headers = list(pool.map(lambda file: read_header(source, file), files))
    tensors = {key: tensor for header in headers for key, tensor in header.items()}
    return Checkpoint(name, source, config.result(), tensors)


def foreign_format(name: str, files: frozenset[str]) -> Error | None:
    suffixes = {PurePosixPath(file).suffix.lower() for file in files if file != "training_args.bin"}
    if stray := sorted(file for file in files if file.endswith(".safetensors")):
        return BadCheckpoint(
            f"{name} has {stray[0]}, but neither {_SINGLE} nor the {_INDEX} that lists shards.",
            "Download the rest of the model, in Hugging Face's format.",
        )
    if ".gguf" in suffixes:
        return Unsupported(
            f"{name} is in llama.cpp's GGUF format, and snugllm reads safetensors.",
            "Use the original model; its hub id is usually this one's without -GGUF.",
        )
    if suffixes.intersection(_PICKLES):
        return Unsupported(
            f"{name} has its weights as a pickle, which can run code when it is opened.",
            "Use a safetensors copy; transformers' save_pretrained writes one.",
        )
    return None
