"""What the user probably meant."""

import difflib
import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from .hub_cache import cached_ids
from .stores import stored_models

DEFAULT_MODELS = ("HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct")
_WELL_KNOWN = (
    *DEFAULT_MODELS,
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    *(f"meta-llama/Llama-{size}-Instruct" for size in ("3.2-1B", "3.2-3B", "3.1-8B")),
    *(f"Qwen/Qwen2.5-{size}B-Instruct" for size in (0.5, 1.5, 3, 7, 14, 32)),
    *(f"Qwen/Qwen3-{size}B" for size in (0.6, 1.7, 4, 8, 14, 32)),
    "mistralai/Mistral-7B-Instruct-v0.3",
)


def _nearest(typed: str, spellings: dict[str, str]) -> str:
    matches = difflib.get_close_matches(typed.lower(), spellings, n=1, cutoff=0.75)
    matches += [spelling for spelling in spellings if len(typed) > 4 and spelling.startswith(typed.lower())]
    return spellings[matches[0]] if matches else ""


def _nearest_id(typed: str) -> str:
    known = (*_WELL_KNOWN, *cached_ids(), *(model.name for model in stored_models()))
    return _nearest(
        typed, {(name if "/" in typed else name.rpartition("/")[2]).lower(): name for name in known}
    )


def _nearest_path(typed: Path) -> str:
    """Correct one part of the path at a time."""
    found = Path(typed.anchor)
    for part in typed.parts[bool(typed.anchor) :]:
        entries = _entries(found, files=part.lower().endswith(".gguf"))
        name = part if os.path.exists(found / part) else _nearest(part, {n.lower(): n for n in entries})
        if not name:
            return ""
        found /= name
    return str(found)


def _entries(parent: Path, *, files: bool) -> Iterator[str]:
    for _, folders, names in islice(os.walk(parent), 1):
        yield from names if files else folders


def _question(typed: str, match: str) -> str:
    return f"Did you mean {match}?" if match and match != typed else ""


def suggest_path(typed: Path) -> str:
    return _question(str(typed), _nearest_path(typed))


def suggest_id(typed: str) -> str:
    return suggest_path(Path(typed)) or _question(typed, _nearest_id(typed))
