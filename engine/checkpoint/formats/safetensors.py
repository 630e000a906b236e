"""Safetensors headers: an 8-byte length, that much JSON, then the data.

The safetensors library maps a whole file, and mapped pages count as resident memory; nor can it read
a header over HTTP. Knowing the offsets lets the loader read through one small buffer instead.
"""

import math
from abc import abstractmethod
from pathlib import PurePosixPath

from ...errors import BadCheckpoint
from ..config import MAX_JSON_BYTES, parse_json, refuse_lfs_pointer
from ..sources.source import Source, read_config
from .interface import STORED_TYPES, CheckpointFormat, StoredTensor

USUAL_HEADER_BYTES = 128 << 10
_AGAIN = "Delete the file and download it again."


class SafetensorsFormat(CheckpointFormat):
    """Weights in one file, or in shards that an index lists."""

    weights_suffix = ".safetensors"

    def __init__(self, single_file: str) -> None:
        self.single_file, self.index_file = single_file, f"{single_file}.index.json"
        self.weights_companions = (self.index_file,)
        self.usual_weights = f"{single_file} or {self.index_file}"

    def weight_files(self, source: Source) -> tuple[str, ...]:
        if self.single_file in source.files:
            return (self.single_file,)
        if self.index_file not in source.files:
            return self.unlisted_files(source)
        index = read_config(source, self.index_file)
        names = index.section("weight_map").values.values()
        if not names or not all(isinstance(name, str) and PurePosixPath(name).name == name for name in names):
            raise index.complaint("weight_map", "a map from tensors to files in the same folder")
        return tuple(sorted(set(names)))

    @abstractmethod
    def unlisted_files(self, source: Source) -> tuple[str, ...]:
        """The weights, where there is neither the single file nor an index."""

    def read_tensors(self, source: Source, file: str) -> dict[str, StoredTensor]:
        return _read_header(source, file)


def _read_header(source: Source, file: str) -> dict[str, StoredTensor]:
    name = source.describe(file)
    start, file_bytes = source.read(file, USUAL_HEADER_BYTES)
    refuse_lfs_pointer(name, start)
    data_start = 8 + int.from_bytes(start[:8], "little")
    if len(start) > 8 and start[8:9] != b"{":
        raise BadCheckpoint(f"{name} is not a safetensors file: it has no valid header.", _AGAIN)
    if len(start) > 8 and data_start > MAX_JSON_BYTES:
        claim = f"its header claims {data_start - 8:,} bytes, and the limit is {MAX_JSON_BYTES >> 20} MiB"
        raise BadCheckpoint(f"{name} is not a safetensors file that can be read: {claim}.", _AGAIN)
    if data_start > len(start):
        start, _ = source.read(file, min(data_start, MAX_JSON_BYTES))
    if data_start > len(start):
        raise BadCheckpoint(f"{name} is truncated: it ends inside its header.", _AGAIN)

    entries = parse_json(f"The header of {name}", start[8:data_start])
    entries.pop("__metadata__", None)
    tensors = {key: _tensor(name, file, key, entry, data_start) for key, entry in entries.items()}
    end = max((tensor.offset + tensor.size_bytes for tensor in tensors.values()), default=data_start)
    if file_bytes is not None and file_bytes < end:
        raise BadCheckpoint(f"{name} is truncated: it has {file_bytes:,} of its {end:,} bytes.", _AGAIN)
    return tensors


def _tensor(name: str, file: str, key: str, entry: object, data_start: int) -> StoredTensor:
    match entry:
        case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [int(begin), int(end)]} if (
            0 <= begin <= end
            and len(shape) <= 8
            and all(type(side) is int and side >= 0 for side in shape)
            and (
                dtype not in STORED_TYPES or math.prod(shape) * STORED_TYPES[dtype].item_bytes == end - begin
            )
        ):
            return StoredTensor(file, dtype, tuple(shape), data_start + begin, end - begin)
    raise BadCheckpoint(f"The header of {name} has a damaged entry for {key[:200]}.", _AGAIN)
