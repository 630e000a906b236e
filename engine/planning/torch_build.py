"""Facts about the installed torch, read from its files rather than by importing it."""

import re
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from ..errors import Error


@dataclass(frozen=True)
class TorchBuild:
    version: str
    for_gpu: bool


@cache
def torch_build() -> TorchBuild:
    spec = find_spec("torch")
    if not spec or not spec.origin:
        raise Error("torch is not installed.", "Run `pip install torch`.")
    text = Path(spec.origin).with_name("version.py").read_text()
    values = dict(re.findall(r"^(\w+)[^=\n]*= ['\"](.*)['\"]", text, re.MULTILINE))
    return TorchBuild(values.get("__version__", ""), "cuda" in values or "hip" in values)
