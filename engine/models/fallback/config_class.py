"""A config as its class in transformers completes it: with its defaults, and the kind of each layer.

Importing transformers takes seconds even without torch, so a child process asks it, once for each config.
"""

import json
import sys
from dataclasses import replace
from importlib import import_module
from typing import Any

from ....kernels.child_process import ChildProcess
from ...checkpoint.config import Config
from ...home import note_path, recall, remember
from .support import installed_transformers, is_causal, is_multimodal

_PROBE = f"{__package__}.config_probe"
_NOTE_VERSION = 1
_MOST_SECONDS = 30
_MOST_CHARACTERS = 100_000  # Linux allows an argument 128 KiB
# These say nothing of the text model's sizes, and some would make transformers import torch or ask the hub.
_LEFT_OUT = ("quantization_config", "compression_config", "auto_map", "id2label", "label2id")
_LEFT_OUT_PREFIXES = ("_", "vision_", "audio_", "backbone")


def completed(whole: Config, text: Config) -> Config | None:
    """The text model's config. None if transformers lacks a class for it, or that class refuses it."""
    inner, outer = text.text("model_type", ""), whole.text("model_type")
    if is_causal(inner):
        asked = text
    elif is_causal(outer) or is_multimodal(outer):
        asked = whole
    else:
        return None
    kept = {
        key: value
        for key, value in asked.values.items()
        if key not in _LEFT_OUT and not key.startswith(_LEFT_OUT_PREFIXES)
    }
    if len(question := json.dumps(kept, sort_keys=True)) > _MOST_CHARACTERS:
        return None
    values = _answer(question).get("values")
    if not values or not isinstance(values, dict):
        return None
    return replace(text, values={**text.values, **values})


def _answer(question: str) -> dict[str, Any]:
    if sys.modules.get("transformers"):  # its import is already paid for
        return {"values": import_module(_PROBE).read_by_class(question)}
    path = note_path("configs", _NOTE_VERSION, installed_transformers(), question)
    if not (note := recall(path)):
        note = ChildProcess(_PROBE, question, most_seconds=_MOST_SECONDS).outcome().facts
        if note:
            remember(path, note)
    return note
