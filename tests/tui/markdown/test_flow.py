"""Markdown laid out as it arrives."""

import re
from dataclasses import fields
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from pygments.lexers import get_lexer_by_name
from rich.cells import cell_len
from rich.style import Style

from snugllm.tui.markdown import flow, spans
from snugllm.tui.markdown.flow import Flow, code_blocks
from snugllm.tui.markdown.spans import Palette

PALETTE = Palette(**{field.name: Style(color=f"color({at})") for at, field in enumerate(fields(Palette))})
BITS = [
    *(
        "word ",
        "日本語",
        "x" * 90,
        "long words " * 30,
        "**",
        "*",
        "`",
        "~~",
        "\t",
        "    ",
        "\n",
        "\n",
        "\n\n",
    ),
    *("```", "```py\n", "# ", "> ", "- ", "12. ", "[x] ", "| a | b |\n", "|---|-:|\n", "|", "---\n", "<div>"),
    *("[link](url)", "![alt](src)", "\x1b", "'''", "\\"),
]
DOCUMENTS = st.lists(st.sampled_from(BITS), max_size=30).map("".join)


def laid_out(pieces, width=40):
    layout = Flow(width, PALETTE, Style(), markdown=True)
    for piece in pieces:
        layout.feed(piece)
        rows = layout.rows + layout.tail()
    return rows


def lines(rows):
    return ["".join(span.text for span in row.spans).rstrip() for row in rows]


@settings(max_examples=150)
@given(DOCUMENTS, st.integers(7, 60), st.integers(20, 90))
def test_rows_fit_lose_no_word_and_do_not_depend_on_how_the_text_arrived(text, size, width):
    rows = laid_out([text], width)
    assert laid_out(["", *(text[at : at + size] for at in range(0, len(text), size))], width) == rows
    assert all(cell_len(line) <= width and line.isprintable() for line in lines(rows))
    shown = "".join(lines(rows))
    if not re.search("```|~~~", text):  # whose label is cut short
        assert all(shown.count(letter) == text.count(letter) for letter in "w本<u")


@pytest.mark.parametrize(
    "text",
    [
        "```py\na\n\n\tb\n```\ntext\n~~~\n```\n~~~",
        "````md\n```\ninner\n```\n````",
        "1. Run:\n   ```sh\n   ls\n     -l\n   ```\n2. ```\n   b\n   ```",
        "> ```\n> > a\n> ```",
        "```not a fence``` here\n\n```\nunclosed " + "z" * 2500,
    ],
)
def test_code_blocks_are_those_of_commonmark(text):
    theirs = [token.content.removesuffix("\n") for token in MarkdownIt().parse(text) if token.type == "fence"]
    assert code_blocks(laid_out([text])) == theirs


@pytest.mark.parametrize(
    ("language", "code"),
    [
        ("python", 'def f():\n    """One\n' + "    if two\n" * 9 + '    """\n    return 1  # if\nif x: pass'),
        ("js", "/**\n * if it's\n */\nif (a) b = `x\nif y`; // it's\nlet c = 1;"),
        ("c", "#include <a.h>\n/* if\nfor */ int a; // b\nreturn 1;"),
        ("bash", "# it's\nif a; then echo 'x\nif'; fi\nfor"),
    ],
)
def test_line_by_line_colours_are_those_of_the_whole_block(language, code):
    def by_character(pairs):
        return [(character, style) for text, style in pairs for character in text if not character.isspace()]

    ours = [span[:2] for row in laid_out([f"```{language}\n{code}\n```"])[1:-1] for span in row.spans]
    theirs = [
        (text, spans._colour(kind, PALETTE)) for kind, text in get_lexer_by_name(language).get_tokens(code)
    ]
    assert by_character(ours) == by_character(theirs)


def test_links_and_html_are_text_and_a_long_line_keeps_its_emphasis():
    rows = laid_out(['[a](http://x/é "t") ![b](y) <http://z> [c](javascript:d) <!-- e --><img src=f>'], 200)
    assert lines(rows) == ["a (http://x/é t) [image: b] (y) http://z [c](javascript:d) <!-- e --><img src=f>"]
    assert not any(span.style and (span.style.link or span.style.meta) for span in rows[0].spans)
    assert not set("*`") & set("".join(lines(laid_out(["some **bold words** and `a b` or *c d* " * 50]))))


@pytest.mark.parametrize(
    ("opening", "repeated"),
    [
        ("", "some *words* here "),
        ("", "日本語"),
        ("", "an [open `mark "),
        ("```python\n", "x = f(1)\n"),
        ('```python\n"""\n', "a long docstring\n"),
        ("", "- an item\n"),
        ("| a | b |\n|-|-|\n", "| one | two |\n"),
    ],
)
def test_a_frame_late_in_a_reply_handles_a_bounded_piece_of_it(opening, repeated, monkeypatch):
    layout, handled = Flow(80, PALETTE, Style(), markdown=True), []
    layout.feed(opening + repeated * (12_000 // len(repeated)))
    finished = layout.rows[:]

    def counting(real, *arguments):
        handled.extend(len(argument) for argument in arguments if isinstance(argument, str))
        return real(*arguments)

    for name in ("inline", "highlight"):
        monkeypatch.setattr(flow, name, partial(counting, getattr(flow, name)))
    layout.feed(repeated)
    assert len(layout.tail()) < 30 and sum(handled) < 1100
    assert layout.rows[: len(finished)] == finished and len(finished) > 100
