"""The start of a server that has several models, or loads and unloads them as it runs."""

import gc
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

from ...engine.events import Notice, Progress
from ...engine.models.download import downloaded
from ...engine.planning.advice.wording import place_name
from ...engine.planning.joint import JointPlan
from ...engine.planning.lineup import Listed, Member, open_members
from ...engine.server.request_log import REQUEST_LOG
from ...engine.server_notes import NotedModel, RunningServer, lasting_options
from ...engine.service.catalogue import Catalogue, unlisted_options
from ...engine.service.model_loader import ModelLoader, entries_of
from ...engine.service.multiplexer import Entry, Multiplexer
from ...engine.service.startup import Listener
from ...engine.settings import flag
from ...engine.units import format_size
from ...tui.text import printable
from ..options import Options
from ..terminal import ProgressLine, note, tell


class Lineup:
    """Constructing it plans the models and prints the plan; `load` then downloads and loads them."""

    def __init__(
        self, listed: Sequence[Listed], options: Options, idle_seconds: float | None, *, on_demand: bool
    ) -> None:
        self._options, self._progress, self._told = options, ProgressLine(), set[Notice]()
        self._is_serving, self._was_loaded = False, dict[str, int]()
        self.on_change: Callable[[], None] = lambda: None
        self._loader = loader = ModelLoader(options, Listener(self._show_progress, self._tell))
        if on_demand and (kept := [flag(name) for name in options if name in unlisted_options()]):
            found = f"Only the models that are named at the start get {' and '.join(kept)}."
            self._tell(Notice("unused_option", "info", found))
        members = open_members(listed, options, on_demand=on_demand)
        resident, entries = [member for member in members if member.listed.at_start], dict[int, Entry]()
        for group in filter(None, (resident, *([each] for each in members if not each.listed.at_start))):
            joint = loader.plan(group)
            entries |= zip(map(id, group), entries_of(group, joint), strict=True)
            for notice in (notice for problem in joint.problems for notice in problem.notices):
                self._tell(notice)
            if group is resident:
                _announce(group, joint)
        multiplexer = Multiplexer(loader, idle_seconds, self._changed)
        self.catalogue = Catalogue(
            [entries[id(each)] for each in members], multiplexer, loader, on_demand=on_demand
        )

    def load(self) -> None:
        catalogue, multiplexer = self.catalogue, self.catalogue.multiplexer
        with self._progress:
            for entry in catalogue.listed:
                entry.member = replace(entry.member, model=downloaded(entry.member.model, self._progress))
            # The libraries' objects need no scanning. No model's are frozen, since those must be collected.
            gc.collect()
            gc.freeze()
            self._loader.promised = [entry for entry in catalogue.listed if entry.member.listed.at_start]
            claims = []
            for entry in self._loader.promised:
                claims.append(multiplexer.claim(entry))
                claims[-1].granted.result()
        for claim in claims:
            multiplexer.release(claim)
        if catalogue.on_demand:
            count = len(catalogue.downloaded()) + len(catalogue.listed) - len(claims)
            note(f"Models that a request can load: {count}. GET /v1/models lists them.")
        self._is_serving = catalogue.is_open = True
        self.on_change()

    def running(self, host: str, port: int) -> RunningServer:
        """For other commands to find."""
        catalogue, options = self.catalogue, self._options
        models = tuple(
            NotedModel.of(
                each.name, each.plan.model, each.member.settings(options), loaded=bool(each.service)
            )
            for each in catalogue.entries
        )
        others = lasting_options(replace(catalogue.settings, **unlisted_options()))
        return RunningServer(host, port, models, others if catalogue.on_demand else None)

    def _changed(self) -> None:
        loaded = {
            each.name: each.footprint.own[each.plan.device] for each in self.catalogue.multiplexer.loaded
        }
        was, self._was_loaded = self._was_loaded, loaded
        if self._is_serving:
            for name in was.keys() - loaded.keys():
                _log(f"Unloaded {name}")
            for name in loaded.keys() - was.keys():
                _log(f"Loaded {name} ({format_size(loaded[name])})")
            self.on_change()

    def _show_progress(self, progress: Progress) -> None:
        if not self._is_serving:
            self._progress(progress)

    def _tell(self, notice: Notice) -> None:
        """Once, though a model may load many times."""
        if notice not in self._told:
            self._told.add(notice)
            _log(f"{notice.message} {notice.fix}".strip()) if self._is_serving else tell(notice)


def _log(message: str) -> None:
    """As a warning, so that it shows even if requests are not logged."""
    logging.getLogger(REQUEST_LOG).warning("%s", printable(message))


def _announce(members: Sequence[Member], joint: JointPlan) -> None:
    for device in joint.total.own:
        total, budget = format_size(joint.total.bytes_on(device)), format_size(joint.budgets[device])
        note(f"Plan ({place_name(device)}): ", (total, "bold"), f" of a budget of {budget}")
        for member, plan, footprint in zip(members, joint.plans, joint.footprints, strict=True):
            if size_bytes := footprint.own.get(device):
                facts = (
                    f" in {plan.quantization or plan.dtype}, for a context of {plan.max_model_len:,} tokens"
                )
                note(f"  {format_size(size_bytes):>9}  ", (member.names[0], "bold"), (facts, "dim"))
        if shared_bytes := joint.total.shared.get(device):
            note(f"  {format_size(shared_bytes):>9}  ", ("the process, which they share", "dim"))
