"""Text comes back as it was written, whatever its language and length."""

import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from snugllm.engine.decoding import UNICODE, decode_text

WESTERN = [
    "café",
    "é",
    "€5",
    "”",
    "±±±±",
    "Größe prüfen",
    "¿Qué pasó?",
    "\x1b[31mà\x1b[0m",
    "# coding: cp1252\né",
]
OTHERS = [
    "",
    "hi",
    "你好",
    "メモリ不足",
    "메모리",
    "Нет памяти",
    "نفدت الذاكرة",
    "\u202bשלום",
    "स्मृति",
    "👍",
    "█▏ 10%|",
]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_unicode_is_read_exactly(encoding):
    for text in (*WESTERN, *OTHERS):
        for sample in (text, f"{text}\r\n" * 999):
            assert decode_text(sample.encode(encoding), (*UNICODE, "cp1252")).text == sample


@given(st.text().filter(lambda text: not text.startswith("\ufeff")))
def test_utf_8_is_never_taken_for_anything_else(text):
    assert decode_text(text.encode(), (*UNICODE, "cp1252")) == (text, "utf_8")


@pytest.mark.parametrize("text", WESTERN)
def test_windows_1252_is_read_only_where_it_is_allowed(text):
    for sample in (text, "plain words " * 999 + text):
        assert decode_text(sample.encode("cp1252"), (*UNICODE, "cp1252")) == (sample, "cp1252")
        with pytest.raises(UnicodeError):
            decode_text(sample.encode("cp1252"))


def test_damaged_utf_8_that_cannot_be_windows_1252_stays_utf_8():
    cut = decode_text("“显存不足”".encode()[:-1] * 2 + "不".encode(), (*UNICODE, "cp1252"), "replace")
    assert cut == ("“显存不足\ufffd" * 2 + "不", "utf_8")


def test_the_core_imports_without_the_libraries_for_text_and_json():
    script = (
        "import sys; sys.modules.update(charset_normalizer=None, pydantic=None); from snugllm import Engine"
    )
    subprocess.run([sys.executable, "-P", "-c", script], check=True)
