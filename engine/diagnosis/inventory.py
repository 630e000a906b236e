"""`llm models`: each model on this machine, where it is kept, and how it would run here."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from ..checkpoint.formats.selection import FORMATS
from ..checkpoint.sources.stores import downloaded_models
from ..errors import Error
from ..models.model import open_model
from ..models.tasks import Task
from ..planning.problem import pose
from ..planning.solver import best_capacity
from ..settings import Settings
from .cached_models import cached_models

HUB_STORE = "Hugging Face"


@dataclass(frozen=True)
class StoredModel:
    name: str
    size_bytes: int  # of its weights on disk
    format: str
    store: str
    precision: str | None = None  # its quantisation, or else its type
    task: Task | None = None
    longest_model_len: int = 0  # 0 if it does not fit
    obstacle: str = ""  # why it cannot run


def inventory() -> Iterator[StoredModel]:
    """By name. The hub is never asked."""
    gguf, suffixes = (
        {each.name: each for each in downloaded_models()},
        {each.weights_suffix for each in FORMATS},
    )
    for name, place in sorted(cached_models().items(), key=lambda pair: pair[0].lower()):
        if listed := gguf.get(name):
            entry = StoredModel(name, listed.size_bytes, "GGUF", listed.store or HUB_STORE)
        else:
            files = (path for path in Path(place).iterdir() if path.suffix in suffixes and path.is_file())
            entry = StoredModel(name, sum(path.stat().st_size for path in files), "safetensors", HUB_STORE)
        yield _planned(entry, place)


def _planned(entry: StoredModel, place: str) -> StoredModel:
    try:
        settings = Settings(place, max_model_len="auto")
        model = open_model(settings)
        precision = model.mostly.label if model.mostly else model.method or model.stored_dtype
        entry = replace(entry, precision=precision, task=model.task)
        model.check_runnable()
        problem = pose(model, settings, "chat" if model.task == "generate" else "serve")
        capacity = best_capacity(problem)
    except Error as error:
        return replace(entry, obstacle=error.message.replace(place, entry.name))
    return replace(entry, longest_model_len=capacity.context_tokens * problem.holds(capacity))
