"""The result of one check of the machine."""

from dataclasses import dataclass
from typing import Literal, Self

from ...events import Notice


@dataclass(frozen=True)
class Check:
    code: str
    topic: str  # a word or two, such as "Driver"
    state: Literal["ok", "info", "warning", "error"]
    message: str
    fix: str = ""

    @classmethod
    def of(cls, topic: str, notice: Notice) -> Self:
        return cls(notice.code, topic, notice.severity, notice.message, notice.fix)
