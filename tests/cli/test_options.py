"""Values that Typer converts."""

import pytest
import typer

from snugllm.cli import main
from snugllm.cli.arguments.translation import translate
from snugllm.engine.errors import BadSetting


def parsed(name, *words):
    return typer.main.get_command(main.app).commands[name].make_context("llm", list(words)).params


@pytest.mark.parametrize(
    ("name", "flag", "value", "words"),
    [
        ("doctor", "--threads", "two", "Give a whole number."),
        ("doctor", "--tensor-parallel-size", "2.5", "Give a whole number."),
        ("doctor", "--gpu-memory-utilization", "90%", "Give a share above 0 and at most 1, such as 0.9."),
        ("chat", "--temperature", "3", "Give a number from 0 to 2."),
        ("chat", "--max-tokens", "0", "Give a whole number from 1."),
        ("serve", "--port", "http", "Give a whole number."),
    ],
)
def test_a_bad_value_is_refused_with_its_flag_and_what_is_wanted(name, flag, value, words):
    with pytest.raises(BadSetting) as refusal:
        translate([name, flag, value], typer.main.get_command(main.app).commands)
    assert (refusal.value.message, refusal.value.fix) == (f"{flag} is '{value}'.", words)


def test_numbers_are_converted_and_text_is_kept():
    values = parsed("chat", "--threads=007", "--temperature=1e0", "--system=007")
    assert (values["threads"], values["temperature"], values["system"]) == (7, 1.0, "007")
