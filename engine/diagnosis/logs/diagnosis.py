"""What a log comes to."""

from dataclasses import dataclass
from typing import Literal

State = Literal["failed", "healthy", "unfinished", "unrecognised"]
Severity = Literal["error", "warning", "info"]


@dataclass(frozen=True)
class LogFinding:
    """Its text is printable and has its secrets masked, but comes from the log: it is not markup."""

    code: str
    severity: Severity
    cause: str
    fix: str = ""
    line: str = ""  # without colours and prefixes, and joined if it was wrapped
    line_number: int | None = None  # from 1


@dataclass(frozen=True)
class Diagnosis:
    state: State
    findings: tuple[LogFinding, ...]  # the verdict, then any others
    program: str | None = None
    command: str | None = None  # that plans what ran out of memory

    @property
    def code(self) -> str:
        return self.findings[0].code
