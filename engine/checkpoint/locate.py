"""From what the user typed to a checkpoint: a folder, a hub id or a hub URL."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import unquote

from ..errors import BadCheckpoint, BadSetting, HubFailure, ModelNotFound
from ..settings import Settings
from .checkpoint import (
    Checkpoint,
    absent_companions,
    read_config_and_headers,
    runnable_selection,
    unreadable_format,
)
from .formats.gguf.format import GgufFormat
from .formats.selection import AskedFormats, weights_at_hand
from .sources.hub_cache import cached_ids, cached_snapshot, known_absent
from .sources.source import Folder
from .sources.suggestions import suggest_id, suggest_path

_PART = r"\w[\w.-]{0,95}"
_HUB_ID = re.compile(rf"(?!.*(\.\.|--))({_PART}/)?{_PART}", re.ASCII)
_HUB_URL = re.compile(
    rf"(?:(?:https?://)?(?:www\.)?(?:huggingface\.co|hf\.co)/|hf://)(?P<id>{_PART}(?:/{_PART})?)"
    r"(?:/(?:tree|blob|resolve)/(?P<revision>refs/pr/\d+|[^/?#]+))?(?:[/?#].*)?",
    re.ASCII | re.IGNORECASE,
)
_FILE_SUFFIXES = (".gguf", ".safetensors", ".json", ".bin", ".pt", ".pth")


def open_checkpoint(settings: Settings) -> Checkpoint:
    overrides = settings.hf_overrides if isinstance(settings.hf_overrides, Mapping) else {}
    return _find(str(settings.model), settings.revision, AskedFormats.of(settings)).overridden(overrides)


def _find(model: str, revision: str | None, asked: AskedFormats) -> Checkpoint:
    typed = model if os.path.exists(model) else model.strip()
    path = Path(os.path.expanduser(typed))
    if os.path.exists(path):
        if revision:
            raise BadSetting(
                f"--revision is {revision}, but {typed} is on this machine, and only the hub has revisions.",
                "Leave --revision out, or give the model's hub id or URL.",
            )
        return _local(typed, path, asked)
    if url := _HUB_URL.fullmatch(typed):
        named = unquote(url["revision"] or "")
        if revision and named not in ("", revision):
            raise BadSetting(
                f"--revision is {revision}, but the URL names the revision {named}.", "Give one."
            )
        return _hub(url["id"].removesuffix(".git"), revision or named or "main", asked, in_name=not revision)
    if "://" in typed:
        raise ModelNotFound(f"{typed} is not a model's page on huggingface.co.", "Give a hub id or a folder.")
    if _HUB_ID.fullmatch(typed.rstrip("/")) and not typed.lower().endswith(_FILE_SUFFIXES):
        return _hub(typed.rstrip("/"), revision or "main", asked, in_name=False)
    raise ModelNotFound(
        f"There is no folder {typed}.",
        suggest_path(path) or suggest_id(typed) or "Check the path, or give a hub id such as owner/name.",
    )


def _local(typed: str, path: Path, asked: AskedFormats) -> Checkpoint:
    if path.is_dir():
        return read_config_and_headers(typed, Folder(path.absolute()), asked)
    if path.suffix.lower() == ".gguf":
        return read_config_and_headers(
            typed, Folder(path.parent.absolute()), AskedFormats(weights=GgufFormat(path.name))
        )
    if path.suffix.lower() in (".json", ".safetensors"):
        return _local(str(path.parent), path.parent, asked)
    raise unreadable_format(typed, frozenset([path.name])) or BadCheckpoint(
        f"{typed} is a file, not a model.", "Give the folder that holds config.json or params.json."
    )


def _hub(repository: str, revision: str, asked: AskedFormats, *, in_name: bool) -> Checkpoint:
    """`in_name` says that no setting holds the revision, so the name must."""
    # The hub ignores letter case, but its cache would download a second copy.
    twins = [known for known in cached_ids() if known.lower() == repository.lower()]
    repository = twins[0] if twins and repository not in twins else repository
    name = (
        f"https://huggingface.co/{repository}/tree/{revision}"
        if in_name and revision != "main"
        else repository
    )
    snapshot = cached_snapshot(repository, revision)
    runnable = snapshot and runnable_selection(snapshot, asked)
    if snapshot and runnable and absent_companions(snapshot, runnable) <= known_absent(snapshot):
        return read_config_and_headers(name, snapshot, asked)

    from .sources.hub import Repository

    try:
        at_hand = weights_at_hand(snapshot) if snapshot else None
        return read_config_and_headers(name, Repository(repository, revision).read_ahead(), asked, at_hand)
    except (HubFailure, ModelNotFound):
        if not (snapshot and runnable):
            raise
        return read_config_and_headers(name, snapshot, asked)
