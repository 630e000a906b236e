"""Recognises exceptions and crashes by their shape alone, for when no failure pattern matches."""

import re
from collections.abc import Iterator
from dataclasses import replace

from .pages import Line, Page

_CRASHES = (
    r"panic: ",
    r"Fatal Python error: ",
    r"terminate called after ",
    r"what\(\): ",
    r"CUDA error: ",
    r"[\w./-]{1,60}+(?: [a-z]{1,20}+)?+: error: ",
    r"\S{1,200}+ (?:line \d{1,6}: )?+\S{1,200}+ command not found",
    r"(?:\S{1,200}+ line \d{1,6}: {1,8}\d{1,8} )?"
    r"(?:Segmentation fault|Illegal instruction|Bus error|Aborted +\(core dumped\)|Killed(?:  |\n|$))",
    # ggml aborts with its source file and line, and then any message.
    r"(?:[A-Z]:)?+(?=[^\s:]{1,200}+:\d{1,6}+: (?!warning|note))"
    r"[^\s:]{0,200}?(?:ggml|llama)[\w-]{0,40}+(?:[/\\][\w-]{1,40}+)?+\.(?:cpp|cuh?|c|m):",
    r'msg="[^"\n]{1,80}+" error="',
)
# The name of an exception class, such as `KeyError` or `zmq.error.Again`.
_NAME = r"(?:[a-z_]\w{0,60}+\.){1,8}+[A-Z]\w{2,80}+|_?[A-Z][a-z\d]{0,20}+[A-Z]\w{1,80}+|Error|Exception"
_ERROR = re.compile(rf"\n(?=.{{5}}) {{0,8}}+(?:{'|'.join(_CRASHES)}|(?P<name>{_NAME})(?=[:(\r\n]|$))")
_PLAINLY = ("Error", "Exception", "Interrupt")
_UNFINISHED = re.compile(r"(?::|validation errors? for \S+)$")


def errors(page: Page, most: int) -> Iterator[Line]:
    """The first `most` and the last `most` errors on the page."""
    likely = [found for found in _ERROR.finditer(page.text) if _may_be_error(found)]
    for found in likely if len(likely) <= 2 * most else likely[:most] + likely[-most:]:
        row, name = page.row_at_text(found.start()), found["name"]
        if row not in page.own:
            continue
        line = page.line(row)
        if page.is_source(line) or line.rows.start != row:
            continue
        if not name or name.endswith(_PLAINLY) or page.follows_frame(row):
            yield _completed(page, line)


def _may_be_error(found: re.Match[str]) -> bool:
    name, text, start = found["name"], found.string, found.start()
    if not name or name.endswith(_PLAINLY):
        return True
    after_frame = '  File "' in text[max(0, start - 600) : start]
    return after_frame and text[start + 1] != " " and not name.endswith("Warning") and not name.isupper()


def _completed(page: Page, line: Line) -> Line:
    """Adds the next rows to an unfinished line: pydantic, among others, puts its message there.

    An assertion with no message gets its statement, which is all that there is to search for.
    """
    if line.text == "AssertionError":
        above = (x.strip() for x in page.bodies[max(0, line.rows.start - 2) : line.rows.start])
        return replace(line, text=": ".join([line.text, *(x for x in above if x.startswith("assert "))]))
    if not _UNFINISHED.search(line.text):
        return line
    following = page.bodies[line.rows.stop : line.rows.stop + 2]
    return replace(line, text=" ".join([line.text, *following]))
