"""Fetching a model's weights, for a start and for `llm pull` alike."""

from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.sources.source import Folder
from ..events import OnProgress
from .model import Model


def fetch_weights(model: Model, on_progress: OnProgress) -> tuple[Folder, Checkpoint]:
    """Where they now are, and the checkpoint as it was downloaded."""
    checkpoint = model.checkpoint
    folder = checkpoint.source.fetch([*model.code_files, *checkpoint.shard_bytes], on_progress)
    if folder is not checkpoint.source:  # the repository may have moved on since it was planned
        checkpoint = checkpoint.read_again(folder)
    model.check_files(folder, checkpoint)
    return folder, checkpoint
