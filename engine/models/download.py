"""Fetching a model's weights, for a start and for `llm pull` alike."""

from contextlib import suppress
from dataclasses import replace

from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.sources.hub_cache import origin_of
from ..checkpoint.sources.source import Folder
from ..errors import HubFailure, ModelNotFound
from ..events import OnProgress
from ..settings import Settings
from .model import Model
from .vision.finding import NoVision, Vision, find_vision


def fetch_weights(model: Model, on_progress: OnProgress) -> tuple[Folder, Checkpoint]:
    """Where they now are, and the checkpoint as it was downloaded."""
    checkpoint = model.checkpoint
    folder = checkpoint.source.fetch([*model.code_files, *checkpoint.shard_bytes], on_progress)
    if folder is not checkpoint.source:  # the repository may have moved on since it was planned
        checkpoint = checkpoint.read_again(folder)
    model.check_files(folder, checkpoint)
    return folder, checkpoint


def with_hubs_mmproj(model: Model, settings: Settings) -> Model:
    """A start never asks the hub about a model that is already here, so only `llm pull` looks for this."""
    vision, source = model.vision, model.checkpoint.source
    origin = origin_of(source.path) if isinstance(source, Folder) else None
    if not (origin and isinstance(vision, NoVision) and vision.lacks_mmproj):
        return model
    from ..checkpoint.sources.hub import Repository

    with suppress(HubFailure, ModelNotFound):
        vision = find_vision(replace(model.checkpoint, source=Repository(*origin)), model.spec, settings)
    return replace(model, vision=vision)


def tower_download_bytes(model: Model) -> int:
    """Of its mmproj file, if it has one. Raises if the disk cannot hold them."""
    if not (isinstance(model.vision, Vision) and (projector := model.vision.projector)):
        return 0
    return projector.source.check_room({projector.file: projector.size_bytes})


def fetch_tower(model: Model, on_progress: OnProgress) -> Folder | None:
    """Where its mmproj file now is, if it has one."""
    if not (isinstance(model.vision, Vision) and (projector := model.vision.projector)):
        return None
    tower_download_bytes(model)
    return projector.source.fetch([projector.file], on_progress)


def downloaded(model: Model, on_progress: OnProgress) -> Model:
    """The model as it is on this machine, so that no later load can ask the hub for anything."""
    if model.draft:
        model = replace(model, draft=downloaded(model.draft, on_progress))
    if (folder := fetch_tower(model, on_progress)) and isinstance(model.vision, Vision):
        assert model.vision.projector
        projector = replace(model.vision.projector, source=folder)
        model = replace(model, vision=replace(model.vision, projector=projector))
    checkpoint = model.checkpoint
    if isinstance(checkpoint.source, Folder):
        return model
    checkpoint.download_bytes()
    files = [*checkpoint.small_files, *model.code_files, *checkpoint.shard_bytes]
    return replace(model, checkpoint=replace(checkpoint, source=checkpoint.source.fetch(files, on_progress)))
