"""`llm pull`: plan as a start would, and download without loading."""

import shlex

from ...engine.checkpoint.sources.source import Folder
from ...engine.events import Notice
from ...engine.models.download import downloaded, fetch_weights, tower_download_bytes, with_hubs_mmproj
from ...engine.models.model import open_model
from ...engine.planning.advice.remedies import find_remedies
from ...engine.planning.advice.verdict import refusal
from ...engine.planning.problem import Purpose
from ...engine.planning.quantisations import pose_best
from ...engine.planning.solver import solve
from ...engine.settings import Settings, as_typed
from ...engine.units import format_size
from ..terminal import ProgressLine, console, note, styled, tell


def pull_model(settings: Settings) -> None:
    model = open_model(settings)
    purpose: Purpose = "chat" if model.task == "generate" else "serve"
    problem = pose_best(model, settings, purpose)
    model, checkpoint, plan = problem.model, problem.model.checkpoint, solve(problem)
    for notice in problem.notices:
        tell(notice)
    model.check_runnable()
    model = with_hubs_mmproj(model, settings)
    size_bytes = sum(each.checkpoint.download_bytes() for each in (model, model.draft) if each)
    size_bytes += tower_download_bytes(model)
    if not (fits := problem.fits(plan)):
        shortfall = refusal(problem, plan, find_remedies(problem))
        tell(
            Notice(
                shortfall.code,
                "warning",
                f"It will not fit here as asked. {shortfall.message}",
                shortfall.fix,
            )
        )
    if size_bytes:
        note((checkpoint.name, "bold"), f": {format_size(size_bytes)} to download")
    with ProgressLine() as progress:
        downloaded(model, progress)
        fetch_weights(model, progress)  # which checks the files
    state = "is already here" if isinstance(checkpoint.source, Folder) and not size_bytes else "is downloaded"
    console().print(styled((checkpoint.name, "bold"), f" {state}."), soft_wrap=True)
    if fits:
        options = (word for name in [*vars(settings)][1:] for word in as_typed(settings, name))
        command = shlex.join(["llm", purpose, checkpoint.name, *options])
        console(stderr=True).print(styled("To run it: ", (command, "bold cyan")), soft_wrap=True)
