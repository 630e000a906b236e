"""`screen.json`: the theme, and what was chosen in the picker for each model."""

import os
import re
from pathlib import Path
from typing import Any

from ..engine.errors import Error
from ..engine.home import data_folder, recall, remember
from ..engine.server_notes import lasting_name
from ..engine.settings import Settings
from .model_manager import ModelChoice, Options

REMEMBERED = ("max_model_len", "kv_cache_dtype", "quantization")
_HUB = re.compile(r"^(https?://)?(hf|huggingface)\.co/")


class Preferences:
    def __init__(self, *, saves: bool) -> None:
        self._saves, stored = saves, recall(_path())
        self.theme = stored.get("theme")
        self._models = _models(stored)

    def restored(self, model: str, flags: Options) -> ModelChoice:
        """The model with the options last picked for it. The command line's `flags` override them."""
        options = {**self._picked(model), **flags}
        try:
            Settings(model, **options)
        except Error:
            return ModelChoice(model, flags)
        return ModelChoice(model, options)

    def keep_choice(self, choice: ModelChoice, flags: Options) -> None:
        """A flag applies to one run, so an option that still has its flag's value is left as it was."""
        picked, flagged, unset = choice.settings, Settings(choice.model, **flags), Settings(choice.model)
        options = self._picked(choice.model)
        for name in REMEMBERED:
            if name not in flags or getattr(picked, name) != getattr(flagged, name):
                options[name] = getattr(picked, name)
        options = {name: value for name, value in options.items() if value != getattr(unset, name)}
        if options != self._picked(choice.model):
            entry = {_key(lasting_name(choice.model)): options}
            self._models |= entry
            self._write(models=_models(recall(_path())) | entry)  # another chat may have added to it

    def keep_theme(self, theme: str) -> None:
        self._write(theme=theme)

    def _picked(self, model: str) -> dict[str, Any]:
        """A GGUF repository is remembered under the name of its file, as in `org/repo:Q8_0`."""
        name = _key(lasting_name(model))
        files = (options for known, options in reversed(self._models.items()) if known.startswith(f"{name}:"))
        # Ollama's `llama3` and `llama3:70b` are different models.
        options = self._models.get(name, next(files, {}) if "/" in name else {})
        return {option: options[option] for option in REMEMBERED if option in options}

    def _write(self, **changes: object) -> None:
        if self._saves:
            remember(_path(), recall(_path()) | changes)


def _path() -> Path:
    return data_folder() / "screen.json"


def _key(name: str) -> str:
    """One spelling for a hub id, in any letter case and as a URL."""
    return name if os.path.isabs(name) else _HUB.sub("", name.lower()).rstrip("/")


def _models(stored: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The first release kept one model's options, under `model` and `options`."""
    models = stored.get("models")
    entries = [
        (stored.get("model"), stored.get("options")),
        *(models.items() if isinstance(models, dict) else ()),
    ]
    return {
        _key(name): options
        for name, options in entries
        if isinstance(name, str) and isinstance(options, dict)
    }
