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
from .completion import mending_typer
from .help import tidy_help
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


for command in (chat, serve, doctor):
    app.command()(command)


def _configure_libraries() -> None:
    """Before they are imported. The process is ours here, as it is not in the Python API."""
    # The hub's client would log the failures that we go on to explain.
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    # Neither pool would have any work, and each thread takes address space.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    logging.getLogger("asyncio").setLevel(logging.ERROR)
    # By default the Xet downloader may buffer gigabytes, which no plan has room for.
    for name in (
        "DOWNLOAD_BUFFER_SIZE",
        "DOWNLOAD_BUFFER_PERFILE_SIZE",
        "DOWNLOAD_BUFFER_LIMIT",
        "MIN_PREFETCH_BUFFER",
    ):
        os.environ.setdefault(f"HF_XET_RECONSTRUCTION_{name}", "256mb")


def _dispatch(words: list[str]) -> None:
    group: Any = typer.main.get_command(app)
    translation = translate(words, group.commands)
    for notice in translation.notices:
        tell(notice)
    os.environ.update(translation.variables)
    if not words or {"-h", "--help"}.intersection(translation.words[:2]):
        for shown in (group, *group.commands.values()):
            tidy_help(shown, typer.Context(shown, **group.context_settings))
    group(translation.words)


def run() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    _configure_libraries()
    try:
        if sys.stdout is None:
            raise Error("Standard output is closed.", "Send it to /dev/null instead.")
        with mending_typer(sys.argv[1:]):
            _dispatch(sys.argv[1:])
    except Error as error:
        complain(error)
        sys.exit(1 if isinstance(error, DoesNotFit | EngineFailure) else 2)
    except OSError as error:  # such as a full disk under stdout
        complain(Error(f"{error.filename or 'Input or output'} failed: {error.strerror or error}."))
        os._exit(2)  # an ordinary exit would try to flush, and fail again
