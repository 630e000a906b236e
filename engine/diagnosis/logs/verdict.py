"""Turns what a log's last attempts showed into the diagnosis that the user is given."""

import shlex
from dataclasses import dataclass
from typing import Literal

from ...units import GIB
from .attempt import Attempt, Sighting
from .pattern import FailurePattern, with_derived, worded
from .phrases import Values
from .quoting import masked, quoted

State = Literal["failed", "healthy", "unfinished", "unrecognised"]
Severity = Literal["error", "warning", "info"]

_MOST_FINDINGS = 6
_LAST_LINES = 20
_STAGES = {
    "connecting": "connecting its workers",
    "loading": "loading the weights",
    "profiling": "measuring its memory",
    "capturing": "capturing CUDA graphs",
}

UNKNOWN = FailurePattern(
    "unknown_error",
    (),
    "An error that matches no known failure pattern.",
    "Search [{program}'s|the program's] issues for this line. The lines above it show where it arose.",
)
CAUSE_NOT_SHOWN = FailurePattern(
    "cause_not_shown",
    (),
    "It failed, but this line only reports that. The cause is not in this log.",
    "Give the whole log, from the start and with stderr[{ollama:if}: the server's, from `journalctl "
    "-u ollama`].",
)
_HANG = FailurePattern(
    "nccl_hang",
    (),
    "The log ends as NCCL starts. If it stays there, the GPUs cannot reach each other, most often because "
    "of IOMMU or ACS.",
    "Set NCCL_P2P_DISABLE=1, which is slower, or turn off ACS and IOMMU in the firmware.",
)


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
    command: str | None = None  # the `llm doctor` command that plans the model which ran out of memory

    @property
    def code(self) -> str:
        return self.findings[0].code


def judge(last: Attempt, earlier: Attempt | None, program: str | None, lines: int) -> Diagnosis:
    def finding(attempt: Attempt, sighting: Sighting, severity: Severity, lead: str = "") -> LogFinding:
        pattern, line = sighting.pattern, sighting.line
        values = with_derived(attempt.facts | sighting.values, program)
        cause, fix = lead + worded(pattern.cause, values), worded(pattern.fix, values)
        shown = quoted(line.text, sighting.opening)
        return LogFinding(pattern.code, severity, cause, fix, shown, line.number)

    def told(state: State, *findings: LogFinding, command: str | None = None) -> Diagnosis:
        distinct = {x.line if x.code == UNKNOWN.code else x.code: x for x in reversed(findings)}.values()
        kept = tuple(x for x in findings if x in distinct)
        return Diagnosis(state, kept[:_MOST_FINDINGS], program, command)

    def failed(attempt: Attempt, causes: list[Sighting], *more: LogFinding) -> Diagnosis:
        root = causes[0]
        lead = "It started, and failed later. " if attempt.ready and not root.pattern.signs else ""
        first = finding(attempt, root, "error", lead)
        others = (finding(attempt, cause, "error") for cause in causes[1:])
        values = with_derived(attempt.facts | root.values, program)
        command = _command(values, program) if root.pattern.plannable else None
        return told("failed", first, *others, *more, command=command)

    earlier_causes = earlier.causes() if earlier else []
    past = [finding(earlier, x, "info", "In an earlier attempt: ") for x in earlier_causes[:1] if earlier]
    warnings = (x for x in last.hints.values() if x.pattern.warns and x.pattern.code != "no_gpu")
    warned = [finding(last, x, "warning") for x in warnings]
    if causes := last.causes():
        return failed(last, causes, *warned, *past)
    if ready := last.ready or last.loaded:
        words = "It started." if last.ready else "The model loaded, and no error follows."
        survived = (finding(last, x, "info", "It carried on after this: ") for x in last.survived.values())
        healthy = LogFinding("healthy", "info", words, "", quoted(ready.text), ready.number)
        return told("healthy", healthy, *warned, *survived, *past)
    line = last.stage_line
    if line and last.stage == "connecting" and lines - line.number < _LAST_LINES:
        return failed(last, [Sighting(_HANG, line)], *past)
    if earlier and earlier_causes:
        restarted = LogFinding("restarted", "info", "The log ends during another attempt.")
        return failed(earlier, earlier_causes, restarted)
    if program or line:
        doing = f", while {_STAGES[last.stage]}" if last.stage in _STAGES else ""
        ending = "was interrupted" if last.interrupted else "ends"
        cause = f"The log {ending} with no error and no sign of a finished start{doing}."
        fix = "If it is still running, wait. If it has gone, `dmesg` shows whether the kernel killed it."
        shown = (quoted(line.text), line.number) if line else ("", None)
        return told("unfinished", LogFinding("unfinished", "warning", cause, fix, *shown))
    cause = "No start-up and no error were recognised in the log." if lines else "The log is empty."
    fix = "Give the output of vLLM, Ray Serve, SGLang, transformers, Ollama or llama.cpp, with stderr (2>&1)."
    return told("unrecognised", LogFinding("unrecognised" if lines else "empty_log", "warning", cause, fix))


def _command(values: Values, program: str | None) -> str | None:
    model = values.get("model")
    if not isinstance(model, str) or model.startswith("-") or masked(model) != model:
        return None
    n = {name: value for name, value in values.items() if isinstance(value, float) and value > 0}
    words = ["llm", "doctor", model]
    if "total" in n:
        words += ["--gpu-memory", f"{n['total'] / GIB:.2f}GiB"]
    if "context" in n:
        words += ["--max-model-len", f"{n['context']:.0f}"]
    if program in ("vLLM", "Ray Serve"):
        words += ["--engine", "vllm"]
        if n.get("gpus", 1) > 1:
            words += ["--tensor-parallel-size", f"{n['gpus']:.0f}"]
    return shlex.join(words)
