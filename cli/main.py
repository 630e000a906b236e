"""The `llm` command, and the one place where errors become exit codes."""

import io
import logging
import os
import sys
from typing import Annotated, Any

import typer

from ..engine.errors import DoesNotFit, EngineFailure, Error
from .arguments.translation import translate
from .commands.chat import chat
from .commands.doctor import doctor
from .commands.serve import serve
from .commands.store import models, point_to_ours, pull, rm
from .completion import typer_completion_fixes
from .terminal import complain, tell

app = typer.Typer(
    help="Know what fits before you load it, then run a language model within that memory.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"snugllm {version('snugllm')}")
        raise typer.Exit


@app.callback()
def _common(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


for command in (chat, serve, doctor, models, pull, rm):
    app.command()(command)


def _configure_libraries() -> None:
    """Sets libraries' variables before they are imported. The Python API leaves them to its caller."""
    # huggingface_hub would log the same failures that we report.
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    # Neither thread pool is used, and each thread takes address space.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    logging.getLogger("asyncio").setLevel(logging.ERROR)
    # By default the Xet downloader may buffer gigabytes, which no plan has room for.
    os.environ.setdefault("HF_XET_RECONSTRUCTION_DOWNLOAD_BUFFER_SIZE", "256mb")
    os.environ.setdefault("HF_XET_RECONSTRUCTION_DOWNLOAD_BUFFER_PERFILE_SIZE", "256mb")
    os.environ.setdefault("HF_XET_RECONSTRUCTION_DOWNLOAD_BUFFER_LIMIT", "256mb")
    os.environ.setdefault("HF_XET_RECONSTRUCTION_MIN_PREFETCH_BUFFER", "256mb")


def _tidy_help(command: Any, context: Any) -> None:
    """Fixes Typer's --help table. The command cannot parse its boolean flags afterwards."""
    for parameter in command.get_params(context):
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""  # or Typer shows <bool>, as if it took a value
            # A separate column for the --no- forms would truncate the longest names at 80 columns.
            parameter.opts, parameter.secondary_opts = [*parameter.opts, *parameter.secondary_opts], []


def _dispatch(words: list[str]) -> None:
    point_to_ours(words)
    group: Any = typer.main.get_command(app)
    translation = translate(words, group.commands)
    for notice in translation.notices:
        tell(notice)
    os.environ.update(translation.variables)
    if not words or {"-h", "--help"}.intersection(translation.words[:2]):
        for shown in (group, *group.commands.values()):
            _tidy_help(shown, typer.Context(shown, **group.context_settings))
    group(translation.words, obj=translation.config)


def run() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    _configure_libraries()
    try:
        if sys.stdout is None:
            raise Error("Standard output is closed.", "Send it to /dev/null instead.")
        with typer_completion_fixes(sys.argv[1:]):
            _dispatch(sys.argv[1:])
    except Error as error:
        complain(error)
        sys.exit(1 if isinstance(error, DoesNotFit | EngineFailure) else 2)
    except OSError as error:  # such as a full disk under stdout
        complain(Error(f"{error.filename or 'Input or output'} failed: {error.strerror or error}."))
        os._exit(2)  # an ordinary exit would try to flush, and fail again
