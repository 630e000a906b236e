"""The file's format, as `launcher.h` reads it: the launcher, compressed entries, and a trailer."""

import hashlib
import os
import shutil
import stat
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import IO

_ENTRY = struct.Struct("=IIQ")  # mode, the name's length, the content's length
_TRAILER = struct.Struct("=48sQQ8s")  # folder's name, first entry's offset, unpacked bytes, mark
_BLOCK_BYTES = 4096
END = _ENTRY.pack(0, 0, 0)


def write_entries(folder: Path, out: IO[bytes]) -> int:
    """Returns the disk space that they take when unpacked. A folder comes before what is in it."""
    blocks = 0
    for path in sorted(folder.rglob("*")):
        status, name = path.lstat(), os.fsencode(path.relative_to(folder))
        size_bytes = 0 if stat.S_ISDIR(status.st_mode) else status.st_size
        mode = stat.S_IFMT(status.st_mode) | (0o755 if status.st_mode & 0o100 else 0o644)
        out.write(_ENTRY.pack(mode, len(name), size_bytes) + name)
        if path.is_symlink():
            out.write(os.fsencode(os.readlink(path)))
        elif size_bytes:
            with path.open("rb") as file:
                shutil.copyfileobj(file, out, 1 << 20)
        blocks += size_bytes // _BLOCK_BYTES + 1
    return blocks * _BLOCK_BYTES


def assemble(target: Path, launcher: Path, parts: Sequence[Path], flavour: str, unpacked_bytes: int) -> None:
    """The last part ends with `END`. The folder is named by the parts, so no two builds are confused."""
    partial, digest = target.with_name(f".{target.name}.partial"), hashlib.sha256()
    with partial.open("wb") as out:
        offset = out.write(launcher.read_bytes())
        for part in parts:
            with part.open("rb") as file:
                while chunk := file.read(1 << 20):
                    digest.update(chunk)
                    out.write(chunk)
        name = f"llm-{flavour}-{digest.hexdigest()[:16]}"
        out.write(_TRAILER.pack(name.encode(), offset, unpacked_bytes, b"snugllm1"))
    partial.chmod(0o755)
    partial.replace(target)
