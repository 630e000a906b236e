"""`llm doctor --log FILE`: explains the start-up log of vLLM or another engine."""

import os
import sys
from dataclasses import asdict

from ...engine.diagnosis import logs
from ...engine.diagnosis.examination import Finding
from ...engine.errors import BadSetting
from ..terminal import LABELS
from .report import Report, picked, report
from .screen import Screen, grid

# state: (mark, verdict)
_VERDICTS = {
    "failed": ("error", "{} failed"),
    "healthy": ("ok", "{} started, and its log is healthy"),
    "unfinished": ("warning", "{} had not finished starting"),
    "unrecognised": ("warning", "Nothing in this log is recognised"),
}


def look_at_log(name: str, screen: Screen | None) -> Report:
    found = _read(name)
    if screen:
        _show(found, screen)
    result = report(None, [], log={"state": found.state, "program": found.program, "command": found.command})
    for each in found.findings:
        finding = Finding(each.code, each.severity, each.cause, each.fix)
        result["findings"].append(asdict(finding) | picked(each, "line line_number"))
    return result


def _read(name: str) -> logs.Diagnosis:
    if name == "-":
        if sys.stdin is None or sys.stdin.isatty():
            fix = "Use `COMMAND 2>&1 | llm doctor --log -`."
            raise BadSetting("--log - reads a pipe, and there is none.", fix)
        return logs.read_log(sys.stdin.buffer)
    try:
        with open(os.path.expanduser(name), "rb") as stream:
            return logs.read_log(stream)
    except OSError as error:
        fix = "Give the file that holds the log, or - to read it from a pipe."
        raise BadSetting(f"The log {name!r} cannot be read: {error.strerror}.", fix) from None


def _show(found: logs.Diagnosis, screen: Screen) -> None:
    state, verdict = _VERDICTS[found.state]
    screen.say(screen.mark(state), " ", (verdict.format(found.program or "The program"), "bold"))
    for each in found.findings:
        label, style = LABELS[each.severity]
        root = each is found.findings[0] and found.state == "failed"
        rows = [[("Cause" if root else label.rstrip(": "), style), (each.cause, "")]]
        if each.line:
            rows.append([(f"Line {each.line_number}", "dim"), (each.line, "dim")])
        if each.fix:
            rows.append([("Fix", "bold green"), (each.fix, "")])
        screen.say()
        screen.draw(grid("lw", rows))
    if found.command:
        screen.command("To find settings that fit:", found.command)
