"""Safetensors headers: an 8-byte length, that much JSON, then the data.

The safetensors library maps a whole file, and mapped pages count as resident memory; nor can it read
a header over HTTP. Knowing the offsets lets the loader read through one small buffer instead.
"""

import math
from dataclasses import dataclass

from ...errors import BadCheckpoint
from ..config import MAX_JSON_BYTES, parse_json, refuse_lfs_pointer
from ..sources.source import Source

FLOAT_TYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
_ITEM_BYTES = {"BF16": 2, "F16": 2, "F32": 4, "F8_E4M3": 1, "I8": 1, "I32": 4, "U32": 4}
USUAL_HEADER_BYTES = 128 << 10
_AGAIN = "Delete the file and download it again."


@dataclass(frozen=True)
class StoredTensor:
    file: str
    dtype: str
    shape: tuple[int, ...]
    offset: int  # from the start of the file
    size_bytes: int


def read_header(source: Source, file: str) -> dict[str, StoredTensor]:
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
            and (dtype not in _ITEM_BYTES or math.prod(shape) * _ITEM_BYTES[dtype] == end - begin)
        ):
            return StoredTensor(file, dtype, tuple(shape), data_start + begin, end - begin)
    raise BadCheckpoint(f"The header of {name} has a damaged entry for {key[:200]}.", _AGAIN)
