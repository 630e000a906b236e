"""A GGUF model as a checkpoint: one file or its numbered parts, with the config and the tokenizer inside."""

import re
import struct
from functools import partial

from ....errors import BadCheckpoint, Unsupported, brief
from ...config import Config
from ...sources.source import Source
from ..interface import CheckpointFormat, StoredTensor
from .config import translate_config
from .header import Header, read_header
from .tensor_names import renamed_tensors

PART = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)
_MOST_FACTORS = 4096


class GgufFormat(CheckpointFormat):
    """Of one model. `file` is its file, or any of its parts."""

    name, weights_suffix = "gguf", ".gguf"
    usual_weights = usual_vocabulary = "GGUF file"

    def __init__(self, file: str) -> None:
        part = PART.fullmatch(file)
        count = int(part["count"]) if part else 0
        self._files = tuple(
            f"{part['stem']}-{number + 1:05}-of-{count:05}{part['suffix']}" for number in range(count) if part
        ) or (file,)
        self.config_file = self._files[0]
        self._headers: dict[str, Header] = {}

    def header(self, source: Source, file: str = "") -> Header:
        """By default the first part's, which has the keys."""
        file = file or self.config_file
        if (place := source.describe(file)) not in self._headers:
            self._headers[place] = read_header(source, file)
        return self._headers[place]

    def keys(self, source: Source) -> Config:
        """As they are stored."""
        return Config(source.describe(self.config_file), self.header(source).values)

    def weight_files(self, source: Source) -> tuple[str, ...]:
        return self._files

    def vocabulary_files(self, source: Source) -> tuple[str, ...]:
        return (self.config_file,)

    def read_tensors(self, source: Source, file: str) -> dict[str, StoredTensor]:
        return self.header(source, file).tensors

    def read_config(self, source: Source) -> Config:
        keys = self.keys(source)
        self._refuse_what_is_no_model(keys)
        if (parts := keys.integer("split.count", 1, least=0)) > len(self._files):
            found = f"{keys.file} is one of {parts} parts, but its name does not say which."
            raise BadCheckpoint(
                found, f"Give the parts their names back, as in NAME-00001-of-{parts:05}.gguf."
            )
        tensors = {
            name: each for file in self._files for name, each in self.read_tensors(source, file).items()
        }
        return translate_config(keys, tensors, partial(_numbers, source))

    def translate(
        self, config: Config, tensors: dict[str, StoredTensor]
    ) -> tuple[Config, dict[str, StoredTensor]]:
        return config, renamed_tensors(config, tensors)

    @staticmethod
    def _refuse_what_is_no_model(keys: Config) -> None:
        kind = keys.text("general.type", "model")
        if kind == "mmproj" or keys.text("general.architecture", "") == "clip":
            found = f"{keys.file} is an mmproj file: a model's image or audio encoder."
            raise Unsupported(found, "Give the language model, which is the larger GGUF file beside it.")
        if kind == "adapter":
            found = f"{keys.file} is a LoRA adapter, not a whole model."
            raise Unsupported(
                found, "Merge it into its base model with llama-export-lora, and give the result."
            )
        if kind != "model":
            raise Unsupported(
                f"{keys.file} holds {brief(kind)} data, not a model.", "Give a model's GGUF file."
            )


def _numbers(source: Source, tensor: StoredTensor) -> list[float]:
    """Of a small float32 tensor that belongs in the config."""
    if tensor.dtype != "F32" or not 0 < tensor.size_bytes <= 4 * _MOST_FACTORS:
        found = f"{source.describe(tensor.file)} has RoPE factors that are not a short list of float32."
        raise BadCheckpoint(found, "Download it again.")
    content, _ = source.read(tensor.file, tensor.size_bytes, tensor.offset)
    return list(struct.unpack_from(f"<{len(content) // 4}f", content))
