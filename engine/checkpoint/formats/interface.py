"""What the engine asks of a checkpoint format. `selection.py` lists the formats and chooses among them.

A format presents its config and its tensors under Hugging Face's names, so nothing above it knows which it
was. A model's config, weights and tokenizer may each come from a different one.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ..config import Config
from ..sources.source import Source


class StoredType(NamedTuple):
    item_bytes: int
    read_as: str  # a numpy type; bfloat16 and fp8 are read as their bits


STORED_TYPES = {
    "BF16": StoredType(2, "<u2"),
    "F16": StoredType(2, "<f2"),
    "F32": StoredType(4, "<f4"),
    "F8_E4M3": StoredType(1, "u1"),
    "U8": StoredType(1, "u1"),
    "I8": StoredType(1, "i1"),
    "I32": StoredType(4, "<i4"),
    "U32": StoredType(4, "<i4"),
}
FLOAT_TYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}


@dataclass(frozen=True)
class StoredTensor:
    """Where a tensor is. The loader reads it from there, a few rows at a time."""

    file: str
    dtype: str
    shape: tuple[int, ...]
    offset: int  # from the start of the file
    size_bytes: int
    # What the format's converter did to a small tensor's numbers, which the loader undoes.
    transform: Literal["", "plus_one", "minus_one", "minus_exp"] = ""
    # It is the even (0) or odd (1) rows of a matrix at `offset`, which has twice its rows and its bytes.
    alternate: int | None = None
    transposed: bool = False  # that matrix is stored column by column
    # It is the upper (0) or lower (1) half of a matrix. If that is transposed, `offset` is the matrix's.
    half: int | None = None


class CheckpointFormat(ABC):
    name: str  # as --config-format, --load-format and --tokenizer-mode spell it
    config_file: str
    weights_suffix: str
    weights_companions: tuple[str, ...] = ()  # small files that are read if they are there
    tokenizer_companions: tuple[str, ...] = ()
    # What to say is missing.
    usual_weights: str
    usual_vocabulary: str

    @abstractmethod
    def weight_files(self, source: Source) -> tuple[str, ...]:
        """As the checkpoint lists them, so some may be missing. Empty if it has none in this format."""

    @abstractmethod
    def vocabulary_files(self, source: Source) -> tuple[str, ...]:
        """Empty if it has no tokenizer in this format."""

    @abstractmethod
    def read_config(self, source: Source) -> Config: ...

    @abstractmethod
    def read_tensors(self, source: Source, file: str) -> dict[str, StoredTensor]:
        """From the header of one of `weight_files`, under the names that they are stored by."""

    def translate(
        self, config: Config, tensors: dict[str, StoredTensor]
    ) -> tuple[Config, dict[str, StoredTensor]]:
        """If the tensors have this format's own names, renames them, and notes their layout in the config."""
        return config, tensors
