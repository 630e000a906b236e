"""The models on this machine, and a one-line summary of how a model would fit here."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..checkpoint.formats.selection import FORMATS
from ..checkpoint.sources.hub_cache import cached_ids, cached_snapshot
from ..checkpoint.sources.stores import downloaded_models
from ..errors import Error
from ..models.model import open_model
from ..planning.problem import Purpose, pose
from ..planning.solver import solve
from ..settings import Settings


@dataclass(frozen=True)
class FitSummary:
    name: str
    weights_bytes: int = 0
    fits: bool = False
    longest_model_len: int = 0  # if it fits
    obstacle: str = ""  # why it has no plan, or cannot run


def fit_summary(
    name: str, options: Mapping[str, Any], purpose: Purpose, folder: str | None = None
) -> FitSummary:
    """Asks the hub about a model that is not cached, unless its `folder` is given."""
    try:
        settings = Settings(folder or name, **{**options, "max_model_len": "auto"})
        model = open_model(settings)
        problem = pose(model, settings, purpose)
        plan = solve(problem)
        model.check_runnable()
    except Error as error:
        return FitSummary(name, obstacle=error.message.replace(folder or name, name))
    fits = problem.fits(plan)
    return FitSummary(name, plan.weights_bytes, fits, plan.max_model_len * fits)


def cached_models() -> dict[str, str]:
    """Each model whose weights are on this machine, and what opens it without the hub.

    That is its folder in the Hugging Face cache, or for a GGUF model its own name.
    """
    snapshots = {name: cached_snapshot(name, "main") for name in cached_ids()}
    suffixes = tuple(each.weights_suffix for each in FORMATS)
    folders = {
        name: str(snapshot.path)
        for name, snapshot in snapshots.items()
        if snapshot and any(file.endswith(suffixes) for file in snapshot.files)
    }
    return folders | {model.name: model.name for model in downloaded_models()}


def model_stores() -> dict[str, str]:
    """The program that each of `cached_models` belongs to, if it is another's."""
    return {model.name: model.store for model in downloaded_models() if model.store}
