"""What sentence-transformers saves beside a model: its modules, its length limit and its prompts."""

import json
import re
from dataclasses import dataclass

from ..errors import BadCheckpoint
from .config import MAX_JSON_BYTES, Config
from .sources.source import Folder, Source, read_config

MODULES_FILE = "modules.json"
_FILES = (MODULES_FILE, "sentence_bert_config.json", "config_sentence_transformers.json")
_MODULE_CONFIG = re.compile(r"\d+_\w+/config\.json")
_CONFIGURED = ("Pooling", "LogitScore")


@dataclass(frozen=True)
class Pipeline:
    """All is empty for a checkpoint that has none of these files."""

    modules: dict[str, Config]  # by the name of their class, in order
    transformer: Config
    model: Config


def pipeline_files(source: Source) -> list[str]:
    return [file for file in sorted(source.files) if file in _FILES or _MODULE_CONFIG.fullmatch(file)]


def read_pipeline(source: Source) -> Pipeline:
    modules = {}
    for kind, file in _listed_modules(source):
        if isinstance(source, Folder):  # which lists no subfolders
            holder: Source = Folder(source.path, frozenset([file]))
        else:
            holder = source
        if kind in _CONFIGURED and file not in holder.files:
            found = f"{source.describe(file)} is missing, and {MODULES_FILE} needs it."
            raise BadCheckpoint(found, "Download the whole model again.")
        modules[kind] = read_config(holder, file) if kind in _CONFIGURED else Config(file, {})
    return Pipeline(modules, read_config(source, _FILES[1]), read_config(source, _FILES[2]))


def _listed_modules(source: Source) -> list[tuple[str, str]]:
    if MODULES_FILE not in source.files:
        return []
    try:
        entries = json.loads(source.read(MODULES_FILE, MAX_JSON_BYTES)[0])
        listed = [(each["type"].rpartition(".")[2], f"{each['path']}/config.json") for each in entries]
    except (ValueError, RecursionError, TypeError, KeyError, AttributeError):
        listed = []
    if not listed or not all(_MODULE_CONFIG.fullmatch(file) for kind, file in listed if kind in _CONFIGURED):
        found = f"{source.describe(MODULES_FILE)} is not a list of sentence-transformers modules."
        raise BadCheckpoint(found, "Correct it, or download the file again.")
    return listed
