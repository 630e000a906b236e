"""What a look at the machine comes to."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Check:
    code: str
    topic: str  # a word or two, such as "Driver"
    state: Literal["ok", "info", "warning", "error"]
    message: str
    fix: str = ""
