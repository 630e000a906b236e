"""Values that Typer converts."""

import pytest
import typer

from snugllm.cli import main


def parsed(name, *words):
    return typer.main.get_command(main.app).commands[name].make_context("llm", list(words)).params


@pytest.mark.parametrize(
    ("name", "flag", "value", "words"),
    [
        ("doctor", "--threads", "two", "integer"),
        ("doctor", "--tensor-parallel-size", "2.5", "integer"),
        ("doctor", "--gpu-memory-utilization", "90%", "number|float"),
        ("chat", "--temperature", "", "number|float"),
        ("serve", "--port", "http", "integer"),
    ],
)
def test_a_bad_value_is_refused_with_its_flag_and_what_is_wanted(name, flag, value, words):
    with pytest.raises(typer.BadParameter, match=words) as refusal:
        parsed(name, f"{flag}={value}")
    assert flag in refusal.value.format_message()


def test_numbers_are_converted_and_text_is_kept():
    values = parsed("chat", "--threads=007", "--temperature=1e0", "--system=007")
    assert (values["threads"], values["temperature"], values["system"]) == (7, 1.0, "007")
