"""Runs of styled text: from inline Markdown or a line of code, and into rows of a given width."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.token import Token as MarkdownToken
from pygments.lexers import get_lexer_by_name
from pygments.token import Token
from pygments.util import ClassNotFound
from rich.cells import cell_len, chop_cells
from rich.segment import Segment
from rich.style import Style

from ..text import printable

Spans = tuple[Segment, ...]

_MARKS = {"strong": Style(bold=True), "em": Style(italic=True), "s": Style(strike=True)}
# The first entry that contains a Pygments token gives its colour.
_TOKEN_COLOURS = {
    "keyword": (Token.Keyword, Token.Operator.Word, Token.Name.Tag, Token.Comment.Preproc),
    "string": (Token.String, Token.Generic.Inserted),
    "number": (Token.Number, Token.Name.Decorator, Token.Name.Attribute),
    "name": (Token.Name.Function, Token.Name.Class, Token.Name.Builtin),
    "muted": (Token.Comment,),
    "error": (Token.Generic.Deleted,),
}
_MOST_OPEN_LINES = 6
_PLAIN = Style()


@dataclass(frozen=True, eq=False)
class Palette:
    """Each field is the style of the stylesheet's class `transcript--NAME`."""

    text: Style = _PLAIN
    muted: Style = _PLAIN
    user: Style = _PLAIN
    model: Style = _PLAIN
    heading: Style = _PLAIN
    link: Style = _PLAIN
    literal: Style = _PLAIN
    code: Style = _PLAIN
    keyword: Style = _PLAIN
    string: Style = _PLAIN
    number: Style = _PLAIN
    name: Style = _PLAIN
    warning: Style = _PLAIN
    error: Style = _PLAIN


def width_of(spans: Sequence[Segment]) -> int:
    return sum(span.cell_length for span in spans)


def wrap(spans: Spans, width: int) -> list[Spans]:
    """Wraps between words where it can. A row keeps its trailing spaces, which may exceed the width."""
    plain = "".join(span.text for span in spans)
    if cell_len(plain) <= width:
        return [spans]
    ends, used = [], 0
    for word in re.finditer(r"[^ ]+ *| +", plain):
        start, text = word.start(), word[0]
        if (cells := cell_len(text.rstrip(" "))) > width:
            for piece in chop_cells(text.rstrip(" "), width):
                ends += [start] * bool(used)
                start, used = start + len(piece), cell_len(piece)
            used += word.end() - start
            continue
        if used and used + cells > width:
            ends.append(start)
            used = 0
        used += cell_len(text)
    return [between(spans, start, end) for start, end in zip([0, *ends], [*ends, len(plain)], strict=True)]


def between(spans: Sequence[Segment], start: int, end: int) -> Spans:
    """Slices spans by character index."""
    found, at = [], 0
    for text, style, _ in spans:
        if at < end and (part := text[max(0, start - at) : end - at]):
            found.append(Segment(part, style))
        at += len(text)
    return tuple(found)


@cache
def _parser() -> MarkdownIt:
    """HTML stays text, and so does a link's address, as it was written."""
    parser = MarkdownIt("commonmark", {"html": False}).enable("strikethrough")
    parser.normalizeLink = parser.normalizeLinkText = str  # type: ignore[assignment,method-assign]
    return parser


@lru_cache(256)
def inline(text: str, style: Style, palette: Palette) -> Spans:
    if not re.search(r"[*_`~\[<&\\]", text):
        return (Segment(text, style),)
    spans = _inline_spans(_parser().parseInline(text)[0].children or [], style, palette)
    # An entity may stand for any character.
    return tuple(Segment(re.sub(r"[\n\t]", " ", printable(text)), style) for text, style, _ in spans if text)


def _inline_spans(tokens: list[MarkdownToken], style: Style, palette: Palette) -> Iterator[Segment]:
    """A link becomes plain text followed by its URL. Nothing is clickable, and nothing is fetched."""
    opened: list[tuple[MarkdownToken, Style]] = []
    for token in tokens:
        if token.nesting > 0:
            opened.append((token, style))
            style += _MARKS.get(token.tag, palette.link)
        elif token.nesting < 0:
            opener, style = opened.pop()
            if opener.tag == "a" and opener.info != "auto":
                yield _address(opener, style + palette.muted)
        elif token.type == "image":
            yield Segment(f"[image: {token.content}]", style + palette.link)
            yield _address(token, style + palette.muted)
        else:
            yield Segment(token.content, style + palette.literal if token.type == "code_inline" else style)


def _address(token: MarkdownToken, style: Style) -> Segment:
    return Segment(f" ({' '.join(str(value) for value in token.attrs.values() if value)})", style)


@lru_cache(64)
def _lexer(language: str) -> Any:
    try:
        return get_lexer_by_name(language.lower(), startinline=True) if language else None
    except ClassNotFound:
        return None


@cache
def _colour(kind: Any, palette: Palette) -> Style:
    names = (name for name, parents in _TOKEN_COLOURS.items() for parent in parents if kind in parent)
    return palette.code + getattr(palette, next(names, "code"))  # type: ignore[no-any-return]


def highlight(line: str, language: str, before: str, palette: Palette) -> tuple[Spans, str]:
    """One line, and what the next needs as its `before`: the lines that opened a string or a comment.

    Pygments cannot resume, and lexing a whole block for each new line would cost more as it grew.
    """
    if (lexer := _lexer(language)) is None:
        return (Segment(line, palette.code),), ""
    start, end = len(before), len(before) + len(line)
    spans, kinds, open_kind = [], set(), Token.Text
    # Some lexers see a comment or a string only once it is closed.
    for at, kind, text in lexer.get_tokens_unprocessed(f"{before}{line}\n*/ --> '\n"):
        if part := text[max(0, start - at) : max(0, end - at)]:
            spans.append(Segment(part, _colour(kind, palette)))
            kinds.add(kind)
        if at + len(text) > end:
            # A line comment may take in its line's end, but goes no further.
            spans_lines = kind in Token.String or (kind in Token.Comment and at + len(text) > end + 1)
            open_kind = kind if spans_lines or kind in Token.Comment.Multiline else open_kind
            break
    if "".join(span.text for span in spans) != line:  # a few lexers report wrong offsets
        return (Segment(line, palette.code),), ""
    if open_kind is Token.Text or before.count("\n") > _MOST_OPEN_LINES:
        before = ""
    elif not before or (kinds - {open_kind} and re.search(r"['\"`]|\*/", line)):
        before += f"{line}\n"
    return tuple(Segment.simplify(spans)), before
