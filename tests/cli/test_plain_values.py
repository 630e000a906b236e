"""Typer alone is the oracle for the values that are read without it."""

import pytest
import typer

from snugllm.cli import main

NUMBERS = (
    "0",
    "1",
    "2",
    "007",
    "0.5",
    "2.0",
    "2.5",
    "1025",
    "-1",
    "1e0",
    "1_0",
    " 1",
    "nan",
    "x",
    "",
    "9" * 30,
)
FLAGS = {
    "doctor": ("--threads", "--gpu-memory-utilization", "--tensor-parallel-size", "--gpu"),
    "chat": ("--temperature", "--max-tokens", "--system"),
    "serve": ("--port", "--keep-alive", "--api-key"),
}


def parsed(command, words):
    try:
        values = command.make_context("llm", list(words)).params
    except typer.BadParameter as error:
        return error.format_message()
    return {name: repr(value) for name, value in values.items()}


@pytest.mark.parametrize("name", FLAGS)
def test_values_are_read_as_typer_reads_them(name):
    ours, typers = main._group().commands[name], typer.main.get_command(main.app).commands[name]
    lines = [[f"{flag}={value}"] for flag in FLAGS[name] for value in NUMBERS]
    for words in ([], ["my model", "--enforce-eager"], *lines):
        assert parsed(ours, words) == parsed(typers, words)
