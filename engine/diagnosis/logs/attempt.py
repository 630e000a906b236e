"""What a log shows of one attempt to start, and which of its failures is the root cause."""

from dataclasses import dataclass, field

from .pages import Line
from .pattern import FailurePattern
from .phrases import Values

_MOST_ERRORS = 8
_SAME_MESSAGE_LINES = 12


@dataclass
class Sighting:
    pattern: FailurePattern
    line: Line
    opening: str = ""  # the squeezed words that matched
    values: Values = field(default_factory=dict)
    chained: bool = False  # another exception was raised in handling it


@dataclass
class Attempt:
    """However long the log, this keeps one sighting for each failure pattern and a few unknown errors."""

    facts: Values = field(default_factory=dict)
    stage: str = ""
    stage_line: Line | None = None
    ready: Line | None = None
    loaded: Line | None = None
    faults: dict[str, Sighting] = field(default_factory=dict)
    hints: dict[str, Sighting] = field(default_factory=dict)  # patterns that were seen only in warnings
    unknown: dict[str, Sighting] = field(default_factory=dict)
    wrapper: Sighting | None = None
    raising: Sighting | None = None  # what a traceback has shown, until its exception comes
    survived: dict[str, Sighting] = field(default_factory=dict)
    not_inspected: bool = False
    interrupted: bool = False

    @property
    def failures(self) -> list[Sighting]:
        return [*self.faults.values(), *self.unknown.values(), *filter(None, [self.wrapper])]

    def add_unknown(self, sighting: Sighting) -> None:
        if len(self.unknown) < _MOST_ERRORS:
            self.unknown.setdefault(sighting.line.text[:80], sighting)

    def survive(self, *, everything: bool) -> None:
        """Notes that the program carried on after its unknown errors, or with `everything` after any."""
        if self.failures and (everything or not (self.faults or self.wrapper)) and (causes := self.causes()):
            self.survived[causes[0].pattern.code] = causes[0]
            self.faults, self.unknown, self.wrapper = {}, {}, None

    def causes(self) -> list[Sighting]:
        """The root cause first. Empty if nothing failed."""
        known = dict(self.faults)
        if self.not_inspected:
            known.pop("unknown_architecture", None)
        for code, hint in self.hints.items():
            unexplained = not (known or self.unknown or self.ready or self.loaded)
            if known.keys() & hint.pattern.explains or (hint.pattern.warns and unexplained):
                known.setdefault(code, hint)
        symptoms = {code for sighting in known.values() for code in sighting.pattern.explains}
        roots = [x for x in known.values() if x.pattern.code not in symptoms]
        if first_unknown := min((x.line.number for x in self.unknown.values()), default=0):
            roots = [x for x in roots if not (x.pattern.vague and first_unknown < x.line.number)]
        roots.sort(key=lambda x: x.line.number)
        if not roots:
            cut_off = None if self.ready else self.raising
            return [*self.unknown.values()] or [*filter(None, [cut_off or self.wrapper])]
        # An unknown error that comes with a known one, or after it, is almost always its echo.
        first = min(sighting.line.number for sighting in known.values()) - _SAME_MESSAGE_LINES
        return [*roots, *(x for x in self.unknown.values() if not x.chained and x.line.number < first)]
