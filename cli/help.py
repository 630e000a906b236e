"""Mends the tables that Typer draws for --help."""

from typing import Any


def tidy_help(command: Any, context: Any) -> None:
    """For a command that will only show its help: afterwards it would misread its switches."""
    for parameter in command.get_params(context):
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""  # or Typer shows <bool>, as if it took a value
            # In a column of their own, negative forms get the longest names cut short in 80 columns.
            parameter.opts, parameter.secondary_opts = [*parameter.opts, *parameter.secondary_opts], []
