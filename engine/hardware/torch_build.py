"""Facts about the installed torch, read from its files rather than by importing it."""

import re
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from ..errors import Error
from ..installation import package_fix, reinstall
from ..units import MIB


@dataclass(frozen=True)
class TorchBuild:
    version: str
    for_gpu: bool
    cuda: tuple[int, int] | None = None

    @property
    def resident_bytes(self) -> int:
        """What importing it costs. A GPU build is larger even when no GPU is used."""
        return (490 if self.for_gpu else 210) * MIB

    @property
    def mapped_bytes(self) -> int:
        return (3200 if self.for_gpu else 600) * MIB


@cache
def torch_build() -> TorchBuild:
    spec = find_spec("torch")
    if not spec or not spec.origin:
        raise Error("torch is not installed.", package_fix("Run `pip install torch`.", reinstall("torch")))
    try:
        text = Path(spec.origin).with_name("version.py").read_text(errors="replace")
    except OSError as error:
        raise Error(f"torch is damaged: {error.filename} cannot be read.", reinstall("torch")) from None
    values = dict(re.findall(r"^(\w+)[^=\n]*= ['\"](.*)['\"]", text, re.MULTILINE))
    cuda = re.match(r"(\d+)\.(\d+)", values.get("cuda", ""))
    return TorchBuild(
        values.get("__version__", ""),
        "cuda" in values or "hip" in values,
        (int(cuda[1]), int(cuda[2])) if cuda else None,
    )
