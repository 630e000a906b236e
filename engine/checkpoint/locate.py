"""From what the user typed to a checkpoint: a path, a hub id or URL, or another program's name for it."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

from ..errors import BadCheckpoint, BadSetting, HubFailure, ModelNotFound
from ..settings import Settings, flag
from .checkpoint import (
    Checkpoint,
    absent_companions,
    read_config_and_headers,
    runnable_selection,
    unreadable_format,
)
from .formats.gguf.format import GgufFormat
from .formats.gguf.header import MAGIC
from .formats.selection import FORMATS, AskedFormats, weights_at_hand
from .locate_gguf import (
    HubGguf,
    has_safetensors,
    open_file,
    open_folder,
    open_listed,
    open_stored,
    stored_file,
)
from .sources.gguf_models import models_in
from .sources.hub_cache import cached_ids, cached_snapshot, known_absent
from .sources.ollama import ollama_models, pulling_hint, unreadable_hint
from .sources.source import Folder
from .sources.stores import stored_under
from .sources.suggestions import suggest_id, suggest_path

_PART = r"\w[\w.-]{0,95}"
_HUB_ID = re.compile(rf"(?!.*(\.\.|--))({_PART}/)?{_PART}", re.ASCII)
_HUB_URL = re.compile(
    rf"(?:(?:https?://)?(?:www\.)?(?:huggingface\.co|hf\.co)/|hf://)(?P<id>{_PART}(?:/{_PART})?)"
    r"(?::(?P<tag>[^?#]+)|(?:/(?:tree|blob|resolve)/(?P<revision>refs/pr/\d+|[^/?#]+)"
    r"(?:/(?P<file>[^?#]+\.gguf))?)?(?:[/?#].*)?)",
    re.ASCII | re.IGNORECASE,
)
_TAGGED = re.compile(r"(?P<name>\w[\w./-]*)[:@](?P<tag>\w[^:]*)", re.ASCII)  # LM Studio writes key@tag
_FILE_SUFFIXES = (".gguf", ".safetensors", ".json", ".bin", ".pt", ".pth")
_OWNERLESS = re.compile(r"(distil)?gpt2(-medium|-large|-xl)?|openai-gpt", re.IGNORECASE)  # hub ids still


def open_checkpoint(settings: Settings) -> Checkpoint:
    """Of several quantisations it opens a typical one. `planning/quantisations.py` chooses the best."""
    checkpoint = _find(settings)
    if checkpoint.is_gguf:
        for setting in ("load_format", "config_format", "tokenizer_mode"):
            if (value := getattr(settings, setting)) not in ("auto", GgufFormat.name):
                raise BadSetting(
                    f"{flag(setting)} is {value}, but {checkpoint.name} is GGUF, which holds its own "
                    "weights, config and tokenizer.",
                    f"Leave {flag(setting)} out.",
                )
    return with_overrides(checkpoint, settings)


def with_overrides(checkpoint: Checkpoint, settings: Settings) -> Checkpoint:
    return checkpoint.overridden(settings.hf_overrides if isinstance(settings.hf_overrides, Mapping) else {})


def hub_name(typed: str) -> tuple[str, str, str]:
    """The repository, the GGUF tag or file, and the revision that a name or a URL spells."""
    if url := _HUB_URL.fullmatch(typed):
        tag, revision = unquote(url["tag"] or url["file"] or ""), unquote(url["revision"] or "")
        return url["id"].removesuffix(".git"), tag, revision
    tagged = _TAGGED.fullmatch(typed)
    return (tagged["name"], tagged["tag"], "") if tagged else (typed.rstrip("/"), "", "")


def _find(settings: Settings) -> Checkpoint:
    model, revision = str(settings.model), settings.revision
    typed = model if os.path.exists(model) else model.strip()
    path = Path(os.path.expanduser(typed))
    if os.path.exists(path):
        _refuse_revision(typed, settings)
        return _local(typed, path, settings)
    name, tag, named = hub_name(typed)
    if _HUB_URL.fullmatch(typed):
        if revision and named not in ("", revision):
            raise BadSetting(
                f"--revision is {revision}, but the URL names the revision {named}.", "Give one."
            )
        return _hub(name, tag, revision or named or "main", settings, is_url=True)
    if "://" in typed:
        raise ModelNotFound(f"{typed} is not a model's page on huggingface.co.", "Give a hub id or a folder.")
    if checkpoint := _within_folder(typed):
        _refuse_revision(typed, settings)
        return checkpoint
    is_id = _HUB_ID.fullmatch(name) and (tag or not typed.lower().endswith(_FILE_SUFFIXES))
    if is_id and ("/" in name or not (tag or _is_stored(name))):
        return _hub(name, tag, revision or "main", settings, is_url=False)
    if tag or stored_under(name):
        checkpoint = open_stored(name, tag)
        _refuse_revision(typed, settings)
        return checkpoint
    kind = "file" if typed.lower().endswith(".gguf") else "folder"
    raise ModelNotFound(
        f"There is no {kind} {typed}.",
        suggest_path(path) or suggest_id(typed) or "Check the path, or give a hub id such as owner/name.",
    )


def _within_folder(typed: str) -> Checkpoint | None:
    """folder:QUANT, or a file by its place in LM Studio's folder."""
    name, _, tag = typed.rpartition(":")
    folder = Path(os.path.expanduser(name)).absolute()
    if name and tag and os.path.isdir(folder) and not stored_under(name):
        models = models_in(folder, name, depth=1)
        return open_folder(name, models, tag) if models else None
    model = stored_file(typed) if typed.lower().endswith(".gguf") else None
    return open_listed(model) if model else None


def _is_stored(name: str) -> bool:
    """Whether a name without an owner is another program's rather than the hub's."""
    on_hub = _OWNERLESS.fullmatch(name) or name.lower() in map(str.lower, cached_ids())
    return not on_hub and bool(stored_under(name))


def _refuse_revision(typed: str, settings: Settings) -> None:
    if settings.revision:
        raise BadSetting(
            f"--revision is {settings.revision}, but {typed} is on this machine, "
            "and only the hub has revisions.",
            "Leave --revision out, or give the model's hub id or URL.",
        )


def _local(typed: str, path: Path, settings: Settings) -> Checkpoint:
    asked, wants_gguf = AskedFormats.of(settings), settings.load_format == GgufFormat.name
    if path.is_dir():
        folder = Folder(path.absolute())
        if wants_gguf or not has_safetensors(folder):
            models = models_in(folder.path, typed, depth=0)
            if not models and (wants_gguf or folder.files.isdisjoint(each.config_file for each in FORMATS)):
                models = models_in(folder.path, typed, depth=1)
            if models:
                return open_folder(typed, models)
        if wants_gguf:
            raise _no_gguf(typed)
        return read_config_and_headers(typed, folder, asked)
    is_gguf = path.is_file() and Folder(path.parent).read(path.name, len(MAGIC))[0] == MAGIC
    if is_gguf or path.suffix.lower() == ".gguf":
        return open_file(typed, path)
    if path.suffix.lower() in (".json", ".safetensors"):
        return _local(str(path.parent), path.parent, settings)
    raise unreadable_format(typed, frozenset([path.name])) or BadCheckpoint(
        f"{typed} is a file, not a model.",
        "Give a GGUF file, or the folder that holds config.json or params.json.",
    )


def _no_gguf(name: str) -> BadSetting:
    found = f"--load-format is gguf, but {name} has no GGUF model."
    return BadSetting(found, "Leave --load-format out, and the format is detected.")


def _hub(repository: str, tag: str, revision: str, settings: Settings, *, is_url: bool) -> Checkpoint:
    # The hub ignores letter case, but its cache would download a second copy.
    twins = [known for known in cached_ids() if known.lower() == repository.lower()]
    repository = twins[0] if twins and repository not in twins else repository
    in_name = is_url and not settings.revision  # no setting holds the revision, so the name must
    gguf = HubGguf(repository, revision, in_name, "hf.co/" * is_url + repository)
    if tag:
        return gguf.tagged(tag)
    name = (
        f"https://huggingface.co/{repository}/tree/{revision}"
        if in_name and revision != "main"
        else repository
    )
    asked, wants_gguf = AskedFormats.of(settings), settings.load_format == GgufFormat.name
    snapshot = None if wants_gguf else cached_snapshot(repository, revision)
    runnable = snapshot and runnable_selection(snapshot, asked)
    if snapshot and runnable and absent_companions(snapshot, runnable) <= known_absent(snapshot):
        return read_config_and_headers(name, snapshot, asked)
    if (wants_gguf or (gguf.is_all_gguf and not runnable)) and (found := gguf.downloaded()):
        return found

    from .sources.hub import Repository

    try:
        remote = Repository(repository, revision).read_ahead()
        if (wants_gguf or not has_safetensors(remote)) and (found := gguf.listed(remote)):
            return found
        if wants_gguf:
            raise _no_gguf(name)
        at_hand = weights_at_hand(snapshot) if snapshot else None
        found = read_config_and_headers(name, remote, asked, at_hand)
        return found if runnable else replace(found, notices=gguf.stored_notices())
    except (HubFailure, ModelNotFound) as error:
        if snapshot and runnable:
            return read_config_and_headers(name, snapshot, asked)
        if found := gguf.downloaded():
            return found
        if "/" not in repository and (unreadable_hint() or any(ollama_models())):
            raise type(error)(error.message, f"{pulling_hint(repository)} {error.fix}") from None
        raise
