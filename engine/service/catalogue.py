"""The models that a request may name: those that were listed and, on demand, any that is downloaded."""

import threading
from collections.abc import Sequence
from dataclasses import replace
from weakref import WeakValueDictionary

from ..checkpoint.sources.source import Folder
from ..checkpoint.sources.stores import stored_under
from ..diagnosis.cached_models import cached_models
from ..errors import Error, ModelNotFound, brief
from ..models.tasks import Task
from ..planning.lineup import Listed, Member, Options
from ..settings import DRAFT_SETTINGS, Settings
from .model_loader import ModelLoader, entries_of
from .multiplexer import Entry, Multiplexer

# These describe one checkpoint, so a model that only a request has named does not get them.
_OF_ONE_CHECKPOINT = (
    *("revision", "trust_remote_code", "hf_overrides", "tokenizer_mode", "config_format", "load_format"),
    *("task", "chat_template", "tool_call_parser", "reasoning_parser", "mmproj", *DRAFT_SETTINGS),
)
_MOST_NAMED = 12


def unlisted_options() -> Options:
    return {name: getattr(Settings, name) for name in _OF_ONE_CHECKPOINT}


class Catalogue:
    def __init__(
        self, listed: Sequence[Entry], multiplexer: Multiplexer, loader: ModelLoader, *, on_demand: bool
    ) -> None:
        self.listed, self.multiplexer, self.loader, self.on_demand = listed, multiplexer, loader, on_demand
        self.settings = Settings("any", **loader.general)
        self.is_open = False  # the models that load at the start have
        # By what opens each, and only while one is loaded or waited for, since its files may change.
        self._found = WeakValueDictionary[str, Entry]()
        self._finding = threading.Lock()

    @property
    def entries(self) -> list[Entry]:
        """The listed, and any others that are loaded."""
        return list(dict.fromkeys((*self.listed, *self.multiplexer.loaded)))

    def at_hand(self, name: str) -> Entry | None:
        """Without a look at the disk."""
        return next(
            (each for each in self.entries if name.lower() in map(str.lower, each.member.names)), None
        )

    def downloaded(self) -> dict[str, str]:
        """The names of the other models that a request may load, with what opens each."""
        taken = {name.lower() for entry in self.listed for name in (*entry.member.names, entry.plan.model)}
        models = cached_models() if self.on_demand else {}
        return {name: source for name, source in models.items() if name.lower() not in taken}

    def suited(self, tasks: Sequence[Task]) -> list[Entry]:
        """The listed models, the first task's first. Others come and go, so none of them is a default."""
        return [entry for task in tasks for entry in self.listed if entry.member.model.task == task]

    def find(self, name: str, tasks: Sequence[Task] = ()) -> Entry:
        """It may read the disk. The name is only ever compared with known ones, and is never opened.

        If it is unknown, the error offers the models for `tasks`, where every model's task is known.
        """
        if entry := self.at_hand(name):
            return entry
        downloaded = self.downloaded()
        listed = {known: entry for entry in self.listed for known in entry.member.names}
        if self.on_demand:  # under its checkpoint's name too, or it would be loaded a second time
            here = cached_models()
            listed = {each.plan.model: each for each in self.listed[::-1] if each.plan.model in here} | listed
        match _meant_by(name, [*listed, *downloaded]):
            case [known] if known in listed:
                return listed[known]
            case [known]:
                source = downloaded[known]
                with self._finding:
                    entry = self._found[source] = self._found.get(source) or self._open(known, source)
                return entry
            case [_, *_] as several:
                raise ModelNotFound(
                    f"Several models are called {brief(name)}.", f"Ask for {' or '.join(several)}."
                )
        offered = self.listed if self.on_demand else self.suited(tasks) or self.listed
        names = [*(entry.name for entry in offered), *downloaded]
        fix = (
            f"Ask for {' or '.join(names)}."
            if 0 < len(names) <= _MOST_NAMED
            else "GET /v1/models lists them."
        )
        if self.on_demand:
            raise ModelNotFound(
                f"The model {brief(name)} is not downloaded.", f"{fix} Or `llm pull` it first."
            )
        raise ModelNotFound(f"The model {brief(name)} is not served here.", fix)

    def _open(self, name: str, source: str) -> Entry:
        try:
            return self._planned(name, source)
        except Error as error:  # the client knows it by its name, not by its folder
            raise type(error)(error.message.replace(source, name), error.fix) from None

    def _planned(self, name: str, source: str) -> Entry:
        general = self.loader.general
        opened = Member.open(Listed(source, options=unlisted_options()), general)
        model = opened.model
        if not isinstance(model.checkpoint.source, Folder):
            raise ModelNotFound(f"Some of the files of {name} are not downloaded.", "`llm pull` it first.")
        model = replace(model, checkpoint=replace(model.checkpoint, name=name))
        # The server's options were not chosen for this model, so they apply as far as it can take them.
        options = {**opened.listed.options}
        asked = Member(Listed(source), model).settings(general)
        if isinstance(asked.max_model_len, int):
            options["max_model_len"] = min(asked.max_model_len, model.spec.max_model_len)
        if asked.quantization not in model.conversions:
            options["quantization"] = None
        members = [Member(Listed(source, (name,), options, at_start=False), model)]
        return entries_of(members, self.loader.plan(members, self.multiplexer.loaded))[0]


def _meant_by(name: str, names: Sequence[str]) -> list[str]:
    """A GGUF model's tag may be left out, and its own program's name for it will do."""
    by_lower, wanted = {each.lower(): each for each in names}, name.lower()
    if exact := by_lower.get(wanted) or by_lower.get(f"{wanted}:latest"):
        return [exact]
    stored = {model.name for model in stored_under(name)}
    return [each for lower, each in by_lower.items() if each in stored or lower.startswith(f"{wanted}:")]
